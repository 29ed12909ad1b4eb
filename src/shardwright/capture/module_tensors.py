"""Finds the tensors that a model's modules hold."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.errors import ShardingError


class Slot(NamedTuple):
    """A place where a module holds a dense tensor."""

    path: str
    holder: dict[str, Tensor]
    key: str
    kind: Literal["parameter", "buffer", "attribute"]

    @property
    def tensor(self) -> Tensor:
        return self.holder[self.key]


def tensor_slots(model: nn.Module) -> list[Slot]:
    """Plain attributes come in the order of their names, which is the same on every rank."""
    slots = []
    for path, module in nn.Module.named_modules(model):
        plain = vars(module)
        holders: dict[Any, dict[str, Tensor]] = {
            "parameter": torch_private.own_parameters(module),
            "buffer": torch_private.own_buffers(module),
            "attribute": plain,
        }
        for kind, holder in holders.items():
            keys = [
                k for k, x in holder.items() if isinstance(x, Tensor) and x.layout == torch.strided
            ]
            for key in sorted(keys) if holder is plain else keys:
                slots.append(Slot(f"{path}.{key}".lstrip("."), holder, key, kind))
    for slot in slots:
        if nn.parameter.is_lazy(slot.tensor):
            raise ShardingError(
                f"'{slot.path}' has no shape yet. Run the model once before sharding."
            )
    return slots

"""Counts the arithmetic of matrix products in code for which no rule states it."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from shardwright import torch_private
from shardwright.torch_private import Args, Kwargs, OpOverload
from shardwright.utils.trees import map_leaves


def example_value(size: int | torch.SymInt) -> int:
    return size if isinstance(size, int) else size.node.hint or 1


def _at_example_size(item: object) -> object:
    if isinstance(item, Tensor):
        return torch.empty([*map(example_value, item.shape)], device="meta")
    return example_value(item) if isinstance(item, torch.SymInt) else item


def _grouped_product(left: Tensor, right: Tensor, *args: object, **kwargs: object) -> int:
    """Each row meets the matrix of one group, as a token meets one expert."""
    return 2 * left.numel() * right.shape[-1]


class FlopCount(torch_private.TorchDispatchMode):
    """Adds up the FLOPs of the matrix products that run under it."""

    total = 0

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        out = op(*args, **kwargs or {})
        is_grouped = "grouped_mm" in op.name()
        if formula := _grouped_product if is_grouped else flop_registry.get(op.overloadpacket):
            with torch_private.no_modes():
                args, kwargs, result = map_leaves(_at_example_size, (args, kwargs or {}, out))
                self.total += formula(*args, **kwargs, out_val=result)
        return out

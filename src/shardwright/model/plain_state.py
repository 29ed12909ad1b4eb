"""Keeps a model's plain tensors, such as its buffers, the same on all ranks."""

import weakref
from collections.abc import Iterable, Mapping
from functools import partial

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.comm.checksums import checksum
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.ir.graph import Value
from shardwright.ir.ops import LITERAL


class PlainState:
    """Remembers which tensors ranks agree on, so that only what changed since is compared."""

    def __init__(self, mesh_ctx: MeshContext) -> None:
        self._mesh_ctx = mesh_ctx
        self._agreed: dict[int, tuple[weakref.ref[Tensor], int | None]] = {}

    def accept(self, tensors: Iterable[Tensor]) -> None:
        agreed = self._agreed
        for x in tensors:
            if not isinstance(x, DTensor):
                forget = partial(agreed.pop, id(x))  # the reference that it is given is the default
                agreed[id(x)] = weakref.ref(x, forget), torch_private.version(x)

    def changed(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        if not self._mesh_ctx.groups:  # on one device every weight is plain, and none is compared
            return []
        return [
            x
            for x in tensors
            if not isinstance(x, DTensor)
            and self._agreed.get(id(x), (None, -1))[1] != torch_private.version(x)
        ]

    def settle(self, state: Mapping[Value, Tensor]) -> None:
        """The first rank's buffers and weights win, as they do when the model is sharded."""
        if not self._mesh_ctx.groups:
            return
        plain = {
            value.node.source: x
            for value, x in state.items()
            if not isinstance(x, DTensor) and value.node.source.name != LITERAL
        }
        first, *others = self._mesh_ctx.control.gather([checksum(x, True) for x in plain.values()])
        for index, (source, x) in enumerate(plain.items()):
            if all(other[index] == first[index] for other in others):
                continue
            if source.kind == "attribute":
                raise ShardingError(
                    f"Ranks differ in the values of {source.name!r}, which forward reads. Give all "
                    "the same, or pass each rank's part of the batch through join_batch."
                )
            x.detach().copy_(self._mesh_ctx.broadcast_tensor(x))
        self.accept(state.values())

"""One call of an op that has a sharded operand."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.checksums import checksum
from shardwright.comm.control import SyncPoint
from shardwright.comm.mesh_context import MeshContext
from shardwright.runtime.gradient_fingerprints import log_gradient
from shardwright.runtime.tensor.sharded import ShardedTensor, describe
from shardwright.runtime.tensor.sharding import agree
from shardwright.torch_private import Args, Kwargs, OpOverload
from shardwright.utils.trees import frozen, leaves, map_leaves

_VALUES = (bool, int, float, complex, str, torch.dtype)


class OpCall(NamedTuple):
    """Its tensors are plain, or ours and on one mesh."""

    op: OpOverload
    args: Args
    kwargs: Kwargs
    tensors: list[Any]
    mesh_ctx: MeshContext

    @classmethod
    def of(cls, op: OpOverload, args: Args, kwargs: Kwargs, mesh_ctx: MeshContext) -> "OpCall":
        tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        return cls(op, args, kwargs, tensors, mesh_ctx)

    def mapped(self, function: Callable[[Any], object]) -> tuple[Args, Kwargs]:
        """The arguments, with `function` applied to each tensor."""
        return map_leaves(
            lambda x: function(x) if isinstance(x, Tensor) else x, (self.args, self.kwargs)
        )

    def written(self) -> list[Any]:
        args, keys = self.args, torch_private.written_arguments(self.op)
        given = (self.kwargs.get(key) if isinstance(key, str) else args[key] for key in keys)
        return [x for x in leaves(given) if x is not None] if keys else []

    def plain(self) -> list[Tensor]:
        return [x for x in self.tensors if not isinstance(x, ShardedTensor)]

    def largest(self) -> ShardedTensor:
        """The sharded operand whose layout the result takes after."""
        ours = (x for x in self.tensors if isinstance(x, ShardedTensor))
        return max(ours, key=lambda x: (x.numel(), not x.sharding.is_replicated))

    def gives_plain(self, elements: int, is_split: bool) -> bool:
        """Whether a result is plain. Code that holds plain tensors of its size may rely on that."""
        return any(
            (x.ndim or elements == 1) and (not is_split or x.numel() >= elements)
            for x in self.plain()
        )

    def agree(self, point: SyncPoint = SyncPoint.READ) -> None:
        """Raises unless all ranks make this call, with the same plain operands."""
        if any(x.is_meta for x in self.tensors):
            return
        holders = (getattr(x, "base", x) for x in self.tensors)  # a cross-shard view has no piece
        torch_private.refuse_fakes(self.op, map(torch_private.piece_of, holders))
        overwritten = self.kwargs.get("out")
        if self.op is torch.ops.aten.copy_.default:
            overwritten = self.args[0]
        read = [x for x in self.plain() if x is not overwritten]
        if torch_private.in_backward():  # a GPU's gradients differ in their last bits
            for x in read:
                log_gradient(self.mesh_ctx.control, x)
            read = []
        numbers = frozen((self.args, self.kwargs), lambda x: x if isinstance(x, _VALUES) else None)
        facts = {
            "the op that they run on a sharded tensor": self.op.name(),
            "its tensors": list(map(describe, self.tensors)),
            "its other arguments": repr(numbers),
            "the values of its plain tensors (as checksums)": [checksum(x, True) for x in read],
        }
        agree(self.mesh_ctx, facts, point)

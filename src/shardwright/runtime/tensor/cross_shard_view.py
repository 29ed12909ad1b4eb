"""Views that cross the shards of their base, and so cannot be views of one rank's memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.errors import ShardingError
from shardwright.runtime.tensor.call import OpCall
from shardwright.runtime.tensor.sharded import ShardedTensor, spec_of, wrap_view
from shardwright.runtime.tensor.sharding import Sharding
from shardwright.utils.trees import leaves, map_leaves


class CrossShardView(ShardedTensor):
    """Holds no values. Each use gathers its base afresh, and a write goes back to the shards."""

    __slots__ = ()
    base: ShardedTensor
    view_of: Callable[[Tensor], Tensor]  # given the whole base

    @property
    def _local_tensor(self) -> Tensor:  # type: ignore[override]
        return self.view_of(self.base.full_tensor())

    def share_values_with(self, other: ShardedTensor) -> None:
        torch_private.set_spec(other, torch_private.dtensor_spec(self))
        vars(other).update(base=self.base, view_of=self.view_of)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"a view of shape {list(self.shape)} of a sharded tensor; see .full_tensor()"


def meta_of(x: Tensor) -> Tensor:
    """With the same strides and offset."""
    offset, spans = int(x.storage_offset()), zip(x.shape, x.stride(), strict=True)
    length = offset + 1 + sum(max(size - 1, 0) * stride for size, stride in spans)
    meta = torch.empty(length, dtype=x.dtype, device="meta").as_strided(x.shape, x.stride(), offset)
    return torch_private.with_bits_of(x, meta)


def cross_shard_views(call: OpCall) -> Any:
    """What a view op returns."""
    op, (source, *rest), kwargs = call.op, call.args, call.kwargs
    shapes = op(meta_of(source), *rest, **kwargs)
    if isinstance(source, CrossShardView):
        base, outer = source.base, source.view_of
    else:  # another object, since `source.data` may be replaced
        shard = torch_private.local_tensor(source)
        base, outer = wrap_view(shard, source, source.sharding, source.owner), Tensor.detach
    if op is torch.ops.aten.as_strided.default:
        inner = _strided_view(source, shapes)
    else:
        inner = lambda x: op(x, *rest, **kwargs)  # noqa: E731
    indices = iter(range(len(leaves([shapes]))))

    def view(like: Tensor) -> CrossShardView:
        index, sharding = next(indices), Sharding.replicated(call.mesh_ctx)
        new = torch_private.wrapper_like(CrossShardView, like, source.device)
        torch_private.set_spec(new, spec_of(sharding, like))
        new.sharding, new.owner, new.base = sharding, base.owner, base
        new.view_of = lambda x: leaves([inner(outer(x))])[index]
        return new

    return map_leaves(view, shapes)


def _strided_view(source: Tensor, like: Tensor) -> Callable[[Tensor], Tensor]:
    """A gathered tensor is contiguous, and has none of the memory around its source."""
    offset = like.storage_offset() - source.storage_offset()
    if isinstance(source, CrossShardView) or not source.is_contiguous() or offset < 0:
        raise ShardingError("as_strided needs a sharded tensor to be contiguous. Clone it first.")
    return lambda x: x.as_strided(like.shape, like.stride(), x.storage_offset() + offset)

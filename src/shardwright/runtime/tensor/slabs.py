"""Works on a few indices of a sharded tensor's first dim, so that no rank holds all of it.

A stack of experts is one parameter, and can be larger than a device's free memory.
"""

from collections.abc import Callable
from math import gcd

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.layout.placements import (
    PARTIAL,
    REPLICATE,
    OnStage,
    on_stage,
)
from shardwright.layout.sizes import chunk
from shardwright.runtime.tensor.cross_shard_view import CrossShardView
from shardwright.runtime.tensor.sharded import ShardedTensor, describe, shard_in
from shardwright.runtime.tensor.sharding import Sharding, agree, move, plan_between

_MOST_SLABS = 64
_MOST_DRAWN_ON_A_GPU = 1 << 26  # bytes
_DRAWN_TOGETHER = 16  # by `normal_` on a CPU, which gives the same numbers in slabs of multiples


def is_stack(x: Tensor) -> bool:
    return (
        type(x) is ShardedTensor
        and x.ndim == 3
        and x.is_floating_point()
        and x.itemsize > 1
        and x.is_contiguous()
        and x.numel() > 0
        and not (x.is_meta or x.sharding.is_replicated or PARTIAL in x.sharding.dims)
    )


def slabs_of(x: Tensor) -> list[range]:
    """They depend on its shape alone."""
    unit = _DRAWN_TOGETHER // gcd(x.stride(0), _DRAWN_TOGETHER)
    step = -(-len(x) // (_MOST_SLABS * unit)) * unit
    starts = list(range(0, max(len(x) - unit + 1, 1), step))
    return list(map(range, starts, [*starts[1:], len(x)]))


def read_view(view: CrossShardView) -> tuple[range, Tensor, Tensor]:
    """The slab of a stack that the view reaches on any rank, its values, and the view of those."""
    base, mesh_ctx = view.base, view.base.sharding.mesh_ctx
    agree(mesh_ctx, {"the tensor that they read": describe(base)})
    first = int(view.storage_offset() - base.storage_offset())
    last = first + sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
    is_plain = view.dtype == base.dtype and not view.is_neg() and view.numel()
    own = [-(first // base.stride(0)), last // base.stride(0) + 1] if is_plain else [0, len(base)]
    start, stop = mesh_ctx.control.largest(own)
    values = read_slab(base, slab := range(-start, stop))
    if len(slab) == len(base):
        return slab, values, view.view_of(values)
    offset = values.storage_offset() + first - slab.start * base.stride(0)
    return slab, values, values.as_strided(view.shape, view.stride(), offset)


def _common(x: ShardedTensor, slab: range) -> tuple[slice, slice]:
    """Where this rank's shard and the slab meet: in the first, and in the second."""
    own, mesh_ctx = range(0 if x.sharding.is_elsewhere else len(x)), x.sharding.mesh_ctx
    for dim, ranks, index in zip(x.sharding.dims, mesh_ctx.shape, mesh_ctx.coordinate, strict=True):
        piece = chunk(len(own), ranks, index)
        own = own[piece.start : piece.stop] if dim == 0 else own
    start = max(own.start, slab.start)
    stop = max(min(own.stop, slab.stop), start)
    return slice(start - own.start, stop - own.start), slice(start - slab.start, stop - slab.start)


def read_slab(x: ShardedTensor, slab: range) -> Tensor:
    """All ranks call this."""
    shard, mesh_ctx, shape = torch_private.local_tensor(x), x.sharding.mesh_ctx, tuple(x.shape)
    in_shard, in_slab = _common(x, slab)
    part = shard.new_full((len(slab), *shard.shape[1:]), -0.0)  # which changes no sum's bits
    part[in_slab] = shard[in_shard].detach()
    dims = tuple(PARTIAL if p == 0 or isinstance(p, OnStage) else p for p in x.sharding.dims)
    whole = Sharding.replicated(mesh_ctx).dims
    plan = plan_between(dims, whole, (len(slab), *shape[1:]), mesh_ctx)
    return move(part, plan, mesh_ctx).contiguous()


def write_slab(x: ShardedTensor, slab: range, values: Tensor) -> None:
    in_shard, in_slab = _common(x, slab)
    others = x.sharding.with_dims(
        tuple(REPLICATE if dim == 0 else dim for dim in on_stage(x.sharding.dims, None))
    )
    torch_private.local_tensor(x)[in_shard] = shard_in(values, others)[in_slab]


def may_draw_in_slabs(x: Tensor) -> bool:
    """A GPU then draws other numbers than for the whole, so there it must be worth it."""
    return is_stack(x) and (x.is_cpu or x.nbytes > _MOST_DRAWN_ON_A_GPU)


def draw_in_slabs(x: ShardedTensor, draw: Callable[[Tensor], object]) -> None:
    for slab in slabs_of(x):
        draw(values := torch.empty(len(slab), *x.shape[1:], dtype=x.dtype, device=x.device))
        write_slab(x, slab, values)

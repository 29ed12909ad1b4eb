"""The default for an op: every rank runs it on whole operands, and keeps its shard."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.control import SyncPoint
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.runtime.rng import default_generator
from shardwright.runtime.tensor.call import OpCall
from shardwright.runtime.tensor.cross_shard_view import CrossShardView
from shardwright.runtime.tensor.sharded import ShardedTensor, dense_strides, shard_in, wrap
from shardwright.runtime.tensor.sharding import Sharding, move, plan_between
from shardwright.runtime.tensor.slabs import (
    draw_in_slabs,
    is_stack,
    may_draw_in_slabs,
    read_view,
    write_slab,
)
from shardwright.utils.trees import map_leaves

aten = torch.ops.aten
_FACTORIES = {aten.new_empty, aten.new_empty_strided, aten.new_zeros, aten.new_ones, aten.new_full}
# These take no values from their first argument.
_UNREAD = {aten.normal_, aten.uniform_, aten.exponential_, aten.rand_like, aten.randn_like}


def run_gathered(call: OpCall) -> Any:
    op, mesh_ctx = call.op, call.mesh_ctx
    if op.overloadpacket in _FACTORIES:
        made = op(
            torch.empty(0, dtype=call.args[0].dtype, device=call.args[0].device),
            *call.args[1:],
            **call.kwargs,
        )
        return _placed(made, call)
    draws = torch_private.draws(op, call.args, call.kwargs) and not call.tensors[0].is_meta
    is_local = all(type(x) is ShardedTensor and x.sharding.is_replicated for x in call.tensors)
    if draws or not is_local:
        call.agree(SyncPoint.DRAW if draws else SyncPoint.READ)
    generator = call.kwargs.get("generator")
    drawing = _first_ranks_generator(generator, mesh_ctx) if draws else nullcontext()
    wholes: dict[int, Tensor] = {}
    slabs: dict[int, tuple[range, Tensor]] = {}
    if op.overloadpacket in _UNREAD and type(first := call.args[0]) is ShardedTensor:
        if (
            may_draw_in_slabs(first)
            and len(call.tensors) == 1
            and call.kwargs.get("device") in (None, first.device)
        ):
            return _draw_stack(call, drawing)
        wholes[id(first)] = torch.empty(first.shape, dtype=first.dtype, device=first.device)

    def gathered(x: Tensor) -> Tensor:
        if isinstance(x, ShardedTensor) and id(x) not in wholes:
            wholes[id(x)] = _gather(x)
        return wholes.get(id(x), x)

    def whole(x: Tensor) -> Tensor:
        if not isinstance(x, CrossShardView):
            return gathered(x)
        is_alone = sum(getattr(other, "owner", None) is x.owner for other in call.tensors) == 1
        if not (is_alone and is_stack(x.base)):
            return x.view_of(gathered(x.base))
        slab, values, view = read_view(x)
        slabs[id(x)] = slab, values
        return view

    args, kwargs = call.mapped(whole)
    with drawing:
        result = op(*args, **kwargs)
    for x in (*call.written(), *torch_private.running_statistics(op, call.args, call.kwargs)):
        if isinstance(x, CrossShardView) and id(x) in slabs:
            write_slab(x.base, *slabs[id(x)])
        elif isinstance(base := x.base if isinstance(x, CrossShardView) else x, ShardedTensor):
            _write_back(base, wholes[id(base)])
    written = iter(call.written())
    aliases = iter(torch_private.returns_written(op))

    def returned(item: object) -> object:
        if next(aliases, False):
            return next(written)
        return map_leaves(lambda x: _placed(x, call) if isinstance(x, Tensor) else x, item)

    return tuple(map(returned, result)) if isinstance(result, tuple) else returned(result)


def _draw_stack(call: OpCall, drawing: AbstractContextManager[None]) -> Tensor:
    (target, *rest), op, kwargs = call.args, call.op, call.kwargs
    if not call.written():
        target = wrap(
            torch.empty_like(torch_private.local_tensor(target), dtype=kwargs.get("dtype")),
            target.shape,
            target.sharding,
        )
    with drawing:
        draw_in_slabs(target, lambda x: x.copy_(op(x, *rest, **kwargs)))
    return target


def _gather(x: ShardedTensor) -> Tensor:
    shard, mesh_ctx, shape = torch_private.local_tensor(x), x.sharding.mesh_ctx, tuple(x.shape)
    if x.sharding.is_replicated:
        return shard.detach()  # another object, which the op may resize
    plan = plan_between(x.sharding.dims, Sharding.replicated(mesh_ctx).dims, shape, mesh_ctx)
    return move(shard, plan, mesh_ctx).contiguous()


def _write_back(target: ShardedTensor, whole: Tensor) -> None:
    if whole.shape != target.shape:  # an `out` argument
        sharding = Sharding.replicated(target.sharding.mesh_ctx)
        target.become(wrap(whole, whole.shape, sharding), "")
    else:
        torch_private.local_tensor(target).copy_(shard_in(whole, target.sharding))


def _placed(result: Tensor, call: OpCall) -> Tensor:
    """Split as an operand of its shape is, so that optimizer state stays as small as its weight."""
    ours = (x for x in call.tensors if isinstance(x, ShardedTensor) and x.shape == result.shape)
    split = next((x.sharding.reduced() for x in ours if not x.sharding.is_replicated), None)
    if result.layout != torch.strided or call.gives_plain(result.numel(), split is not None):
        return result
    if result.is_quantized or result.is_nested:
        raise ShardingError(f"{call.op} needs a plain tensor. Call shardwright.gather first.")
    strides = None if result.is_contiguous() else dense_strides(result)
    if split is None:
        return wrap(result, result.shape, Sharding.replicated(call.mesh_ctx), strides)
    return wrap(shard_in(result, split).clone(), result.shape, split, strides)


@contextmanager
def _first_ranks_generator(given: torch.Generator | None, mesh_ctx: MeshContext) -> Iterator[None]:
    """A rank with a seed of its own keeps it."""
    generator = given or default_generator(mesh_ctx.device)
    with torch_private.no_modes():
        own = generator.get_state()
        generator.set_state(first := mesh_ctx.control.broadcast_object(own))
    try:
        yield
    finally:
        if not torch.equal(own, first):
            generator.set_state(own)

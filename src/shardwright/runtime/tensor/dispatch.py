"""Chooses how each op on a `ShardedTensor` runs."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.errors import ShardingError
from shardwright.layout.placements import PARTIAL, REPLICATE
from shardwright.runtime.tensor import clipping
from shardwright.runtime.tensor.by_rule import may_have_rule, run_by_rule
from shardwright.runtime.tensor.call import OpCall
from shardwright.runtime.tensor.cross_shard_view import CrossShardView, cross_shard_views, meta_of
from shardwright.runtime.tensor.elementwise import (
    is_elementwise,
    is_elementwise_on_lists,
    run_elementwise,
    run_on_lists,
)
from shardwright.runtime.tensor.gathered import run_gathered
from shardwright.runtime.tensor.gradient_forms import conform_gradient
from shardwright.runtime.tensor.scalar_log import log_scalars
from shardwright.runtime.tensor.sharded import ShardedTensor, adopted, wrap, wrap_view
from shardwright.runtime.tensor.sharding import Sharding
from shardwright.runtime.tensor.slabs import is_stack, read_view
from shardwright.runtime.tensor.write_clock import WRITE_CLOCK
from shardwright.torch_private import Args, Kwargs, OpOverload
from shardwright.utils.trees import leaves, map_leaves

aten = torch.ops.aten
_Runner = Callable[[OpCall], Any]  # NotImplemented passes the call on
_NEED_SHARDS = (run_elementwise, run_by_rule, clipping.unscale)
_VIEW_BACKWARD_OPS = (
    *(aten.select_backward.default, aten.slice_backward.default),
    *(aten.diagonal_backward.default, aten.unfold_backward.default),
)
_SAME_TENSOR = (aten.detach.default, aten.alias.default)


def dispatch(op: OpOverload, args: Args, kwargs: Kwargs) -> object:
    if op in _SAME_TENSOR and type(source := args[0]) is ShardedTensor:
        with _as_created(source):
            shard = torch_private.local_tensor(source).detach()
            has_bits = source.is_conj() or source.is_neg()
            if source.storage_offset() == shard.storage_offset() and not has_bits:
                return source.wrap_alias(shard)
            return wrap_view(shard, source, source.sharding, source.owner)
    items = leaves((args, kwargs))
    tensors = [x for x in items if isinstance(x, Tensor)]
    mesh_ctx = next(x for x in tensors if isinstance(x, ShardedTensor)).sharding.mesh_ctx
    call, is_usual = OpCall(op, args, kwargs, tensors, mesh_ctx), True
    tracks = torch.is_grad_enabled()
    # Adding to a gradient commutes with what `no_sync` still has to add.
    accumulated = args[0] if op is aten.add_.Tensor and torch_private.in_backward() else None
    for x in tensors:
        if tracks and x.requires_grad:
            conform_gradient(x)
        if isinstance(x, ShardedTensor):
            is_usual = is_usual and x.sharding.mesh_ctx is mesh_ctx and type(x) is ShardedTensor
            if x is not accumulated and not op.is_view:
                x.settle()
        elif isinstance(x, DTensor):
            is_usual = False
    if mesh_ctx.has_local_batches and _has_local_operands(call):
        with torch.no_grad():
            args, kwargs = call.mapped(lambda x: x.full_tensor() if isinstance(x, DTensor) else x)
            return op(*args, **kwargs)
    runners = _runners(op)
    if not is_usual and not op.is_view:
        call = _on_one_mesh(call)
        if any(isinstance(x, CrossShardView) for x in call.tensors):
            runners = tuple(run for run in runners if run not in _NEED_SHARDS)
    for run in runners:
        if (result := run(call)) is not NotImplemented:
            break
    else:
        result = run_gathered(call)
    if not torch_private.in_backward():
        if written := call.written():
            WRITE_CLOCK.record_writes(written)
        log_scalars(call, items, bool(written), result)
    elif op in _VIEW_BACKWARD_OPS:
        log_scalars(call, items, True, result)
    return result


def _has_local_operands(call: OpCall) -> bool:
    """Whether the result may differ between ranks, so that each computes it from full tensors.

    Writes to sharded tensors, and scalars without history that scale them, as in an optimizer, must
    be the same on all ranks. The runners check that.
    """
    if call.op.is_view or any(isinstance(x, DTensor) for x in call.written()):
        return False
    local = [x for x in call.tensors if not isinstance(x, DTensor)]
    if not any(x.ndim for x in call.tensors):  # a term of a loss, which may get a rank's own weight
        return bool(local) or (
            torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors)
        )
    return bool(local) and (
        torch_private.in_backward() or any(x.ndim or x.requires_grad for x in local)
    )


@cache
def _runners(op: OpOverload) -> tuple[_Runner, ...]:
    # A composite op comes here only under `inference_mode`. Autograd takes it apart otherwise.
    if parts := torch_private.into_ops_with_rules(op) or torch_private.definition(op):
        return (partial(_decompose, parts),)
    if torch.Tag.inplace_view in op.tags:
        return (_view_in_place,)
    if op.is_view:
        return (_view,)
    if op is torch_private.UNSCALE:
        return (clipping.unscale,)
    if op in (aten.any.default, aten.all.default):
        return (_any_or_all,)
    if op in (torch_private.FOREACH_NORM, aten.linalg_vector_norm.default):
        return clipping.norms, run_by_rule
    if is_elementwise_on_lists(op):
        return (run_on_lists,)
    return (run_elementwise,) * is_elementwise(op) + (run_by_rule,) * may_have_rule(op)


def _on_one_mesh(call: OpCall) -> OpCall:
    """Converts `DTensor`s of other kinds, and reads the cross-shard views that are only read."""
    written = call.written()

    def convert(x: Tensor) -> Tensor:
        is_written = any(x is other for other in written)
        if isinstance(x, CrossShardView) and not is_written:
            whole = read_view(x)[2] if is_stack(x.base) else torch_private.local_tensor(x)
            x = wrap_view(whole, whole, x.sharding, whole)
        new = adopted(x, call.mesh_ctx)
        if is_written and new is not x and not torch_private.shares_shard(new, x):
            raise ShardingError(
                f"{call.op} writes to a DTensor on another mesh than its other operands. Call "
                "shardwright.gather on those first."
            )
        return new

    with torch.no_grad():
        return OpCall.of(call.op, *call.mapped(convert), call.mesh_ctx)


def _decompose(parts: Callable[..., object], call: OpCall) -> object:
    with torch.no_grad():
        return parts(*call.args, **call.kwargs)


def _any_or_all(call: OpCall) -> object:
    """Counts the shards that would settle it, as `trunc_normal_` asks of a whole weight."""
    (x,), is_all = call.args, call.op is aten.all.default
    if type(x) is not ShardedTensor or x.dtype != torch.bool or PARTIAL in x.sharding.dims:
        return NotImplemented
    settles = call.op(torch_private.local_tensor(x)) != is_all
    dims = tuple(dim if dim is REPLICATE else PARTIAL for dim in x.sharding.dims)
    count = wrap(settles.long(), (), x.sharding.with_dims(dims)).full_tensor()
    return wrap(count.bool() != is_all, (), Sharding.replicated(call.mesh_ctx))


def _as_created(source: Tensor) -> Any:
    """A view is an inference tensor if its source is one, whatever the mode."""
    is_inference = source.is_inference()
    differs = is_inference != torch.is_inference_mode_enabled()
    return torch.inference_mode(is_inference) if differs else nullcontext()


def _view(call: OpCall) -> Any:
    source = call.args[0]
    with _as_created(source):
        is_direct = type(source) is ShardedTensor and call.op is not aten.as_strided.default
        if is_direct and source.sharding.is_replicated:
            args, kwargs = call.mapped(torch_private.piece_of)
            views = call.op(*args, **kwargs)
            return map_leaves(lambda x: wrap_view(x, x, source.sharding, source.owner), views)
        result = run_by_rule(call) if is_direct else NotImplemented
        return cross_shard_views(call) if result is NotImplemented else result


def _view_in_place(call: OpCall) -> object:
    target, pure = call.args[0], torch_private.out_of_place(call.op)
    if call.op.overloadpacket in (aten.resize_, aten.resize_as_):
        return _resize(call)
    if pure is None or not pure.is_view or not isinstance(target, ShardedTensor):
        raise ShardingError(f"{call.op} cannot change a sharded tensor. Make a new tensor instead.")
    new = _view(call._replace(op=pure))
    target.become(new, new.sharding.label)
    return target


def _resize(call: OpCall) -> object:
    target = call.args[0]
    args, kwargs = call.mapped(meta_of)
    if call.op(*args, **kwargs).shape == target.shape:
        return target
    if type(target) is CrossShardView or (isinstance(target, DTensor) and target.numel()):
        raise ShardingError("A sharded tensor cannot be resized. Make a new tensor instead.")
    return NotImplemented

"""Element-wise ops, alone or on lists of tensors, run on the shards."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.layout.placements import PARTIAL, REPLICATE, DTensorDims, on_stage
from shardwright.runtime.tensor.call import OpCall
from shardwright.runtime.tensor.gathered import run_gathered
from shardwright.runtime.tensor.sharded import ShardedTensor, dense_strides, wrap
from shardwright.runtime.tensor.sharding import Sharding, communicates, move, plan_between
from shardwright.torch_private import OpOverload, piece_of
from shardwright.utils.trees import map_leaves

aten = torch.ops.aten
# torch does not tag these as pointwise.
_UNTAGGED = {
    *(aten.copy, aten.copy_, aten.zero, aten.zero_, aten.fill, aten.fill_, torch_private.COPY_TO),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
    *(aten.masked_fill, aten.masked_fill_, aten.floor_divide, aten.floor_divide_),
}


@cache
def is_elementwise(op: OpOverload) -> bool:
    if torch.Tag.nondeterministic_seeded in op.tags or not torch_private.returns_tensors(op):
        return False
    pure = torch_private.out_of_place(op) if torch_private.written_arguments(op) else None
    tags = (*op.tags, *(pure.tags if pure else ()))
    return torch.Tag.pointwise in tags or op.overloadpacket in _UNTAGGED


@cache
def is_elementwise_on_lists(op: OpOverload) -> bool:
    single = torch_private.op_for_one_tensor(op)
    return torch_private.is_fused_step(op) or any(map(is_elementwise, single))


def _lines_up(x: Tensor, lead: ShardedTensor) -> bool:
    """Whether the result's shard follows from that of `x` as it is."""
    if type(x) is not ShardedTensor:
        return False
    if x.sharding.dims == lead.sharding.dims and x.shape == lead.shape:
        return True
    return not x.ndim and x.sharding.is_replicated


def _leads(x: Tensor) -> bool:
    return type(x) is ShardedTensor and PARTIAL not in x.sharding.dims


def run_elementwise(call: OpCall) -> Any:
    written, lead = call.written(), call.tensors[0]
    if len(call.tensors) > 1:
        lead = written[0] if written else call.largest()
    if not _leads(lead) or len(written) > 1 or call.kwargs.get("layout") not in (None, lead.layout):
        return NotImplemented
    if all(_lines_up(x, lead) for x in call.tensors):
        args, kwargs = call.mapped(piece_of)
    else:
        is_plain = not written and call.gives_plain(lead.numel(), not lead.sharding.is_replicated)
        if is_plain or not all(_broadcasts(x.shape, lead.shape) for x in call.tensors):
            return NotImplemented
        plans = {id(x): _plan(x, lead) for x in call.tensors}
        if call.plain() or any(map(communicates, plans.values())):
            call.agree()
        args, kwargs = call.mapped(
            lambda x: move(piece_of(x).detach(), plans[id(x)], call.mesh_ctx)
        )
    if "out" in kwargs and not any(x.shape == lead.shape for x in call.tensors[:-1]):
        return NotImplemented  # it would be resized
    result = call.op(*args, **kwargs)
    if written:
        return None if result is None else lead
    memory_format = kwargs.get("memory_format")
    return map_leaves(lambda shard: _like(lead, shard, memory_format), result)


def _like(lead: ShardedTensor, shard: Tensor, memory_format: Any = None) -> ShardedTensor:
    if memory_format in (None, torch.preserve_format) and not shard.is_complex():
        return lead.like(shard.contiguous() if lead.is_contiguous() else shard)
    return wrap(shard, lead.shape, lead.sharding, dense_strides(lead, memory_format))


def _broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, wanted) for size, wanted in pairs)


def _plan(x: Tensor, lead: ShardedTensor) -> Any:
    """Splits `x` as the lead is, along those dims that it does not broadcast."""
    mesh_ctx, shape, shift = lead.sharding.mesh_ctx, tuple(x.shape), lead.ndim - x.ndim
    dims: DTensorDims = tuple(
        d - shift
        if isinstance(d, int) and d >= shift and shape[d - shift] == lead.shape[d]
        else REPLICATE
        for d in lead.sharding.dims
    )
    if not shift and shape[:1] == lead.shape[:1]:  # the dim that is empty on other stages
        dims = on_stage(dims, lead.sharding.stage)
    source = x.sharding if isinstance(x, ShardedTensor) else Sharding.replicated(mesh_ctx)
    return plan_between(source.dims, dims, shape, mesh_ctx)


def _is_list(argument: object) -> bool:
    return isinstance(argument, list) and bool(argument) and isinstance(argument[0], Tensor)


def run_on_lists(call: OpCall) -> Any:
    """The `foreach` and fused ops of optimizers and clipping, in one call where shards line up."""
    op, args, kwargs = call.op, call.args, call.kwargs
    shared = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    lists = list(filter(_is_list, args))
    if any(x.numel() != 1 for x in shared) or len(set(map(len, lists))) != 1 or "out" in kwargs:
        return NotImplemented
    is_fused, rows = torch_private.is_fused_step(op), list(zip(*lists, strict=True))
    is_direct = [_row_lines_up(row, is_fused) for row in rows]
    if all(is_direct) and all(x.sharding.is_replicated for x in shared if hasattr(x, "sharding")):
        # A fused step's own tensors are the optimizer's, and reading them would stall a GPU.
        if not is_fused and (plain := [x for x in shared if not isinstance(x, ShardedTensor)]):
            OpCall(op, (), {}, plain, call.mesh_ctx).agree()
        local_args, local_kwargs = call.mapped(piece_of)
        results = op(*local_args, **local_kwargs)
        if results is not None:
            pairs = zip(args[0] if _is_list(args[0]) else lists[0], results, strict=True)
            return [_like(x, y) if isinstance(x, ShardedTensor) else y for x, y in pairs]
    else:
        results = [_run_row(call, index, is_fused) for index in range(len(rows))]
        if results[0] is not None:
            return [result[0] for result in results]
    torch.autograd.graph.increment_version([x for x in lists[0] if not x.is_inference()])
    return None


def _row_lines_up(row: Sequence[Any], is_fused: bool) -> bool:
    lead = row[0]
    if not _leads(lead):
        return not any(isinstance(x, ShardedTensor) for x in row)
    if not is_fused:
        return all(_lines_up(x, lead) for x in row[1:])
    # These kernels walk memory, and count steps in plain scalars.
    dims, shape, shard = lead.sharding.dims, lead.shape, piece_of(lead)
    strides = None if shard.is_contiguous() else torch.empty_like(shard, device="meta").stride()
    for x in row:
        if type(x) is not ShardedTensor:
            if isinstance(x, ShardedTensor) or x.ndim:
                return False
        elif (x.sharding.dims != dims or x.shape != shape) and not _lines_up(x, lead):
            return False
        elif strides is None and x.ndim == len(shape):
            if not piece_of(x).is_contiguous():
                return False
        elif piece_of(x).stride() != (strides or shard.stride()) and piece_of(x).numel():
            return False
    return True


def _run_row(call: OpCall, index: int, is_fused: bool) -> Any:
    args = tuple(x[index : index + 1] if isinstance(x, list) else x for x in call.args)
    row = OpCall.of(call.op, args, call.kwargs, call.mesh_ctx)
    if len(row.plain()) == len(row.tensors):
        return call.op(*args, **call.kwargs)
    result = NotImplemented if is_fused else run_elementwise(row)
    return run_gathered(row) if result is NotImplemented else result

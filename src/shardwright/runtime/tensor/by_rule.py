"""Runs an op on shards, as far as its rule lets its largest operand stay where it is."""

from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.mesh_context import MeshContext
from shardwright.ir.graph import Node, Value, fill
from shardwright.ir.renaming import rename
from shardwright.layout.placements import (
    PARTIAL,
    REPLICATE,
    DTensorDims,
    FactorShard,
    Layout,
    from_dims,
)
from shardwright.rules import find_rule
from shardwright.rules.strategies import matching
from shardwright.runtime.kernels import KERNELS
from shardwright.runtime.local_op import LocalOp, run_local
from shardwright.runtime.redistribute import Redistribution
from shardwright.runtime.tensor.call import OpCall
from shardwright.runtime.tensor.cross_shard_view import meta_of
from shardwright.runtime.tensor.sharded import ShardedTensor, dense_strides, wrap, wrap_view
from shardwright.runtime.tensor.sharding import communicates, move, plan_move
from shardwright.torch_private import OpOverload, piece_of
from shardwright.utils.trees import frozen, leaves, map_leaves

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)


class _Plan(NamedTuple):
    """How one op runs on operands of some shapes and placements."""

    node: Node  # with the arguments for this rank's shards
    local_op: LocalOp
    before: list[Redistribution]  # for each operand
    after: list[Redistribution]  # for each result
    dims: list[DTensorDims]
    results: Any  # what the op returns on `meta`
    sums_halves: bool


@dataclass(frozen=True)
class _Question:
    """A call, compared by all that its plan depends on."""

    key: Hashable
    call: list[OpCall]  # emptied once answered, so that the cache keeps no tensor alive

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: Any) -> bool:
        return self.key == other.key


def _describe(x: object) -> Hashable:
    if not isinstance(x, Tensor):
        return type(x), x
    dims = x.sharding.dims if isinstance(x, ShardedTensor) else None
    return x.shape, x.stride(), x.storage_offset(), x.dtype, x.is_conj(), x.is_neg(), dims


def run_by_rule(call: OpCall) -> Any:
    lead, mesh_ctx = call.largest(), call.mesh_ctx
    if lead.sharding.is_replicated or any(x.layout != torch.strided for x in call.tensors):
        return NotImplemented
    key = call.op, mesh_ctx, frozen((call.args, call.kwargs), _describe)
    if (plan := _plan(_Question(key, [call]))) is None:
        return NotImplemented
    metas = leaves([plan.results])
    shardings = [lead.sharding.with_dims(dims) for dims in plan.dims]
    gives_plain = call.gives_plain(metas[0].numel(), not shardings[0].is_replicated)
    if call.plain() or any(map(communicates, (*plan.before, *plan.after))):
        call.agree()
    pairs = zip(call.tensors, plan.before, strict=True)
    shards = [move(piece_of(x).detach(), one, mesh_ctx) for x, one in pairs]
    if plan.sums_halves:  # a part may overflow, or lose digits, where the whole sum does not
        shards = [x.float() if x.dtype in _HALVES else x for x in shards]
    args, kwargs = fill(plan.node, shards)
    found = leaves([run_local(plan.local_op, None, *args, **kwargs)])
    made: list[Tensor] = []
    for shard, meta, after, sharding in zip(found, metas, plan.after, shardings, strict=True):
        if call.op.is_view:
            made.append(wrap_view(shard, meta, sharding, lead.owner))
        else:
            strides = None if meta.is_contiguous() else dense_strides(meta)
            new = wrap(move(shard, after, mesh_ctx).to(meta.dtype), meta.shape, sharding, strides)
            made.append(new.full_tensor() if gives_plain else new)
    supply = iter(made)
    return map_leaves(lambda _: next(supply), plan.results)


@lru_cache(maxsize=1024)
def _plan(question: _Question) -> _Plan | None:
    call = question.call.pop()
    if any(isinstance(x, ShardedTensor) and x.sharding.stage for x in call.tensors):
        return None
    with torch_private.no_modes():
        found = _node(call)
    if found is None or (rule := find_rule(found[0])) is None:
        return None
    (node, results), mesh_ctx, mesh = found, call.mesh_ctx, call.mesh_ctx.shape
    given = [_layout(x, mesh_ctx) for x in call.tensors]
    lead = next(i for i, x in enumerate(call.tensors) if x is call.largest())
    if len(node.operands) != len(given):
        return None
    strategy = matching(node, rule, lead, given[lead], mesh)
    factors = strategy.factors()
    needs_kernel = rule.kernel and (rule.kernel_for is None or factors & rule.kernel_for)
    if not factors or (needs_kernel and rule.kernel != "mean"):
        return None
    dims: list[DTensorDims] = [
        tuple(p.dim if isinstance(p, FactorShard) else REPLICATE for p in one)
        for one in strategy.results
    ]
    before = [
        plan_move(own, wanted, value.shape, mesh_ctx)
        for own, wanted, value in zip(given, strategy.operands, node.operands, strict=True)
    ]
    after = [
        plan_move(own, from_dims(wanted, value.shape, mesh), value.shape, mesh_ctx)
        for own, wanted, value in zip(strategy.results, dims, node.results, strict=True)
    ]
    if call.op.is_view and (needs_kernel or any(one.forward for one in (*before, *after))):
        return None
    is_reshape = node.op is aten.reshape.default
    local_op = LocalOp(
        aten.view.default if is_reshape and call.op.is_view else node.op,
        mesh_ctx,
        [value.shape for value in (*node.operands, *node.results)],
        [*strategy.operands, *strategy.results],
        [value.dtype for value in node.results],
        isinstance(results, Tensor),
        KERNELS["mean"] if needs_kernel else None,
        skips_when_empty=not rule.takes_empty and not call.op.is_view,
        differentiable=[False] * len(node.results),
        has_bias=any(i < len(node.operands) for i in rule.addends),
    )
    is_summed = any(PARTIAL in layout for layout in strategy.results)
    if is_summed and node.results[0].dtype in _HALVES:
        if node.kwargs.get("dtype"):
            return None
        local_op.dtypes = [torch.float32]
    if rule.resize:
        shapes = map(local_op.local_shape, range(len(given), len(local_op.shapes)))
        node.args = tuple(rule.resize(node.args, list(shapes)))
    is_half = local_op.dtypes[0] != node.results[0].dtype
    return _Plan(node, local_op, before, after, dims, results, is_half)


def _layout(x: Tensor, mesh_ctx: MeshContext) -> Layout:
    is_ours = isinstance(x, ShardedTensor)
    dims = x.sharding.dims if is_ours else (REPLICATE,) * len(mesh_ctx.shape)  # type: ignore[attr-defined]
    return from_dims(dims, tuple(x.shape), mesh_ctx.shape)


def _node(call: OpCall) -> tuple[Node, Any] | None:
    """None where only running the op can tell its results, or its error."""
    args, kwargs = call.mapped(meta_of)
    try:
        results = call.op(*args, **kwargs)
    except Exception:
        return None
    metas = leaves([results])
    if not metas or not all(isinstance(x, Tensor) for x in metas):
        return None
    values = [Value(tuple(x.shape), x.dtype) for x in metas]
    args, kwargs = call.mapped(lambda x: Value(tuple(x.shape), x.dtype))
    return Node(*rename(call.op, args, kwargs, values), values), results


def may_have_rule(op: OpOverload) -> bool:
    """Rules describe ops as capture leaves them: without writes, and losses without reduction."""
    takes_reduction = "reduction" in torch_private.named_arguments(op, (), {})
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return not (torch_private.written_arguments(op) or takes_reduction or is_random)

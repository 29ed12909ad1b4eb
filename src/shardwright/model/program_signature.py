"""What must be equal between ranks' programs for their collectives on weights to match."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

from shardwright.ir.experts import Experts
from shardwright.ir.graph import Graph, Scope, Value
from shardwright.ir.ops import Opaque, op_name
from shardwright.planner.choice import Result
from shardwright.planner.cost.experts import dispatch_axes
from shardwright.planner.request import MemorySavings
from shardwright.planner.spmd_program import BlockPolicy, Compute, SpmdProgram
from shardwright.planner.staged.estimate import Weights
from shardwright.planner.staged.result import StagedResult
from shardwright.rules import find_rule


class ProgramSignature(NamedTuple):
    """Sizes, constants and the ops that read no weight are not part of the digests."""

    graph_digest: int  # of the weights' uses, and of the outputs that each one reaches
    plan_digest: int  # of how they are gathered
    weights: tuple[Value, ...]
    reached_weights: tuple[int, ...]  # by output, a bit for each of `weights` that it depends on
    savings: MemorySavings
    has_fixed_collectives: bool  # false if a guessed branch may stop the program
    depends_on_microbatch_count: bool
    is_negotiable: bool  # its only collectives gather full weights and reduce their gradients
    is_poolable: bool  # running it for another rank's call changes nothing


def compute_signature(graph: Graph, result: Result, spmd: SpmdProgram) -> ProgramSignature:
    has_guesses = any(node.expects for node in graph.nodes)
    has_hooks = any(isinstance(n.op, Opaque) and find_rule(n) is None for n in graph.nodes)
    dispatches = any(_dispatches_tokens(step) for step in spmd.steps)
    plan: list[object] = list(_describe_collectives(spmd))
    savings, depends_on_count = _find_block_savings(spmd), False
    if isinstance(result, StagedResult):
        estimate = result.estimate
        depends_on_count = (
            estimate.weights is not Weights.ONCE or result.axis is not None or dispatches
        )
        plan += [estimate.passes, estimate.weights, estimate.stages, estimate.order]
        plan += [savings] * depends_on_count
        zero_stage = list(Weights).index(estimate.weights) + 1
        savings = MemorySavings(
            microbatches=estimate.count, zero_stage=zero_stage, recomputed_share=estimate.recomputed
        )
    else:
        plan.append(savings)
    plan = [list(map(sorted, x[:2])) if isinstance(x, MemorySavings) else x for x in plan]
    weights = tuple(node.results[0] for node in graph.nodes if node.is_parameter)
    uses, reached = _trace_weight_uses(graph, weights)
    tracked = [hex(mask) for mask, x in zip(reached, graph.outputs, strict=True) if x.requires_grad]
    is_alone = result.request.pooled_call_count == 1
    return ProgramSignature(
        graph_digest=zlib.crc32(repr((uses, tracked)).encode()),
        plan_digest=zlib.crc32(repr(plan).encode()),
        weights=weights,
        reached_weights=reached,
        savings=savings,
        has_fixed_collectives=not has_guesses,
        depends_on_microbatch_count=depends_on_count,
        is_negotiable=is_alone and not (dispatches or isinstance(result, StagedResult)),
        is_poolable=not (has_guesses or has_hooks or graph.writes),
    )


def _describe_scopes(scopes: tuple[Scope, ...]) -> list[object]:
    return [(scope.name, scope.checkpoint is not None) for scope in scopes]


def _trace_weight_uses(
    graph: Graph, weights: tuple[Value, ...]
) -> tuple[list[object], tuple[int, ...]]:
    """Returns a description of each use of a weight, and `reached_weights`."""
    bits = {value: 1 << index for index, value in enumerate(weights)}
    reached = {value: bit for value, bit in bits.items() if value.requires_grad}
    uses: list[object] = []
    for node in graph.nodes:
        mask, is_tracked = 0, any(value.requires_grad for value in node.results)
        for value in node.operands:
            mask |= bits.get(value) or reached.get(value, 0)
            if value in bits:
                name, scopes = value.node.source.name, _describe_scopes(node.scope)
                uses.append((name, value.dtype, op_name(node.op), scopes, is_tracked))
        if mask:
            reached.update((value, mask) for value in node.results if value.requires_grad)
    return uses, tuple(reached.get(value, 0) for value in graph.outputs)


def _dispatches_tokens(step: object) -> bool:
    is_moe = isinstance(step, Compute) and isinstance(step.node.op, Experts)
    return is_moe and bool(dispatch_axes(step.strategy))  # type: ignore[attr-defined]


def _describe_collectives(spmd: SpmdProgram) -> Iterator[object]:
    for step in spmd.steps:
        if isinstance(step, Compute):
            if _dispatches_tokens(step):
                yield step.strategy.choices, [x.value.requires_grad for x in step.operands]
        elif step.of_parameters:
            weights = [(x.value.node.source.name, x.layout) for x in step.results]
            yield weights, _describe_scopes(step.scopes)


def _find_block_savings(spmd: SpmdProgram) -> MemorySavings:
    policies = {block.name: policy for block, policy in spmd.policies.items() if block}
    recomputed = {name for name, policy in policies.items() if policy is BlockPolicy.RECOMPUTE}
    resharded = {name for name, policy in policies.items() if policy.reshards}
    return MemorySavings(frozenset(resharded | recomputed), frozenset(recomputed))

"""Sums a proposal up as a `Plan`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import NamedTuple

import torch

from shardwright.ir import ops
from shardwright.ir.experts import Experts
from shardwright.ir.graph import Graph, Node, Value
from shardwright.ir.head import HeadLoss
from shardwright.layout.dtensor import torch_placements
from shardwright.layout.placements import FactorShard, Layout
from shardwright.planner.cost.step import StepEstimate
from shardwright.planner.cost.time import parameter_behind
from shardwright.planner.solve.proposals import Proposal
from shardwright.planner.space.propagation import Cuts, Kind
from shardwright.planner.space.search_graph import SearchGraph
from shardwright.planner.spmd_program import BlockPolicy, Compute
from shardwright.plans.plan import Alternative, Collective, Imbalance, ModuleSplit, Plan, WholeOp
from shardwright.plans.text import AS_WRITTEN
from shardwright.rules import find_rule
from shardwright.rules.attention import RING
from shardwright.rules.experts import BY_EXPERT
from shardwright.rules.strategies import run_replicated


class SplitBy(Enum):
    """What one axis divides of a matmul. The values are what a plan prints."""

    NOTHING = "replicated"
    BATCH = "batch"
    TOKENS = "tokens"
    BATCH_AND_TOKENS = "batch and tokens"
    HEADS = "heads"
    RING = "tokens (ring)"
    QUERIES = "tokens (keys gathered)"
    VOCABULARY = "vocabulary"
    FEATURES = "features"
    ROWS = "rows (partial)"
    COLUMNS = "columns"
    DISPATCH = "experts (tokens dispatched)"
    EXPERTS = "experts (tokens gathered)"


_OF_DATA = {
    Kind.BATCH: SplitBy.BATCH,
    Kind.TOKENS: SplitBy.TOKENS,
    Kind.ROWS: SplitBy.BATCH_AND_TOKENS,
}


class AxisSplit(NamedTuple):
    by: SplitBy
    gathers_weights: bool = False

    def __str__(self) -> str:
        return self.by.value + ", weights gathered" * self.gathers_weights


def summarise(
    chosen: Proposal,
    search_graph: SearchGraph,
    cuts: Cuts,
    alternatives: tuple[Alternative, ...],
    decisions: dict[str, object],
) -> Plan:
    estimate, policies, request = chosen.estimate, chosen.policies, chosen.request
    spmd = estimate.spmd
    stored = {slot.value: slot.layout for slot in spmd.sources}
    splits = {
        step.node.representative: tuple(
            _split_of(step, axis, search_graph, cuts, stored, axis in request.local_axes)
            for axis in range(len(request.mesh))
        )
        for _, steps in _distinct_segments(estimate)
        for step in steps
        if search_graph.is_matmul(step.node) and not step.node.placements
    }
    compute_time, traffic = estimate.time(policies)
    layers: dict[object, list[BlockPolicy]] = defaultdict(list)
    for block in filter(None, (block for _, block in estimate.sequence)):
        # A layer that differs from its siblings is no block itself, but may hold several.
        around = re.match(r".*?\b\d+(?=\.\D*$)", block.name)
        layers[around[0] if around else block].append(policies.get(block, BlockPolicy.KEEP))
    blocks = Counter(max(found, key=list(BlockPolicy).index) for found in layers.values())
    parameters = (slot.value for slot in spmd.sources if slot.value.node.is_parameter)
    return Plan(
        mesh=dict(zip(request.axes, request.mesh, strict=True)),
        roles=dict(zip(request.axes, request.roles, strict=True)),
        cluster=request.cluster.name,
        inputs={spec.name: spec.shape for spec in request.inputs},
        precision=request.precision,
        optimizer=request.optimizer,
        accumulate=request.accumulates,
        batch_axes=tuple(
            name
            for axis, name in enumerate(request.axes)
            # A recipe that won has the roles that it was searched under.
            if _splits_batch(estimate.costs.request.roles[axis], [s[axis] for s in splits.values()])
        ),
        placements={name: torch_placements(dims) for name, dims in spmd.stored.items()},
        parameters={value.node.source.name: value.shape for value in parameters},
        modules=_modules(estimate, splits),
        collectives=tuple(
            Collective(
                kind, request.axes[axis], of, backward, one.calls, round(one.bytes), one.seconds
            )
            for (backward, axis, of, kind), one in sorted(traffic.items())
        ),
        whole_ops=(*_as_written(estimate, search_graph.graph), *_ops_without_rules(estimate)),
        blocks=blocks.total(),
        regathered_blocks=sum(n for policy, n in blocks.items() if policy.reshards),
        recomputed_blocks=blocks[BlockPolicy.RECOMPUTE],
        partly_recomputed_blocks=sum(n for policy, n in blocks.items() if policy.recomputes_cheap),
        compute_time=compute_time,
        memory=estimate.memory(policies),
        memory_budget=request.memory,
        largest_tensor=estimate.largest_tensor(),
        is_optimal=chosen.choices.is_optimal,
        alternatives=alternatives,
        decisions=decisions,
        outputs=request.outputs_wanted,
        batch="local" if request.has_local_batches else "global",
        imbalance=_imbalance(chosen),
    )


def _imbalance(chosen: Proposal) -> Imbalance | None:
    costs, strategies = chosen.estimate.costs, chosen.choices.strategies
    skews = [one.skew for one in map(costs.mixture, strategies, strategies.values()) if one]
    return Imbalance(max(skews), chosen.request.imbalance) if any(skews) else None


def _distinct_segments(estimate: StepEstimate) -> Iterator[tuple[int, list[Compute]]]:
    """How often each segment runs, and its steps that compute something."""
    for segment, count in Counter(segment for segment, _ in estimate.sequence).items():
        steps = (step for step in segment.steps if isinstance(step, Compute))
        yield count, [s for s in steps if s.results and not (s.node.view or s.node.reveals)]


def _seconds(estimate: StepEstimate, step: Compute) -> float:
    return sum(estimate.costs.compute(step.node, step.rule, step.strategy))


def _modules(
    estimate: StepEstimate, splits: Mapping[Node, tuple[AxisSplit, ...]]
) -> tuple[ModuleSplit, ...]:
    repeats: Counter[tuple[str, tuple[str, ...]]] = Counter()
    seconds: dict[tuple[str, tuple[str, ...]], float] = defaultdict(float)
    for count, steps in _distinct_segments(estimate):
        rows = {}
        for step in steps:
            node, name = step.node, _generic_name(step.node.representative)
            if node.placements:
                by_hand = ("by hand",) * len(step.strategy.choices)
                row = f"{name} {ops.op_name(node.op)}".strip(), by_hand
            elif node.representative in splits:
                row = name, tuple(map(str, splits[node.representative]))
            else:
                continue
            rows[row] = count
            seconds[row] += count * _seconds(estimate, step)
        repeats.update(rows)
    return tuple(ModuleSplit(row[0], n, row[1], seconds[row]) for row, n in repeats.items())


def _ops_without_rules(estimate: StepEstimate) -> tuple[WholeOp, ...]:
    request = estimate.costs.request
    if request.has_local_batches and request.pooled_call_count == 1:
        return ()
    calls: Counter[tuple[str, str]] = Counter()
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    for count, steps in _distinct_segments(estimate):
        for step in steps:
            if step.rule is None and not step.node.placements:
                row = ops.op_name(step.node.op), _generic_name(step.node.representative)
                calls[row] += count
                seconds[row] += count * _seconds(estimate, step)
    found = (WholeOp(*row, n, seconds[row]) for row, n in calls.items())
    return tuple(sorted(found, key=lambda one: -one.seconds))


def _as_written(estimate: StepEstimate, graph: Graph) -> list[WholeOp]:
    """Each is priced at what its own ops take unsplit, as far as they could be captured."""
    if not graph.as_written:
        return []
    mesh, seconds = estimate.costs.request.mesh, dict.fromkeys(graph.as_written, 0.0)
    for node in graph.nodes:
        if (
            node.module in seconds
            and node.results
            and not (node.view or isinstance(node.op, ops.Source))
        ):
            rule = find_rule(node)
            seconds[node.module] += sum(
                estimate.costs.compute(node, rule, run_replicated(node, mesh))
            )
    rows: dict[tuple[str, str], list[float]] = defaultdict(list)
    for name, cause in graph.as_written.items():
        rows[f"{AS_WRITTEN}{cause}", re.sub(r"\b\d+\b", "*", name)].append(seconds[name])
    return [WholeOp(*row, len(each), sum(each)) for row, each in rows.items()]


def _splits_batch(role: str, matmuls: list[AxisSplit]) -> bool:
    by_batch = sum(one.by in (SplitBy.BATCH, SplitBy.BATCH_AND_TOKENS) for one in matmuls)
    return role in ("data", "fsdp", "expert") or 2 * by_batch > len(matmuls)


def _generic_name(node: Node) -> str:
    block = node.block
    if block is None:
        return node.module
    return re.sub(r"\d+$", "*", block.name) + node.module.removeprefix(block.name)


def _split_of(
    step: Compute,
    axis: int,
    search_graph: SearchGraph,
    cuts: Cuts,
    stored: Mapping[Value, Layout],
    is_local: bool,
) -> AxisSplit:
    node, rule, choice = step.node, step.rule, step.strategy.choices[axis]
    assert rule is not None
    matrices = (
        parameter_behind(v)
        for v in node.operands
        if v.node in search_graph.weights and len(v.shape) > 1
    )
    sharded = any(p is not None and isinstance(stored[p][axis], FactorShard) for p in matrices)
    if not isinstance(choice, tuple):
        return AxisSplit(SplitBy.BATCH if is_local else SplitBy.NOTHING, sharded)
    factor, kind = choice[0].factor, cuts.kind(node.representative, choice[0])
    if isinstance(node.op, ops.Attention) and factor != "b":
        by_tokens = SplitBy.RING if choice == RING else SplitBy.QUERIES
        return AxisSplit(SplitBy.HEADS if factor == "h" else by_tokens)
    if isinstance(node.op, Experts) and (BY_EXPERT in choice or kind is Kind.FEATURES):
        by_expert = SplitBy.DISPATCH if len(choice) > 1 else SplitBy.EXPERTS
        return AxisSplit(by_expert if BY_EXPERT in choice else SplitBy.FEATURES)
    if kind is not Kind.FEATURES:
        return AxisSplit(_OF_DATA[kind], sharded)
    if isinstance(node.op, HeadLoss):
        return AxisSplit(SplitBy.VOCABULARY)
    is_partial = factor not in rule.tensors[-1]
    if node.op is torch.ops.aten.embedding.default:
        return AxisSplit(SplitBy.VOCABULARY if is_partial else SplitBy.FEATURES)
    return AxisSplit(SplitBy.ROWS if is_partial else SplitBy.COLUMNS)

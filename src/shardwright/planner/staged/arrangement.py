"""Chooses cuts, schedule and recomputation for a body whose strategies are chosen."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

import torch

from shardwright.layout.sizes import typical
from shardwright.planner.cost.links import Link, links, op_seconds
from shardwright.planner.cost.op_costs import CostModel
from shardwright.planner.request import Request
from shardwright.planner.space.choices import Choices
from shardwright.planner.spmd_program import BlockPolicy, SpmdProgram, build_spmd_program
from shardwright.planner.staged.batch_analysis import (
    Unstageable,
)
from shardwright.planner.staged.batch_split import BatchSplit
from shardwright.planner.staged.estimate import Ends, Passes, StagedEstimate, Stages, Weights
from shardwright.planner.staged.result import Body, pipeline_axis
from shardwright.planner.staged.schedules import Order
from shardwright.planner.staged.units import Placed, cut_evenly, units_of

# The share of blocks to recompute, and whether the others recompute their cheap ops.
_SHARES = [(0.0, False), *((eighths / 8, True) for eighths in range(9))]
_SIMPLER = 0.998  # a later option must beat this share of the time


def arrange(request: Request, body: Body, choices: Choices, costs: CostModel) -> StagedEstimate:
    """The quickest cuts, schedule and recomputation that fit, or else the smallest."""
    inner, axis, split = costs.request, pipeline_axis(request), body.split
    spmd = build_spmd_program(body.search_graph, choices, inner, condensed=not request.stages)
    units = units_of(spmd, body.search_graph, costs)
    link = Link(1, 1, 1, 0) if axis is None else links(request.cluster, request.mesh)[axis]
    common = inner, units, link, _ends(split, spmd, costs, link), split.count
    moves = any(placed.unit.weight_traffic for placed in units)
    shares = {"none": _SHARES[:1], "full": _SHARES[-1:]}.get(request.recompute, _SHARES)
    minimum = request.minimum_savings
    shares = [share for share in shares if share[0] >= minimum.recomputed_share] or shares[-1:]
    fitting, smallest = [], []
    cuts = _stages(request, units, link)
    for (stages, order), passes, weights in product(
        ((one, order) for one in cuts for order in _orders(one, link.ranks)),
        _passes(split),
        list(Weights)[minimum.zero_stage - 1 :] if moves else [Weights.ONCE],
    ):
        if order.defers_weights and (passes is Passes.NONE or weights is not Weights.ONCE):
            continue
        options = [StagedEstimate(*common, stages, passes, weights, order, *s) for s in shares]
        if options[-1].peak(is_rough=True) > request.most_estimated:
            smallest.append(options[-1])
        else:
            fitting.append(
                next(o for o in options if o.peak(is_rough=True) <= request.most_estimated)
            )
    if not fitting:
        return min(smallest, key=lambda one: one.peak(is_rough=True))
    best = min(fitting, key=lambda one: one.least_seconds)
    for one in fitting:
        if one.least_seconds < best.seconds * _SIMPLER > one.seconds:
            best = one
    return best


def _passes(split: BatchSplit) -> list[Passes]:
    if not split.body.trains():
        return [Passes.NONE]
    # Gradients in float16 need the loss's scale, which only backward knows.
    values = (value for node in split.body.nodes for value in node.results)
    if split.loss and all(value.dtype != torch.float16 for value in values):
        return [Passes.IN_CALL]
    return [Passes.KEPT, Passes.TWICE]


def _ends(split: BatchSplit, spmd: SpmdProgram, costs: CostModel, link: Link) -> Ends:
    """Every stage gets what the microbatches made, and holds it twice while it joins them."""
    crossing = sum(
        costs.local_bytes(slot.value, slot.layout) * (split.count if part.split else 1)
        for part, slot in zip(split.crossings, spmd.outputs, strict=True)
    )
    held = [slot for slot in spmd.sources if not slot.value.node.is_parameter]
    fed = sum(costs.local_bytes(slot.value, slot.layout) for slot in held) * split.count
    seconds, made = (link.latency + crossing / link.direct_bandwidth) * (link.ranks > 1), 0.0
    for node in (node for node in (*split.head, *split.tail) if not node.view):
        size = sum(prod(map(typical, v.shape)) * v.dtype.itemsize for v in node.results)
        seconds += 3 * op_seconds(costs.cluster, node.flops, 2 * size, 4)
        made += size
    return Ends(seconds, 2 * crossing + fed + made)


def _stages(request: Request, units: Sequence[Placed], link: Link) -> Iterator[Stages]:
    if request.stages:
        yield _as_stored(request, units)
        return
    ranks = link.ranks
    timings = [placed.unit.timing(BlockPolicy.KEEP) for placed in units]
    seconds = [
        t.forward + t.backward + sum(s.seconds for s in (*t.in_forward, *t.in_backward))
        for t in timings
    ]
    hidden = 1 - 0.9 * request.cluster.overlap
    penalties = [hidden * placed.unit.arriving_bytes / link.direct_bandwidth for placed in units]
    there, back = [*range(ranks)], [*reversed(range(ranks))]
    placements = [("1F1B", there[: len(units)])]
    if ranks > 1:
        placements += [
            ("V", there + back),
            *(("interleaved 1F1B", there * n) for n in (2, 4, 8)),
        ]
    for name, owners in placements:
        if len(owners) <= len(units):
            yield Stages(name, tuple(cut_evenly(seconds, penalties, len(owners))), tuple(owners))


def _orders(stages: Stages, ranks: int) -> list[Order]:
    """The simplest first."""
    rounds = len(stages.ranks) // ranks
    if ranks == 1:
        return [Order()]
    if rounds > 1 and stages.ranks == tuple(range(ranks)) * rounds:
        return [Order(in_groups=True), Order(1.0, True, True), Order(2.0, True)]
    return [Order(), Order(1.5), Order(1.25, True), Order(2.0, True)]


def _as_stored(request: Request, units: Sequence[Placed]) -> Stages:
    """Each unit runs where its weights lie. One without any stays with the unit before it."""
    starts = [0]
    ranks: list[int] = []
    for index, placed in enumerate(units):
        names = (slot.value.node.source.name for slot, _ in placed.unit.weights)
        owners = {request.stages[name][1] for name in names if name in request.stages}
        if len(owners) > 1:
            raise Unstageable("It uses weights of several stages together.")
        if owners and owners != set(ranks[-1:]):
            starts += [index] * bool(ranks)
            ranks += owners
    ranks = ranks or [0]
    name = "1F1B" if ranks == sorted(ranks) else "V" if ranks == ranks[::-1] else "interleaved 1F1B"
    return Stages(name, tuple(starts), tuple(ranks))

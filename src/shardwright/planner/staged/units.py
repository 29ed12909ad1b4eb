"""The runs of steps that a pipeline can be cut between, and what each costs for a microbatch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from shardwright.ir.graph import Scope
from shardwright.ir.ops import Source
from shardwright.planner.cost.memory import measure_segment, stored_bytes
from shardwright.planner.cost.op_costs import CostModel
from shardwright.planner.cost.overlapped_products import find_overlaps, price_overlap
from shardwright.planner.cost.segments import Segment, checkpoint_around, occurrences
from shardwright.planner.cost.time import Sent, parameter_behind, sent_by, time_segment
from shardwright.planner.space.search_graph import SearchGraph
from shardwright.planner.spmd_program import (
    Compute,
    Redistribute,
    Slot,
    SpmdProgram,
    Step,
)
from shardwright.rules.strategies import holding


def is_bucket(step: Step) -> bool:
    return isinstance(step, Redistribute) and step.of_parameters


def is_repeatable(step: Step, search_graph: SearchGraph) -> bool:
    """Whether each stage that needs its results takes it itself: weights, masks and positions."""
    made = (slot.value.node in search_graph.followers for slot in step.results)
    return is_bucket(step) or (bool(step.results) and all(made))


def has_late_gradient(step: Step) -> bool:
    """Whether the gradient of its weight can be made apart from the rest of its backward."""
    if not isinstance(step, Compute) or step.node.op is not torch.ops.aten.linear.default:
        return False
    weight = step.operands[1].value
    return weight.node.is_parameter and weight.requires_grad and len(weight.shape) == 2


class WeightBytes(NamedTuple):
    """Of some parameters, on the fullest rank."""

    stored: float = 0.0
    trained: float = 0.0  # of those stored
    copied: float = 0.0  # as they are used, where that is not as they are stored
    used_elements: float = 0.0  # of the trained ones, as are the next
    stored_elements: float = 0.0
    optimizer: float = 0.0  # seconds


@dataclass(eq=False)
class Unit:
    """A repeated block, or outside those the steps from one weight's use to the next one's."""

    steps: list[Step]
    weights: list[tuple[Slot, Slot]]  # as stored, and as used
    search_graph: SearchGraph
    costs: CostModel

    def __post_init__(self) -> None:
        segment, known = Segment(self.steps), (self.search_graph, self.costs)
        self.timing = cache(lambda policy: time_segment(segment, policy, *known))
        self.footprint = cache(lambda policy: measure_segment(segment, policy, *known, []))

    @cached_property
    def _late(self) -> list[Compute]:
        """A product that hides a collective makes its weight's gradient at once."""
        found = find_overlaps(self.steps, self.costs.mesh, False)
        hiding = {step for one in found if price_overlap(one, self.costs) for step in one.products}
        steps = (s for s in self.steps if isinstance(s, Compute) and has_late_gradient(s))
        return [step for step in steps if step not in hiding]

    @cached_property
    def late_seconds(self) -> float:
        late = (s for s in self._late if not checkpoint_around(s))
        return sum(self.costs.compute(s.node, s.rule, s.strategy)[0] for s in late)

    @cached_property
    def late_elements(self) -> float:
        late = {step.operands[1] for step in self._late}
        return sum(self.costs.local_bytes(s.value, s.layout) / s.value.dtype.itemsize for s in late)

    @cached_property
    def late_bytes(self) -> float:
        """The inputs, and the gradients of the results, that wait for those of the weights."""
        late = (s for s in self._late if not checkpoint_around(s))
        held = {slot for step in late for slot in (step.operands[0], *step.results)}
        return sum(self.costs.local_bytes(slot.value, slot.layout) for slot in held)

    @cached_property
    def arriving_bytes(self) -> float:
        made = {slot for step in self.steps for slot in step.results}
        read = {slot for step in self.steps for slot in step.operands} - made
        followers = self.search_graph.followers
        return sum(
            self.costs.local_bytes(slot.value, slot.layout)
            for slot in read
            if not (slot.value.node in followers or isinstance(slot.value.node.op, Source))
        )

    @cached_property
    def weight_traffic(self) -> list[Sent]:
        if not self.weights:
            return []
        stored, used = map(list, zip(*self.weights, strict=True))
        bucket = Redistribute(stored, used, (), self.steps[0].node, True)
        return list(sent_by(bucket, self.search_graph, self.costs))

    @cached_property
    def weight_bytes(self) -> WeightBytes:
        costs, total = self.costs, np.zeros(len(WeightBytes._fields))
        for stored, used in self.weights:
            value, source = stored.value, stored.value.node.source
            own, size = stored_bytes(stored, costs), costs.local_bytes(value, used.layout)
            trains = value in self.search_graph.differentiated
            is_copied = size != own or value.dtype != source.stored_dtype
            elements = size / value.dtype.itemsize, own / source.stored_itemsize
            stepping = costs.node(value.node, None, holding(stored.layout, value.node))
            total += own, own * trains, size * is_copied, *(n * trains for n in elements), stepping
        return WeightBytes(*total.tolist())


class Placed(NamedTuple):
    """A unit where it runs. Like blocks of a condensed program share theirs."""

    unit: Unit
    block: Scope | None


def units_of(spmd: SpmdProgram, search_graph: SearchGraph, costs: CostModel) -> list[Placed]:
    stored = {
        u: s
        for b in filter(is_bucket, spmd.steps)
        for s, u in zip(b.operands, b.results, strict=True)
    }

    @cache
    def inside(segment: Segment, is_block: bool) -> list[Unit]:
        steps = [step for step in segment.steps if not is_repeatable(step, search_graph)]
        starts = [] if is_block else [i for i, step in enumerate(steps) if _reads_a_matrix(step)]
        starts = sorted({_with_its_casts(steps, start) for start in starts})
        runs = (steps[a:b] for a, b in pairwise([0, *starts[1:], len(steps)]))
        found = []
        for run in filter(None, runs):
            used = dict.fromkeys(slot for step in run for slot in step.operands if slot in stored)
            found.append(Unit(run, [(stored[slot], slot) for slot in used], search_graph, costs))
        return found

    return [
        Placed(unit, block)
        for segment, block in occurrences(spmd)
        for unit in inside(segment, block is not None)
    ]


def _reads_a_matrix(step: Step) -> bool:
    return any(s.value.node.is_parameter and len(s.value.shape) > 1 for s in step.operands)


def _with_its_casts(steps: Sequence[Step], start: int) -> int:
    """A bias that is cast ahead of its weight belongs with that weight."""
    while start and all(parameter_behind(slot.value) for slot in steps[start - 1].operands):
        start -= 1
    return start


def cut_evenly(seconds: Sequence[float], penalties: Sequence[float], parts: int) -> list[int]:
    """Where each part starts, so that the sum of the squares of their times is least.

    A part that starts at a unit takes that unit's penalty too.
    """
    ends = np.concatenate([[0], np.cumsum(seconds)])
    spans = ends[None] - ends[:, None] + np.array([*penalties, 0])[:, None]
    squares = np.where(np.triu(np.ones(spans.shape, bool), 1), spans**2, np.inf)
    best, starts = squares[0], []
    for _ in range(parts - 1):
        options = best[:, None] + squares
        starts.append(options.argmin(0))
        best = options.min(0)
    found = [len(seconds)]
    for start in reversed(starts):
        found.append(int(start[found[-1]]))
    return [0, *found[:0:-1]]

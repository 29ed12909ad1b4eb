"""The time and traffic of one segment."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwright.ir.graph import Value
from shardwright.layout.placements import largest_piece, of_data, of_gradient, unreduced_axes
from shardwright.layout.redistribute import Move, route
from shardwright.planner.cost.cheap_ops import find_remade
from shardwright.planner.cost.experts import DISPATCH
from shardwright.planner.cost.links import Message
from shardwright.planner.cost.op_costs import CostModel
from shardwright.planner.cost.overlap import with_overlap
from shardwright.planner.cost.overlapped_products import find_overlaps, price_overlap
from shardwright.planner.cost.segments import Segment, repeated_steps
from shardwright.planner.space.search_graph import SearchGraph
from shardwright.planner.spmd_program import BlockPolicy, Compute, Redistribute, Step


class Channel(NamedTuple):
    """What a plan groups collectives by."""

    backward: bool
    axis: int
    of: str
    kind: str


class Sent(NamedTuple):
    channel: Channel
    bytes: float
    seconds: float
    hideable: bool = False  # a bucket's collectives run beside neighbouring blocks
    is_first: bool = True  # of a gather that backward repeats, the others do not

    def again(self) -> "Sent":
        return self._replace(hideable=self.hideable and self.is_first)


@dataclass
class Timing:
    """The seconds of one segment's compute, and its collectives."""

    forward: float = 0.0  # compute
    backward: float = 0.0  # compute, with any recomputation
    in_forward: list[Sent] = field(default_factory=list)
    in_backward: list[Sent] = field(default_factory=list)


def parameter_behind(value: Value) -> Value | None:
    while len(value.node.operands) == 1:
        value = value.node.operands[0]
    return value if value.node.is_parameter else None


def time_segment(
    segment: Segment, policy: BlockPolicy, search_graph: SearchGraph, costs: CostModel
) -> Timing:
    timing, again = Timing(), repeated_steps(segment.steps, policy is BlockPolicy.RECOMPUTE)
    if policy.recomputes_cheap:
        again |= find_remade(segment.steps, costs.mesh).steps
    beside = with_overlap(segment.steps)[1]
    hidden = {
        one.move: price
        for one in find_overlaps(segment.steps, costs.mesh, policy is BlockPolicy.RECOMPUTE)
        if (price := price_overlap(one, costs))
    }
    for step in segment.steps:
        repeats = step in again
        if isinstance(step, Compute):
            forward, backward = costs.compute(step.node, step.rule, step.strategy)
            timing.forward += forward
            timing.backward += backward + forward * repeats
            messages = costs.messages(step.node, step.rule, step.strategy)
            if step in beside:
                messages = _behind(beside[step], messages, costs)
            sent = [
                Sent(Channel(m.in_backward, m.axis, "activations", m.name), m.bytes, m.seconds)
                for m in messages
            ]
        else:
            sent = list(sent_by(step, search_graph, costs))
            if step in hidden:
                waits = hidden[step].waits
                sent = [one._replace(seconds=waits[one.channel.backward]) for one in sent]
            repeats |= step.of_parameters and policy.reshards
        timing.in_forward += [one for one in sent if not one.channel.backward]
        timing.in_backward += [
            one if one.channel.backward else one.again()
            for one in sent
            if one.channel.backward or repeats
        ]
    return timing


def _behind(steps: list[Step], messages: Iterable[Message], costs: CostModel) -> Iterator[Message]:
    """A mixture's messages, if these steps run during its first hop."""
    times = [costs.compute(s.node, s.rule, s.strategy) for s in steps if isinstance(s, Compute)]
    spare = list(map(sum, zip(*times, strict=True)))
    for one in messages:
        if one.name == DISPATCH:
            hidden = costs.cluster.overlap * min(spare[one.in_backward], one.seconds)
            one, spare[one.in_backward] = one._replace(seconds=one.seconds - hidden), 0
        yield one


def sent_by(step: Redistribute, search_graph: SearchGraph, costs: CostModel) -> Iterator[Sent]:
    batches: dict[tuple[bool, int, Move, int, int], float] = defaultdict(
        float
    )  # as `AsyncRedistribute` forms them
    for source, result in zip(step.operands, step.results, strict=True):
        value = source.value
        directions = [(False, of_data(source.layout), of_data(result.layout), value.dtype.itemsize)]
        if value in search_graph.differentiated and (
            step.of_parameters or search_graph.passes_gradient(step.node)
        ):
            directions.append(
                (
                    True,
                    of_gradient(result.layout),
                    of_gradient(source.layout),
                    costs.gradient_size(value),
                )
            )
        for backward, start, end, size in directions:
            steps = [s for s in route(start, end, value.shape, costs.mesh) if s.move.communicates]
            for number, one in enumerate(steps):
                batches[backward, number, one.move, one.axis, size] += one.elements * size
            if backward and step.of_parameters and costs.synchronizes(value):
                piece = largest_piece(source.layout, value.shape, costs.mesh) * size
                axes = unreduced_axes(source.layout, result.layout, costs.mesh)
                for number, axis in enumerate(axes, len(steps)):
                    batches[backward, number, Move.ALL_GATHER, axis, size] += piece
    of = "weights" if parameter_behind(step.operands[0].value) else "activations"
    for (backward, number, move, axis, _), total in batches.items():
        sent, seconds = (
            costs.links[axis].bytes_sent(move, total),
            costs.step_seconds(move, axis, total),
        )
        yield Sent(
            Channel(backward, axis, of, move.value),
            sent,
            seconds,
            step.of_parameters,
            not number,
        )

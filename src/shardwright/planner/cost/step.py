"""A whole step's time and peak memory, for given choices of what each block keeps."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TypeVar

from shardwright.planner.cost.memory import Footprint, measure_segment, stored_bytes
from shardwright.planner.cost.op_costs import CostModel
from shardwright.planner.cost.segments import Segment, occurrences
from shardwright.planner.cost.time import Channel, Sent, Timing, time_segment
from shardwright.planner.space.search_graph import SearchGraph
from shardwright.planner.spmd_program import BlockPolicies, BlockPolicy, SpmdProgram
from shardwright.rules.strategies import holding

T = TypeVar("T")


@dataclass
class Traffic:
    """The collectives of one channel in a step."""

    calls: int = 0
    bytes: float = 0.0
    seconds: float = 0.0  # that compute waits for it


class StepEstimate:
    """Adds up the segments of a program, under any choice of block policies."""

    def __init__(self, spmd: SpmdProgram, search_graph: SearchGraph, costs: CostModel) -> None:
        self.spmd, self.costs = spmd, costs
        self.sequence = occurrences(spmd)
        self._timing = cache(
            lambda segment, policy: time_segment(segment, policy, search_graph, costs)
        )
        self._footprint = cache(
            lambda segment, policy: measure_segment(
                segment, policy, search_graph, costs, spmd.outputs
            )
        )
        parameters = [slot for slot in spmd.sources if slot.value.node.is_parameter]
        self._weights = sum(stored_bytes(slot, costs) for slot in parameters)
        self._trained = sum(
            stored_bytes(s, costs) for s in parameters if s.value in search_graph.differentiated
        )
        self._optimizer_time = sum(
            costs.node(s.value.node, None, holding(s.layout, s.value.node)) for s in parameters
        )
        held = [slot for slot in spmd.sources if not slot.value.node.is_parameter]
        self._held = sum(costs.local_bytes(slot.value, slot.layout) for slot in held)
        self._outputs = sum(costs.local_bytes(slot.value, slot.layout) for slot in spmd.outputs)

    def footprint(self, segment: Segment, policy: BlockPolicy) -> Footprint:
        return self._footprint(segment, policy)

    def _each(
        self, measure: Callable[[Segment, BlockPolicy], T], policies: BlockPolicies
    ) -> list[T]:
        return [measure(s, policies.get(block, BlockPolicy.KEEP)) for s, block in self.sequence]

    def time(self, policies: BlockPolicies) -> tuple[float, dict[Channel, Traffic]]:
        """The seconds of compute, and the collectives."""
        timings: list[Timing] = self._each(self._timing, policies)
        traffic: dict[Channel, Traffic] = defaultdict(Traffic)

        def send(messages: list[Sent], beside: float) -> None:
            hideable = sum(one.seconds for one in messages if one.hideable)
            hidden = self.costs.cluster.overlap * min(beside / hideable, 1.0) if hideable else 0.0
            for channel, size, seconds, hides, _ in messages:
                total = traffic[channel]
                total.calls, total.bytes = total.calls + 1, total.bytes + size
                total.seconds += seconds * (1 - hidden * hides)

        for before, timing in zip([Timing(), *timings], timings, strict=False):
            send(timing.in_forward, before.forward)
            send(timing.in_backward, before.backward)
        return self._optimizer_time + sum(t.forward + t.backward for t in timings), traffic

    def seconds(self, policies: BlockPolicies) -> float:
        compute, traffic = self.time(policies)
        return compute + sum(one.seconds for one in traffic.values())

    def memory(
        self, policies: BlockPolicies, growth: float = 1.0, accumulates: bool = False
    ) -> dict[str, int]:
        """What is held at the fullest moment, if activations are `growth` times as large.

        Gradients appear as backward frees activations, unless an earlier backward has left them.
        """
        call_count = self.costs.request.pooled_call_count
        earlier = self._trained * (accumulates or self.costs.request.accumulates or call_count > 1)
        prints: list[Footprint] = self._each(self._footprint, policies)
        activations = sum(one.activations for one in prints)
        weights, gradients, reducing = sum(one.weights for one in prints), earlier, 0.0
        other_calls = (call_count - 1) * (growth * (activations + self._outputs) + self._held)
        other_weights, lingering = (call_count - 1) * weights, 0.0
        moments = [(self._trained, 0.0, 0.0, 0.0)]  # the optimizer's step
        for index in reversed(range(len(prints))):
            own, before = prints[index], prints[max(index - 1, 0)]
            activations, weights = activations - own.activations, weights - own.weights
            coming = (
                before.gathered
                if index and self.sequence[index - 1].block and not before.weights
                else 0.0
            )
            working = growth * own.peak + reducing + lingering
            moments.append((gradients, weights + coming, growth * activations, working))
            lingering, reducing = lingering + own.lingering, own.reducing
            made = sum(own.gradients.values())
            gradients = earlier + made if earlier else min(gradients + made, self._trained)
        gradients, weights, activations, working = max(moments, key=sum)
        parts = {
            "weights": self._weights,
            "optimizer": self._trained * self.costs.request.optimizer_states,
            "gradients": gradients,
            "copies of weights": weights + other_weights,
            "activations": activations + self._held + growth * self._outputs + other_calls,
            "working": working,
        }
        return {name: round(max(size, 0)) for name, size in parts.items()}

    def peak(self, policies: BlockPolicies, growth: float = 1.0, accumulates: bool = False) -> int:
        return sum(self.memory(policies, growth, accumulates).values())

    def largest_tensor(self) -> int:
        return round(max((one.largest for one in self._each(self._footprint, {})), default=0))

"""The time and memory of a step in microbatches and stages."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from shardwright.planner.cost.links import Link
from shardwright.planner.cost.step import Traffic
from shardwright.planner.cost.time import Channel, Sent
from shardwright.planner.request import Request
from shardwright.planner.spmd_program import BlockPolicy
from shardwright.planner.staged import schedules
from shardwright.planner.staged.schedules import BACKWARD, FORWARD, WEIGHTS, Action, Chunk, Order
from shardwright.planner.staged.units import Placed, WeightBytes

_SIMULATED = 4  # periods; any more only repeat the steady state
_OPS_OF_AN_ACTION = 20


class Passes(Enum):
    """When backward runs. The values are what a plan prints."""

    NONE = "There is no backward."
    IN_CALL = "Each microbatch's backward runs inside the call."
    KEPT = "All forwards run in the call, and keep their activations for backward."
    TWICE = "All forwards run in the call, and again in backward."


class Weights(Enum):
    """As ZeRO's stages 1, 2 and 3."""

    ONCE = "Weights are gathered, and their gradients reduced, once a step."
    GATHERED_ONCE = "Weights are gathered once a step, and gradients reduced for each microbatch."
    EACH = "Weights are gathered, and their gradients reduced, for each microbatch."


class Stages(NamedTuple):
    """Which units form each chunk, and where that runs."""

    name: str
    starts: tuple[int, ...]
    ranks: tuple[int, ...]


class Ends(NamedTuple):
    """What every rank spends outside the body."""

    seconds: float
    bytes: float


@dataclass(frozen=True, eq=False)
class StagedEstimate:
    """One choice of everything but the body's strategies."""

    request: Request  # of one stage
    units: Sequence[Placed]
    link: Link  # between stages
    ends: Ends
    count: int
    stages: Stages
    passes: Passes
    weights: Weights
    order: Order
    recomputed: float  # the share of each rank's blocks
    recomputes_cheap: bool = False  # in the others

    @cached_property
    def members(self) -> list[range]:
        return [range(a, b) for a, b in pairwise([*self.stages.starts, len(self.units)])]

    @cached_property
    def policies(self) -> list[BlockPolicy]:
        """For each unit. A rank's earliest blocks are held the longest, and so give way first."""
        usual = BlockPolicy.partly(self.weights is Weights.EACH, self.recomputes_cheap)
        found = [usual if block else BlockPolicy.KEEP for _, block in self.units]
        for own in self._by_rank:
            blocks = [i for i in own if self.units[i].block]
            for i in blocks[: round(self.recomputed * len(blocks))]:
                found[i] = BlockPolicy.RECOMPUTE
        return found

    @cached_property
    def _by_rank(self) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in range(self.link.ranks)]
        for rank, members in zip(self.stages.ranks, self.members, strict=True):
            found[rank] += members
        return found

    def _messages(self, index: int) -> Iterator[tuple[bool, Sent]]:
        """Those of one unit and microbatch, each with whether it is sent during backward."""
        unit, policy = self.units[index].unit, self.policies[index]
        timing, overlap = unit.timing(policy), self.request.cluster.overlap
        yield from ((False, one) for one in timing.in_forward)
        yield from ((True, one) for one in timing.in_backward)
        for one in unit.weight_traffic if self.weights is not Weights.ONCE else ():
            gathers = not one.channel.backward
            if gathers and self.weights is Weights.GATHERED_ONCE:
                continue
            for backward in (
                (False, True) if gathers and not policy.keeps_weights else [not gathers]
            ):
                beside = timing.backward / 2 if backward else timing.forward
                hidden = (
                    overlap
                    * min(beside, one.seconds)
                    * (one.again() if gathers and backward else one).hideable
                )
                yield backward, one._replace(seconds=one.seconds - hidden)

    @cached_property
    def _unit_times(self) -> list[tuple[float, float, float]]:
        """Forward and backward with their waits, and the part of backward that can be late."""
        keys = [(placed.unit, p) for placed, p in zip(self.units, self.policies, strict=True)]
        known = {
            key: self._times(index) for key, index in {k: i for i, k in enumerate(keys)}.items()
        }
        return [known[key] for key in keys]

    def _times(self, index: int) -> tuple[float, float, float]:
        unit, policy, waits = self.units[index].unit, self.policies[index], [0.0, 0.0]
        for backward, one in self._messages(index):
            waits[backward] += one.seconds
        timing, sizes, is_once = (
            unit.timing(policy),
            unit.weight_bytes,
            self.weights is Weights.ONCE,
        )
        late = unit.late_seconds * (is_once and policy is not BlockPolicy.RECOMPUTE)
        # Products in 32 bits add straight to the sum of the gradients. Others pass through memory.
        per_element = 2 if is_once and unit.late_seconds and self._is_single else 10
        added = per_element * (sizes.used_elements if is_once else sizes.stored_elements)
        adding = added / self.request.cluster.memory_bandwidth * (self.count > 1)
        return timing.forward + waits[0], timing.backward + adding + waits[1], late

    @cached_property
    def _is_single(self) -> bool:
        weights = (stored for placed in self.units for stored, _ in placed.unit.weights)
        return all(slot.value.dtype.itemsize >= 4 for slot in weights)

    @cached_property
    def chunks(self) -> list[Chunk]:
        found, ranks = [], self.stages.ranks
        overhead = _OPS_OF_AN_ACTION * self.request.cluster.op_latency
        for number, members in enumerate(self.members):
            forward, backward, late = map(
                sum, zip(*(self._unit_times[i] for i in members), strict=True)
            )
            kept = sum(self.units[i].unit.footprint(self.policies[i]).activations for i in members)
            size = self._arriving(number)
            deferred = sum(self.units[i].unit.late_bytes for i in members if self._unit_times[i][2])
            kept = max(kept + size, deferred)
            delay = self.link.latency + size / self._bandwidth if size else 0.0
            # What cannot hide is taken from the receiver's time.
            waiting = overhead + delay * (1 - self.request.cluster.overlap)
            times = forward + waiting, backward - late + waiting, late
            found.append(Chunk(ranks[number], *times, delay, kept, kept - deferred))
        return found

    @property
    def _bandwidth(self) -> float:
        cluster = self.request.cluster
        is_inside = (
            self.link.latency == cluster.node_latency
            and self.link.bandwidth == cluster.node_bandwidth
        )
        return cluster.node_bandwidth if is_inside else cluster.network_bandwidth

    def _arriving(self, chunk: int) -> float:
        ranks = self.stages.ranks
        moves = chunk and ranks[chunk] != ranks[chunk - 1]
        return self.units[self.stages.starts[chunk]].unit.arriving_bytes if moves else 0.0

    def phases(self, count: int) -> list[list[list[Action]]]:
        """The schedule of the call, and that of backward if it has one of its own."""
        passes = {
            Passes.NONE: [FORWARD],
            Passes.IN_CALL: [FORWARD + BACKWARD],
            Passes.KEPT: [FORWARD, BACKWARD],
            Passes.TWICE: [FORWARD, FORWARD + BACKWARD],
        }[self.passes]
        return [
            schedules.simulate(self.chunks, self.link.ranks, count, self.order, p) for p in passes
        ]

    @cached_property
    def _work(self) -> list[float]:
        """Each rank's seconds for one microbatch, in all phases."""
        forwards = [0.0] * self.link.ranks
        for one in self.chunks:
            forwards[one.rank] += one.forward
        if self.passes is Passes.NONE:
            return forwards
        both = schedules.busy(self.chunks, self.link.ranks)
        return [a + b * (self.passes is Passes.TWICE) for a, b in zip(both, forwards, strict=True)]

    def _once_a_step(self, rank: int) -> Iterator[Sent]:
        """Only the rank's first chunk waits for its weights, and for their gradients' sum."""
        chunks = [m for m, r in zip(self.members, self.stages.ranks, strict=True) if r == rank]
        for members in chunks if self.weights is not Weights.EACH else ():
            exposed = 1 - self.request.cluster.overlap * (members is not chunks[0])
            for one in (one for i in members for one in self.units[i].unit.weight_traffic):
                if self.weights is Weights.ONCE or not one.channel.backward:
                    times = 1 + (self.passes is Passes.TWICE and not one.channel.backward)
                    yield from [one._replace(seconds=one.seconds * exposed)] * times

    @cached_property
    def _sizes(self) -> list[WeightBytes]:
        sizes = ([self.units[i].unit.weight_bytes for i in own] for own in self._by_rank)
        return [WeightBytes(*map(sum, zip(*own, strict=True))) for own in sizes]

    @cached_property
    def _around(self) -> float:
        """The seconds before and after the schedule."""
        each = (
            sum(one.seconds for one in self._once_a_step(rank)) + sizes.optimizer
            for rank, sizes in enumerate(self._sizes)
        )
        return max(each) + self.ends.seconds

    @property
    def least_seconds(self) -> float:
        """Without a bubble."""
        return self.count * max(self._work) + self._around

    @cached_property
    def _period(self) -> int:
        """Microbatches after which the schedule has about repeated itself."""
        ranks = self.link.ranks
        return (
            ranks if self.order.in_groups else max(schedules.limits(self.chunks, ranks, self.order))
        )

    @cached_property
    def _simulated(self) -> tuple[int, list[list[list[Action]]]]:
        count = min(self.count, _SIMULATED * self._period + self.count % self._period)
        return count, self.phases(count)

    @cached_property
    def seconds(self) -> float:
        count, phases = self._simulated
        each, period = max(self._work), self._period
        if count < self.count and self.passes is Passes.IN_CALL:
            first = phases[0][self.chunks[0].rank]
            ends = [one.end for one in first if one[:2] == (BACKWARD, 0)]
            each = max(each, (ends[2 * period] - ends[period]) / period)
        return sum(map(schedules.duration, phases)) + (self.count - count) * each + self._around

    def _in_flight(self, rank: int, is_rough: bool) -> float:
        chunks = self.chunks
        if self.passes is Passes.NONE:
            return 0.0
        if self.passes is Passes.KEPT:
            return self.count * sum(one.kept for one in chunks if one.rank == rank)
        if is_rough:
            return self._room[rank]
        sums = {}
        for number, members in enumerate(self.members if self.weights is Weights.ONCE else ()):
            if chunks[number].rank == rank:
                units = [self.units[i].unit for i in members]
                late = 4 * sum(unit.late_elements for unit in units)
                sums[WEIGHTS, number] = late
                sums[BACKWARD, number] = 4 * sum(u.weight_bytes.used_elements for u in units) - late
        return schedules.most_kept(chunks, self._simulated[1][-1][rank], sums)

    @cached_property
    def _room(self) -> list[float]:
        return schedules.room(self.chunks, self.link.ranks, self.count, self.order)

    def memory(
        self, growth: float = 1.0, accumulates: bool = False, is_rough: bool = False
    ) -> dict[str, int]:
        """On the fullest rank. A rough figure needs no simulation, and is no less."""
        each = (
            self._memory(rank, growth, accumulates, is_rough) for rank in range(self.link.ranks)
        )
        return {
            name: round(size) for name, size in max(each, key=lambda m: sum(m.values())).items()
        }

    def _memory(
        self, rank: int, growth: float, accumulates: bool, is_rough: bool
    ) -> dict[str, float]:
        sizes, request, own = self._sizes[rank], self.request, self._by_rank[rank]
        prints = [self.units[i].unit.footprint(self.policies[i]) for i in own]
        largest = [
            max((self.units[i].unit.weight_bytes[n] for i in own), default=0) for n in (2, 3)
        ]
        in_flight = growth * self._in_flight(rank, is_rough)
        working = growth * max(
            (one.peak - one.activations * bool(in_flight) for one in prints), default=0
        )
        trains = self.passes is not Passes.NONE
        if self.weights is Weights.ONCE:
            sums, copies = 4 * sizes.used_elements * trains, sizes.copied
            is_final = sizes.used_elements == sizes.stored_elements and self._is_single
            at_end = (sizes.trained + 4 * largest[1]) * (trains and not is_final)
        else:
            sums, at_end = (
                4 * sizes.stored_elements * trains,
                sizes.trained * (trains and not self._is_single),
            )
            copies = sizes.copied if self.weights is Weights.GATHERED_ONCE else 2 * largest[0]
            working += 4 * largest[1] * trains
        if at_end > in_flight + working:
            in_flight, working = 0.0, at_end
        # Each of the other pooled calls holds its gradients, or its activations, until backward.
        other_calls = request.pooled_call_count - 1
        other_gradients = other_calls * sizes.trained * (self.passes is Passes.IN_CALL)
        if self.passes is Passes.KEPT:
            in_flight, copies = (1 + other_calls) * in_flight, (1 + other_calls) * copies
        sums += other_gradients
        return {
            "weights": sizes.stored,
            "optimizer": sizes.trained * request.optimizer_states,
            "gradients": sums + sizes.trained * (accumulates or request.accumulates),
            "copies of weights": copies,
            "activations": in_flight + (1 + other_calls) * growth * self.ends.bytes,
            "working": working,
        }

    def peak(self, growth: float = 1.0, accumulates: bool = False, is_rough: bool = False) -> int:
        return sum(self.memory(growth, accumulates, is_rough).values())

    def time(self, axis: int | None) -> tuple[float, dict[Channel, Traffic]]:
        """The busiest rank's compute and collectives. Its idle time counts toward the sends."""
        rank = max(range(self.link.ranks), key=self._work.__getitem__)
        traffic: dict[Channel, Traffic] = defaultdict(Traffic)

        def add(one: Sent, times: int) -> None:
            total = traffic[one.channel]
            total.calls, total.bytes = total.calls + times, total.bytes + times * one.bytes
            total.seconds += times * one.seconds

        for index in self._by_rank[rank]:
            for backward, one in self._messages(index):
                add(one, self.count * (1 + (self.passes is Passes.TWICE and not backward)))
        for one in self._once_a_step(rank):
            add(one, 1)
        waiting = sum(one.seconds for one in traffic.values())
        if axis is None or self.link.ranks == 1:
            return self.seconds - waiting, traffic
        for number, chunk in enumerate(self.chunks):
            for backward in (False, True)[: 1 + (self.passes is not Passes.NONE)]:
                sender = chunk.rank if backward else self.chunks[number - 1].rank
                if sender == rank and (size := self._arriving(number)):
                    add(Sent(Channel(backward, axis, "activations", "send"), size, 0), self.count)
        idle = max(self.seconds - self.least_seconds, 0.0)
        traffic[Channel(False, axis, "activations", "send")].seconds += idle
        return self.seconds - waiting - idle, traffic

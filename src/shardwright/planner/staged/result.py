"""A choice of microbatches and stages, and its `Plan`."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from shardwright.ir.graph import Graph
from shardwright.layout.dtensor import torch_placements
from shardwright.layout.placements import DTensorDims, on_stage
from shardwright.planner.cost.op_costs import CostModel
from shardwright.planner.request import Request
from shardwright.planner.saved_decisions import write_decisions
from shardwright.planner.search import SearchResult
from shardwright.planner.solve.proposals import Proposal, estimate_of
from shardwright.planner.space.choices import Choices
from shardwright.planner.space.propagation import Cuts
from shardwright.planner.space.search_graph import SearchGraph
from shardwright.planner.spmd_program import SpmdProgram
from shardwright.planner.staged import schedules
from shardwright.planner.staged.batch_split import BatchSplit
from shardwright.planner.staged.estimate import Passes, StagedEstimate
from shardwright.planner.staged.units import Placed, units_of
from shardwright.planner.summary import summarise
from shardwright.plans.plan import Collective, Plan, Schedule

_TIMELINE = 88  # columns


@dataclass(frozen=True)
class Body:
    """The graph of one microbatch, ready to be searched on any mesh."""

    split: BatchSplit
    search_graph: SearchGraph
    cuts: Cuts


@dataclass(frozen=True)
class StagedResult:
    """A choice of everything, with what it takes to run it."""

    graph: Graph
    request: Request
    body: Body
    choices: Choices
    estimate: StagedEstimate

    @property
    def axis(self) -> int | None:
        return pipeline_axis(self.request)

    @cached_property
    def rank(self) -> tuple[int, float]:
        return max(self.estimate.peak() - self.request.most_estimated, 0), self.estimate.seconds

    def peak(self, growth: float, accumulates: bool) -> int:
        return self.estimate.peak(growth, accumulates)

    @cached_property
    def _proposal(self) -> Proposal:
        request, chosen = self.estimate.request, self.estimate
        estimate = estimate_of(self.body.search_graph, self.choices, CostModel(request))
        pairs = zip(chosen.units, chosen.policies, strict=True)
        policies: Any = {placed.block: policy for placed, policy in pairs if placed.block}
        return Proposal(request, self.choices, estimate, policies, chosen.seconds, chosen.peak())

    def spmd(self) -> SpmdProgram:
        """Of the body, on one stage's mesh."""
        return self._spmd

    @cached_property
    def _spmd(self) -> SpmdProgram:
        return SearchResult.spmd_of(self.body.search_graph, self._proposal)

    @cached_property
    def units(self) -> list[Placed]:
        """As the estimate's, but each with its own steps."""
        found = units_of(self._spmd, self.body.search_graph, self._proposal.estimate.costs)
        assert len(found) == len(self.estimate.units)
        return found

    @cached_property
    def stored(self) -> dict[str, DTensorDims]:
        """A weight that several stages use lies on all, as does one that is pinned so."""
        users: dict[str, set[int]] = {}
        for rank, members in zip(self.estimate.stages.ranks, self.estimate.members, strict=True):
            for slot, _ in (pair for i in members for pair in self.units[i].unit.weights):
                if slot.value.shape:
                    users.setdefault(slot.value.node.source.name, set()).add(rank)
        stages, request = dict(self.request.stages), self.request
        for name, ranks in users.items() if self.axis is not None else ():
            if len(ranks) == 1 and name not in request.stored and self.axis is not None:
                stages[name] = self.axis, min(ranks)
        return {name: on_stage(dims, stages.get(name)) for name, dims in self._spmd.stored.items()}

    @cached_property
    def plan(self) -> Plan:
        request, estimate, body = self.request, self.estimate, self.body
        decisions = write_decisions(body.search_graph, self._proposal)
        plan = summarise(self._proposal, body.search_graph, body.cuts, (), decisions)
        compute_time, traffic = estimate.time(self.axis)
        count, axis = estimate.count, self.axis
        return replace(
            plan,
            mesh=dict(zip(request.axes, request.mesh, strict=True)),
            roles=dict(zip(request.axes, request.roles, strict=True)),
            inputs={spec.name: spec.shape for spec in request.inputs},
            placements={name: torch_placements(dims) for name, dims in self.stored.items()},
            modules=tuple(
                one._replace(
                    by_axis=tuple(
                        "stages" if a == axis else how for a, how in enumerate(one.by_axis)
                    ),
                    seconds=one.seconds * count / estimate.link.ranks,
                )
                for one in plan.modules
            ),
            collectives=tuple(
                Collective(
                    kind, request.axes[a], of, backward, one.calls, round(one.bytes), one.seconds
                )
                for (backward, a, of, kind), one in sorted(traffic.items())
            ),
            compute_time=compute_time,
            memory=estimate.memory(),
            microbatches=count,
            schedule=Schedule(
                self._name(), estimate.passes.value, estimate.weights.value, self._timeline()
            ),
        )

    def _name(self) -> str:
        estimate = self.estimate
        if len(estimate.chunks) == 1:
            return "one stage"
        is_mixed = estimate.passes in (Passes.IN_CALL, Passes.TWICE)
        name = estimate.stages.name if is_mixed else estimate.stages.name.replace("1F1B", "GPipe")
        return "zero-bubble " * estimate.order.defers_weights + name

    def _timeline(self) -> tuple[str, ...]:
        phases = self.estimate.phases(self.estimate.count)
        times = list(map(schedules.duration, phases))
        widths = [round(_TIMELINE * seconds / sum(times)) for seconds in times]
        rows = zip(*phases, strict=True)
        return tuple("".join(map(schedules.drawn, own, times, widths)) for own in rows)


def pipeline_axis(request: Request) -> int | None:
    found = (axis for axis, role in enumerate(request.roles) if role == "pipeline")
    return next((axis for axis in found if request.mesh[axis] > 1), None)

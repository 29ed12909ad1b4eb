"""The best plan in microbatches and stages on one mesh."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from math import prod
from typing import Any

from shardwright.ir.graph import Graph
from shardwright.layout.placements import REPLICATE, DTensorDims
from shardwright.layout.sizes import typical
from shardwright.planner.cost.op_costs import CostModel
from shardwright.planner.request import InputSpec, Request
from shardwright.planner.saved_decisions import read_decisions
from shardwright.planner.solve.problem import Problem
from shardwright.planner.space.choices import Choices
from shardwright.planner.space.propagation import Cuts
from shardwright.planner.space.search_graph import SearchGraph
from shardwright.planner.staged.arrangement import arrange
from shardwright.planner.staged.batch_analysis import (
    BatchAnalysis,
    Join,
    Unstageable,
    refuse_unless_pure,
)
from shardwright.planner.staged.batch_split import BatchSplit, batch_dims_of, split_batch
from shardwright.planner.staged.estimate import Weights
from shardwright.planner.staged.result import Body, StagedResult, pipeline_axis
from shardwright.utils.garbage import paused_collection

_MOST_FOR_A_STAGE = 32  # microbatches, unless memory needs more


def _check_parameters_in_body(split: BatchSplit) -> None:
    """Only the microbatch graph averages gradients over the ranks' local batches."""
    for value in (x for node in split.tail for x in node.operands if x.node.is_parameter):
        raise Unstageable(f"{value.node.source.name!r} is read after the microbatches are joined.")


class StagedSearch:
    """The search for one graph. Raises `Unstageable` where that cannot be done."""

    def __init__(self, graph: Graph, request: Request) -> None:
        refuse_unless_pure(graph)
        if request.has_local_batches and any(x.node.is_parameter for x in graph.outputs):
            raise Unstageable("It returns a parameter.")
        self._graph, self._first = graph, request
        self._dims = batch_dims_of(graph, (spec.batch_dim for spec in request.inputs))
        self.rows = next((typical(value.shape[dim]) for value, dim in self._dims.items()), 1) or 1
        self._analysis = cache(lambda splits: BatchAnalysis(graph, self._dims if splits else {}))
        self._bodies: dict[int, Body] = {}

    def body(self, count: int) -> Body:
        if count not in self._bodies:
            split = split_batch(self._graph, self._analysis(count > 1), count)
            if self._first.has_local_batches:
                _check_parameters_in_body(split)
            search_graph = SearchGraph(split.body, self._for_body(self._first, split))
            self._bodies[count] = Body(split, search_graph, Cuts(search_graph))
        return self._bodies[count]

    @paused_collection()
    def best(
        self, request: Request, decisions: Mapping[str, Any] | None = None, tries: int = 4
    ) -> StagedResult:
        """From many microbatches to few, for as long as that gains."""
        if request.microbatches or self.rows == 1:
            return self._with(request, min(request.microbatches or 1, self.rows), decisions)
        axis = pipeline_axis(request)
        stages = 1 if axis is None else request.mesh[axis]
        found: list[StagedResult] = []
        for ranks in self._data_ranks(request):
            if found and not min(one.rank for one in found)[0]:
                break
            most = max(self.rows // ranks, 1)
            top = min(most, _MOST_FOR_A_STAGE * stages)
            top = next(n for n in range(top, 0, -1) if not most % n or 2 * n <= top)
            first = self._with(request, top)
            if first.rank[0] and top < most:
                first, top = self._with(request, most), most
            found.append(first)
            for count in dict.fromkeys(max(top >> n, 1) for n in range(1, tries)):
                if found[-1].rank[0] or count == top:
                    break
                if (one := self._with(request, count)).rank > found[-1].rank:
                    break
                found.append(one)
        return min(found, key=lambda one: one.rank)

    @staticmethod
    def _data_ranks(request: Request) -> list[int]:
        """Over how many ranks a microbatch may be split, most first."""
        sizes = dict.fromkeys(("data", "fsdp", "expert"), 1)
        axes = enumerate(zip(request.roles, request.mesh, strict=True))
        pairs = [pair for axis, pair in axes if axis not in request.local_axes]
        fixed = prod(size for role, size in pairs if role in sizes)
        free = [size for role, size in pairs if role == "auto"]
        return list(dict.fromkeys(fixed * prod(free[:n]) for n in range(len(free), -1, -1)))

    def _for_body(self, request: Request, split: BatchSplit) -> Request:
        axis, whole = pipeline_axis(request), (REPLICATE,) * len(request.mesh)
        specs = dict(zip(self._graph.inputs, request.inputs, strict=True))

        def on_one_stage(dims: DTensorDims | None) -> DTensorDims | None:
            return dims and tuple(REPLICATE if a == axis else p for a, p in enumerate(dims))

        inputs = []
        for value in split.body.inputs:
            part, shape = split.feeds[value.node.source], tuple(map(typical, value.shape))
            spec = specs.get(part.value, InputSpec(value.node.source.name, shape))
            dim = part.split.dim if part.split else spec.batch_dim if split.count == 1 else None
            dim = None if dim is None or value.shape[dim] == 1 else dim
            placements = on_one_stage(spec.placements)
            inputs.append(spec._replace(shape=shape, batch_dim=dim, placements=placements))
        wanted = dict(zip(self._graph.outputs, request.outputs, strict=False))
        is_joined = [split.count == 1 or part.join is Join.CONCATENATE for part in split.crossings]
        return replace(
            request,
            mesh=tuple(1 if a == axis else size for a, size in enumerate(request.mesh)),
            placed=request.mesh,
            roles=tuple("auto" if role == "pipeline" else role for role in request.roles),
            inputs=tuple(inputs),
            outputs=tuple(
                on_one_stage(wanted.get(part.value, whole)) if joined else whole
                for part, joined in zip(split.crossings, is_joined, strict=True)
            ),
            stages={},
        )

    def _with(
        self, request: Request, count: int, decisions: Mapping[str, Any] | None = None
    ) -> StagedResult:
        body = self.body(count)
        costs = CostModel(inner := self._for_body(request, body.split))
        saved = read_decisions(decisions or {}, body.search_graph, body.cuts, inner)
        found: list[StagedResult] = []
        for choices in [saved[0]] if saved else self._solutions(body, inner, found):
            if all(choices.strategies != one.choices.strategies for one in found):
                estimate = arrange(request, body, choices, costs)
                found.append(StagedResult(self._graph, request, body, choices, estimate))
        return min(found, key=lambda one: one.rank)

    @staticmethod
    def _solutions(
        body: Body, request: Request, found: Sequence[StagedResult]
    ) -> Iterator[Choices]:
        """Weights that move once a step count for little. Memory gets a price if it is short."""
        problem, weight = Problem(body.search_graph, body.cuts, request), 1 / body.split.count
        yield problem.solve(weight)
        estimate = found[0].estimate
        if found[0].rank[0] or estimate.recomputed or estimate.weights is not Weights.ONCE:
            unit = estimate.seconds / estimate.count / max(estimate.peak(), 1)
            yield from (problem.solve(weight, price * unit) for price in (0.25, 4.0))

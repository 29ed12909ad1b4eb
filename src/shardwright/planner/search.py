"""From a graph to the best plan: over proposals, the usual recipes and, if asked, mesh shapes."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from shardwright.errors import ShardingError
from shardwright.ir.experts import Experts
from shardwright.ir.graph import Graph
from shardwright.layout.placements import MeshShape
from shardwright.planner.cost.op_costs import CostModel
from shardwright.planner.cost.overlapped_products import find_overlaps, price_overlap
from shardwright.planner.request import MARGIN, Request
from shardwright.planner.saved_decisions import read_decisions, write_decisions
from shardwright.planner.solve import proposals
from shardwright.planner.solve.proposals import Proposal, best_on_mesh, estimate_of, judge
from shardwright.planner.space import mesh_shapes
from shardwright.planner.space.propagation import Cuts
from shardwright.planner.space.search_graph import SearchGraph
from shardwright.planner.spmd_program import SpmdProgram, build_spmd_program
from shardwright.planner.summary import summarise
from shardwright.plans.plan import Alternative, Plan
from shardwright.runtime.experts.mixture import Schedule
from shardwright.utils.garbage import paused_collection
from shardwright.utils.units import format_bytes

Progress = Callable[[list[MeshShape]], Iterable[MeshShape]]
_CLEARLY_BETTER = 0.99  # a mesh with more axes must beat this share of the time to be worth it
_NOTABLE = 0.2  # of the compute, for ops that run replicated


@dataclass(frozen=True)
class SearchResult:
    """A plan, with what lowering needs to run it."""

    plan: Plan
    search_graph: SearchGraph
    chosen: Proposal

    @property
    def request(self) -> Request:
        return self.chosen.request

    def peak(self, growth: float, accumulates: bool) -> int:
        return self.chosen.estimate.peak(self.chosen.policies, growth, accumulates)

    @property
    def rank(self) -> tuple[int, float]:
        return self.chosen.rank

    def spmd(self) -> SpmdProgram:
        return self.spmd_of(self.search_graph, self.chosen)

    @staticmethod
    def spmd_of(search_graph: SearchGraph, chosen: Proposal) -> SpmdProgram:
        spmd = build_spmd_program(search_graph, chosen.choices, chosen.request)
        schedules = {
            node: Schedule(mixture.chunks, chosen.request.imbalance)
            for node, strategy in chosen.choices.strategies.items()
            if (mixture := chosen.estimate.costs.mixture(node, strategy))
        }
        costs = chosen.estimate.costs
        overlaps = {
            one.key: price.chunks
            for segment in {segment: None for segment, _ in chosen.estimate.sequence}
            for one in find_overlaps(segment.steps, spmd.mesh, False)
            if (price := price_overlap(one, costs))
        }
        return replace(spmd, policies=chosen.policies, schedules=schedules, overlaps=overlaps)


class Search:
    """The search for one graph. It changes neither the graph nor the request."""

    def __init__(self, graph: Graph, request: Request) -> None:
        self._request = request
        self._search_graph = SearchGraph(graph, request)
        self._cuts = Cuts(self._search_graph)
        self._recipes: dict[str, Proposal] = {}  # the best of each

    def on_its_mesh(
        self, decisions: Mapping[str, object] | None = None, with_recipes: bool = True
    ) -> SearchResult:
        request = self._request
        if saved := read_decisions(decisions or {}, self._search_graph, self._cuts, request):
            estimate = estimate_of(self._search_graph, saved[0], CostModel(request))
            return self._result(judge(saved[0], estimate, saved[1]))
        return self._result(_best(self._proposals(request, with_recipes, is_given=True)))

    def over_shapes(
        self, on_shape: Callable[[MeshShape], Request], progress: Progress = iter
    ) -> SearchResult:
        (devices,), per_node = self._request.mesh, self._request.cluster.devices_per_node

        tried: list[Proposal] = []

        def try_each(shapes: list[MeshShape]) -> None:
            for shape in progress(shapes):
                rival = _best(tried) if tried else None
                if found := self._proposals(on_shape(shape), True, is_given=False, rival=rival):
                    tried.append(_best(found))

        try_each(mesh_shapes.first_shapes(devices, per_node))
        second = min(tried[1:], key=lambda c: c.rank, default=None)
        # Where a second axis gains nothing, a third is not worth the search.
        if second and (not tried[0].fits or second.seconds < tried[0].seconds * _CLEARLY_BETTER):
            try_each(mesh_shapes.refinements(second.request.mesh, per_node))
        best = min(
            tried, key=lambda c: (c.rank[0], c.seconds / _CLEARLY_BETTER ** len(c.request.mesh))
        )
        recipes = [
            replace(one, request=on_shape(one.request.mesh)) for one in self._recipes.values()
        ]
        return self._result(_best([best, *recipes]))

    @paused_collection()
    def _proposals(
        self, request: Request, with_recipes: bool, *, is_given: bool, rival: Proposal | None = None
    ) -> list[Proposal]:
        """`is_given` says that no other mesh will be tried. `rival` is the best on those."""
        on_mesh = partial(best_on_mesh, self._search_graph, self._cuts)
        found = [on_mesh(request, rival)]
        has_experts = any(isinstance(node.op, Experts) for node in self._search_graph.count)
        for name, forced in (
            proposals.recipes(request, has_experts, is_given) if with_recipes else ()
        ):
            if one := on_mesh(forced, self._recipes.get(name)):
                self._recipes[name] = _best([self._recipes.get(name, one), one])
                found.append(replace(one, request=request))
        return [one for one in found if one]

    def _result(self, chosen: Proposal) -> SearchResult:
        alternatives = tuple(
            Alternative(name, one.request.mesh, one.seconds, one.peak, one.fits)
            for name, one in self._recipes.items()
        )
        decisions = write_decisions(self._search_graph, chosen)
        plan = summarise(chosen, self._search_graph, self._cuts, alternatives, decisions)
        return SearchResult(plan, self._search_graph, chosen)


def _best(found: Iterable[Proposal]) -> Proposal:
    return min(found, key=lambda one: one.rank)


def no_fit(smallest: Plan, request: Request) -> ShardingError:
    parts = sorted(smallest.memory.items(), key=lambda part: -part[1])
    least = format_bytes(smallest.peak_memory * MARGIN + 1, math.ceil)
    sentences = [
        f"No plan fits in {format_bytes(request.memory)} a device.",
        f"The least that would is {least}, with a margin over: "
        + ", ".join(f"{format_bytes(size)} {name}" for name, size in parts if size)
        + ".",
    ]
    if sum(op.seconds for op in smallest.whole_ops) > _NOTABLE * smallest.compute_time:
        op, module, *_ = smallest.whole_ops[0]
        sentences.append(f"{op} in {module!r} has no rule, so more devices do not shrink it.")
    if request.recompute == "none" and smallest.blocks:
        sentences.append("recompute='none' keeps every activation.")
    if "data" in request.roles:
        sentences.append("The role 'data' keeps whole weights on each rank; 'fsdp' splits them.")
    if request.is_later:
        sentences.append(
            "The weights lie where the example call put them: give the largest batch as the "
            "example, and accumulate=True if gradients are kept between calls."
        )
    sentences += smallest.remarks
    return ShardingError(" ".join([*sentences, _what_would_help(smallest, request)]))


def _what_would_help(smallest: Plan, request: Request) -> str:
    """What lasts between steps shrinks with more devices, and the rest with the batch."""
    state = sum(smallest.memory.get(part, 0) for part in ("weights", "optimizer", "gradients"))
    rest, room = smallest.peak_memory - state, request.most_estimated
    if state < room / 2 or (state < room and rest > state):
        share = max(math.floor(100 * (room - state) / rest), 1)
        return (
            f"Most of it grows with the batch: try {share}% of its tokens or fewer, with "
            "gradient accumulation, or more devices."
        )
    devices = math.ceil(math.prod(request.mesh) * state / max(room - rest, room / 2))
    return (
        f"Weights, gradients and the optimizer's state take {format_bytes(state)} of it, whatever "
        f"the batch: try at least {devices} devices, or train fewer weights, as with LoRA."
    )

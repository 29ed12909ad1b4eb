"""Chooses between a plan that runs the batch at once and one in microbatches or stages."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from shardwright.errors import ShardingError
from shardwright.ir.experts import Experts
from shardwright.ir.graph import Graph
from shardwright.layout.placements import REPLICATE, MeshShape
from shardwright.planner.request import Request
from shardwright.planner.search import Progress, Search, SearchResult, no_fit
from shardwright.planner.staged.batch_analysis import Unstageable
from shardwright.planner.staged.result import StagedResult, pipeline_axis
from shardwright.planner.staged.search import StagedSearch
from shardwright.planner.throughput import with_throughput
from shardwright.plans.plan import Alternative, Plan

Result = SearchResult | StagedResult
_CLEARLY_BETTER = 0.97  # microbatches and stages that nobody asked for must beat this share
_NOTABLE = 0.25  # of a step, spent waiting
_MOST_STAGES = 64
_STAGED_AXES = ("stages", "outer", "inner")
_ADVICE = 'With outputs="loss" the search may also choose microbatches and a pipeline.'


def search_mesh(
    graph: Graph, request: Request, decisions: Mapping[str, Any] | None, with_recipes: bool
) -> Result:
    if request.stages:
        axis = next(iter(request.stages.values()))[0]
        request = _with_role(request, axis, "pipeline")
    is_asked = pipeline_axis(request) is not None or (request.microbatches or 1) > 1
    if is_asked:
        return _checked(graph, _as_asked(graph, request, decisions))
    plain = Search(graph, _without_stages(request)).on_its_mesh(decisions, with_recipes)
    found: list[Result] = [plain]
    if _may_gain(graph, plain) and not (decisions and not plain.rank[0]):
        with suppress(Unstageable):
            search = StagedSearch(graph, request)
            free = [
                a for a, role in enumerate(request.roles) if role == "auto" and request.mesh[a] > 1
            ]
            may_cut = request.loss_only and not (
                request.stored or request.is_later or request.has_local_batches
            )
            found += [search.best(request)] if plain.rank[0] or plain.plan.recomputes else []
            found += [search.best(_with_role(request, a, "pipeline")) for a in free[:may_cut]]
    return _checked(graph, _best(graph, found, plain.plan.alternatives))


def search_shapes(
    graph: Graph, request: Request, on_shape: Callable[[MeshShape], Request], progress: Progress
) -> Result:
    """With a number of microbatches given, only shapes for those are tried."""
    is_asked = (request.microbatches or 1) > 1
    plain = None if is_asked else Search(graph, request).over_shapes(on_shape, progress)
    recipes: dict[str, StagedResult] = {}
    if plain is None or _may_gain(graph, plain):
        try:
            recipes = _staged_recipes(graph, request, on_shape, progress)
        except Unstageable as error:
            if plain is None:
                raise _refusal(request, error) from None
    alternatives = tuple(
        Alternative(
            name, one.request.mesh, one.estimate.seconds, one.estimate.peak(), not one.rank[0]
        )
        for name, one in recipes.items()
    )
    found: list[Result] = [*filter(None, [plain]), *recipes.values()]
    return _checked(
        graph, _best(graph, found, (plain.plan.alternatives if plain else ()) + alternatives)
    )


def _staged_recipes(
    graph: Graph, request: Request, on_shape: Callable[[MeshShape], Request], progress: Progress
) -> dict[str, StagedResult]:
    """Each on its best shape. More stages are tried while they gain, and one for each node."""
    search = StagedSearch(graph, request)
    if request.has_local_batches:
        return {"microbatches with FSDP": search.best(request)}
    best: dict[str, StagedResult] = {}
    (devices,), per_node = request.mesh, request.cluster.devices_per_node
    inner = {(n, "tensor") for n in (1, per_node // 2, per_node)}
    experts = [n.operands[3].shape[0] for n in graph.nodes if isinstance(n.op, Experts)]
    if experts:
        inner = {
            (per_node * n, "expert")
            for n in (1, 2, 4, 8)
            if per_node * n <= max(*experts, per_node)
        }
        inner |= {(1, "tensor")}
    roles = {size: role for size, role in sorted(inner) if size and not devices % size}
    for (size,) in progress([(size,) for size in roles]):
        previous, gains = None, True
        for stages in _divisors(devices // size, _MOST_STAGES if request.loss_only else 1):
            if not gains and stages * per_node != devices:
                continue
            axes = zip(
                _STAGED_AXES,
                (stages, devices // size // stages, size),
                ("pipeline", "fsdp", roles[size]),
                strict=True,
            )
            names, mesh, given = zip(
                *([a for a in axes if a[1] > 1] or [("ranks", 1, "auto")]), strict=True
            )
            one = search.best(replace(on_shape(mesh), axes=names, roles=given), tries=2)
            name = "pipeline with " if stages > 1 else "microbatches with "
            name += (
                {"tensor": "FSDP and tensor", "expert": "FSDP and experts"}[roles[size]]
                if size > 1
                else "FSDP"
            )
            best[name] = min(best.get(name, one), one, key=lambda result: result.rank)
            if previous and not previous.rank[0] and one.rank > previous.rank and stages > 2:
                gains = False
            previous = one
    return best


def _divisors(number: int, most: int) -> Iterator[int]:
    """Each at least half as much again as the last."""
    last = 0.0
    for n in range(1, min(number, most) + 1):
        if not number % n and n >= 1.5 * last:
            last = n
            yield n


def _may_gain(graph: Graph, plain: SearchResult) -> bool:
    request, plan = plain.request, plain.plan
    if not request.may_stage or request.parameter_share or not graph.trains():
        return False
    is_slowed = plan.recomputes or plan.compute_time < _CLEARLY_BETTER * plan.step_time
    return bool(plain.rank[0] or (request.loss_only and is_slowed))


def _as_asked(graph: Graph, request: Request, decisions: Mapping[str, Any] | None) -> Result:
    """Where the model does not allow it, a pipeline gives way. Microbatches in training do not."""
    axis = pipeline_axis(request)
    remarks: list[str] = []
    is_split = axis is not None and any(
        dims[axis] is not REPLICATE for dims in request.stored.values()
    )
    is_due = (request.microbatches or 1) > 1 and graph.trains()
    for count in (
        dict.fromkeys([request.microbatches, 1]) if request.may_stage and not is_split else ()
    ):
        try:
            if count == 1 and axis is None:
                break
            found = StagedSearch(graph, request).best(
                replace(request, microbatches=count), decisions
            )
            return _with_plan(found, replace(found.plan, remarks=tuple(remarks)))
        except Unstageable as error:
            if is_due:
                raise _refusal(request, error) from None
            remarks = [f"There are no {'stages' if count == 1 else 'microbatches'}: {error}"]
    plain = Search(graph, _without_stages(request)).on_its_mesh(decisions, False)
    remarks += ["The pipeline's axis serves as one for FSDP."] * (
        axis is not None and not request.stages
    )
    roles = dict(zip(request.axes, request.roles, strict=True))
    return _with_plan(plain, replace(plain.plan, roles=roles, remarks=tuple(remarks)))


def _refusal(request: Request, error: Unstageable) -> ShardingError:
    return ShardingError(
        f"The batch cannot be split into {request.microbatches} microbatches with the same "
        f"result: {error} Else leave the option out."
    )


def _with_role(request: Request, axis: int, role: str) -> Request:
    return replace(request, roles=(*request.roles[:axis], role, *request.roles[axis + 1 :]))


def _without_stages(request: Request) -> Request:
    """Weights that lie on stages are then broadcast as they are needed."""
    instead = "auto" if request.stages else "fsdp"
    return replace(request, roles=tuple(instead if r == "pipeline" else r for r in request.roles))


def _with_plan(result: Result, plan: Plan) -> Result:
    if isinstance(result, SearchResult):
        return replace(result, plan=plan)
    vars(result)["plan"] = plan
    return result


def _best(graph: Graph, found: list[Result], alternatives: tuple[Alternative, ...]) -> Result:
    def rank(one: Result) -> tuple[int, float]:
        return one.rank[0], one.rank[1] / (_CLEARLY_BETTER if isinstance(one, StagedResult) else 1)

    best = min(found, key=rank)
    plan, request = replace(best.plan, alternatives=alternatives), best.request
    has_loss = any(value.requires_grad and not value.shape for value in graph.outputs)
    is_slowed = best.rank[0] or plan.schedule or plan.compute_time < (1 - _NOTABLE) * plan.step_time
    is_large = plan.step_time > 0.1 or best.rank[0]
    may_gain = request.may_stage and not (request.loss_only or request.has_local_batches)
    if has_loss and may_gain and is_slowed and is_large:
        plan = replace(plan, remarks=(*plan.remarks, _ADVICE))
    return _with_plan(best, plan)


def _checked(graph: Graph, result: Result) -> Result:
    if result.rank[0]:
        raise no_fit(result.plan, result.request)
    return _with_plan(result, with_throughput(result.plan, graph, result.request))

"""The one road from a call to its plan: capture, request, search."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor
from tqdm import tqdm

from shardwright.capture import Capture, Tracer
from shardwright.capture.arguments import Arguments, FlatArguments
from shardwright.capture.assumptions import Assumptions
from shardwright.capture.failures import Uncapturable
from shardwright.capture.self_check import check_this_torch
from shardwright.comm.meshes import describe_mesh
from shardwright.errors import ShardingError
from shardwright.ir.graph import Graph
from shardwright.layout.placements import DTensorDims, MeshShape
from shardwright.manual.local_map import capturing_regions
from shardwright.model.live_rows import DeadRows, allow_dead_rows
from shardwright.model.options import Options
from shardwright.model.to_request import dtensor_outputs, to_request
from shardwright.planner.choice import Result, search_mesh, search_shapes
from shardwright.planner.request import Request
from shardwright.planner.search import Progress, SearchResult
from shardwright.planner.space.mesh_shapes import AXIS_NAMES
from shardwright.plans.plan import Plan
from shardwright.rules import has_rule
from shardwright.runtime.tensor.sharding import dtensor_dims

Mesh = DeviceMesh | Mapping[str, int] | int
_QUIET_SECONDS = 3
_CPU = torch.device("cpu")


class PlannedCall(NamedTuple):
    """A captured call, and what the search chose for it."""

    captured: Capture  # its graph is the one that `result` refers to
    result: Result
    dtensor_outputs: list[int]
    dead_rows: DeadRows | None


def _progress_if_slow(shapes: list[MeshShape]) -> Iterable[MeshShape]:
    return tqdm(shapes, desc="Searching mesh shapes", leave=False, delay=_QUIET_SECONDS)


def plan(
    model: nn.Module,
    args: Sequence[object] | Tensor = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    mesh: Mesh,
    **options: object,
) -> Plan:
    """Searches for the fastest way to split `model` over `mesh`, and changes nothing.

    It needs no process group and no GPU, and the model and inputs may be on `meta`. The options
    are those of `parallelize`. Given a number of devices, it searches the mesh's shape too.
    """
    parsed = Options.parse(options, list(describe_mesh(mesh)), model)
    return plan_call(model, example_call(args, kwargs), mesh, parsed).result.plan


def example_call(args: Sequence[object] | Tensor, kwargs: Mapping[str, object] | None) -> Arguments:
    if isinstance(args, Mapping):
        raise ShardingError(
            "args is a dict. Pass keyword inputs as kwargs=..., or wrap it: (batch,)."
        )
    if not isinstance(args, (Tensor, tuple, list)) or not isinstance(kwargs or {}, Mapping):
        raise ShardingError("Give the example inputs as a tuple in args and a dict in kwargs.")
    return Arguments((args,) if isinstance(args, Tensor) else tuple(args), dict(kwargs or {}))


def tracer_for(
    model: nn.Module,
    forward: Callable[..., object],
    mesh: Mesh,
    options: Options,
    device: torch.device,
) -> Tracer:
    check_this_torch()
    has_groups = isinstance(mesh, DeviceMesh) and mesh.size() > 1
    return Tracer(
        model=model,
        forward=forward,
        device=device,
        has_rule=has_rule,
        precision=options.mp_policy or MixedPrecisionPolicy(),
        loss_only=options.outputs == "loss",
        extend=partial(capturing_regions, describe_mesh(mesh), mesh if has_groups else None),  # type: ignore[arg-type]
    )


def plan_call(
    model: nn.Module,
    call: Arguments,
    mesh: Mesh,
    options: Options,
    *,
    device: torch.device = _CPU,
    input_placements: Sequence[DTensorDims | None] | None = None,
    progress: Progress = _progress_if_slow,
) -> PlannedCall:
    """Plans an example. Inputs are placed as they are, unless `input_placements` says otherwise."""
    tracer = tracer_for(model, model.forward, mesh, options, device)
    try:
        with torch.enable_grad():
            captured = tracer.capture(call, Assumptions())
    except Uncapturable as failure:
        if input_placements:
            raise
        captured = estimate(tracer, call, failure)
    placements = input_placements or placements_of(call, mesh)
    return search(captured, placements, mesh, options, progress=progress)


@torch.enable_grad()
def estimate(
    tracer: Tracer, call: Arguments, failure: Uncapturable, may_read_shards: bool = True
) -> Capture:
    """A graph that is near enough to place the weights of a forward that will run as written."""
    assumed = Assumptions(
        is_estimate=True, fixes_numbers=True, may_guess=False, may_read_shards=may_read_shards
    )
    captured = tracer.capture(call, assumed)
    graph = captured.graph
    graph.as_written = graph.as_written or {failure.module: failure.cause}
    return captured


def placements_of(call: Arguments, mesh: Mesh) -> list[DTensorDims | None]:
    axes = list(describe_mesh(mesh))
    return [
        dtensor_dims(x, mesh if isinstance(mesh, DeviceMesh) else x.device_mesh, axes)
        if isinstance(x, DTensor)
        else None
        for x in FlatArguments(call).tensors
    ]


def search(
    captured: Capture,
    placements: Sequence[DTensorDims | None],
    mesh: Mesh,
    options: Options,
    *,
    is_example: bool = True,
    saved: Plan | None = None,
    progress: Progress = _progress_if_slow,
) -> PlannedCall:
    """A `saved` plan spares the search, if it was made for this graph."""
    if options.batch == "local":
        _check_local_graph(captured.graph)
    if captured.assumed.is_estimate:  # whose outputs may be others
        options = replace(options, out_placements=None)

    def on_shape(shape: MeshShape) -> Request:
        named = dict(zip(AXIS_NAMES[len(shape)], shape, strict=True))
        return to_request(options, captured, named, placements, is_example)

    request = to_request(options, captured, describe_mesh(mesh), placements, is_example)
    dead_rows = allow_dead_rows(captured.graph, request)
    by_hand = any(placements) or any(node.placements for node in captured.graph.nodes)
    if type(mesh) is int and not (options.names_axes or by_hand):
        result = search_shapes(captured.graph, request, on_shape, progress)
    else:
        with_recipes = is_example and not (saved or options.parameter_share)
        decisions = saved.decisions if saved else None
        result = search_mesh(captured.graph, request, decisions, with_recipes)
    searched = captured
    if isinstance(result, SearchResult):
        searched = replace(captured, graph=result.search_graph.graph)
    return PlannedCall(searched, result, dtensor_outputs(options, searched), dead_rows)


def _check_local_graph(graph: Graph) -> None:
    for node in (node for node in graph.nodes if node.placements):
        raise ShardingError(
            f'With batch="local", {node.module or "the model"!r} cannot use local_map or '
            "with_sharding_constraint, whose placements describe a global batch."
        )


def stored_dims(result: Result) -> dict[str, DTensorDims]:
    return result.spmd().stored if isinstance(result, SearchResult) else result.stored

"""Moves tensors between layouts, differentiably, following the steps of `layout.redistribute`."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.comm.mesh_context import MeshContext
from shardwright.compiler.arguments import DynamicSize
from shardwright.compiler.collectives import GraphCollective, Wait, start_collective
from shardwright.layout.placements import (
    REPLICATE,
    DTensorDims,
    FactorShard,
    Layout,
    bind,
    held,
    local_shape,
    of_data,
    of_gradient,
    stage_of,
)
from shardwright.layout.redistribute import Move, RouteStep, route
from shardwright.layout.sizes import Shape, Size, substitute
from shardwright.runtime.async_redistribute import AsyncRedistribute
from shardwright.runtime.comm_steps import AverageStep, CommStep, StageStep
from shardwright.utils.autograd import Ctx


class Redistribution(NamedTuple):
    """How a tensor gets to its new layout, and how its gradient gets back."""

    forward: tuple[CommStep, ...]
    backward: tuple[CommStep, ...]


def plan_redistribution(
    source: Layout,
    target: Layout,
    shape: Shape,
    mesh_ctx: MeshContext,
    symbols: dict[Size, int] | None = None,
) -> Redistribution:
    symbols = symbols or {}
    sizes = [substitute(size, symbols) for size in shape]

    def comm_steps(start: Layout, end: Layout) -> tuple[CommStep, ...]:
        steps = [s for s in route(start, end, shape, mesh_ctx.shape) if mesh_ctx.shape[s.axis] > 1]
        bound = (
            s._replace(before=bind(s.before, symbols), after=bind(s.after, symbols)) for s in steps
        )
        return tuple(_comm_step(step, sizes, mesh_ctx) for step in bound)

    return Redistribution(
        comm_steps(of_data(source), of_data(target)),
        comm_steps(of_gradient(target), of_gradient(source)),
    )


def between_stages(
    plan: Redistribution,
    source: tuple[DTensorDims, Layout],
    target: tuple[DTensorDims, Layout],
    shape: Sequence[int],
    mesh_ctx: MeshContext,
) -> Redistribution:
    """Extends a plan between two layouts, if the dims beside them lie on one stage."""

    def steps(move: Move, dims: DTensorDims, layout: Layout) -> list[CommStep]:
        if (stage := stage_of(dims)) is None:
            return []
        local = local_shape(shape, layout, mesh_ctx.shape, mesh_ctx.coordinate)
        return [StageStep(move, mesh_ctx.groups[stage[0]], stage[1], local)]

    return Redistribution(
        (*steps(Move.BROADCAST, *source), *plan.forward, *steps(Move.DROP, *target)),
        (*steps(Move.BROADCAST, *target), *plan.backward, *steps(Move.DROP, *source)),
    )


def append_average(
    plan: Redistribution, shape: Sequence[int], mesh_ctx: MeshContext
) -> Redistribution:
    """Makes backward give the mean over the ranks' local batches. `shape` is the shard's."""
    steps, rank_count = plan.backward, len(mesh_ctx.members)
    owns_tensor = any(step.move.communicates for step in steps)
    shape = steps[-1].result if steps else shape
    return plan._replace(
        backward=(*steps, AverageStep(mesh_ctx.groups[0], shape, rank_count, owns_tensor))
    )


def _comm_step(step: RouteStep, shape: list[int], mesh_ctx: MeshContext) -> CommStep:
    others = (*step.before[: step.axis], REPLICATE, *step.before[step.axis + 1 :])
    own = [
        p[:3] if isinstance(p, FactorShard) else None
        for p in (step.before[step.axis], step.after[step.axis])
    ]
    innermost = {p[:3]: axis for axis, p in enumerate(others) if isinstance(p, FactorShard)}
    cuts = sorted({*innermost, *filter(None, own)}, key=lambda cut: (cut[1], -cut[2]))
    factors: list[int] = []
    position = {}
    for dim, size in enumerate(shape):
        covered = 1
        for cut in (cut for cut in cuts if cut[0] == dim):
            _, outer, inner = cut
            length = extent = size // (outer * inner)
            if cut in innermost:
                extent = len(
                    held(others, innermost[cut], length, mesh_ctx.shape, mesh_ctx.coordinate)
                )
            factors += [outer // covered, extent]
            position[cut], covered = len(factors) - 1, max(outer * length, 1)
        factors.append(size // covered)
    result = local_shape(shape, step.after, mesh_ctx.shape, mesh_ctx.coordinate)
    joined, cut_dim = (position[cut] if cut else None for cut in own)
    return CommStep(step.move, mesh_ctx.groups[step.axis], factors, joined, cut_dim, result)


class GraphSteps(NamedTuple):
    """Takes the place of a sequence of `CommStep`s."""

    handle: int
    result_shape: tuple[int, ...]


Steps = Sequence[CommStep] | GraphSteps


def convert_for_graph(plan: Redistribution, dynamic_dims: Collection[int]) -> Redistribution:
    """Returns a plan for `start_steps`. The sizes of `dynamic_dims` vary between calls."""

    def convert(steps: Sequence[CommStep]) -> Steps:
        if not steps:
            return ()
        sizes = enumerate(steps[-1].result)
        shape = tuple(DynamicSize(size) if dim in dynamic_dims else size for dim, size in sizes)
        return GraphSteps(GraphCollective(partial(start_steps, steps)).create_handle(), shape)

    return Redistribution(*map(convert, plan))  # type: ignore[arg-type]


def start_steps(steps: Steps, x: Tensor, chunk_count: int = 1) -> Wait:
    """Starts to redistribute `x`, one of `chunk_count` equal parts of the last dim."""
    if isinstance(steps, GraphSteps):
        shape = steps.result_shape
        shape = (*shape[:-1], shape[-1] // chunk_count) if chunk_count > 1 else shape
        return start_collective(x, steps.handle, chunk_count, shape)
    chunk_steps = [step.for_chunks(chunk_count) for step in steps] if chunk_count > 1 else steps
    redistribution = AsyncRedistribute([x], [chunk_steps])
    return lambda: redistribution.finish()[0]


def redistribute_no_grad(x: Tensor, comm_steps: Steps) -> Tensor:
    """Takes the steps outside autograd."""
    return start_steps(comm_steps, x)() if comm_steps else x


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, redistribution: Redistribution, x: Tensor) -> Tensor:
        ctx.redistribution = redistribution
        # Detached, so that autograd sees no view and callers may write to it.
        return redistribute_no_grad(x, redistribution.forward).detach()

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> tuple[None, Tensor]:
        return None, redistribute(
            Redistribution(ctx.redistribution.backward, ctx.redistribution.forward), grad
        )


def redistribute(redistribution: Redistribution, x: Tensor) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        return _Redistribute.apply(redistribution, x)
    return redistribute_no_grad(x, redistribution.forward)

"""Runs the collectives that users call, also inside a `local_map` region.

Capture makes a dry run of a region on tensors without data, to learn its shapes and which of its
values are the same on all ranks. Collectives then only report to `VaryingAxes`.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from shardwright.comm.mesh_context import MeshContext
from shardwright.layout.placements import REPLICATE, REPLICATE_PARTIAL_GRAD, Placement
from shardwright.runtime.redistribute import plan_redistribution, redistribute

T = TypeVar("T")


class DryRunCollectives(Protocol):
    """What stands in for the collectives during a dry run."""

    def lengths(self, axis_ctx: MeshContext, own: int) -> list[int]: ...

    def move(
        self,
        axis_ctx: MeshContext,
        x: Tensor,
        shape: Sequence[int],
        source: Placement,
        target: Placement,
    ) -> Tensor: ...


DRY_RUN: ContextVar[DryRunCollectives | None] = ContextVar("dry_run", default=None)
# Groups, by their members, along which even replicated tensors have partial gradients.
PARTIAL_GRADIENTS: ContextVar[frozenset[tuple[int, ...]]] = ContextVar(
    "partial", default=frozenset()
)


@contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def is_dry_run() -> bool:
    return DRY_RUN.get() is not None


def dry_run_lengths(axis_ctx: MeshContext, own: int) -> list[int]:
    varying_axes = DRY_RUN.get()
    assert varying_axes is not None
    return varying_axes.lengths(axis_ctx, own)


def move(
    axis_ctx: MeshContext, x: Tensor, shape: tuple[int, ...], source: Placement, target: Placement
) -> Tensor:
    if varying_axes := DRY_RUN.get():
        return varying_axes.move(axis_ctx, x, shape, source, target)
    if axis_ctx.shape == (1,):
        return x
    if tuple(axis_ctx.members) in PARTIAL_GRADIENTS.get():
        source, target = (
            REPLICATE_PARTIAL_GRAD if placement is REPLICATE else placement
            for placement in (source, target)
        )
    return redistribute(plan_redistribution((source,), (target,), shape, axis_ctx), x)


def broadcast(axis_ctx: MeshContext, x: Tensor, source: int) -> Tensor:
    if varying_axes := DRY_RUN.get():
        return varying_axes.move(axis_ctx, x.detach(), x.shape, REPLICATE_PARTIAL_GRAD, REPLICATE)
    copy = x.detach().clone(memory_format=torch.contiguous_format)
    axis_ctx.groups[0].broadcast(copy.view(-1).view(torch.uint8), source)
    return copy

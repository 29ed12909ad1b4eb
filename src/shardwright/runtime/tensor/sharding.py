"""How a tensor lies on a mesh, and the moves from one such layout to another."""

import zlib
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardwright.comm.control import SyncPoint
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.layout.dtensor import read_placements
from shardwright.layout.placements import (
    PARTIAL,
    REPLICATE,
    REPLICATE_PARTIAL_GRAD,
    DTensorDims,
    Layout,
    from_dims,
    stage_of,
)
from shardwright.runtime.redistribute import (
    Redistribution,
    append_average,
    between_stages,
    plan_redistribution,
    redistribute,
)

_SAME_ON_ALL = (
    "Every rank must run the same ops on the same sharded tensors, in the same order, and a plain "
    "tensor that is mixed with them must be the same on all."
)


class Sharding(NamedTuple):
    """A tensor's placements, and the name of the parameter, input or output that it came from."""

    mesh_ctx: MeshContext
    dims: DTensorDims
    label: str = ""  # tells apart tensors of one shape, which ranks may visit in other orders

    @classmethod
    def replicated(cls, mesh_ctx: MeshContext) -> "Sharding":
        return cls(mesh_ctx, (REPLICATE,) * len(mesh_ctx.shape))

    @property
    def is_replicated(self) -> bool:
        return self.dims.count(REPLICATE) == len(self.dims)

    @property
    def stage(self) -> tuple[int, int] | None:
        return stage_of(self.dims)

    @property
    def is_elsewhere(self) -> bool:
        """Whether another stage holds it."""
        stage = self.stage
        return stage is not None and self.mesh_ctx.coordinate[stage[0]] != stage[1]

    def with_dims(self, dims: DTensorDims) -> "Sharding":
        new = Sharding(self.mesh_ctx, dims)
        return new if new.is_replicated else Sharding(self.mesh_ctx, dims, self.label)

    def reduced(self) -> "Sharding":
        """With its pending sums done, which is also how its gradient lies."""
        if PARTIAL not in self.dims:
            return self
        return self.with_dims(tuple(REPLICATE if p is PARTIAL else p for p in self.dims))

    def layout(self, shape: Sequence[int]) -> Layout:
        return from_dims(self.dims, tuple(shape), self.mesh_ctx.shape)


def dtensor_dims(tensor: DTensor, mesh: DeviceMesh, axes: Sequence[Any]) -> DTensorDims:
    """How `tensor` lies on `mesh`. It may have been made on a named part of that mesh."""
    own, placements = tensor.device_mesh, tensor.placements
    if own != mesh and own.mesh.tolist() != mesh.mesh.tolist():
        names = own.mesh_dim_names or ()
        if (
            not names
            or not set(names) <= set(axes)
            or mesh[names].mesh.tolist() != own.mesh.tolist()
        ):
            raise ShardingError(f"An input is a DTensor on {own}, but the model is on {mesh}.")
        placements = dict(zip(names, placements, strict=True))  # type: ignore[assignment]
    return read_placements(placements, axes, tensor.ndim, "A DTensor input")


@lru_cache(maxsize=4096)
def plan_move(
    source: Layout, target: Layout, shape: tuple[int, ...], mesh_ctx: MeshContext
) -> Redistribution:
    return plan_redistribution(source, target, shape, mesh_ctx)


@lru_cache(maxsize=4096)
def plan_between(
    source: DTensorDims, target: DTensorDims, shape: tuple[int, ...], mesh_ctx: MeshContext
) -> Redistribution:
    old, new = (from_dims(dims, shape, mesh_ctx.shape) for dims in (source, target))
    plan = plan_move(old, new, shape, mesh_ctx)
    if source == target:
        return plan
    return between_stages(plan, (source, old), (target, new), shape, mesh_ctx)


@lru_cache(maxsize=4096)
def plan_local_use(
    source: DTensorDims, shape: tuple[int, ...], mesh_ctx: MeshContext
) -> Redistribution:
    """Forward gathers the full tensor, and backward averages the ranks' gradients of it."""
    stored, used = from_dims(source, shape, mesh_ctx.shape), (REPLICATE_PARTIAL_GRAD,) * len(source)
    plan = plan_redistribution(stored, used, shape, mesh_ctx)
    plan = between_stages(plan, (source, stored), ((), used), shape, mesh_ctx)
    return append_average(plan, shape, mesh_ctx)


def communicates(plan: Redistribution) -> bool:
    return any(step.move.communicates for step in plan.forward)


def move(local: Tensor, plan: Redistribution, mesh_ctx: MeshContext) -> Tensor:
    """Differentiable. Also takes a shard that was copied off the mesh's device, or is on `meta`."""
    if not plan.forward and not local.requires_grad:
        return local
    if local.is_meta:
        return local.new_empty(plan.forward[-1].result) if plan.forward else local
    if not communicates(plan):
        return redistribute(plan, local)
    return redistribute(plan, local.to(mesh_ctx.device)).to(local.device)


def agree(
    mesh_ctx: MeshContext, facts: Mapping[str, object], point: SyncPoint = SyncPoint.READ
) -> None:
    """Before user code starts a collective: raises unless all ranks have come with these facts."""
    if mesh_ctx.has_local_batches and mesh_ctx.wait_for_ranks:
        mesh_ctx.wait_for_ranks()
    digest = zlib.crc32(repr(facts).encode())
    highest, lowest, *_ = mesh_ctx.control.sync(point, [digest, -digest, 0, 0])
    if highest != -lowest:
        mesh_ctx.control.require_same(facts, _SAME_ON_ALL)

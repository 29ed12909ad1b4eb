"""This rank's view of a mesh."""

import copy
import itertools
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwright.comm.control import ControlGroup
from shardwright.comm.gpus import claim_gpu, current_gpu
from shardwright.comm.groups import Group
from shardwright.comm.per_world import PerWorld, world_group
from shardwright.comm.rendezvous import Rendezvous
from shardwright.errors import ShardingError

_CONTEXTS: PerWorld[dict[DeviceMesh | dist.ProcessGroup, "MeshContext"]] = PerWorld(dict)


def local_device(device_type: str) -> torch.device:
    return current_gpu() if device_type == "cuda" else torch.device(device_type)


class MeshContext:
    """A mesh with this rank's coordinate, device and process group along each axis.

    Attributes:
        has_local_batches: Whether a non-DTensor tensor that meets a tensor on this mesh differs
            between ranks, so that gradients are averaged over them.
        local_axes: The axes along which each rank runs its own call.
        wait_for_ranks: With local batches, returns once no rank needs this one's shards first.
    """

    has_local_batches = False
    local_axes: tuple[int, ...] = ()
    wait_for_ranks: Callable[[], None] | None = None
    _storage: "MeshContext | None" = None

    def __init__(self, mesh: DeviceMesh, alone: bool = False) -> None:
        """A rank that is `alone` needs no process group."""
        coordinate = [0] * mesh.ndim if alone else mesh.get_coordinate()
        if coordinate is None:
            raise ShardingError(f"Rank {dist.get_rank()} is not part of {mesh}.")
        self.mesh = mesh
        self.shape = tuple(mesh.shape)
        self.axes: Sequence[Any] = mesh.mesh_dim_names or range(mesh.ndim)
        self.coordinate = tuple(coordinate)
        self.device = local_device(mesh.device_type)
        self.groups = [Group(mesh.get_group(axis)) for axis in range(mesh.ndim) if not alone]
        self._grid = mesh.mesh.numpy()
        self.members: list[int] = sorted(self._grid.flatten().tolist())
        if any((mesh.mesh.diff(dim=axis) < 0).any() for axis in range(mesh.ndim)):
            raise ShardingError(f"The ranks of {mesh} must rise along each axis.")
        self._along: dict[tuple[int, ...], tuple[Group, dict[int, tuple[int, ...]]]] = {}

    @classmethod
    def of(cls, mesh: object) -> "MeshContext":
        """For a mesh or a process group that is passed on every call."""
        if not isinstance(mesh, (DeviceMesh, dist.ProcessGroup)):
            raise ShardingError(f"Expected a DeviceMesh or a process group, not {mesh!r}.")
        known = _CONTEXTS.get()
        if mesh not in known:
            is_group = isinstance(mesh, dist.ProcessGroup)
            known[mesh] = cls(DeviceMesh.from_group(mesh, "cpu") if is_group else mesh)  # type: ignore[arg-type]
        return known[mesh]

    def __deepcopy__(self, memo: dict[int, object]) -> "MeshContext":
        """Copies share the process groups."""
        return self

    @property
    def storage(self) -> "MeshContext":
        """The context of the parameters, which differs only for the result of `within_pool`."""
        return self._storage or self

    def within_stage(self, axis: int) -> "MeshContext":
        """The same, as if this rank's stage of a pipeline along `axis` were the only one."""
        view = self._collapse_axes([axis])
        view._storage = self._storage and self._storage.within_stage(axis)
        return view

    def within_pool(self, local_axes: Sequence[int]) -> "MeshContext":
        """Returns the context of the ranks that share this one's coordinates on `local_axes`.

        They run each other's calls together, and must all call this.
        """
        view = self._collapse_axes(local_axes)
        view._storage, view.local_axes, view.has_local_batches = self, tuple(local_axes), False
        view.members = sorted(view._grid.flatten().tolist())
        if len(view.members) == 1:
            view.groups, view.control = [], ControlGroup([0], None)
        else:
            groups = [group for group in self.groups if group.members == view.members]
            view.control = ControlGroup.among(view.members, next(iter(groups), None))
        return view

    def _collapse_axes(self, axes: Sequence[int]) -> "MeshContext":
        view = copy.copy(self)
        view.shape = tuple(1 if axis in axes else n for axis, n in enumerate(self.shape))
        view.coordinate = tuple(0 if axis in axes else n for axis, n in enumerate(self.coordinate))
        for axis in axes:
            view._grid = view._grid.take([self.coordinate[axis]], axis)
        view._along = {}
        vars(view).pop("_coordinates", None)
        return view

    def settle_device(self) -> None:
        """All members call this before sharding. A mesh that was made after CUDA had been
        initialised has left them all on GPU 0, which only gloo can work with."""
        config = dist.get_backend_config(self.groups[0].process_group)
        if self.device.type == "cuda" and "cuda:nccl" in config:
            gpu = claim_gpu(Rendezvous.among(self.members)) or self.device
            for mesh_ctx in (self, *_CONTEXTS.get().values()):
                mesh_ctx.device = gpu if mesh_ctx.device.type == "cuda" else mesh_ctx.device
            if len(self.shape) > 2 and len(self.members) == dist.get_world_size():
                # NCCL may create a communicator at its first use, which all ranks must join. A
                # pipeline stage uses the world's by itself, for exchanges along two other axes.
                self._world.all_reduce(torch.zeros(1, device=self.device))()

    @cached_property
    def control(self) -> ControlGroup:
        if not self.groups:
            return ControlGroup([0], None)
        return ControlGroup.among(self.members, self.groups[0] if len(self.groups) == 1 else None)

    @cached_property
    def _world(self) -> Group:
        return Group(world_group())

    def along(self, axes: Sequence[int]) -> tuple[Group, dict[int, tuple[int, ...]]]:
        """The ranks that differ from this one only on `axes`: a group that reaches them all, and
        by its index there, the coordinate of each."""
        if (key := tuple(axes)) not in self._along:
            spans = (
                range(n) if a in axes else [self.coordinate[a]] for a, n in enumerate(self.shape)
            )
            group = self.groups[axes[0]] if len(axes) == 1 else self._world
            indices = {member: index for index, member in enumerate(group.members)}
            coordinates = itertools.product(*spans)
            self._along[key] = (
                group,
                {indices[self._grid[coordinate]]: coordinate for coordinate in coordinates},
            )
        return self._along[key]

    def coordinate_of(self, member: int) -> tuple[int, ...]:
        return self._coordinates[member]

    @cached_property
    def _coordinates(self) -> dict[int, tuple[int, ...]]:
        return {
            int(self._grid[coordinate]): coordinate
            for coordinate in itertools.product(*map(range, self.shape))
        }

    def broadcast_tensor(self, tensor: Tensor) -> Tensor:
        """The first rank's version of `tensor`, on this rank's device."""
        if tensor.is_meta:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.device)
        else:
            copy = tensor.detach().to(self.device, copy=True, memory_format=torch.contiguous_format)
        for axis, group in enumerate(self.groups):
            if not any(self.coordinate[axis + 1 :]):
                group.broadcast(copy.view(-1).view(torch.uint8))
        return copy

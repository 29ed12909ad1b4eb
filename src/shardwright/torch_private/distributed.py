"""Stores, timeouts and names of process groups."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


def world_store() -> dist.Store:
    return c10d._get_default_store()


def world_timeout() -> timedelta:
    """What was given to `init_process_group`, or the backend's default."""
    world = c10d._get_default_group()
    for device in world._device_types:
        backend = world._get_backend(device)
        backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
        if dist.get_backend() != "fake" and (options := getattr(backend, "options", None)):
            return options._timeout
    return dist.constants.default_pg_timeout


def new_gloo_group(members: Sequence[int], name: str) -> dist.ProcessGroup:
    """Only `members` call this. `new_group` would derive the name from the number of groups that
    each rank is in, and members that differ in that would never find one another."""
    group, _ = c10d._new_process_group_helper(
        len(members),
        members.index(dist.get_rank()),
        list(members),
        dist.Backend("gloo"),
        world_store(),
        name,  # type: ignore[arg-type]
        timeout=world_timeout(),
    )
    c10d._world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(members)}
    del c10d._world.pg_names[group]  # or it would count toward the names of the user's groups
    return group


def mesh_with_world_timeout(device_type: str, axes: dict[str, int]) -> DeviceMesh:
    """`init_device_mesh` alone gives each subgroup the backend's default timeout."""
    timeout, shape, names = world_timeout(), tuple(axes.values()), tuple(axes)
    subgroups = [name for name, size in axes.items() if size < dist.get_world_size()]
    if device_type == "cpu" and "cpu:gloo" in dist.get_backend_config():
        options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
        options._timeout = timeout  # gloo's receives keep the one that the group started with
        return init_device_mesh(
            "cpu", shape, mesh_dim_names=names, backend_override=dict.fromkeys(subgroups, options)
        )
    mesh = init_device_mesh(device_type, shape, mesh_dim_names=names)
    for name in subgroups:
        backend = mesh.get_group(name)._get_backend(torch.device(device_type))
        backend = getattr(backend, "wrapped_pg", backend)
        if hasattr(backend, "_set_default_timeout"):
            backend._set_default_timeout(timeout)
    return mesh


def mesh_without_groups(device_type: str, axes: Sequence[str]) -> DeviceMesh:
    """Of one rank, for a process that has no process group."""
    ranks = torch.zeros([1] * len(axes), dtype=torch.int)
    return DeviceMesh(device_type, ranks, mesh_dim_names=(*axes,), _init_backend=False, _rank=0)


def coalesce_collectives(group: dist.ProcessGroup) -> AbstractContextManager[Any]:
    """Launches the collectives inside, all of one kind, together. Yields an object to `wait` on."""
    return dist.distributed_c10d._coalescing_manager(group, async_ops=True)

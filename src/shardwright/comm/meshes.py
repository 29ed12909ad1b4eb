"""Meshes as users give them, and the process group under them."""

import atexit
import sys
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from functools import partial
from math import prod

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardwright.comm.control import ControlGroup
from shardwright.comm.gpus import claim_gpu, has_gpu
from shardwright.comm.job import job_to_join
from shardwright.comm.network import Network
from shardwright.comm.per_world import PerWorld
from shardwright.comm.rendezvous import Rendezvous
from shardwright.errors import ShardingError
from shardwright.torch_private.distributed import mesh_with_world_timeout

MOST_AXES = 4  # and one for a pipeline
MOST_RANKS = 1 << 20
DEFAULT_AXIS = "ranks"
_MESHES: PerWorld[dict[tuple[tuple[str, int], ...], DeviceMesh]] = PerWorld(dict)


def describe_mesh(mesh: object, world: int | None = None) -> dict[str, int]:
    """Axis names and sizes. With `world`, they must come to that many ranks, and one may be -1."""
    if isinstance(mesh, DeviceMesh):
        names = mesh.mesh_dim_names or [str(axis) for axis in range(mesh.ndim)]
        mesh, world = dict(zip(names, mesh.shape, strict=True)), None
    elif type(mesh) is int or (mesh is None and world):
        mesh = {DEFAULT_AXIS: world if mesh is None else mesh}
    if not isinstance(mesh, Mapping):
        raise ShardingError(
            f"mesh must be a DeviceMesh, a dict like {{'dp': 8, 'tp': 8}} or a count, not {mesh!r}."
        )
    if not 1 <= len(mesh) <= MOST_AXES + 1:
        raise too_many_axes(mesh)
    for name, size in mesh.items():
        if (
            not isinstance(name, str)
            or type(size) is not int
            or (size < 1 and (size != -1 or not world))
        ):
            raise ShardingError(
                f"A mesh axis needs a name and a positive size, not {name!r}: {size!r}."
            )
    sizes = dict(mesh)
    rest = [name for name, size in sizes.items() if size == -1]
    known = abs(prod(sizes.values()))
    if len(rest) > 1:
        raise ShardingError(f"Only one axis of {sizes} can be -1.")
    if world and (world % known if rest else world != known):
        raise ShardingError(
            f"The mesh {sizes} needs {'a multiple of ' * bool(rest)}{known} ranks, but the world "
            f"has {world}. Change the mesh, or start that many with torchrun or launch."
        )
    if known > MOST_RANKS:
        raise ShardingError(f"The mesh {sizes} has more than the limit of {MOST_RANKS:,} ranks.")
    return sizes | dict.fromkeys(rest, (world or 1) // known)


def too_many_axes(axes: Collection[str]) -> ShardingError:
    return ShardingError(
        f"A mesh has 1 to {MOST_AXES} axes besides a pipeline's, but {list(axes)} has {len(axes)}."
    )


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else job_to_join().world_size


def start_world(rendezvous: Rendezvous | None = None) -> None:
    """Starts the process group, if none runs: NCCL with a GPU for each rank, or gloo where no
    rank sees one."""
    if dist.is_initialized():
        return
    ranks = rendezvous or Rendezvous.of_job(job_to_join())
    store = dist.PrefixStore("default_pg", ranks.store)
    start = partial(
        dist.init_process_group, store=store, rank=ranks.rank, world_size=ranks.world_size
    )
    if gpu := claim_gpu(ranks):
        start("nccl", device_id=gpu)
    else:
        with Network.find(ranks).connecting():
            start("gloo")
    atexit.register(_stop_world)


def _stop_world() -> None:
    # After an uncaught error NCCL would wait for collectives that will never be matched, and the
    # launcher ends the other ranks only once this one has gone.
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()


def device_type() -> str:
    """A process group of gloo alone is a request for CPUs."""
    carries_cuda = dist.get_backend() != "gloo" and "cuda:" in dist.get_backend_config()
    return "cuda" if carries_cuda and has_gpu() else "cpu"


def join_world() -> ControlGroup:
    """All ranks call this. Afterwards the process group runs, and each rank has its device."""
    start_world()
    members = range(dist.get_world_size())
    if "cuda:nccl" in dist.get_backend_config():
        claim_gpu(Rendezvous.among(members))
    return ControlGroup.among(members)


def build_mesh(mesh: object) -> DeviceMesh:
    """A mesh over all ranks, which must all ask for the same."""
    world = join_world()
    sizes = world.raise_on_all(lambda: describe_mesh(mesh, dist.get_world_size()))
    world.require_same({"the mesh": list(sizes.items())}, "Give every rank the same mesh.")
    known, key = _MESHES.get(), tuple(sizes.items())
    if key not in known:
        with world.network.connecting() if "gloo" in dist.get_backend_config() else nullcontext():
            known[key] = mesh_with_world_timeout(device_type(), sizes)
    return known[key]


def init_mesh(**axes: int) -> DeviceMesh:
    """A named mesh over all ranks, such as `init_mesh(dp=-1, tp=2)`; -1 takes the ranks left over.

    The last axis holds neighbouring ranks, so it should be the one that communicates most.
    Starts the process group if none runs.
    """
    return build_mesh(axes or None)

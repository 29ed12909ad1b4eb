"""`reduce_flag`, with which ranks agree on a decision such as stopping after a signal."""

from shardwright.comm.control import ControlGroup, SyncPoint
from shardwright.comm.meshes import join_world, start_world, world_size
from shardwright.comm.per_world import PerWorld

_WORLD_CONTROL: PerWorld[ControlGroup] = PerWorld(join_world)


def reduce_flag(flag: object) -> bool:
    """Returns True on all ranks if `flag` is true on any. Every rank calls this.

    It takes one small message between hosts, and does not synchronize a GPU.
    """
    if world_size() == 1:
        return bool(flag)
    start_world()
    return bool(_WORLD_CONTROL.get().sync(SyncPoint.FLAG, (int(bool(flag)), 0, 0, 0))[0])

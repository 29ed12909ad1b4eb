"""Translates between torch's placements and ours."""

from collections.abc import Sequence

from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from shardwright.errors import ShardingError
from shardwright.layout.placements import (
    PARTIAL,
    REPLICATE,
    DTensorDims,
    OnStage,
    Unsharded,
    stage_of,
)


class Stage(Placement):
    """Only the rank with this index on the axis holds the tensor. Others have an empty piece."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stage) and other.index == self.index

    def __hash__(self) -> int:
        return hash((Stage, self.index))

    def __repr__(self) -> str:
        return f"Stage({self.index})"

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return Stage, (self.index,)


def read_placements(
    placements: object, axes: Sequence[str], ndim: int, what: str, stages: bool = False
) -> DTensorDims:
    """Takes one placement per axis, in order or by name. Axes left unnamed are replicated."""
    if isinstance(placements, dict):
        if unknown := [axis for axis in placements if axis not in axes]:
            raise ShardingError(f"{what} names the axis {unknown[0]!r}; the mesh has {list(axes)}.")
        placements = [placements.get(axis, Replicate()) for axis in axes]
    listed = list(placements) if isinstance(placements, (list, tuple)) else [placements]
    if len(listed) != len(axes):
        raise ShardingError(
            f"{what} has {len(listed)} placements, {listed}, but needs one for each of the "
            f"mesh's axes {list(axes)}."
        )
    shard_dims: list[int | Unsharded | OnStage] = []
    for placement in listed:
        if type(placement) is Shard and -ndim <= placement.dim < ndim:
            shard_dims.append(placement.dim % ndim)
        elif type(placement) is Shard:
            raise ShardingError(f"{what} has {placement!r}, but the tensor has {ndim} dims.")
        elif type(placement) is Stage and stages and ndim and not stage_of(tuple(shard_dims)):
            shard_dims.append(OnStage(placement.index))
        elif placement in (Replicate(), Partial()):
            shard_dims.append(REPLICATE if placement == Replicate() else PARTIAL)
        else:
            raise ShardingError(f"{what} has {placement!r}. Use Shard(dim) or Replicate().")
    return tuple(shard_dims)


def torch_placements(shard_dims: DTensorDims) -> tuple[Placement, ...]:
    return tuple(
        Shard(p)
        if isinstance(p, int)
        else Stage(p.index)
        if isinstance(p, OnStage)
        else Partial()
        if p is PARTIAL
        else Replicate()
        for p in shard_dims
    )

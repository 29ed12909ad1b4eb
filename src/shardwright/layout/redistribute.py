"""The steps that take a tensor from one layout to another.

The search prices every pair of layouts at once and the runtime follows one pair, so the steps
are stated once, over arrays of pairs.
"""

from collections.abc import Iterator, Sequence
from enum import Enum
from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.layout.placements import (
    PARTIAL,
    REPLICATE,
    FactorShard,
    Layout,
    MeshShape,
    Placement,
    independent,
    shares,
)
from shardwright.layout.sizes import Shape, typical


class Move(Enum):
    """What one step does along one axis."""

    SLICE = "slice"  # replicate to shard
    MASK = "mask"  # replicate to partial: all ranks but the first hold zeros
    PAD = "pad"  # shard to partial: zeros around the shard
    REDUCE_SCATTER = "reduce-scatter"
    ALL_TO_ALL = "all-to-all"
    ALL_REDUCE = "all-reduce"
    ALL_GATHER = "all-gather"
    BROADCAST = "broadcast"  # one stage to replicate
    DROP = "drop"  # replicate to one stage
    AVERAGE = "average"  # a sum over ranks to their mean

    @property
    def communicates(self) -> bool:
        return self not in (Move.SLICE, Move.MASK, Move.PAD, Move.DROP, Move.AVERAGE)


class MoveTable(NamedTuple):
    """One possible step, for all pairs: arrays have a row per source and a column per target."""

    move: Move
    axis: int
    taken: NDArray[np.bool_]
    elements: NDArray[np.float64]  # in the buffer that the fullest rank hands to the collective


class RouteStep(NamedTuple):
    """One step of a redistribution, with the layouts around it."""

    move: Move
    axis: int
    before: Layout
    after: Layout
    elements: float


class _Side:
    """Facts about a list of layouts, as arrays indexed by axis and then by layout."""

    def __init__(
        self, layouts: Sequence[Layout], ids: dict[Placement, int], shape: Shape, mesh: MeshShape
    ) -> None:
        self.ids = np.array([[ids.setdefault(p, len(ids)) for p in one] for one in layouts]).T
        self.share = np.array([shares(one, shape, mesh) for one in layouts]).T
        self.replicate, self.partial = self.ids == ids[REPLICATE], self.ids == ids[PARTIAL]
        self.shard = ~(self.replicate | self.partial)
        nested = [isinstance(p, FactorShard) and bool(p.within) for p in ids]
        self.nested = np.array(nested)[self.ids]


def move_tables(
    sources: Sequence[Layout], targets: Sequence[Layout], shape: Shape, mesh: MeshShape
) -> Iterator[MoveTable]:
    """The steps from each source to each target, in order, for layouts from `of_data`.

    Steps that shrink the tensor come first and steps that grow it last. A split that is in
    another's way is gathered before all else, and one nested in an uneven chunk is made last.
    """
    ids: dict[Placement, int] = {REPLICATE: 0, PARTIAL: 1}
    old, new = _Side(sources, ids, shape, mesh), _Side(targets, ids, shape, mesh)
    shards = [(i, p) for p, i in ids.items() if isinstance(p, FactorShard)]
    overlap = np.zeros((len(ids), len(ids)), bool)
    for i, a in shards:
        for j, b in shards:
            overlap[i, j] = not independent(a, b, shape)

    axes = range(len(mesh))
    changes = old.ids[:, :, None] != new.ids[:, None, :]
    blocks = [
        np.any([overlap[old.ids[a][:, None], new.ids[b]] & changes[b] for b in axes], axis=0)
        for a in axes
    ]
    early = changes & (np.array(blocks) | old.nested[:, :, None])
    late = changes & new.nested[:, None, :]
    from_shard = changes & old.shard[:, :, None] & ~early
    from_replicate = changes & old.replicate[:, :, None] | early
    from_partial = changes & old.partial[:, :, None]
    to_shard = new.shard[:, None, :] & ~late
    to_replicate, to_partial = new.replicate[:, None, :] | late, new.partial[:, None, :]

    elements = prod(map(typical, shape)) * old.share.prod(0)[:, None] * np.ones(len(targets))
    for move, taken, order in (
        (Move.ALL_GATHER, early, reversed(axes)),
        (Move.SLICE, from_replicate & to_shard, axes),
        (Move.REDUCE_SCATTER, from_partial & to_shard, reversed(axes)),
        (Move.ALL_TO_ALL, from_shard & to_shard, axes),
        (Move.ALL_REDUCE, from_partial & to_replicate, axes),
        (Move.ALL_GATHER, from_shard & to_replicate, axes),
        (Move.PAD, from_shard & to_partial, axes),
        (Move.MASK, from_replicate & to_partial, axes),
        (Move.SLICE, late, axes),
    ):
        for axis in order:
            if not taken[axis].any():
                continue
            cuts = move in (Move.SLICE, Move.REDUCE_SCATTER, Move.ALL_TO_ALL)
            joins = move in (Move.ALL_GATHER, Move.ALL_TO_ALL, Move.PAD)
            piece = elements * new.share[axis] if cuts else elements
            yield MoveTable(move, axis, taken[axis], piece * mesh[axis] if cuts or joins else piece)
            after = piece / old.share[axis][:, None] if joins else piece
            elements = np.where(taken[axis], after, elements)


@lru_cache(maxsize=1 << 14)
def route(source: Layout, target: Layout, shape: Shape, mesh: MeshShape) -> tuple[RouteStep, ...]:
    """The steps from `source` to `target`."""
    steps: list[RouteStep] = []
    before = source
    for move, axis, _, elements in move_tables([source], [target], shape, mesh):
        placement = REPLICATE if move in (Move.ALL_GATHER, Move.ALL_REDUCE) else target[axis]
        after = (*before[:axis], placement, *before[axis + 1 :])
        steps.append(RouteStep(move, axis, before, after, elements.item()))
        before = after
    assert before == target
    return tuple(steps)

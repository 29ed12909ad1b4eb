"""What each rank along an axis holds of a value, and of its gradient."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from math import prod
from typing import NamedTuple, TypeAlias

from shardwright.layout.sizes import Shape, Size, chunk, product, quotient, substitute, typical


class Unsharded(Enum):
    """Placements in which every rank holds a tensor of the full shape. Plans store the values."""

    REPLICATE = "whole"  # equal on all ranks, and so is its gradient
    REPLICATE_PARTIAL_GRAD = "shared"  # equal, but put to different use: its gradient is partial
    PARTIAL = "partial"  # a pending sum, whose gradient is equal on all ranks

    __hash__ = object.__hash__  # Enum's own is written in Python, and layouts are hashed a lot


REPLICATE, PARTIAL = Unsharded.REPLICATE, Unsharded.PARTIAL
REPLICATE_PARTIAL_GRAD = Unsharded.REPLICATE_PARTIAL_GRAD


class FactorShard(NamedTuple):
    """Read `dim` as three factors `(outer, _, inner)`; the middle one is cut into chunks.

    `within` lists earlier axes that cut the same factor unevenly: this axis cuts their chunk.
    """

    dim: int
    outer: Size = 1
    inner: Size = 1
    within: tuple[int, ...] = ()

    def length(self, shape: Shape) -> Size:
        """The size of the factor that is cut."""
        return quotient(shape[self.dim], product((self.outer, self.inner)))


@dataclass(frozen=True)
class OnStage:
    """Only the rank with this index on the axis holds the tensor. No `Layout` has this."""

    index: int


Placement: TypeAlias = FactorShard | Unsharded
Layout: TypeAlias = tuple[Placement, ...]  # one placement per axis
DTensorDims: TypeAlias = tuple[int | Unsharded | OnStage, ...]  # a dim stands for `Shard(dim)`
MeshShape: TypeAlias = tuple[int, ...]


def replicated(mesh: MeshShape) -> Layout:
    return (REPLICATE,) * len(mesh)


def of_data(layout: Layout) -> Layout:
    """How the value itself lies: the two kinds of replica differ only in their gradients."""
    return tuple(
        REPLICATE if placement is REPLICATE_PARTIAL_GRAD else placement for placement in layout
    )


def of_gradient(layout: Layout) -> Layout:
    """How the gradient of a value in `layout` lies."""
    return tuple(
        PARTIAL if p is REPLICATE_PARTIAL_GRAD else REPLICATE if p is PARTIAL else p for p in layout
    )


def unreduced_axes(stored: Layout, used: Layout, mesh: MeshShape) -> list[int]:
    """The axes along which each replica of a weight computes its full gradient for itself."""
    pairs = enumerate(zip(stored, of_gradient(used), strict=True))
    return [axis for axis, pair in pairs if pair == (REPLICATE, REPLICATE) and mesh[axis] > 1]


def independent(a: FactorShard, b: FactorShard, shape: Shape) -> bool:
    """Whether two splits cut different factors, so that they may be made in either order."""

    def precedes(first: FactorShard, second: FactorShard) -> bool:
        return quotient(second.outer, product((first.outer, first.length(shape)))) is not None

    return a.dim != b.dim or (a[:3] != b[:3] and (precedes(a, b) or precedes(b, a)))


@lru_cache(maxsize=1 << 16)
def canonical(layout: Layout, shape: Shape, mesh: MeshShape) -> Layout | None:
    """The canonical form of a layout, or None if its splits overlap in a way that has no meaning.

    Axes that name the same factor cut it one after another, as `DTensor` does. An even split
    is rewritten to cut a factor of exactly the axis's size. Layouts that hold the same elements
    then compare equal axis by axis, and even splits of one dim become independent.
    """
    result: list[Placement] = []
    for placement, ranks in zip(layout, mesh, strict=True):
        if ranks == 1:
            placement = REPLICATE
        elif isinstance(placement, FactorShard):
            nested = _nest(placement, result, shape, mesh)
            if nested is None:
                return None
            placement = nested
        result.append(placement)
    return tuple(result)


def _nest(
    split: FactorShard, earlier: list[Placement], shape: Shape, mesh: MeshShape
) -> FactorShard | None:
    others = {
        a: p for a, p in enumerate(earlier) if isinstance(p, FactorShard) and p.dim == split.dim
    }
    for axis, other in others.items():
        if other.outer == split.outer and not other.within and other.length(shape) == mesh[axis]:
            split = FactorShard(split.dim, product((split.outer, mesh[axis])), split.inner)
    length = split.length(shape)
    if length is None:
        return None
    within = tuple(axis for axis, other in others.items() if other[:3] == split[:3])
    if not within and (piece := quotient(length, mesh[len(earlier)])):
        split = FactorShard(split.dim, split.outer, product((piece, split.inner)))
    if all(axis in within or independent(split, p, shape) for axis, p in others.items()):
        return split._replace(within=within)
    return None


def stage_of(dims: DTensorDims) -> tuple[int, int] | None:
    """The axis of the pipeline and the index on it, for a tensor that lies on one stage."""
    return next(((axis, p.index) for axis, p in enumerate(dims) if type(p) is OnStage), None)


def on_stage(dims: DTensorDims, stage: tuple[int, int] | None) -> DTensorDims:
    """The same split, on this stage, or for None on all."""
    plain = [REPLICATE if type(p) is OnStage else p for p in dims]
    return tuple(OnStage(stage[1]) if stage and a == stage[0] else p for a, p in enumerate(plain))


def from_dims(dims: Sequence[int | Unsharded | OnStage], shape: Shape, mesh: MeshShape) -> Layout:
    """The layout of `DTensor` placements, given as a dim for `Shard`, as a stage has it."""
    layout = canonical(
        tuple(
            FactorShard(d) if isinstance(d, int) else REPLICATE if isinstance(d, OnStage) else d
            for d in dims
        ),
        shape,
        mesh,
    )
    assert layout is not None
    return layout


def bind(layout: Layout, values: Mapping[Size, int]) -> Layout:
    """`layout` with numbers in place of its symbols."""
    return tuple(
        p._replace(outer=substitute(p.outer, values), inner=substitute(p.inner, values))
        if isinstance(p, FactorShard)
        else p
        for p in layout
    )


def held(
    layout: Layout, axis: int, length: int, mesh: MeshShape, coordinate: Sequence[int]
) -> range:
    """Which of the `length` indices of the factor that `axis` cuts lie at `coordinate`."""
    split = layout[axis]
    assert isinstance(split, FactorShard)
    indices = range(length)
    for sharding_axis in (*split.within, axis):
        piece = chunk(len(indices), mesh[sharding_axis], coordinate[sharding_axis])
        indices = indices[piece.start : piece.stop]
    return indices


def local_shape(
    shape: Sequence[int], layout: Layout, mesh: MeshShape, coordinate: Sequence[int]
) -> tuple[int, ...]:
    """The shape of the shard on the rank at `coordinate`."""
    local = list(shape)
    innermost = {p[:3]: axis for axis, p in enumerate(layout) if isinstance(p, FactorShard)}
    for (dim, outer, inner), axis in innermost.items():
        if length := shape[dim] // (outer * inner):
            local[dim] = local[dim] // length * len(held(layout, axis, length, mesh, coordinate))
    return tuple(local)


@lru_cache(maxsize=1 << 16)
def shares(layout: Layout, shape: Shape, mesh: MeshShape) -> tuple[float, ...]:
    """Per axis, the fraction that it leaves with the fullest rank, which is the first."""
    fractions = []
    for split, ranks in zip(layout, mesh, strict=True):
        length = max(typical(split.length(shape)), 1) if isinstance(split, FactorShard) else 1
        for axis in split.within if isinstance(split, FactorShard) else ():
            length = len(chunk(length, mesh[axis], 0))
        fractions.append(len(chunk(length, ranks, 0)) / length)
    return tuple(fractions)


@lru_cache(maxsize=1 << 16)
def largest_piece(layout: Layout, shape: Shape, mesh: MeshShape) -> float:
    """The number of elements on the fullest rank, for the example inputs."""
    return prod(map(typical, shape)) * prod(shares(layout, shape, mesh))


def leaves_a_rank_empty(layout: Layout, shape: Shape, mesh: MeshShape) -> bool:
    last = [ranks - 1 for ranks in mesh]
    return any(
        isinstance(split, FactorShard)
        and not held(layout, axis, typical(split.length(shape)), mesh, last)
        for axis, split in enumerate(layout)
    )

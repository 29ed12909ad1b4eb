"""Which tokens each of a set of ranks holds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from shardwright.comm.groups import Group
from shardwright.runtime.local_op import LocalOp

Ranges = tuple[range, ...]  # positions in the full sequence, in the order that a rank holds them


@dataclass(frozen=True)
class TokenLayout:
    """The token positions, and perhaps heads, that each member of a group holds."""

    group: Group | None  # None for a rank on its own
    members: tuple[int, ...]  # indices in the group
    ranges: tuple[Ranges, ...]  # of each member
    heads: tuple[range, ...] | None = None  # of each member, where they do not all hold all

    @classmethod
    def alone(cls, tokens: int) -> "TokenLayout":
        return cls(None, (0,), ((range(tokens),),))

    @cached_property
    def index(self) -> int:
        return self.members.index(self.group.index) if self.group else 0

    @property
    def own(self) -> Ranges:
        return self.ranges[self.index]

    @cached_property
    def balanced(self) -> "TokenLayout":
        """Each member has swapped the second half of its tokens with its mirror image.

        Under a causal mask a token's work grows with its position, and every member then holds
        as many early tokens as late ones.
        """
        if len(self.members) == 1 or any(len(ranges) != 1 for ranges in self.ranges):
            return self
        halves = [(run[: len(run) // 2], run[len(run) // 2 :]) for (run,) in self.ranges]
        pairs = [(own[0], mirror[1]) for own, mirror in zip(halves, reversed(halves), strict=True)]
        return TokenLayout(self.group, self.members, tuple(map(_sorted_nonempty, pairs)))


def _sorted_nonempty(ranges: Sequence[range]) -> Ranges:
    return tuple(sorted(filter(None, ranges), key=lambda run: run.start))


def token_layout_of(local_op: LocalOp, tensor: int) -> TokenLayout:
    """The ranks among which the tokens of one of attention's operands are split."""
    if not (axes := local_op.axes(tensor, [2])):
        return TokenLayout.alone(local_op.shapes[tensor][2])
    group, coordinates = local_op.mesh_ctx.along(axes)
    return TokenLayout(
        group,
        tuple(coordinates),
        tuple((local_op.span(tensor, 2, p),) for p in coordinates.values()),
    )


def count(ranges: Ranges) -> int:
    return sum(map(len, ranges))


def with_offsets(ranges: Ranges) -> Iterator[tuple[range, int]]:
    """Each run, and what to add to a position in it to get its local index."""
    offset = 0
    for run in ranges:
        yield run, offset - run.start
        offset += len(run)


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def take(x: Tensor, dim: int, ranges: Ranges) -> Tensor:
    """The given positions of a tensor that holds them all."""
    parts = [x.narrow(dim, run.start, len(run)) for run in ranges if run] or [x.narrow(dim, 0, 0)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def in_order(ranges: Iterable[range]) -> Ranges:
    """The same positions, rising, in as few ranges as there can be."""
    merged: list[range] = []
    for run in _sorted_nonempty(list(ranges)):
        follows = merged and merged[-1].stop == run.start
        merged.append(range(merged.pop().start, run.stop) if follows else run)
    return tuple(merged)


def kv_heads_for(query_heads: range, group: int, first_local: int) -> Ranges:
    """The local KV heads that line up with some query heads, for `take`.

    They are ranges, since a list of indices would be copied to the device, which waits for it.
    """
    needed = [head // group - first_local for head in query_heads]
    if len({needed.count(head) for head in needed}) == 1:
        return (range(needed[0], needed[-1] + 1),)
    return tuple(range(head, head + 1) for head in needed)

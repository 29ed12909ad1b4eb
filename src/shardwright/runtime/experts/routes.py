"""Where a mixture's experts lie, and how many tokens travel each way to reach them.

Tokens cross one axis after another, outermost first. So where axes follow the nodes of a cluster,
a token crosses the network once for each node, however many ranks there need it.
"""

import itertools
from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwright.comm.host_copies import to_device
from shardwright.ir.experts import FIRST_STACK, known_experts
from shardwright.runtime.experts.exchange import Hop
from shardwright.runtime.experts.grouping import count, distinct
from shardwright.runtime.local_op import LocalOp

LEAST_CAPACITY = 256  # rows; the few tokens of a small call are never evenly spread
Counts = NDArray[np.int64]


class Route(NamedTuple):
    """The way of one chunk of tokens."""

    hops: list[Hop]
    sizes: list[int]  # the rows of each of this rank's experts


class Routes(NamedTuple):
    """One for each chunk of tokens or, if a rank would get too many rows, for each round."""

    each: list[Route]
    in_rounds: bool


class Peers:
    """The ranks that this one exchanges tokens with. Tables have an entry for each expert, and
    a last one for none."""

    def __init__(self, local_op: LocalOp) -> None:
        mesh_ctx, self._local_op = local_op.mesh_ctx, local_op
        by_expert = local_op.axes(FIRST_STACK, [0])
        self.has_all_experts, self.experts = not by_expert, local_op.shapes[FIRST_STACK][0]
        by_token = {*local_op.axes(0, [0]), *mesh_ctx.local_axes}
        self._axes = [axis for axis in by_expert if axis in by_token]
        self._shape = [mesh_ctx.shape[axis] for axis in self._axes]
        self._own = tuple(mesh_ctx.coordinate[axis] for axis in self._axes)
        self._span = local_op.span(FIRST_STACK, 0)
        self._share = len(local_op.span(FIRST_STACK, 0, [0] * len(mesh_ctx.shape))) / self.experts
        owners = np.full(self.experts + 1, prod(self._shape))
        for number, place in enumerate(itertools.product(*map(range, self._shape))):
            coordinate = dict(enumerate(mesh_ctx.coordinate))
            coordinate.update(zip(self._axes, place, strict=True))
            owners[list(local_op.span(FIRST_STACK, 0, list(coordinate.values())))] = number
        # After each hop, the owner's coordinates so far, as one number.
        self._reached = [owners // prod(self._shape[hop + 1 :]) for hop in range(len(self._axes))]
        next_ranks, here = [], 0
        for reached, size, own in zip(self._reached, self._shape, self._own, strict=True):
            next_ranks.append(np.where(reached // size == here, reached % size, size))
            here = here * size + own
        ids = np.arange(self.experts + 1)
        held = np.where(owners < prod(self._shape), ids, self.experts)
        local = np.where(owners == here, ids - self._span.start, len(self._span))
        with torch.inference_mode(False):
            tables = torch.from_numpy(np.stack([held, local, *next_ranks, *self._reached]))
            self._held, self.local_index, *by_hop = to_device(tables, mesh_ctx.device)
        self.next_ranks, self._reached_on_device = (
            by_hop[: len(self._axes)],
            by_hop[len(self._axes) :],
        )

    def held(self, index: Tensor) -> Tensor:
        """With none in place of each expert that no peer has."""
        index = known_experts(index, self.experts)
        return index if self.has_all_experts else self._held[index]

    def routes(self, chunks: Sequence[Tensor], imbalance: float) -> Routes:
        """For chunks of an index from `held`. This is a mixture's one wait for the device."""
        nones = [prod(self._shape[: hop + 1]) for hop in range(len(self._axes))]
        parts = []
        for index in chunks:
            parts.append(count(index, self.experts))
            for table, none in zip(self._reached_on_device, nones, strict=True):
                parts.append(count(distinct(table[index], none), none))
        gathered = self._local_op.all_gather_stacked(
            torch.cat(parts).int(), self._axes[::-1], used_alike=True
        )
        counts = gathered.cpu().numpy().astype(np.int64).reshape(*self._shape, len(chunks), -1)
        ends = np.cumsum([none + 1 for none in (self.experts, *nones)])
        pairs, *tokens = np.split(np.moveaxis(counts, -2, 0), ends[:-1], -1)
        capacity = max(imbalance * pairs.sum() * self._share, LEAST_CAPACITY)
        if (rounds := ceil(self._most_rows(total := pairs.sum(0)) / capacity)) <= 1:
            return Routes(list(map(self._route, pairs, *tokens)), False)
        # Each rank sorts its pairs of token and expert by expert, and deals them to the rounds.
        stops = total.cumsum(-1)
        dealt = [
            (stops - n - 1) // rounds - (stops - total - n - 1) // rounds for n in range(rounds)
        ]
        return Routes([self._route(one, *self._by_rank(one)) for one in dealt], True)

    def _by_rank(self, pairs: Counts) -> list[Counts]:
        """From a count for each expert, one for each rank that each hop reaches."""
        found = []
        for hop, reached in enumerate(self._reached):
            counts = np.zeros((prod(self._shape[: hop + 1]) + 1, *self._shape), np.int64)
            np.add.at(counts, reached, np.moveaxis(pairs, -1, 0))
            found.append(np.moveaxis(counts, 0, -1))
        return found

    def _most_rows(self, pairs: Counts) -> int:
        """That end at one rank, or pass through one."""
        passing = (x[..., :-1].sum(tuple(range(n + 1))) for n, x in enumerate(self._by_rank(pairs)))
        return max((x.max() for x in passing), default=pairs[..., :-1].sum())

    def _route(self, pairs: Counts, *tokens: Counts) -> Route:
        """Each count has a dim for each axis of the rank whose tokens they are, and a last one."""
        hops, own = [], self._own
        for hop, (axis, counts) in enumerate(zip(self._axes, tokens, strict=True)):
            by_rank = counts[..., :-1].reshape(*self._shape, *self._shape[: hop + 1])
            # Between the ranks of this axis: earlier hops have brought each what it forwards.
            between = by_rank.sum(tuple(range(hop)))[(slice(None), *own[hop + 1 :], *own[:hop])]
            group = self._local_op.mesh_ctx.groups[axis]
            hops.append(Hop(group, between[own[hop]].tolist(), between[:, own[hop]].tolist()))
        sizes = pairs.reshape(-1, self.experts + 1).sum(0)
        return Route(hops, sizes[self._span.start : self._span.stop].tolist())

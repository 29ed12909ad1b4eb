"""Schedules, as data: for each rank, a list of actions with the times that they are expected at.

One simulation makes them all. A rank that is free takes a forward and a backward in turn, as far as
they are ready. A limit on the microbatches in flight bounds memory. Taking an action never keeps
another from becoming ready, so whether a schedule completes does not depend on the times.
"""

import heapq
from collections import deque
from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np

FORWARD, BACKWARD, WEIGHTS = "FBW"
_KEEPS = {FORWARD: 1, BACKWARD: 0, WEIGHTS: -1}
_LEAST_SECONDS = 1e-7  # so that no two actions of a rank end at once


class Chunk(NamedTuple):
    """A run of the model's steps on one rank. Times are for one microbatch."""

    rank: int
    forward: float
    backward: float
    weights: float  # for the gradients of weights that can wait
    delay: float  # for what the chunk before sends it, and for the gradient of that
    kept: float  # bytes, from forward until those gradients are made
    released: float = 0.0  # the part of them that backward already frees


class Action(NamedTuple):
    kind: str
    chunk: int
    microbatch: int
    start: float
    end: float


class Order(NamedTuple):
    """What, beside the chunks, sets a schedule."""

    slack: float = 1.0  # times the microbatches in flight that keep the ranks just busy
    defers_weights: bool = False  # to moments when a rank would be idle
    in_groups: bool = False  # as Megatron interleaves: a microbatch for each rank, chunk by chunk


def busy(chunks: Sequence[Chunk], ranks: int) -> list[float]:
    """The seconds that each rank spends on a microbatch."""
    seconds = [0.0] * ranks
    for one in chunks:
        seconds[one.rank] += one.forward + one.backward + one.weights
    return seconds


def limits(chunks: Sequence[Chunk], ranks: int, order: Order) -> list[int]:
    """A chunk holds a microbatch until that has been to the last chunk and back."""
    found, lifetime, period = [], 0.0, max(*busy(chunks, ranks), _LEAST_SECONDS)
    for one in reversed(chunks):
        lifetime += one.forward + one.backward + one.weights
        found.append(max(ceil(order.slack * lifetime / period - 0.01), 1))
        lifetime += 2 * one.delay
    return found[::-1]


def _grouped(own: Sequence[int], ranks: int, count: int) -> list[int]:
    """The chunk of each of a rank's forwards. With its chunks reversed, of each backward."""
    groups = (range(first, min(first + ranks, count)) for first in range(0, count, ranks))
    return [chunk for group in groups for chunk in own for _ in group]


def _most_in_groups(chunks: Sequence[Chunk], ranks: int, rank: int) -> int:
    """Forwards that a rank may be ahead of its backwards."""
    return len(chunks) - ranks + 2 * (ranks - 1 - rank) + 1


def _chunks_by_rank(chunks: Sequence[Chunk], ranks: int) -> list[list[int]]:
    own: list[list[int]] = [[] for _ in range(ranks)]
    for number, one in enumerate(chunks):
        own[one.rank].append(number)
    return own


def room(chunks: Sequence[Chunk], ranks: int, count: int, order: Order) -> list[float]:
    """The bytes that each rank may keep. To defer, it may keep as many as the fullest."""
    found, most = [], limits(chunks, ranks, order)
    kept = np.array([one.kept for one in chunks])
    for rank, own in enumerate(_chunks_by_rank(chunks, ranks)):
        if not order.in_groups:
            found.append(sum(min(most[c], count) * chunks[c].kept for c in own))
            continue
        ahead, enough = _most_in_groups(chunks, ranks, rank), min(count, 4 * ranks + count % ranks)
        held, freed = (kept[_grouped(c, ranks, enough)].cumsum() for c in (own, own[::-1]))
        found.append(float((held - np.concatenate([np.zeros(ahead), freed])[: len(held)]).max()))
    return [max(found)] * ranks if order.defers_weights else found


class _Rank:
    """One rank during a simulation."""

    def __init__(self, own: list[int], free: float, ranks: int, count: int, order: Order) -> None:
        self.free, self.actions = free, list[Action]()
        self.taken, self.deferred = dict.fromkeys("FBW", 0), deque[int]()
        self.turn = BACKWARD + FORWARD
        self._own = {FORWARD: own[::-1], BACKWARD: own}
        self._fixed = {}
        if order.in_groups:
            self._fixed = {kind: _grouped(c[::-1], ranks, count) for kind, c in self._own.items()}

    def candidates(self, kind: str) -> Sequence[int]:
        if kind == WEIGHTS:
            return [self.deferred[0]] if self.deferred else []
        taken = self.taken[kind]
        return self._fixed[kind][taken : taken + 1] if self._fixed else self._own[kind]

    def take(self, action: Action, kept: float) -> None:
        self.actions.append(action)
        self.taken[action.kind] += 1
        self.free -= _KEEPS[action.kind] * kept
        if action.kind == WEIGHTS:
            self.deferred.popleft()
        else:
            self.deferred += [action.chunk] * (action.kind == BACKWARD)
            self.turn = "FB" if action.kind == BACKWARD else "BF"


def simulate(
    chunks: Sequence[Chunk], ranks: int, count: int, order: Order, passes: str = FORWARD + BACKWARD
) -> list[list[Action]]:
    """Each rank's actions. With only one of the `passes`, there is no limit."""
    last, both, most = len(chunks) - 1, len(passes) > 1, limits(chunks, ranks, order)
    # When each chunk's microbatches have arrived, and how many of each action it has started.
    arrived: dict[str, list[list[float]]] = {kind: [[] for _ in chunks] for kind in "FB"}
    arrived[passes[0]][0 if passes[0] == FORWARD else last] = [0.0] * count
    started = {kind: [0] * len(chunks) for kind in "FBW"}
    shares = zip(_chunks_by_rank(chunks, ranks), room(chunks, ranks, count, order), strict=True)
    states = [_Rank(own, free, ranks, count, order) for own, free in shares]
    moments = [(0.0, rank) for rank in range(ranks)]

    def is_ready(kind: str, chunk: int, now: float) -> bool:
        if kind == WEIGHTS:
            return True
        number, times, rank = started[kind][chunk], arrived[kind][chunk], chunks[chunk].rank
        if number == len(times) or times[number] > now:
            return False
        if kind == BACKWARD or not both:
            return True
        state = states[rank]
        if state.deferred and chunks[chunk].kept > state.free:
            return False
        if order.in_groups:
            return state.taken[FORWARD] - state.taken[BACKWARD] < _most_in_groups(
                chunks, ranks, rank
            )
        return number - started[BACKWARD][chunk] < most[chunk]

    while moments:
        now, rank = heapq.heappop(moments)
        state = states[rank]
        if state.actions and state.actions[-1].end > now:
            continue
        priority = state.turn + WEIGHTS if order.defers_weights else WEIGHTS + state.turn
        options = ((k, c) for k in priority for c in state.candidates(k) if is_ready(k, c, now))
        kind, chunk = next(options, ("", 0))
        if not kind:
            continue
        end = now + max(chunks[chunk][1 + "FBW".index(kind)], _LEAST_SECONDS)
        state.take(Action(kind, chunk, started[kind][chunk], now, end), chunks[chunk].kept)
        started[kind][chunk] += 1
        heapq.heappush(moments, (end, rank))
        after = chunk + (1 if kind == FORWARD else -1)
        if kind == FORWARD and chunk == last and both:
            arrived[BACKWARD][last].append(end)
        elif kind != WEIGHTS and 0 <= after <= last:
            arrival = end + chunks[max(chunk, after)].delay
            arrived[kind][after].append(arrival)
            heapq.heappush(moments, (arrival, chunks[after].rank))
    return [state.actions for state in states]


def duration(actions: Sequence[Sequence[Action]]) -> float:
    return max(own[-1].end for own in actions if own)


def most_kept(
    chunks: Sequence[Chunk], own: Sequence[Action], sums: Mapping[tuple[str, int], float]
) -> float:
    """The most bytes that one rank's microbatches in flight hold, less what is not there yet of
    `sums`: the gradients that the first action of a kind makes for a chunk."""
    held, most = -sum(sums.values()), 0.0
    for kind, chunk, microbatch, _, _ in own:
        held += 0 if microbatch else sums.get((kind, chunk), 0)
        most = max(most, held + chunks[chunk].kept * (kind == FORWARD))
        held += chunks[chunk].kept * _KEEPS[kind]
        held += chunks[chunk].released * ((kind == WEIGHTS) - (kind == BACKWARD))
    return most


def drawn(own: Sequence[Action], seconds: float, width: int) -> str:
    """One letter for what the rank does in the middle of each equal part of the time."""
    letters = ["."] * width
    for action in own:
        for column in range(*(ceil(t / seconds * width - 0.5) for t in (action.start, action.end))):
            letters[column] = action.kind
    return "".join(letters)

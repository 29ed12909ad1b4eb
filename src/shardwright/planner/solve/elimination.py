"""Minimises a sum of tables over discrete variables, by eliminating one variable at a time.

Each table gives a cost for every combination of the states of a few variables. Eliminating a
variable replaces all tables that mention it with one over its neighbours, which holds the best
cost it can reach for each of their combinations. This is exact, and quick while graphs are
narrow. Where that table would be too large, it is built in parts, which may miss the optimum.
"""

import heapq
from collections import Counter
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Tables = Mapping[tuple[int, ...], NDArray[np.float64]]  # by variables, in ascending order
MOST_WORK = 2e8  # combinations visited to eliminate one variable
# Where many variables all meet, as in a DenseNet, large parts take long and are no more exact.
_NEIGHBOURS_IF_WIDE, _MOST_WORK_IF_WIDE = 5, 4096
_BATCH = 1 << 18  # combinations held at once
_RIVALS = 3


class Solution(NamedTuple):
    states: list[int]
    is_optimal: bool


def minimize(sizes: Sequence[int], tables: Tables) -> Solution:
    most_work = _MOST_WORK_IF_WIDE if _is_wide(sizes, tables) else MOST_WORK
    states, approximated = _eliminate(sizes, tables, most_work)
    if not approximated:
        return Solution(states, True)
    # With the troublesome variables held at those states, the rest is narrower.
    held = {variable: slice(states[variable], states[variable] + 1) for variable in approximated}
    narrowed = {vs: t[tuple(held.get(v, slice(None)) for v in vs)] for vs, t in tables.items()}
    again, _ = _eliminate([1 if v in held else n for v, n in enumerate(sizes)], narrowed, most_work)
    again = [states[v] if v in held else state for v, state in enumerate(again)]
    return Solution(min(again, states, key=lambda s: total(tables, s)), False)


def total(tables: Tables, states: Sequence[int]) -> float:
    return sum(float(table[tuple(states[v] for v in vs)]) for vs, table in tables.items())


def _is_wide(sizes: Sequence[int], tables: Tables) -> bool:
    """Whether some set of variables each have many neighbours within that set."""
    pairs = [scope for scope in tables if len(scope) == 2 and min(sizes[v] for v in scope) > 1]
    while True:
        neighbours = Counter(v for pair in pairs for v in pair)
        left = [
            (a, b) for a, b in pairs if min(neighbours[a], neighbours[b]) >= _NEIGHBOURS_IF_WIDE
        ]
        if len(left) == len(pairs):
            return bool(left)
        pairs = left


def _eliminate(
    sizes: Sequence[int], tables: Tables, most_work: float
) -> tuple[list[int], list[int]]:
    live: dict[tuple[int, ...], NDArray[np.float64]] = {}
    mentions: list[dict[tuple[int, ...], None]] = [{} for _ in sizes]

    def add(variables: tuple[int, ...], table: NDArray[np.float64]) -> None:
        variables = tuple(v for v in variables if sizes[v] > 1)
        table = table.reshape([sizes[v] for v in variables])
        live[variables] = live[variables] + table if variables in live else table
        for variable in variables:
            mentions[variable][variables] = None

    def work(scopes: Sequence[tuple[int, ...]]) -> int:
        return prod(sizes[v] for v in {v for scope in scopes for v in scope})

    def priority(variable: int) -> tuple[int, int]:
        return work(list(mentions[variable])) // sizes[variable], variable

    for variables, table in tables.items():
        add(variables, table)
    queue = sorted(map(priority, range(len(sizes))))
    buckets: dict[int, Tables] = {}
    approximated = []
    while queue:
        _, variable = entry = heapq.heappop(queue)
        if variable in buckets or entry != priority(variable):
            continue
        bucket = buckets[variable] = {scope: live.pop(scope) for scope in mentions[variable]}
        parts: list[list[tuple[int, ...]]] = []
        for scope in sorted(bucket, key=len, reverse=True):
            for other in scope:
                del mentions[other][scope]
            part = next((p for p in parts if work([*p, scope]) <= max(most_work, work(p))), None)
            parts.append([scope]) if part is None else part.append(scope)
        if len(parts) > 1:
            approximated.append(variable)
        for part in parts:
            add(*_best_over(variable, {scope: bucket[scope] for scope in part}, sizes))
        for neighbour in {v for scope in bucket for v in scope} - {variable}:
            heapq.heappush(queue, priority(neighbour))

    states = [0] * len(sizes)
    for variable, tables in reversed(buckets.items()):
        costs = np.zeros(sizes[variable])
        for scope, table in tables.items():
            costs += table[tuple(slice(None) if v == variable else states[v] for v in scope)]
        states[variable] = int(costs.argmin())
    return states, approximated


def _best_over(
    variable: int, tables: Tables, sizes: Sequence[int]
) -> tuple[tuple[int, ...], NDArray[np.float64]]:
    others = tuple(sorted({v for scope in tables for v in scope} - {variable}))
    aligned = [
        np.ascontiguousarray(np.moveaxis(table, scope.index(variable), 0)).reshape(
            sizes[variable], *(sizes[v] if v in scope else 1 for v in others)
        )
        for scope, table in sorted(tables.items(), key=lambda item: item[1].size)
    ]
    best = np.full([sizes[v] for v in others], np.inf)
    step = max(_BATCH // best.size, 1)
    if step == 1 and len(others) > 1:
        return others, _best_in_slices(aligned, best)
    for start in range(0, sizes[variable], step):
        first, *rest = (table[start : start + step] for table in aligned)
        np.minimum(best, sum(rest, first).min(axis=0), out=best)
    return others, best


def _best_in_slices(aligned: Sequence[NDArray], best: NDArray) -> NDArray[np.float64]:
    """For a large result, one state of the first neighbour at a time, so that sums stay in cache.

    A state of the variable that a cheap one beats, whatever the other neighbours do, is skipped.
    """
    for index, into in enumerate(best):
        tables = [table[:, min(index, table.shape[1] - 1)] for table in aligned]
        flat = [table.reshape(len(table), -1) for table in tables]
        cheap = np.argsort(sum(table.min(1) for table in flat))[:_RIVALS]
        may_win = np.all([sum((t - t[state]).min(1) for t in flat) < 0 for state in cheap], 0)
        may_win[cheap] = True
        first, *rest = sorted((table[may_win] for table in tables), key=np.size)
        sum(rest, first).min(axis=0, out=into)
    return best

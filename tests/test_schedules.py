"""Schedules as data: complete, in order, within their memory, and free of deadlock."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest

from shardwright.pipeline.messages import timetable
from shardwright.planner.staged import schedules
from shardwright.planner.staged.schedules import Chunk, Order, simulate
from shardwright.planner.staged.units import cut_evenly


def drawn(seed):
    draw = random.Random(seed)
    ranks, in_groups = draw.randint(1, 5), seed % 2
    owners = [*range(ranks)] * draw.randint(1, 3)
    if not in_groups:
        draw.shuffle(owners)
    chunks = [Chunk(rank, *(draw.uniform(0, 2) for _ in range(5))) for rank in owners]
    order = Order(draw.uniform(1, 2), draw.random() < 0.5, in_groups)
    return chunks, ranks, draw.randint(1, 30), order


@pytest.mark.parametrize("seed", range(60))
def test_every_action_runs_once_after_those_that_it_needs(seed):
    chunks, ranks, count, order = given = drawn(seed)
    actions = simulate(*given)
    found = {action[:3]: action for own in actions for action in own}
    assert len(found) == sum(map(len, actions)) == 3 * len(chunks) * count
    for (kind, chunk, number), action in found.items():
        needs = {"F": [("F", chunk - 1)], "B": [("F", chunk), ("B", chunk + 1)]}
        for before in needs.get(kind, [("B", chunk)]):
            assert found.get((*before, number), action._replace(end=0)).end <= action.start
    for own, room in zip(actions, schedules.room(chunks, ranks, count, order), strict=True):
        assert schedules.most_kept(chunks, own, {}) <= room + 1e-9


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.parametrize("has_ties", [False, True])
def test_messages_complete_on_one_stream_without_buffering(seed, has_ties):
    """As on NCCL: a rank's sends and receives run in order, and each waits for its peer's."""
    chunks, ranks, count, order = drawn(seed)
    if has_ties:  # ranks then send to each other at the same simulated time
        chunks = [chunk._replace(forward=1, backward=1, weights=1, delay=0) for chunk in chunks]
    draw, numbers = random.Random(seed), range(len(chunks))
    edges = [(a, b) for a in numbers for b in numbers[a + 1 :] if b == a + 1 or draw.random() < 0.2]
    steps = [
        SimpleNamespace(
            rank=chunk.rank,
            outgoing=[b for a, b in edges if a == n],
            incoming=[a for a, b in edges if b == n],
        )
        for n, chunk in enumerate(chunks)
    ]
    actions, streams = simulate(chunks, ranks, count, order), []
    for rank in range(ranks):
        table, stream = timetable(actions, steps, rank), []
        for action in table.actions:
            stream += table.receives[action]
            stream += [m for m in table.taken if (m.kind, m.sender, m.microbatch) == action[:3]]
        streams.append(stream)
    while any(streams):
        met = {m for m, n in Counter(s[0] for s in streams if s).items() if n == 2}
        assert met
        streams = [s[1:] if s and s[0] in met else s for s in streams]


def test_bubbles_are_those_of_the_literature():
    def bubble(owners, order):
        share = 4 / len(owners)
        chunks = [Chunk(rank, share, 2 * share, 0, 0, 1) for rank in owners]
        return schedules.duration(simulate(chunks, 4, 16, order)) / 3 - 16

    assert bubble([0, 1, 2, 3], Order()) == pytest.approx(3, abs=1e-3)
    assert bubble([0, 1, 2, 3] * 2, Order(in_groups=True)) == pytest.approx(3 / 2, abs=1e-3)


def test_a_heavy_last_unit_gets_a_stage_with_fewer_others():
    assert cut_evenly([1, 1, 1, 1, 1, 1, 4], [0] * 7, 2) == [0, 5]

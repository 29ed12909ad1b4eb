"""Pipelines with cuts, a schedule and a number of microbatches drawn at random."""

import random
from dataclasses import replace
from unittest import mock

import torch
from parity import assert_same, assert_same_state, twins

import shardwright as sw
from shardwright.planner.staged import search
from shardwright.planner.staged.estimate import Stages, Weights
from shardwright.planner.staged.schedules import Order


def at_random(seed):
    arranged = search.arrange

    def drawn(*args):
        draw, best = random.Random(seed), arranged(*args)
        ranks, units = best.link.ranks, len(best.units)
        owners, in_groups = [*range(ranks)] * draw.randint(1, units // ranks), seed % 3 == 0
        if not in_groups:
            draw.shuffle(owners)
        starts = (0, *sorted(draw.sample(range(1, units), len(owners) - 1)))
        return replace(
            best,
            stages=Stages("drawn", starts, tuple(owners)),
            order=Order(draw.uniform(1, 2), draw.random() < 0.5, in_groups),
            weights=draw.choice(list(Weights)),
            recomputed=draw.choice([0, 0.5, 1]),
        )

    return mock.patch.object(search, "arrange", drawn)


def step_on_loss(model, twin, batch, scale=1.0, tolerance=2e-5):
    losses = [one(**batch).loss for one in (model, twin)]
    assert_same(*losses, "the loss", tolerance)
    for loss in losses:
        (loss * scale).backward()
    assert_same_state(model, twin, tolerance)
    for one in (model, twin):
        torch.optim.SGD(one.parameters(), lr=0.02).step()
        one.zero_grad()


def train_at_random(seed, make_model, make_batch, options):
    draw = random.Random(seed)
    options = {
        "microbatches": draw.randint(1, 7),
        "outputs": ["loss", "all"][seed % 4 == 3],
    } | options
    with at_random(seed):
        model, twin = twins(make_model, make_batch(7), **options)
    assert sw.plan_of(model).schedule.name.endswith("drawn")
    with at_random(seed):
        for scale in (1.0, 0.25):
            step_on_loss(model, twin, make_batch(7), scale)

"""Cuts a program into repeated blocks and the stretches between them."""

from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from shardwright.ir.graph import Scope
from shardwright.planner.spmd_program import Compute, SpmdProgram, Step


@dataclass(eq=False)
class Segment:
    """The steps of one repeated block, or of the stretch between two."""

    steps: list[Step]


class Occurrence(NamedTuple):
    segment: Segment
    block: Scope | None


def occurrences(spmd: SpmdProgram) -> list[Occurrence]:
    """In the order they run. Like blocks share a segment."""
    found: list[Occurrence] = []
    known: dict[Scope | None, Segment] = {}
    start = 0
    for repeat in (*spmd.repeats, None):
        stop = repeat.position if repeat else len(spmd.steps)
        for block, steps in groupby(spmd.steps[start:stop], lambda step: step.node.block):
            known[block] = Segment(list(steps))
            found.append(Occurrence(known[block], block))
        if repeat and repeat.like in known:
            found.append(Occurrence(known[repeat.like], repeat.block))
        start = stop
    return found


def checkpoint_around(step: Step) -> Scope | None:
    return next((scope for scope in step.scopes if scope.checkpoint is not None), None)


def saves(step: Step) -> bool:
    tracked = any(slot.value.requires_grad for slot in step.results)
    return isinstance(step, Compute) and tracked and any(step.node.saved)


def repeated_steps(steps: list[Step], all_recomputed: bool) -> set[Step]:
    """Those that backward runs again. Recomputation stops once all that was saved is back."""
    again: set[Step] = set()
    for checkpoint, group in groupby(steps, lambda step: all_recomputed or checkpoint_around(step)):
        run = list(group)
        last = max((i for i, step in enumerate(run) if saves(step)), default=None)
        if checkpoint and last is not None:
            saved = run[last].node.saved
            again.update(run[: last + bool(saved.results or saved.scratch)])
    return {
        step
        for step in again
        if not (isinstance(step, Compute) and step.node.representative.kept_by_policy)
    }

"""Hands a block's activation checkpointing to the compiler, where the block is one graph."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby

from shardwright.ir.graph import Scope
from shardwright.planner.cost.segments import checkpoint_around
from shardwright.planner.spmd_program import Redistribute, SpmdProgram, Step


@dataclass(eq=False)
class RecomputedScope(Scope):
    """Replaces a checkpoint. Its steps become a graph that saves only its inputs."""


def replace_checkpoints(spmd: SpmdProgram, is_traceable: Callable[[Step], bool]) -> SpmdProgram:
    """Backward then recomputes only what it needs, fused with its own kernels."""
    steps: list[Step] = []
    for _, group in groupby(spmd.steps, lambda step: step.scopes[:1]):
        unit = list(group)
        gathers = [x for x in unit if isinstance(x, Redistribute) and x.of_parameters]
        is_one_graph = all(step in gathers or is_traceable(step) for step in unit)
        checkpoints = set(map(checkpoint_around, unit))
        block_count = len({step.node.block for step in unit} - {None})
        if is_one_graph and len(checkpoints) == 1 and None not in checkpoints and block_count == 1:
            scopes = (RecomputedScope(unit[0].scopes[0].name),)
            unit = [replace(step, scopes=scopes) for step in unit]
        steps += unit
    return replace(spmd, steps=steps)

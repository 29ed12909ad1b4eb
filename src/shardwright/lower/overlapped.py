"""Makes one instruction of a collective and the `linear`s that it hides behind."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

import torch

from shardwright.lower.instructions import Instruction
from shardwright.planner.cost.overlapped_products import Overlap, find_overlaps
from shardwright.planner.spmd_program import SpmdProgram, Step
from shardwright.runtime.overlapped import linear_then_move, move_then_linears
from shardwright.runtime.redistribute import redistribute

Chosen = list[tuple[Overlap, int]]  # each with its number of chunks


def with_adjacent_steps(spmd: SpmdProgram) -> tuple[SpmdProgram, Chosen]:
    """The steps of each overlap come together, where its first product was."""
    chosen: Chosen = []
    users, finals = spmd.users(), set(spmd.finals)
    places: dict[Step, list[Step]] = {}
    for _, steps in groupby(spmd.steps if spmd.overlaps else (), lambda step: step.node.block):
        for one in find_overlaps(list(steps), spmd.mesh, False):
            (inner,) = one.move.operands if one.follows else one.move.results
            run: list[Step] = (
                [*one.products, one.move] if one.follows else [one.move, *one.products]
            )
            is_private = inner not in finals and set(run).issuperset(users[inner])
            is_free = places.keys().isdisjoint([*run, *one.before])
            if one.key in spmd.overlaps and is_private and is_free:
                chosen.append((one, spmd.overlaps[one.key]))
                places |= {step: [] for step in (*run, *one.before)}
                places[one.products[0]] = [*one.before, *run]
    ordered = [new for step in spmd.steps for new in places.get(step, [step])]
    return replace(spmd, steps=ordered), chosen


def overlapped(body: Sequence[Instruction], chosen: Chosen) -> list[Instruction]:
    """An overlap stays apart where a rank may skip a product, or rows are packed in between."""
    producers = {one.step.results[0]: one for one in body if one.step and one.step.results}
    places: dict[Instruction, list[Instruction]] = {}
    for overlap, chunks in chosen:
        move = producers[overlap.move.results[0]]
        products = [producers[step.results[0]] for step in overlap.products]
        if move.function is not redistribute or not all(map(_is_plain, products)):
            continue
        plan, source = move.args
        weights = [x for one in products for x in (*one.args, None)[1:3]]
        if overlap.follows and source is products[0].results[0]:
            args = plan, chunks, products[0].args[0], *weights
            last, new = move, Instruction(linear_then_move, args, move.results)
        elif all(one.args[0] is move.results[0] for one in products):
            results = [one.results[0] for one in products]
            args = plan, chunks, source, *weights
            last, new = products[-1], Instruction(move_then_linears, args, results, single=False)
        else:
            continue
        remade = tuple(dict.fromkeys(pair for one in products for pair in one.remade))
        steps = [made_step for one in (move, *products) if (made_step := one.step)]
        places |= {one: [] for one in (move, *products)}
        places[last] = [replace(new, scopes=move.scopes, remade=remade, fused_steps=steps)]
    return [new for one in body for new in places.get(one, [one])]


def _is_plain(one: Instruction) -> bool:
    return one.function is torch.ops.aten.linear.default and not one.kwargs

"""Gives the instructions that would save a cheap result its recipe instead."""

import operator
from collections.abc import Sequence
from dataclasses import replace
from itertools import groupby

from shardwright.lower.instructions import Instruction, Name, Table, Variable
from shardwright.planner.cost.cheap_ops import Remade, find_remade
from shardwright.planner.spmd_program import SpmdProgram
from shardwright.runtime.remade import Recipe
from shardwright.utils.trees import map_leaves


def remade_in(spmd: SpmdProgram) -> Remade:
    total = Remade({}, set(), set())
    for block, steps in groupby(spmd.steps, lambda step: step.node.block):
        if (policy := spmd.policies.get(block)) and policy.recomputes_cheap:
            found = find_remade(list(steps), spmd.mesh)
            total.dropped.update(found.dropped)
            total.steps.update(found.steps)
            total.kept.update(found.kept)
    return total


def with_recipes(body: Sequence[Instruction], remade: Remade, table: Table) -> list[Instruction]:
    makers = {name: one for one in body if one.step in remade.steps for name in one.results}
    recipes: dict[Name, Name] = {}
    new: list[Instruction] = []

    def recipe(item: object) -> object:
        if not isinstance(item, Name) or (one := makers.get(item)) is None:
            return item
        if item not in recipes:
            args, kwargs = map_leaves(recipe, (one.args, one.kwargs))
            call = Instruction(Recipe, (table.constant(one.function), *args), [Variable()])
            new.append(replace(call, kwargs=kwargs, scopes=one.scopes))
            if not one.single:
                args = table.constant(operator.getitem), *call.results, one.results.index(item)
                new.append(Instruction(Recipe, args, [Variable()], scopes=one.scopes))
            recipes[item] = new[-1].results[0]
        return recipes[item]

    for one in body:
        dropped = remade.dropped.get(one.step, []) if one.step else []
        pairs = tuple((slot, recipe(slot)) for slot in dropped)
        new.append(replace(one, remade=pairs) if pairs else one)
    return new

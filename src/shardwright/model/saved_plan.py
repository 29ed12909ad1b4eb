"""Following a plan that was made earlier."""

import os
from collections.abc import Mapping
from dataclasses import replace
from math import prod

from torch import nn

from shardwright.errors import ShardingError, unknown
from shardwright.layout.dtensor import torch_placements
from shardwright.layout.placements import stage_of
from shardwright.model.options import BATCHES, OUTPUTS, Options, resolve_pins
from shardwright.params.shard import named_parameters
from shardwright.planner.request import OPTIMIZER_STATES, ROLES
from shardwright.plans.plan import Plan

PlanSource = Plan | str | os.PathLike[str] | None


def load_plan(plan: PlanSource, world: int | None = None) -> Plan | None:
    if not isinstance(plan, (Plan, str, os.PathLike, type(None))):
        raise ShardingError(f"plan must be a Plan or the path of a saved one, not {plan!r}.")
    loaded = plan if plan is None or isinstance(plan, Plan) else Plan.load(plan)
    if loaded and world and prod(loaded.mesh.values()) != world:
        raise ShardingError(
            f"The plan is for the mesh {loaded.mesh}, but the world has {world} ranks."
        )
    return loaded


def follow_plan(options: Options, plan: Plan, model: nn.Module, mesh: Mapping[str, int]) -> Options:
    """Options that store parameters as `plan` says, if it was made for this model and mesh."""
    if list(plan.mesh.items()) != list(mesh.items()):
        raise ShardingError(f"The plan is for the mesh {plan.mesh}, not {dict(mesh)}.")
    shapes = {name: tuple(parameter.shape) for name, parameter in named_parameters(model)}
    for name in shapes | plan.parameters:
        if shapes.get(name) != plan.parameters.get(name):
            planned, own = (found.get(name, "missing") for found in (plan.parameters, shapes))
            raise ShardingError(
                f"The plan is for another model: '{name}' is {planned} there, and {own} here."
            )
    for name, dims in options.stored.items():
        if torch_placements(dims) != tuple(plan.placements[name]):
            raise ShardingError(
                f"The pin on '{name}' conflicts with the plan's {plan.placements[name]}."
            )
    recomputes = {"full": plan.blocks > 0, "none": False}.get(options.recompute)
    if recomputes not in (None, plan.recomputed_blocks > 0 if recomputes else plan.recomputes):
        raise ShardingError(
            f"recompute={options.recompute!r} conflicts with the plan. Leave one out."
        )
    for role in set(plan.roles.values()) - {*ROLES, "styled"}:
        raise unknown("The plan has the unknown role", role, ROLES)
    if plan.optimizer not in OPTIMIZER_STATES:
        raise unknown("The plan has the unknown optimizer", plan.optimizer, OPTIMIZER_STATES)
    if any(role not in ("auto", plan.roles[axis]) for axis, role in options.roles.items()):
        raise ShardingError(f"roles={options.roles} conflicts with the plan's {plan.roles}.")
    if plan.outputs not in OUTPUTS:
        raise unknown("The plan has the unknown outputs", plan.outputs, OUTPUTS)
    if plan.batch not in BATCHES or options.batch not in (None, plan.batch):
        raise ShardingError(f"The plan is for batch={plan.batch!r}, not {options.batch!r}.")
    stored = resolve_pins(plan.placements, model, list(mesh), stages=True)
    for axis, index in filter(None, map(stage_of, stored.values())):
        if [*plan.roles.values()][axis] != "pipeline" or index >= [*mesh.values()][axis]:
            raise ShardingError(f"The plan puts weights on stage {index}, which its mesh lacks.")
    return replace(
        options,
        stored=stored,
        roles=plan.roles,
        batch=plan.batch,
        microbatches=options.microbatches or (max(plan.microbatches, 1) if plan.schedule else None),
        outputs=options.outputs or plan.outputs,
        parameter_share=None,
        memory=options.memory or plan.memory_budget,
        optimizer=options.optimizer or plan.optimizer,
        accumulate=options.accumulate or plan.accumulate,
        imbalance=options.imbalance or (max(plan.imbalance.most, 1) if plan.imbalance else None),
    )

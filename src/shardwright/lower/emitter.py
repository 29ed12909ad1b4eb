"""Emits an instruction for each step, and places the prefetches of weights."""

from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING

from shardwright.layout.sizes import depends_on_data
from shardwright.lower.compiled.recomputation import RecomputedScope
from shardwright.lower.compute_steps import expect
from shardwright.lower.instructions import Instruction, Symbols, Variable
from shardwright.lower.masks import find_masks
from shardwright.lower.mixtures import MixtureLowering, is_mixture, recomputed_choices
from shardwright.lower.parameter_groups import ParameterGroups
from shardwright.lower.prefetches import Prefetches
from shardwright.planner.cost.overlap import with_overlap
from shardwright.planner.spmd_program import BlockPolicy, Compute, Redistribute, Slot, Step
from shardwright.runtime.attention.block_mask import BlockMaskCache
from shardwright.runtime.kernels import build_block_masks
from shardwright.runtime.param_buckets import get_local_weights, reshard_after_forward, unshard
from shardwright.runtime.redistribute import Redistribution, plan_redistribution, redistribute

if TYPE_CHECKING:
    from shardwright.lower.lowering import Lowering


class Emitter:
    """A unit is an outermost block or checkpoint, or one step outside them all."""

    def __init__(self, lowering: "Lowering") -> None:
        self._spmd = spmd = lowering.spmd
        self._table, self._body, self._ops = lowering.table, lowering.body, lowering.ops
        self._mesh_ctx, self._skipping = lowering.mesh_ctx, lowering.variant.skipping
        self._mixtures = MixtureLowering(self._table, self._body, self._ops, spmd.schedules)
        self._choices = recomputed_choices(spmd.steps)
        self._users, self._finals = spmd.users(), set(spmd.finals)
        # A compiled backward may recompute from any weight.
        saved_values = None if lowering.compiler else lowering.saved_values
        self._groups = ParameterGroups(
            spmd, self._mesh_ctx, lowering.reduce_dtype, lowering.merged_weights, saved_values
        )
        self._prefetches = Prefetches()
        self._buckets_to_reshard: list[Variable] = []
        self._block_masks: dict[Compute, Variable] = {}  # of each masked attention

    def emit_body(self) -> list[Instruction]:
        hoisted = self._add_block_masks()
        for _, unit in groupby(self._spmd.steps, lambda step: step.scopes[:1] or step):
            start = len(self._body)
            self._add_unit([step for step in unit if step not in hoisted])
            self._prefetches.end_unit(start)
            if any(instruction.function is expect for instruction in self._body[start:]):
                self._prefetches.start_none_before(len(self._body))  # a program may stop there
        return [*self._mixtures.memos, *self._prefetches.merged_into(self._body)]

    def _add_block_masks(self) -> set[Step]:
        """Opens the program by reading all masks, and returns the steps that this took."""
        masks, steps = find_masks(self._spmd, self._skipping)
        self._add_unit([replace(step, scopes=()) for step in steps])
        args, results = [], [Variable() for _ in masks]
        for mask, result in zip(masks, results, strict=True):
            first, static = mask.users[0], None
            local_op = self._ops.local_op(first, "attention", skips=False)
            if mask.is_static:
                static = self._table.entry(mask, lambda _: BlockMaskCache(True))
            args.append((local_op, static, first.operands[3:] if mask.is_early else None))
            self._block_masks |= dict.fromkeys(mask.users, result)
        if masks:
            self._body.append(Instruction(build_block_masks, tuple(args), results, single=False))
        return set(steps)

    def _add_unit(self, unit: list[Step]) -> None:
        unit, overlapping = with_overlap(unit)
        starting = {steps[0]: mixture for mixture, steps in overlapping.items()}
        for step in unit:
            if step in starting:
                self._mixtures.start(starting[step])
            if is_mixture(step):
                self._mixtures.finish(step)
            elif isinstance(step, Compute):
                self._ops.add(step, self._block_masks.get(step))
                if step in self._choices:
                    self._mixtures.choose_once(step)
            elif step.of_parameters:
                self._add_bucket(step)
            else:
                self._add_redistribution(step)
        while self._buckets_to_reshard:
            inside, results = set(unit), [slot for step in unit for slot in step.results]
            outputs = [
                x for x in results if x in self._finals or not inside.issuperset(self._users[x])
            ]
            args = self._buckets_to_reshard.pop(0), *outputs
            self._body.append(Instruction(reshard_after_forward, args))

    def _plan_redistribution(self, source: Slot, target: Slot, symbols: Symbols) -> Redistribution:
        shape = source.value.shape
        return plan_redistribution(source.layout, target.layout, shape, self._mesh_ctx, symbols)

    def _add_redistribution(self, step: Redistribute) -> None:
        (source,), (target,) = step.operands, step.results
        key = source.layout, target.layout, source.value.shape
        build = partial(self._plan_redistribution, source, target)
        is_late = any(map(depends_on_data, source.value.shape))
        plan = self._ops.built_late(build, step) if is_late else self._table.entry(key, build)
        self._body.append(
            Instruction(redistribute, (plan, source), [target], scopes=step.scopes, step=step)
        )

    def _add_bucket(self, step: Redistribute) -> None:
        add = partial(
            Instruction, results=step.results, single=False, scopes=step.scopes, step=step
        )
        values = (slot.value for slot in step.operands)
        is_cast = any(x.dtype != x.node.source.stored_dtype for x in values)
        if not (self._mesh_ctx.storage.groups or is_cast):
            self._body.append(add(get_local_weights, tuple(step.operands)))
            return
        group = self._groups.get_group(step)
        is_checkpointed = any(scope.checkpoint is not None for scope in step.scopes)
        bucket, token = self._prefetches.add(
            self._table.constant(group), group.specs, is_checkpointed, step.operands
        )
        policy = self._spmd.policies.get(step.node.block, BlockPolicy.KEEP)
        is_recomputed = any(isinstance(scope, RecomputedScope) for scope in step.scopes)
        reshards = is_recomputed or (not is_checkpointed and policy.reshards)
        self._buckets_to_reshard += [bucket] * reshards
        self._body.append(add(unshard, (bucket, token, reshards)))

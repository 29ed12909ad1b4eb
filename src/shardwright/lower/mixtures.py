"""Lowers a mixture of experts to its two halves, and makes a recomputed router repeat itself."""

from collections.abc import Mapping, Sequence
from typing import TypeGuard

import torch

from shardwright.ir.experts import Experts
from shardwright.ir.graph import Node
from shardwright.lower.compute_steps import ComputeLowering
from shardwright.lower.instructions import Instruction, Table, Variable
from shardwright.planner.cost.segments import checkpoint_around
from shardwright.planner.request import IMBALANCE
from shardwright.planner.spmd_program import Compute, Step
from shardwright.runtime.experts.mixture import Schedule, start_mixture
from shardwright.runtime.experts.replay import chosen_once, new_memo, values_at
from shardwright.runtime.local_op import run_local

aten = torch.ops.aten
_CHOOSING = (
    *(aten.topk.default, aten.sort.default, aten.sort.stable, aten.max.dim, aten.min.dim),
    *(aten.argsort.default, aten.argsort.stable, aten.argmax.default, aten.argmin.default),
)


def is_mixture(step: Step) -> TypeGuard[Compute]:
    return isinstance(step, Compute) and isinstance(step.node.op, Experts) and step.rule is not None


def recomputed_choices(steps: Sequence[Step]) -> set[Step]:
    """The steps inside checkpoints at which routers choose experts."""
    found: set[Step] = set()
    routing = set()
    for step in reversed(steps):
        if not checkpoint_around(step):
            continue
        if is_mixture(step):
            routing.add(step.operands[1])
        elif not routing.isdisjoint(step.results) and not step.node.flops:
            routing.update(step.operands)
            if isinstance(step, Compute) and step.node.op in _CHOOSING:
                found.add(step)
    return found


class MixtureLowering:
    """Appends to `body`. `memos` must run before it, outside every checkpoint."""

    def __init__(
        self,
        table: Table,
        body: list[Instruction],
        ops: ComputeLowering,
        schedules: Mapping[Node, Schedule],
    ) -> None:
        self.memos: list[Instruction] = []
        self._table, self._body, self._ops, self._schedules = table, body, ops, schedules
        self._started: dict[Step, Variable] = {}

    def _memo(self) -> Variable:
        self.memos.append(Instruction(new_memo, (), [memo := Variable()]))
        return memo

    def start(self, step: Compute) -> None:
        schedule = self._schedules.get(step.node.representative, Schedule(1, IMBALANCE))
        schedule = schedule._replace(hides=any(scope.is_selective for scope in step.scopes))
        args = (
            self._ops.local_op(step, "experts", skips=False),
            self._table.constant(schedule, (Schedule, schedule)),
            self._memo() if checkpoint_around(step) else None,
            *step.operands,
        )
        self._started[step] = started = Variable()
        self._body.append(
            Instruction(start_mixture, args, [started], scopes=step.scopes, part_of=step)
        )

    def finish(self, step: Compute) -> None:
        if step not in self._started:
            self.start(step)
        local_op = self._ops.local_op(step, "experts", skips=False)
        args = local_op, self._ops.seed() if step.node.random else None, self._started[step]
        self._body.append(
            Instruction(
                run_local,
                args,
                step.results,
                scopes=step.scopes,
                annotations=step.node.annotations,
                uneven=not step.node.experts.is_grouped,
                step=step,
            )
        )

    def choose_once(self, step: Compute) -> None:
        """Rewrites the instruction that was just made for the step."""
        one, (*values, indices) = self._body.pop(), step.results
        args = (self._memo(), self._table.constant(one.function), *one.args)
        self._body.append(
            Instruction(
                chosen_once, args, [indices], kwargs=one.kwargs, scopes=step.scopes, part_of=step
            )
        )
        if values:
            args = step.operands[0], step.node.named()["dim"], indices
            self._body.append(Instruction(values_at, args, values, scopes=step.scopes, step=step))

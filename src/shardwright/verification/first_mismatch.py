"""Finds the first step of a program whose sharded result differs from its op's on full tensors."""

from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.mesh_context import MeshContext
from shardwright.ir.graph import fill
from shardwright.ir.ops import op_name
from shardwright.layout.placements import Layout, of_data, of_gradient, replicated
from shardwright.layout.sizes import substitute
from shardwright.lower.instructions import SEED, SYMBOLS, Instruction, Symbols, TableEntry, Variable
from shardwright.lower.program_body import DirectBody
from shardwright.model.compiled_forward import CompiledForward
from shardwright.planner.spmd_program import Compute, Slot
from shardwright.runtime.param_buckets import reshard_after_forward
from shardwright.runtime.redistribute import plan_redistribution, redistribute_no_grad
from shardwright.utils.trees import leaves, map_leaves
from shardwright.verification.differences import relative_error


class MismatchFinder:
    """Runs the program one instruction at a time, and tests each with a random gradient."""

    def __init__(
        self,
        compiled: CompiledForward,
        sources: Sequence[Tensor],
        mesh_ctx: MeshContext,
        tolerance: float,
    ) -> None:
        assert isinstance(compiled.program.body, DirectBody)
        self._body, self._mesh_ctx, self._tolerance = compiled.program.body, mesh_ctx, tolerance
        self._symbols: Symbols = {}
        self._values: dict[Slot | Variable, Any] = dict(
            zip(self._body.source_slots, sources, strict=True)
        )
        self._values |= {SYMBOLS: self._symbols, SEED: 0}
        self._table = self._body.lowered.instructions.table.build({})

    def first_mismatch(self) -> str | None:
        instructions = self._body.lowered.instructions
        detached: set[Slot] = set()
        for instruction in (*instructions.seeds, *instructions.body):
            if instruction.function is reshard_after_forward:
                continue
            for slot in instruction.reads:
                if isinstance(slot, Slot) and slot not in detached:
                    detached.add(slot)
                    self._values[slot] = (
                        self._values[slot].detach().requires_grad_(slot.value.requires_grad)
                    )
            args, kwargs = map_leaves(self._look_up, (instruction.args, instruction.kwargs))
            out = instruction.function(*args, **kwargs)
            self._values.update(
                zip(instruction.results, [out] if instruction.single else out or (), strict=False)
            )
            fault = self._test(instruction) if instruction.step else 0
            if fault := self._mesh_ctx.control.largest([fault])[0]:
                return self._name(instruction, ("gradient", "result")[fault - 1])
        return None

    def _look_up(self, item: object) -> object:
        if isinstance(item, TableEntry):
            return self._table[item.index]
        return self._values[item] if isinstance(item, (Slot, Variable)) else item

    def _redistributed(self, x: Tensor, slot: Slot, source: Layout, target: Layout) -> Tensor:
        x = torch_private.piece_of(x)
        if source == target:
            return x.detach()
        return redistribute_no_grad(
            x.detach(),
            plan_redistribution(
                source, target, slot.value.shape, self._mesh_ctx, self._symbols
            ).forward,
        )

    def _test(self, instruction: Instruction) -> int:
        """2 if a result is wrong, 1 if only a gradient is."""
        step, full = instruction.step, replicated(self._mesh_ctx.shape)
        assert step is not None
        if isinstance(step, Compute) and (step.node.random or step.node.has_data_dependent_shape):
            return 0
        operands = [
            self._redistributed(self._values[s], s, of_data(s.layout), full)
            .to(s.value.dtype)
            .requires_grad_(s.value.requires_grad)
            for s in step.operands
        ]
        wanted = [x.view_as(x) for x in operands]
        if isinstance(step, Compute):
            args, kwargs = map_leaves(
                lambda x: substitute(x, self._symbols), fill(step.node, operands)
            )
            with torch.autocast("cpu", step.node.autocast, enabled=bool(step.node.autocast)):
                wanted = [
                    x
                    for x in leaves([step.node.function(*args, **kwargs)])
                    if isinstance(x, Tensor)
                ]
        got = [
            self._redistributed(self._values[s], s, of_data(s.layout), full) for s in step.results
        ]
        if self._mesh_ctx.control.largest([self._differ(got, wanted)])[0]:
            return 2
        tracked = [
            i
            for i, x in enumerate(wanted)
            if x.requires_grad and step.results[i].value.requires_grad
        ]
        if not tracked:
            return 0
        generator = torch.Generator().manual_seed(0)
        grads = [
            torch.randn(wanted[i].shape, generator=generator).to(wanted[i].dtype) for i in tracked
        ]
        results = [step.results[i] for i in tracked]
        local_grads = [
            self._redistributed(g, s, full, of_gradient(s.layout))
            for g, s in zip(grads, results, strict=True)
        ]
        inputs = {
            slot: [x for s, x in zip(step.operands, operands, strict=True) if s is slot]
            for slot in step.operands
            if slot.value.requires_grad
        }
        grad = partial(torch.autograd.grad, materialize_grads=True, retain_graph=True)
        local = grad(
            [self._values[s] for s in results], [self._values[s] for s in inputs], local_grads
        )
        found = [
            self._redistributed(g, s, of_gradient(s.layout), full)
            for g, s in zip(local, inputs, strict=True)
        ]
        outputs = [wanted[i] for i in tracked]
        right = [reduce(torch.add, grad(outputs, same, grads)) for same in inputs.values()]
        return self._differ(found, right)

    def _differ(self, got: Sequence[Tensor], wanted: Sequence[Tensor]) -> int:
        return int(
            any(relative_error(a, b) > self._tolerance for a, b in zip(got, wanted, strict=True))
        )

    @staticmethod
    def _name(instruction: Instruction, what: str) -> str:
        assert instruction.step is not None
        node = instruction.step.node
        step = (
            op_name(node.op)
            if isinstance(instruction.step, Compute)
            else "the exchange before " + op_name(node.op)
        )
        return f"the {what} of {step} in '{node.module or 'the model'}'"

"""Gives instructions arguments that a graph can take, in place of Python objects."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

from shardwright.compiler.arguments import FlatArguments
from shardwright.ir.ops import Attention
from shardwright.layout.sizes import is_symbolic
from shardwright.lower.compiled.traceable import is_dropout
from shardwright.lower.instructions import Instruction, Variable
from shardwright.planner.spmd_program import Compute
from shardwright.runtime.kernels.graph_attention import attend_in_graph, select_attention_form
from shardwright.runtime.kernels.graph_dropout import apply_dropout, compute_shard_seed
from shardwright.runtime.live.packing import LocalRows, pack, unpack
from shardwright.runtime.overlapped import linear_then_move, move_then_linears
from shardwright.runtime.redistribute import convert_for_graph, redistribute

COLLECTIVE_FUNCTIONS = (redistribute, linear_then_move, move_then_linears)


def _flatten_argument(argument: object) -> FlatArguments:
    return FlatArguments([argument])


class GraphFormConverter:
    """Each object is converted once in a call of the program, however many blocks use it.

    Attributes:
        preparation: The conversions that the caller has yet to place, outside all blocks.
    """

    def __init__(self) -> None:
        self.preparation: list[Instruction] = []
        self._converted: dict[Hashable, Variable] = {}

    def _add_preparation(
        self, function: Callable[..., object], *args: Hashable, **kwargs: Any
    ) -> Variable:
        key = function, args, tuple(kwargs.items())
        if key not in self._converted:
            converted, self._converted[key] = Variable(), Variable()
            self.preparation += [
                Instruction(function, args, [converted], kwargs=kwargs),
                Instruction(_flatten_argument, (converted,), [self._converted[key]]),
            ]
        return self._converted[key]

    def convert_instruction(self, instruction: Instruction) -> Instruction:
        step, (first, *others) = instruction.step, instruction.args or [None]
        if instruction.function in (pack, unpack):
            indices = self._add_preparation(LocalRows.get_graph_indices, first)
            return replace(instruction, args=(indices, *others))
        if instruction.function in COLLECTIVE_FUNCTIONS:
            move = step or instruction.fused_steps[0]
            value, live = move.results[0].value, move.results[0].value.node.live
            dims = {dim for dim, size in enumerate(value.shape) if is_symbolic(size)}
            if isinstance(first, Variable) and live:  # a plan for unpadded tokens
                dims = {live.dims[len(value.node.operands) + value.index].tokens} - {None}  # type: ignore[assignment]
            plan = self._add_preparation(convert_for_graph, first, tuple(sorted(dims)))
            return replace(instruction, args=(plan, *others))
        if isinstance(step, Compute) and isinstance(step.node.op, Attention):
            is_learned = any(slot.value.requires_grad for slot in step.operands[3:])
            form = self._add_preparation(
                select_attention_form, first, is_learned, **instruction.kwargs
            )
            return replace(
                instruction, function=attend_in_graph, args=(form, *others[1:]), kwargs={}
            )
        if isinstance(step, Compute) and is_dropout(step):
            seed = self._add_preparation(compute_shard_seed, first, others[0])
            arguments = seed, others[1], step.node.named()["p"]
            return replace(instruction, function=apply_dropout, args=arguments, kwargs={})
        return instruction

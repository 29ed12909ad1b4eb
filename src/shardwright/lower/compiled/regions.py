"""Replaces each run of traceable instructions, usually a whole block, with one compiled call."""

import operator
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from functools import cache, partial, reduce
from itertools import groupby
from math import prod
from typing import TYPE_CHECKING, Any

from torch import Tensor

from shardwright import torch_private
from shardwright.compiler.compiler import MIN_COMPILED_ELEMENTS, Compiler
from shardwright.compiler.function import CompiledFunction, FunctionOptions
from shardwright.compiler.partitioning import SavePolicy
from shardwright.ir.graph import Value
from shardwright.layout.placements import bind, local_shape
from shardwright.layout.sizes import is_symbolic, substitute, typical
from shardwright.lower.compiled.graph_forms import COLLECTIVE_FUNCTIONS, GraphFormConverter
from shardwright.lower.compiled.matmuls import (
    LinearMerger,
    find_gradient_origins,
    scale_narrow_side,
)
from shardwright.lower.compiled.recomputation import RecomputedScope
from shardwright.lower.fx_modules import build_flat_function, describe_instructions
from shardwright.lower.instructions import Instruction, Name, Symbols, TableEntry
from shardwright.planner.spmd_program import Compute, Slot, SpmdProgram
from shardwright.runtime.kernels.graph_attention import attend_in_graph
from shardwright.runtime.live.packing import pack, unpack
from shardwright.runtime.local_op import run_local
from shardwright.runtime.param_buckets import get_local_weights, unshard
from shardwright.runtime.redistribute import redistribute
from shardwright.utils.trees import leaves

if TYPE_CHECKING:
    from shardwright.lower.lowering import Lowering

_MIN_FUSIBLE_OPS = 2  # in a region; with fewer, a graph would run the same kernels


def compile_regions(lowering: "Lowering") -> list[Instruction]:
    """Returns the new body of the program."""
    return _RegionBuilder(lowering).body


class _RegionBuilder:
    def __init__(self, lowering: "Lowering") -> None:
        assert lowering.compiler is not None
        self._lowering, self._compiler = lowering, lowering.compiler
        self._converter = GraphFormConverter()
        body = _move_gathers_to_front(lowering.body)
        self._last_reader = {
            name: instruction for instruction in body for name in instruction.reads
        }
        self._finals = set(lowering.finals)
        self._has_blocks = any(step.node.block for step in lowering.spmd.steps)
        self._learned_values = _find_learned_values(lowering.spmd)
        self._gradient_origins = find_gradient_origins(lowering.spmd)
        self.body: list[Instruction] = []
        for outermost, unit in groupby(body, lambda instruction: instruction.scopes[:1]):
            start = len(self.body)
            runs = groupby(unit, lambda x: (self._is_traceable(x), x.scopes))
            for (is_traceable, _), group in runs:
                run = list(group)
                start = start if outermost else len(self.body)
                for part in self._split_by_outputs(run) if is_traceable else [run]:
                    self.body += self._compile_run(part) if is_traceable else part
                self.body[start:start] = self._converter.preparation
                start += len(self._converter.preparation)
                self._converter.preparation = []

    def _is_traceable(self, instruction: Instruction) -> bool:
        function = instruction.function
        if function in (pack, unpack):
            return not any(scope.is_selective for scope in instruction.scopes)
        if instruction.fused_steps:
            return all(map(self._lowering.is_traceable, instruction.fused_steps))
        step = instruction.step
        if step is None or not self._lowering.is_traceable(step):
            return False
        if isinstance(function, torch_private.OpOverload):
            return function is step.node.op  # and was not rewritten to write in place
        return function in (redistribute, run_local)

    def _split_by_outputs(self, run: list[Instruction]) -> list[list[Instruction]]:
        """Outside blocks, outputs that share no activation can each have their own backward."""
        if run[0].scopes:
            return [run]
        parts: list[list[Instruction]] = [[]]
        previous = 0
        for instruction in run:
            slots = (x for x in instruction.results if isinstance(x, Slot))
            tracked = (self._gradient_origins[x] for x in slots if x.value.requires_grad)
            origins = reduce(operator.or_, tracked, 0) or previous
            if previous and origins != previous:
                parts.append([])
            parts[-1].append(instruction)
            previous = origins
        return parts

    def _compile_run(self, run: list[Instruction]) -> list[Instruction]:
        scopes = run[0].scopes
        is_recomputed = any(isinstance(scope, RecomputedScope) for scope in scopes)
        if not is_recomputed and (not _is_worth_compiling(run) or self._is_negligible(run)):
            return run
        inside = set(run)
        outputs = [
            name
            for instruction in run
            for name in instruction.results
            if name in self._finals or self._last_reader.get(name, instruction) not in inside
        ]
        block = next((x.step.node.block for x in run if x.step and x.step.node.block), None)
        policy = SavePolicy.INPUTS if is_recomputed else SavePolicy.FASTEST
        if (block_policy := self._lowering.policies.get(block)) and block_policy.recomputes_cheap:
            policy = policy if is_recomputed else SavePolicy.SMALLEST
        unused = [
            index
            for index, name in enumerate(outputs)
            if name in self._lowering.unused_finals
            and self._last_reader.get(name, run[0]) in inside
        ]
        options = FunctionOptions(policy, any(map(self._is_collective, run)), frozenset(unused))
        merged = self._lowering.merged_weights
        converted = list(map(self._converter.convert_instruction, run))
        converted = scale_narrow_side(converted, outputs, merged)
        merger = LinearMerger(converted, merged, self._lowering.mesh_ctx)
        name = (
            f"the block {block.first.name!r}" if block and block.first else "the ops outside blocks"
        )
        call = _build_call(
            self._compiler, name, merger.body, outputs, options, self._list_hints(run)
        )
        # A rank that falls back to eager ops saves other tensors than one that runs the graphs.
        call.uneven = bool(self._lowering.mesh_ctx.storage.groups)
        return [replace(instruction, scopes=scopes) for instruction in (*merger.preparation, call)]

    def _is_negligible(self, run: Sequence[Instruction]) -> bool:
        """Beside repeated blocks, masks, positions and small tensors do not repay a compilation."""
        if run[0].scopes or not self._has_blocks:
            return False
        values = [x.value for i in run for x in i.results if isinstance(x, Slot)]
        activations = (x for x in values if x in self._learned_values)
        return all(prod(map(typical, x.shape)) < MIN_COMPILED_ELEMENTS for x in activations)

    @staticmethod
    def _is_collective(instruction: Instruction) -> bool:
        return instruction.function in COLLECTIVE_FUNCTIONS

    def _list_hints(self, run: Sequence[Instruction]) -> list[object]:
        """Returns arguments that give the sizes of the run's inputs that vary between calls."""
        lowering = self._lowering
        produced = {name for instruction in run for name in instruction.results}
        hints: dict[object, None] = {}
        for slot in (name for instruction in run for name in instruction.reads):
            if not isinstance(slot, Slot) or slot in produced or slot in lowering.unpadded_slots:
                continue
            if any(map(is_symbolic, slot.value.shape)):
                key = "dynamic sizes", slot.value.shape, slot.layout
                hints[lowering.table.entry(key, partial(self._find_dynamic_sizes, slot))] = None
        return [lowering.token_counts, *hints]

    def _find_dynamic_sizes(self, slot: Slot, symbols: Symbols) -> list[int]:
        mesh_ctx, shape = self._lowering.mesh_ctx, slot.value.shape
        sizes = [substitute(size, symbols) for size in shape]
        local = local_shape(sizes, bind(slot.layout, symbols), mesh_ctx.shape, mesh_ctx.coordinate)
        return [size for size, symbol in zip(local, shape, strict=True) if is_symbolic(symbol)]


def _find_learned_values(spmd: SpmdProgram) -> set[Value]:
    """Returns the values that may depend on a weight."""
    learned = {x.value for x in spmd.sources if x.value.node.is_parameter or x.value.requires_grad}
    for step in spmd.steps:
        if any(slot.value in learned for slot in step.operands):
            learned.update(slot.value for slot in step.results)
    return learned


def _move_gathers_to_front(body: Sequence[Instruction]) -> list[Instruction]:
    """The wait for a block's weights then precedes the whole block."""
    reordered: list[Instruction] = []
    for scopes, group in groupby(body, lambda instruction: instruction.scopes):
        is_gather = (unshard, get_local_weights) if scopes else ()
        reordered += sorted(group, key=lambda instruction: instruction.function not in is_gather)
    return reordered


def _is_worth_compiling(run: Sequence[Instruction]) -> bool:
    def is_fusible(instruction: Instruction) -> bool:
        step = instruction.step
        if not isinstance(step, Compute) or step.rule is None:
            return instruction.function in (pack, unpack)
        return not step.node.view and step.rule.flops is None

    return sum(map(is_fusible, run)) >= _MIN_FUSIBLE_OPS


class _Region:
    """The function of a compiled instruction."""

    __name__ = "run_compiled_region"

    def __init__(self, function: CompiledFunction) -> None:
        self.function = function

    def __call__(self, dynamic_sizes: Sequence[Sequence[int]], *inputs: object) -> Sequence[Tensor]:
        return self.function(inputs, dynamic_sizes)

    def __hash__(self) -> int:
        return id(self.function)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Region) and other.function is self.function


def _list_inputs(body: Sequence[Instruction]) -> list[Any]:
    produced = {name for instruction in body for name in instruction.results}
    arguments = (x for instruction in body for x in leaves((instruction.args, instruction.kwargs)))
    names = (x for x in arguments if isinstance(x, (Name, TableEntry)) and x not in produced)
    return list(dict.fromkeys(names))


def _build_call(
    compiler: Compiler,
    name: str,
    body: Sequence[Instruction],
    outputs: Sequence[Name],
    options: FunctionOptions,
    hints: Sequence[object],
) -> Instruction:
    inputs = _list_inputs(body)

    def create_function() -> CompiledFunction:
        function = build_flat_function(body, inputs, outputs)
        has_attention = any(instruction.function is attend_in_graph for instruction in body)
        if options.has_collectives or not has_attention:
            return CompiledFunction(compiler, name, function, options)
        build = cache(partial(_split_at_attention, compiler, name, body, inputs, outputs, options))
        return CompiledFunction(compiler, name, function, options, lambda *x: build()(*x))

    key: Hashable = describe_instructions(body, inputs, outputs), options
    region = _Region(compiler.get_function(key, create_function))
    return Instruction(region, (list(hints), *inputs), outputs, single=False)


def _split_at_attention(
    compiler: Compiler,
    name: str,
    body: Sequence[Instruction],
    inputs: Sequence[Any],
    outputs: Collection[Name],
    options: FunctionOptions,
) -> Any:
    """Returns a function with graphs before and after an attention that has no graph form."""
    runs = [list(run) for _, run in groupby(body, lambda x: x.function is attend_in_graph)]
    policy = SavePolicy.FASTEST if options.policy is SavePolicy.INPUTS else options.policy
    new_body: list[Instruction] = []
    for index, run in enumerate(runs):
        if run[0].function is attend_in_graph or not _is_worth_compiling(run):
            new_body += run
            continue
        needed = {*outputs, *(x for later in runs[index + 1 :] for i in later for x in i.reads)}
        results = [x for instruction in run for x in instruction.results if x in needed]
        new_body.append(_build_call(compiler, name, run, results, FunctionOptions(policy), ()))
    return build_flat_function(new_body, inputs, list(outputs))

"""Rewrites of the `linear`s in a compiled region."""

import itertools
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import torch

from shardwright.comm.mesh_context import MeshContext
from shardwright.compiler.merged_weights import merge_weights
from shardwright.ir.ops import Opaque, Source
from shardwright.layout.placements import leaves_a_rank_empty, local_shape, of_data
from shardwright.lower.instructions import Instruction, Name, Variable
from shardwright.planner.spmd_program import Compute, Redistribute, Slot, SpmdProgram
from shardwright.runtime.overlapped import move_then_linears

aten = torch.ops.aten
MergedSlots = Mapping[Slot, tuple[Slot, ...]]  # for each weight or bias, all that it is merged with
_MIN_WIDENING = 4  # out_features / in_features of a `linear` whose input is scaled in its stead


def find_merged_weights(spmd: SpmdProgram) -> MergedSlots:
    """Finds the gathered weights of `linear`s that share an input, such as Q, K and V."""
    users, finals = spmd.users(), set(spmd.finals)
    producers = {slot: step for step in spmd.steps for slot in step.results}

    def skip_cast(slot: Slot) -> Slot:
        step = producers.get(slot)
        is_cast = isinstance(step, Compute) and step.node.op is aten.to.dtype
        return step.operands[0] if step and is_cast else slot

    def describe_weight(operand: Slot) -> Hashable:
        """Returns None unless it is a parameter that only this `linear` reads."""
        slot = skip_cast(operand)
        step, value = producers.get(slot), slot.value
        if not (isinstance(step, Redistribute) and step.of_parameters):
            return None
        if len(users[slot]) > 1 or len(users[operand]) > 1 or slot in finals:
            return None
        if leaves_a_rank_empty(slot.layout, value.shape, spmd.mesh) or 0 in value.shape:
            return None
        dtypes = value.node.source.stored_dtype, value.dtype, operand.value.dtype
        return step, value.requires_grad, len(value.shape), slot is operand, dtypes

    gradient_origins = find_gradient_origins(spmd)
    candidates: dict[Hashable, list[Compute]] = defaultdict(list)
    for step in spmd.steps:
        if isinstance(step, Compute) and step.node.op is aten.linear.default:
            x, *weights = step.operands
            descriptions = tuple(map(describe_weight, weights))
            if all(descriptions) and len(weights[0].value.shape) == 2:
                live = step.node.live and (step.node.live.rows, step.node.live.dims[0])
                is_trained = any(weight.value.requires_grad for weight in weights)
                origins = is_trained and gradient_origins[step.results[0]]
                key = skip_cast(x), x.value.dtype, step.scopes, live, descriptions, origins
                candidates[key].append(step)
    merged: dict[Slot, tuple[Slot, ...]] = {}
    for steps in (steps for steps in candidates.values() if len(steps) > 1):
        for operands in zip(*(step.operands[1:] for step in steps), strict=True):
            members = tuple(map(skip_cast, operands))
            merged |= dict.fromkeys(members, members)
    return merged


def find_gradient_origins(spmd: SpmdProgram) -> dict[Slot, int]:
    """Returns a bit set for each slot. Slots with equal sets get a gradient in the same backwards.

    A merged weight would otherwise get zeros where one device leaves its gradient None.
    """
    bits = (1 << index for index in itertools.count())
    origins: dict[Slot, int] = defaultdict(int, zip(spmd.finals, bits, strict=False))
    for step in reversed(spmd.steps):
        tracked = [origins[slot] for slot in step.results if slot.value.requires_grad]
        combined = reduce(operator.or_, tracked, 0)
        may_skip_operands = isinstance(step, Compute) and (
            isinstance(step.node.op, Opaque) or min(len(tracked), len(step.operands)) > 1
        )
        for slot in step.operands if combined else ():
            origins[slot] |= combined | (next(bits) if may_skip_operands else 0)
    return origins


def list_weights_merged_in_storage(spmd: SpmdProgram) -> list[list[Source]]:
    """Returns the merged weights that are read where they are stored, with no gather or cast."""
    gathers = (x for x in spmd.steps if isinstance(x, Redistribute) and x.of_parameters)
    read_in_place = {
        used
        for step in gathers
        for stored, used in zip(step.operands, step.results, strict=True)
        if of_data(stored.layout) == of_data(used.layout)
        and used.value.dtype == used.value.node.source.stored_dtype
    }
    groups = dict.fromkeys(find_merged_weights(spmd).values())
    return [
        [x.value.node.source for x in group] for group in groups if read_in_place.issuperset(group)
    ]


class LinearMerger:
    """Makes one `linear` of those whose weights are merged.

    Attributes:
        preparation: Instructions to run before the region, which name the merged weights.
        body: The region's new instructions.
    """

    def __init__(
        self, body: Sequence[Instruction], merged: MergedSlots, mesh_ctx: MeshContext
    ) -> None:
        self.preparation: list[Instruction] = []
        self.body: list[Instruction] = []
        self._merged, self._mesh_ctx = merged, mesh_ctx
        self._casts = {
            cast.results[0]: cast
            for cast in body
            if cast.function is aten.to.dtype and cast.args[0] in merged
        }
        linears = [x for x in body if x.function is aten.linear.default and not x.kwargs]
        linears_by_weight = {self._get_parameter(x.args[1]): x for x in linears}
        replaced: set[Instruction] = set()
        for instruction in body:
            members = self._find_members(instruction.args[1]) if instruction in linears else ()
            if instruction.function is move_then_linears:
                self._merge_overlapped(instruction)
            elif not members or not all(member in linears_by_weight for member in members):
                self.body.append(instruction)
            elif instruction not in replaced:
                group = [linears_by_weight[member] for member in members]
                replaced.update(group)
                self._merge_linears(instruction, group)
        read = {name for instruction in self.body for name in instruction.reads}
        unused_casts = {cast for name, cast in self._casts.items() if name not in read}
        consumed = {name for instruction in body for name in instruction.reads}
        self.body = [x for x in self.body if x not in unused_casts or x.results[0] not in consumed]

    def _get_parameter(self, operand: Any) -> Any:
        return self._casts[operand].args[0] if operand in self._casts else operand

    def _find_members(self, operand: object) -> tuple[Slot, ...]:
        return self._merged.get(self._get_parameter(operand), ())

    def _merge_operand(self, operand: Any) -> Name | None:
        """Returns the name of the merged weight or bias of which `operand` is a member."""
        if operand is None:
            return None
        merged = Variable()
        self.preparation.append(Instruction(merge_weights, self._find_members(operand), [merged]))
        if (cast := self._casts.get(operand)) is None:
            return merged
        self.body.append(replace(cast, args=(merged, *cast.args[1:]), results=[Variable()]))
        return self.body[-1].results[0]

    def _split_output(self, output: Name, members: Sequence[Slot], results: Sequence[Name]) -> None:
        mesh, coordinate = self._mesh_ctx.shape, self._mesh_ctx.coordinate
        sizes = [local_shape(x.value.shape, x.layout, mesh, coordinate)[0] for x in members]
        split = aten.split_with_sizes.default
        self.body.append(Instruction(split, (output, sizes, -1), results, single=False))

    def _merge_linears(self, first: Instruction, group: Sequence[Instruction]) -> None:
        x, *weights = first.args
        arguments, output = (x, *map(self._merge_operand, weights)), Variable()
        self.body.append(Instruction(aten.linear.default, arguments, [output]))
        results = [linear.results[0] for linear in group]
        self._split_output(output, self._find_members(weights[0]), results)

    def _merge_overlapped(self, instruction: Instruction) -> None:
        """Its arguments end with a weight and a bias for each result."""
        pairs = list(zip(instruction.args[3::2], instruction.args[4::2], strict=True))
        parameters = [self._get_parameter(weight) for weight, _ in pairs]
        results_by_weight = dict(zip(parameters, instruction.results, strict=True))
        arguments, outputs, splits = list(instruction.args[:3]), list[Name](), []
        for parameter, pair in zip(parameters, pairs, strict=True):
            members = self._find_members(pair[0])
            if not members or not all(member in results_by_weight for member in members):
                arguments += pair
                outputs.append(results_by_weight[parameter])
            elif parameter is members[0]:
                arguments += map(self._merge_operand, pair)
                outputs.append(Variable())
                splits.append((outputs[-1], members, [results_by_weight[x] for x in members]))
        self.body.append(replace(instruction, args=tuple(arguments), results=outputs))
        for split in splits:
            self._split_output(*split)


def scale_narrow_side(
    body: Sequence[Instruction], outputs: Collection[Name], merged: MergedSlots
) -> list[Instruction]:
    """Rewrites `linear(x, w) * c` as `linear(x * c, w)` where `x` is much narrower, as in LoRA.

    Linears with a weight in `merged` are excluded, since their group shares one input.
    """
    read_counts = Counter(name for instruction in body for name in instruction.reads)
    producers = {name: instruction for instruction in body for name in instruction.results}
    replacements: dict[Instruction, list[Instruction]] = {}
    for scaling in body:
        if scaling.function is not aten.mul.Tensor or type(scaling.args[1]) not in (int, float):
            continue
        linear = producers.get(scaling.reads[0])
        if linear is None or not _is_widening(linear) or linear in replacements:
            continue
        weight = linear.args[1]
        if weight in merged or (
            weight in producers and any(x in merged for x in producers[weight].reads)
        ):
            continue
        if read_counts[linear.results[0]] == 1 and linear.results[0] not in outputs:
            scaled = Variable()
            replacements[scaling] = []
            replacements[linear] = [
                Instruction(aten.mul.Tensor, (linear.args[0], scaling.args[1]), [scaled]),
                replace(linear, args=(scaled, *linear.args[1:]), results=scaling.results),
            ]
    return [new for instruction in body for new in replacements.get(instruction, [instruction])]


def _is_widening(instruction: Instruction) -> bool:
    """float16 is excluded, since the scaled input could leave its range."""
    step = instruction.step
    if instruction.function is not aten.linear.default or step is None or len(step.operands) != 2:
        return False
    weight = step.operands[1].value
    is_static = len(weight.shape) == 2 and all(type(size) is int for size in weight.shape)
    has_range = weight.dtype.is_floating_point and weight.dtype != torch.float16
    return is_static and has_range and weight.shape[0] >= _MIN_WIDENING * weight.shape[1]

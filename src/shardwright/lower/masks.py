"""Finds a program's distinct attention masks, and the steps that make their inputs.

Those steps move to the start of the program, so that one wait for the device serves all masks.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from math import prod

from shardwright import torch_private
from shardwright.ir import ops
from shardwright.ir.graph import fill
from shardwright.ir.ops import LITERAL, Source
from shardwright.layout.sizes import depends_on_data, typical
from shardwright.lower.live_rows import runs_packed
from shardwright.planner.spmd_program import Compute, Redistribute, Slot, SpmdProgram, Step
from shardwright.runtime.live.packing import Skipping
from shardwright.utils.trees import frozen, leaves

_LARGEST_HOISTED = 1 << 20  # elements; what leaves a block lives beside every other block's


@dataclass(eq=False)
class Mask:
    """One mask, and the attentions that use it."""

    is_static: bool  # it follows from shapes alone
    is_early: bool  # its inputs can be made before the rest of the program
    users: list[Compute] = field(default_factory=list)


def find_masks(spmd: SpmdProgram, skipping: Skipping | None) -> tuple[list[Mask], list[Step]]:
    """The masks, and the steps to run first, in their order."""
    origins = _Origins(spmd)
    masks: dict[Hashable, Mask] = {}
    for step in spmd.steps:
        if (
            isinstance(step, Compute)
            and _is_masked_attention(step)
            and not runs_packed(step, skipping)
        ):
            op, inputs = step.node.attention, step.operands[3:]
            tokens = tuple((slot.value.shape[:3], slot.layout) for slot in step.operands[:2])
            key = op.mask, op.mask_is_dense, op.dropout, tokens, tuple(map(origins.name, inputs))
            mask = Mask(origins.static.issuperset(inputs), origins.early.issuperset(inputs))
            masks.setdefault(key, mask).users.append(step)
    wanted = (slot for m in masks.values() if m.is_early for slot in m.users[0].operands[3:])
    first = origins.steps_behind(wanted)
    return list(masks.values()), [step for step in spmd.steps if step in first]


def _is_masked_attention(step: Compute) -> bool:
    op = step.node.op
    return isinstance(op, ops.Attention) and op.mask is not None and step.rule is not None


class _Origins:
    """Follows the values that no weight, gradient or random number reaches."""

    def __init__(self, spmd: SpmdProgram) -> None:
        given = [
            s for s in spmd.sources if not (s.value.node.is_parameter or s.value.requires_grad)
        ]
        self.early = set(given)
        self.static = {s for s in given if _is_literal(s.value.node.op)}
        # Equal for slots that hold the same, as when each layer makes the mask for itself.
        self._names: dict[Slot, Hashable] = {slot: slot for slot in given}
        self._makers: dict[Slot, Step] = {}
        numbers: dict[Hashable, int] = {}
        for step in spmd.steps:
            if not all(slot in self._names for slot in step.operands) or not _is_pure(step):
                continue
            recipe = self._recipe(step)
            for index, slot in enumerate(step.results):
                key = recipe, index, slot.layout, slot.value.dtype
                self._names[slot], self._makers[slot] = numbers.setdefault(key, len(numbers)), step
            if self.static.issuperset(step.operands):
                self.static.update(step.results)
            if self.early.issuperset(step.operands) and _may_move(step):
                self.early.update(step.results)

    def name(self, slot: Slot) -> Hashable:
        return self._names.get(slot, slot)

    def _recipe(self, step: Step) -> Hashable:
        if isinstance(step, Redistribute):
            return tuple(map(self.name, step.operands))
        arguments = frozen(
            fill(step.node, step.operands),
            lambda x: self.name(x) if isinstance(x, Slot) else (type(x), repr(x)),
        )
        return step.node.op, step.node.autocast, arguments

    def steps_behind(self, slots: Iterable[Slot]) -> set[Step]:
        found: set[Step] = set()
        waiting = list(slots)
        while waiting:
            if (step := self._makers.get(waiting.pop())) and step not in found:
                found.add(step)
                waiting += step.operands
        return found


def _is_literal(source: object) -> bool:
    """Not so for a view of a NumPy array, which may change. Its memory cannot be resized."""
    tensor = source.tensor() if isinstance(source, Source) and source.name == LITERAL else None
    return tensor is not None and tensor.untyped_storage().resizable()


def _is_pure(step: Step) -> bool:
    if isinstance(step, Redistribute):
        return not step.of_parameters
    node = step.node
    op = node.op.op if isinstance(node.op, ops.OnCopies) else node.op
    return (
        isinstance(op, torch_private.OpOverload)
        and op.namespace == "aten"
        and not (node.random or node.reveals or node.has_data_dependent_shape)
        and not any(value.requires_grad for value in node.results)
        and not any(map(depends_on_data, leaves((node.args, node.kwargs))))
    )


def _may_move(step: Step) -> bool:
    if not step.scopes or (isinstance(step, Compute) and step.node.view):
        return True
    return all(prod(map(typical, s.value.shape)) <= _LARGEST_HOISTED for s in step.results)

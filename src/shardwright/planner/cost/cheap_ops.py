"""Finds what a block need not keep for backward, since ops without arithmetic can make it again."""

from collections.abc import Sequence
from typing import NamedTuple

from shardwright.ir.ops import Attention
from shardwright.layout.placements import MeshShape, largest_piece, of_data
from shardwright.planner.cost.segments import checkpoint_around, saves
from shardwright.planner.spmd_program import Compute, Redistribute, Slot, Step

_SMALLEST = 1 / 64  # of the block's largest saved tensor; less is not worth an op


class Remade(NamedTuple):
    """Slots here own their memory."""

    dropped: dict[Step, list[Slot]]  # by each step that would save them
    steps: set[Step]  # that backward runs again
    kept: set[Slot]  # what those start from


def find_remade(steps: Sequence[Step], mesh: MeshShape) -> Remade:
    """In order, drops each saved tensor that follows from less memory than it takes itself."""
    makers = {slot: step for step in steps for slot in step.results}

    def root(slot: Slot) -> Slot:
        step = makers.get(slot)
        return root(step.operands[0]) if step and _is_view(step) else slot

    def size(slot: Slot) -> float:
        return largest_piece(slot.layout, slot.value.shape, mesh) * slot.value.dtype.itemsize

    savers: dict[Slot, list[Step]] = {}
    needed: set[Slot] = set()  # as they are
    for step in (s for s in steps if saves(s) and not checkpoint_around(s)):
        for slot in (root(step.operands[i]) for i in step.node.saved.operands):
            savers.setdefault(slot, []).append(step)
            needed |= set() if _is_plain(step) or isinstance(step.node.op, Attention) else {slot}
        needed.update(root(step.results[i]) for i in step.node.saved.results)
    activations = [slot for slot in savers if not slot.value.node.is_parameter]
    least = _SMALLEST * max(map(size, activations), default=0)
    found, at_hand = Remade({}, set(), set()), {*savers, *needed}
    costs: dict[Slot, float] = {}

    def to_make(slot: Slot) -> float:
        """The bytes that must be kept besides, to make it again."""
        step = makers.get(slot)
        if step is None or not _is_cheap(step):
            return float("inf")
        return sum(map(to_have, dict.fromkeys(map(root, step.operands))))

    def to_have(slot: Slot) -> float:
        if slot in at_hand or slot.value.node.is_parameter:
            return 0
        if slot not in costs:
            costs[slot] = min(size(slot), to_make(slot))
        return costs[slot]

    def make(step: Step) -> None:
        found.steps.add(step)
        for slot in step.operands:
            maker = makers.get(slot)
            if maker in found.steps:
                continue
            if maker and (
                slot is not root(slot) or (slot not in at_hand and to_make(slot) < size(slot))
            ):
                make(maker)
            else:
                found.kept.add(slot)
                at_hand.add(slot)

    for slot in (slot for slot in makers if slot in savers and slot not in needed):
        costs.clear()
        if size(slot) >= least and to_make(slot) < size(slot):
            make(makers[slot])
            for step in dict.fromkeys(savers[slot]):
                found.dropped.setdefault(step, []).append(slot)
    return found


def _is_view(step: Step) -> bool:
    if checkpoint_around(step):
        return False
    if isinstance(step, Redistribute):
        source, target = (of_data(slots[0].layout) for slots in (step.operands, step.results))
        return not step.of_parameters and source == target
    return step.node.view and _is_plain(step)


def _is_plain(step: Step) -> bool:
    node = step.node
    is_aten = isinstance(step, Compute) and getattr(node.op, "namespace", None) == "aten"
    return is_aten and not (node.reveals or node.has_data_dependent_shape or node.placements)


def _is_cheap(step: Step) -> bool:
    if not isinstance(step, Compute) or step.rule is None or checkpoint_around(step):
        return False
    communicates = step.strategy.factors() & step.rule.joined
    is_light = step.rule.flops is None and not (step.node.flops or communicates)
    return is_light and _is_plain(step) and step.node.single and not step.node.random

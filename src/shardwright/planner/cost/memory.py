"""The memory of one segment: what forward leaves behind, and the most that backward holds."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch

from shardwright.ir import ops
from shardwright.ir.experts import Experts
from shardwright.ir.graph import Scope, Value
from shardwright.layout.placements import largest_piece, of_data, of_gradient
from shardwright.layout.redistribute import route
from shardwright.planner.cost.attention_memory import Scratch, attention_scratch
from shardwright.planner.cost.cheap_ops import find_remade
from shardwright.planner.cost.op_costs import CostModel
from shardwright.planner.cost.segments import Segment, checkpoint_around, saves
from shardwright.planner.space.search_graph import SearchGraph
from shardwright.planner.spmd_program import BlockPolicy, Compute, Redistribute, Slot, Step

_ADD = torch.ops.aten.add.Tensor  # its backward hands the gradient on as it is
Held = dict[Slot | Step, float]  # the bytes of each tensor, and of each step's scratch
Checkpoint = Scope | bool | None  # True where the whole block is recomputed


class Footprint(NamedTuple):
    """The bytes that one segment holds on the fullest rank."""

    activations: float  # kept from forward to backward
    weights: float  # gathered, and kept as long
    peak: float  # within its own forward or backward, with all that it kept
    gathered: float  # all its weights in flight
    reducing: float  # its gradients in flight
    gradients: dict[Value, float]  # that it leaves, stored, by parameter
    lingering: float  # gradients of weights that an earlier segment gathered, and will reduce
    largest: float


def stored_bytes(slot: Slot, costs: CostModel) -> float:
    elements = largest_piece(slot.layout, slot.value.shape, costs.mesh)
    stage = costs.request.stages.get(slot.value.node.source.name)
    stages = costs.mesh[stage[0]] if stage else 1  # which are taken to hold equal shares
    return elements * slot.value.node.source.stored_itemsize / stages


def measure_segment(
    segment: Segment,
    policy: BlockPolicy,
    search_graph: SearchGraph,
    costs: CostModel,
    outputs: list[Slot],
) -> Footprint:
    walk = _Walk(segment.steps, policy, search_graph, costs)
    walk.returned = set(map(walk.root, outputs))
    return walk.footprint()


class _Walk:
    def __init__(
        self, steps: list[Step], policy: BlockPolicy, search_graph: SearchGraph, costs: CostModel
    ) -> None:
        self.steps, self.policy, self.search_graph, self.costs = steps, policy, search_graph, costs
        self.checkpoint_of: Callable[[Step], Checkpoint] = lambda step: (
            policy is BlockPolicy.RECOMPUTE or checkpoint_around(step)
        )
        self.owner: dict[Slot, Slot] = {}  # of the memory that a view points into
        self.maker: dict[Slot, Step] = {}
        self.returned: set[Slot] = set()  # the caller holds these anyway
        for step in steps:
            for index, result in enumerate(step.results):
                if isinstance(step, Compute) and step.node.view:
                    self.owner[result] = self.root(step.operands[0])
                elif isinstance(step, Redistribute) and not self.is_copied(
                    step.operands[index], result
                ):
                    self.owner[result] = self.root(step.operands[index])
                else:
                    self.maker[result] = step

    def root(self, slot: Slot) -> Slot:
        return self.owner.get(slot, slot)

    def size(self, slot: Slot) -> float:
        return self.costs.local_bytes(slot.value, slot.layout)

    def is_copied(self, source: Slot, result: Slot) -> bool:
        value = source.value
        steps = route(of_data(source.layout), of_data(result.layout), value.shape, self.costs.mesh)
        cast = value.node.is_parameter and value.node.source.stored_dtype != value.dtype
        if value.node.is_parameter and value.node.source.name in self.costs.request.stages:
            return True
        return cast or any(step.move.communicates for step in steps)

    def is_own(self, slot: Slot) -> bool:
        """Stored weights, inputs, and what all blocks share are not this segment's to count."""
        node = slot.value.node
        if slot in self.returned:
            return False
        return slot in self.maker or (
            callable(node.op)
            and node not in self.search_graph.followers
            and slot.value not in self.search_graph.shared
        )

    def saved_by(self, step: Step) -> Held:
        if not saves(step):
            return {}
        operands, results, per_element = step.node.saved
        slots = [*(step.operands[i] for i in operands), *(step.results[i] for i in results)]
        saved: Held = {s: self.size(s) for s in map(self.root, slots) if self.is_own(s)}
        first = step.results[0]
        if _is_class_loss(step):
            logits = self.root(step.operands[0])
            if _makes_probabilities(step):
                return saved | {step: self.size(step.operands[0])}
            return saved | ({logits: self.size(logits)} if self.is_own(logits) else {})
        if isinstance(step.node.op, Experts):
            return saved | {step: self.scratch(step).saved}
        elements = largest_piece(first.layout, first.value.shape, self.costs.mesh)
        return saved | {step: per_element * elements + self.scratch(step).saved}

    def scratch(self, step: Step) -> Scratch:
        if isinstance(step, Compute) and isinstance(step.node.op, ops.Attention):
            return attention_scratch(step, self.costs)
        if isinstance(step, Compute) and (one := self.costs.priced_apart(step.node, step.strategy)):
            return Scratch(one.saved, one.working)
        if isinstance(step, Compute) and step.rule and step.strategy.factors() & {*step.rule.halos}:
            return Scratch(self.size(step.operands[0]))  # a copy, with its halo
        return Scratch()

    def footprint(self) -> Footprint:
        kept: Held = {}
        restored: dict[Checkpoint | Step, Held] = defaultdict(dict)  # when backward gets there
        freed_after: dict[Slot | Step, Step] = {}
        remade = find_remade(self.steps if self.policy.recomputes_cheap else [], self.costs.mesh)
        kept |= {s: self.size(s) for s in map(self.root, remade.kept) if self.is_own(s)}
        for step in self.steps:
            checkpoint, saved = self.checkpoint_of(step), self.saved_by(step)
            if checkpoint:
                outside = (
                    s
                    for s in map(self.root, step.operands)
                    if s not in self.maker or self.checkpoint_of(self.maker[s]) is not checkpoint
                )
                held = [
                    *outside,
                    *(step.results if step.node.representative.kept_by_policy else ()),
                ]
                held_sizes = {slot: self.size(slot) for slot in held if self.is_own(slot)}
                kept |= held_sizes
                restored[checkpoint] |= {
                    key: size for key, size in saved.items() if key not in kept
                }
                saved |= held_sizes
            else:
                restored[step] = {s: saved[s] for s in remade.dropped.get(step, ()) if s in saved}
                kept |= {key: size for key, size in saved.items() if key not in restored[step]}
            for key in saved:
                freed_after.setdefault(key, step)
        is_weight = {key: isinstance(key, Slot) and key.value.node.is_parameter for key in kept}
        weights = sum(size for key, size in kept.items() if is_weight[key])
        buckets = [
            step for step in self.steps if isinstance(step, Redistribute) and step.of_parameters
        ]
        pairs = [pair for step in buckets for pair in zip(step.operands, step.results, strict=True)]
        trained = [
            (stored, used)
            for stored, used in pairs
            if stored.value in self.search_graph.differentiated
        ]
        read = {s for step in self.steps if isinstance(step, Compute) for s in step.operands}
        borrowed = [
            s
            for s in read - {used for _, used in pairs}
            if s.value.node.is_parameter and s.value.requires_grad
        ]
        return Footprint(
            sum(kept.values()) - weights,
            weights * self.policy.keeps_weights,
            self.backward_peak(kept, restored, freed_after),
            sum(self.size(used) for _, used in pairs if used in self.maker),
            sum(self.reducing(*pair) for pair in trained),
            {stored.value: stored_bytes(stored, self.costs) for stored, _ in trained},
            sum(map(self.size, borrowed)),
            max(map(self.size, self.maker), default=0.0),
        )

    def reducing(self, stored: Slot, used: Slot) -> float:
        """The buffer that is sent, which lives beside the stored gradient that it becomes."""
        value = stored.value
        steps = route(
            of_gradient(used.layout), of_gradient(stored.layout), value.shape, self.costs.mesh
        )
        sends = any(step.move.communicates for step in steps)
        return sends * self.size(used) / value.dtype.itemsize * self.costs.gradient_size(value)

    def backward_peak(
        self,
        kept: Held,
        restored: dict[Checkpoint | Step, Held],
        freed_after: dict[Slot | Step, Step],
    ) -> float:
        live, peak = dict(kept), 0.0
        grads: dict[Slot, float] = {}
        frees = defaultdict(list)
        for key, step in freed_after.items():
            frees[step].append(key)
        for step in reversed(self.steps):
            live |= restored.pop(self.checkpoint_of(step) or step, {})
            tracked = [s for s in step.results if s.value in self.search_graph.differentiated]
            if not tracked:  # forward holds its operands and results at once
                roots = {self.root(slot) for slot in (*step.operands, *step.results)}
                held = sum(self.size(slot) for slot in roots if slot in self.maker)
                peak = max(peak, held + self.scratch(step).working)
                continue
            grads |= {slot: self.size(slot) for slot in tracked}
            new = {s: self.size(s) for s in step.operands if s.value.requires_grad}
            allocates = any(slot in self.maker for slot in tracked) and (
                isinstance(step, Redistribute) or saves(step) or step.node.op is not _ADD
            )
            working = sum(new.values()) * (allocates + _makes_probabilities(step))
            working += self.scratch(step).working
            peak = max(peak, sum(live.values()) + sum(grads.values()) + working)
            for key in frees[step]:
                live.pop(key, None)
            grads = {slot: size for slot, size in grads.items() if slot not in tracked} | new
        return peak


def _is_class_loss(step: Step) -> bool:
    return (
        isinstance(step, Compute) and step.rule is not None and step.rule.kernel == "cross_entropy"
    )


def _makes_probabilities(step: Step) -> bool:
    """torch's loss keeps log-probabilities as large as the logits; ours for split classes not."""
    return _is_class_loss(step) and isinstance(step, Compute) and "c" not in step.strategy.factors()

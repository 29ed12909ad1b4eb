"""Cuts the body's steps into chunks, and lowers those of this rank."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from shardwright.comm.mesh_context import MeshContext
from shardwright.compiler.compiler import Compiler
from shardwright.ir.ops import Source
from shardwright.layout.placements import on_stage
from shardwright.lower.compiled.matmuls import MergedSlots
from shardwright.lower.instructions import Symbols
from shardwright.lower.lowering import Lowering, LoweringRequest
from shardwright.lower.parameter_groups import ParameterGroups
from shardwright.lower.variants import Lowered, VariantChooser
from shardwright.pipeline.late_gradients import linear
from shardwright.pipeline.weights import HoistedGroup
from shardwright.planner.cost.segments import checkpoint_around
from shardwright.planner.spmd_program import BlockPolicy, Slot, SpmdProgram, Step
from shardwright.planner.staged.estimate import Weights
from shardwright.planner.staged.result import StagedResult
from shardwright.planner.staged.units import has_late_gradient, is_bucket, is_repeatable
from shardwright.runtime.live.packing import LiveRows


class ChunkSteps:
    """What all ranks know of one chunk."""

    def __init__(self, rank: int, own: Iterable[Step]) -> None:
        self.rank, self.own = rank, set(own)
        self.steps: list[Step] = []  # with the repeatable ones that it needs
        self.sources: list[Slot] = []  # of the body
        self.incoming: dict[int, list[Slot]] = defaultdict(list)  # by the chunk that makes them
        self.outgoing: dict[int, list[Slot]] = defaultdict(list)  # by the chunk that reads them
        self.crossings: dict[int, Slot] = {}  # by their number among the body's outputs


def cut_into_chunks(result: StagedResult, spmd: SpmdProgram) -> list[ChunkSteps]:
    estimate, search_graph = result.estimate, result.body.search_graph
    chunks = [
        ChunkSteps(rank, (step for i in members for step in result.units[i].unit.steps))
        for rank, members in zip(estimate.stages.ranks, estimate.members, strict=True)
    ]
    makers = {s: n for n, chunk in enumerate(chunks) for step in chunk.own for s in step.results}
    for index, slot in enumerate(spmd.outputs):
        chunks[makers.get(slot, -1)].crossings[index] = slot
    repeatable = {step for step in spmd.steps if is_repeatable(step, search_graph)}
    order = {slot: n for n, slot in enumerate(s for step in spmd.steps for s in step.results)}
    for number, chunk in enumerate(chunks):
        needed = set(chunk.crossings.values())
        for step in reversed(spmd.steps):
            if step in repeatable and not needed.isdisjoint(step.results):
                if is_bucket(step):
                    pairs = [
                        p for p in zip(step.operands, step.results, strict=True) if p[1] in needed
                    ]
                    step = replace(
                        step, operands=[p[0] for p in pairs], results=[p[1] for p in pairs]
                    )
            elif step not in chunk.own:
                continue
            chunk.steps.append(step)
            needed.update(step.operands)
        chunk.steps.reverse()
        chunk.sources = [slot for slot in spmd.sources if slot in needed]
        for slot in sorted(
            (s for s in needed if makers.get(s, number) != number), key=order.__getitem__
        ):
            chunk.incoming[makers[slot]].append(slot)
            chunks[makers[slot]].outgoing[number].append(slot)
    return chunks


def _find_deferred_weights(spmd: SpmdProgram) -> set[Slot]:
    """What a checkpoint recomputes must not be held until a later action."""
    return {
        step.operands[1]
        for step in spmd.steps
        if has_late_gradient(step)
        and not checkpoint_around(step)
        and spmd.policies.get(step.node.block) is not BlockPolicy.RECOMPUTE
    }


class ChunkProgram:
    """One chunk, lowered. Where weights move once a step, it takes them as they are used."""

    def __init__(
        self,
        chunk: ChunkSteps,
        result: StagedResult,
        spmd: SpmdProgram,
        mesh_ctx: MeshContext,
        choose: VariantChooser,
        merged_weights: MergedSlots,
    ) -> None:
        steps, sources = chunk.steps, chunk.sources
        stored = {name: on_stage(dims, None) for name, dims in spmd.stored.items()}
        reduce_dtype, buckets = result.request.reduce_dtype, []
        if result.estimate.weights is Weights.ONCE:
            buckets = list(filter(is_bucket, steps))
            steps = [step for step in steps if not is_bucket(step)]
            sources = [slot for slot in sources if not slot.value.node.is_parameter]
        self.sources: list[tuple[Source, Slot]] = [(s.value.node.source, s) for s in sources]
        self.incoming = [slot for slots in chunk.incoming.values() for slot in slots]
        sent = (slot for slots in chunk.outgoing.values() for slot in slots)
        self.outputs = list(dict.fromkeys([*sent, *chunk.crossings.values()]))
        inputs = [*sources, *self.incoming, *(slot for step in buckets for slot in step.results)]
        own = replace(spmd, sources=inputs, steps=steps, outputs=self.outputs, stored=stored)
        groups = ParameterGroups(own, mesh_ctx, reduce_dtype, merged_weights)
        deferred = _find_deferred_weights(own)
        self.hoisted = [
            HoistedGroup(
                groups.get_group(step),
                [slot.value.node.source for slot in step.operands],
                [slot in deferred for slot in step.results],
            )
            for step in buckets
        ]
        request = LoweringRequest(own, mesh_ctx, reduce_dtype, merged_weights)
        self._lowered = Lowered(request, choose, self._finish)

    def _finish(self, lowering: Lowering) -> None:
        for instruction in lowering.body if self.hoisted else ():
            is_linear = instruction.function is torch.ops.aten.linear.default
            is_selective = any(scope.is_selective for scope in instruction.scopes)
            step = instruction.step
            if is_linear and not instruction.kwargs and not is_selective and step:
                instruction.function = linear if has_late_gradient(step) else instruction.function

    def run(
        self,
        inputs: Sequence[Tensor],
        symbols: Symbols,
        seed: int,
        compiler: Compiler | None,
        live: LiveRows | None,
    ) -> dict[Slot, Tensor]:
        """`inputs` has the sources, then what other chunks made, and then the weights."""
        made = self._lowered(inputs, symbols, seed, compiler, live)
        return dict(zip(self.outputs, made, strict=True))

"""Runs any schedule: the body's chunks on this rank, for each microbatch of one call."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.mesh_context import MeshContext
from shardwright.compiler.compiler import Compiler
from shardwright.ir.ops import Source
from shardwright.layout.placements import bind, local_shape
from shardwright.layout.sizes import substitute
from shardwright.lower.compiled.matmuls import find_merged_weights
from shardwright.lower.instructions import Symbols
from shardwright.lower.variants import VariantChooser
from shardwright.pipeline.chunks import ChunkProgram, cut_into_chunks
from shardwright.pipeline.late_gradients import Queue
from shardwright.pipeline.messages import Mail, Message, Timetable, timetable
from shardwright.pipeline.weights import StepWeights, summing_leaf
from shardwright.planner.spmd_program import Slot, SpmdProgram
from shardwright.planner.staged.result import StagedResult
from shardwright.planner.staged.schedules import BACKWARD, FORWARD, Action, simulate
from shardwright.runtime.live.packing import LiveRows
from shardwright.runtime.rng import mix

_SCHEDULES_KEPT = 8
Seeds = Sequence[Sequence[Tensor | None]]  # the gradient of each crossing, for each microbatch


class Microbatch(NamedTuple):
    feeds: dict[Source, Tensor]  # all of the body's sources but its parameters
    symbols: Symbols
    live: LiveRows | None


class Stage:
    """This rank's chunks, and what it knows of the others."""

    def __init__(self, result: StagedResult, spmd: SpmdProgram, mesh_ctx: MeshContext) -> None:
        axis, self.estimate = result.axis, result.estimate
        self.mesh_ctx = mesh_ctx if axis is None else mesh_ctx.within_stage(axis)
        self.group = None if axis is None else mesh_ctx.groups[axis]
        self.rank = self.group.index if self.group else 0
        self.chunks = cut_into_chunks(result, spmd)
        self.differentiated = result.body.search_graph.differentiated
        own = {n: chunk for n, chunk in enumerate(self.chunks) if chunk.rank == self.rank}
        choose, merged_weights = VariantChooser(spmd), find_merged_weights(spmd)
        self.programs = {
            n: ChunkProgram(one, result, spmd, self.mesh_ctx, choose, merged_weights)
            for n, one in own.items()
        }
        self.hoisted = {number: program.hoisted for number, program in self.programs.items()}
        self.timetable = lru_cache(_SCHEDULES_KEPT)(self._timetable)
        self.is_connected = self.group is None

    def _timetable(self, count: int, passes: str) -> Timetable:
        estimate = self.estimate
        actions = simulate(estimate.chunks, estimate.link.ranks, count, estimate.order, passes)
        return timetable(actions, self.chunks, self.rank)

    def shape_of(self, slot: Slot, symbols: Symbols) -> tuple[int, ...]:
        shape = [substitute(size, symbols) for size in slot.value.shape]
        mesh_ctx = self.mesh_ctx
        return local_shape(shape, bind(slot.layout, symbols), mesh_ctx.shape, mesh_ctx.coordinate)


class Executor:
    """Holds what one call's forwards leave for its backwards."""

    def __init__(
        self,
        stage: Stage,
        parameters: Mapping[Source, Tensor],
        microbatches: Sequence[Microbatch],
        seed: int,
        compiler: Compiler | None,
    ) -> None:
        self._stage, self._microbatches = stage, microbatches
        self._seed, self._compiler = seed, compiler
        if not stage.is_connected and stage.group:  # NCCL wants all ranks in a group's first call
            stage.group.all_reduce(torch.zeros(1, device=stage.mesh_ctx.device))()
            stage.is_connected = True
        self.weights = StepWeights(parameters, stage.hoisted, stage.estimate.weights)
        self.crossings: list[dict[int, Tensor]] = [{} for _ in microbatches]  # made on this rank
        self.leaves: list[dict[Source, Tensor]] = [{} for _ in microbatches]  # feeds with gradients
        self._kept: dict[tuple[int, int], tuple[dict[Slot, Tensor], dict[Slot, Tensor]]] = {}
        self._late: dict[tuple[int, int], Queue] = {}

    def run(self, passes: str, seeds: Seeds = (), keeps: bool = True) -> None:
        stage, count = self._stage, len(self._microbatches)
        table = stage.timetable(count, passes)
        mail = Mail(table, stage.chunks, stage.group, self._buffers)
        # A checkpoint around the model must not take what backward needs within this call.
        is_hooked = torch_private.saved_tensors_are_hooked()
        own = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
        with own if is_hooked else nullcontext(), torch_private.no_autocast():
            for action in table.actions:
                mail.before(action)
                if action.kind == FORWARD:
                    self._forward(action, mail, keeps)
                elif action.kind == BACKWARD:
                    self._backward(action, mail, seeds[action.microbatch])
                else:
                    late = self._late.pop(action[1:3])
                    while late:
                        late.pop()()
                    if action.microbatch == count - 1:
                        self.weights.reduce(action.chunk)
        mail.finish()

    def _slots(self, message: Message) -> list[Slot]:
        chunk = self._stage.chunks[message.sender]
        if message.kind == FORWARD:
            return chunk.outgoing[message.receiver]
        return [
            s for s in chunk.incoming[message.receiver] if s.value in self._stage.differentiated
        ]

    def _buffers(self, message: Message) -> list[Tensor]:
        stage, symbols = self._stage, self._microbatches[message.microbatch].symbols
        return [
            torch.empty(
                stage.shape_of(s, symbols), dtype=s.value.dtype, device=stage.mesh_ctx.device
            )
            for s in self._slots(message)
        ]

    def _source(self, source: Source, microbatch: int) -> Tensor:
        if source.kind == "parameter":
            return self.weights.stand_in(source)
        x, leaves = self._microbatches[microbatch].feeds[source], self.leaves[microbatch]
        if x.requires_grad and source not in leaves:
            leaves[source] = summing_leaf(x)
        return leaves.get(source, x)

    def _forward(self, action: Action, mail: Mail, keeps: bool) -> None:
        _, number, microbatch, _, _ = action
        chunk, program = self._stage.chunks[number], self._stage.programs[number]
        given: dict[Slot, Tensor] = {}
        for sender, slots in chunk.incoming.items():
            tensors = mail.receive(Message(FORWARD, sender, number, microbatch))
            for slot, x in zip(slots, tensors, strict=True):
                given[slot] = x.detach().requires_grad_(keeps and slot.value.requires_grad)
        sources = [self._source(source, microbatch) for source, _ in program.sources]
        inputs = [*sources, *given.values(), *self.weights.gathered(number)]
        (_, symbols, live), seed = (
            self._microbatches[microbatch],
            mix(self._seed, number, microbatch),
        )
        with torch.set_grad_enabled(keeps), self.weights.keeping():
            made = program.run(inputs, dict(symbols), seed >> 1, self._compiler, live)
        for receiver, slots in chunk.outgoing.items():
            mail.send(
                Message(FORWARD, number, receiver, microbatch), [made[s].detach() for s in slots]
            )
        self.crossings[microbatch] |= {i: made[s].detach() for i, s in chunk.crossings.items()}
        if keeps:
            self._kept[number, microbatch] = (
                given,
                {s: x for s, x in made.items() if x.requires_grad},
            )

    def _backward(self, action: Action, mail: Mail, seeds: Sequence[Tensor | None]) -> None:
        _, number, microbatch, _, _ = action
        chunk, (given, made) = self._stage.chunks[number], self._kept.pop((number, microbatch))
        pairs = [(slot, seeds[index]) for index, slot in chunk.crossings.items()]
        for receiver in chunk.outgoing:
            message = Message(BACKWARD, receiver, number, microbatch)
            pairs += zip(self._slots(message), mail.receive(message), strict=True)
        roots = [(made[slot], grad) for slot, grad in pairs if slot in made and grad is not None]
        if roots:
            torch.autograd.backward([x for x, _ in roots], [grad for _, grad in roots])
        for sender in chunk.incoming:
            message = Message(BACKWARD, number, sender, microbatch)
            leaves = [given[slot] for slot in self._slots(message)]
            mail.send(message, [torch.zeros_like(x) if x.grad is None else x.grad for x in leaves])
        self._late[number, microbatch] = self.weights.queue[:]
        self.weights.queue.clear()

"""The program of one rank for one captured graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.mesh_context import MeshContext
from shardwright.compiler.compiler import Compiler
from shardwright.ir.graph import Graph, Value
from shardwright.ir.ops import Source
from shardwright.lower.instructions import Symbols
from shardwright.lower.program_body import ProgramBody
from shardwright.runtime.async_redistribute import AsyncRedistribute
from shardwright.runtime.live.packing import LiveRows
from shardwright.runtime.replicas import synchronizing_steps
from shardwright.runtime.tensor.sharded import ShardedTensor


class RankProgram:
    """Runs a body on this rank's shards, and applies forward's writes to its sources."""

    def __init__(self, graph: Graph, body: ProgramBody, mesh_ctx: MeshContext) -> None:
        self.body, self.sources = body, body.sources
        self._written = [body.sources.index(source) for source, _ in graph.writes]
        self._replica_axes = [body.list_replica_axes(source) for source, _ in graph.writes]
        self._tracks = any(value.requires_grad for value in graph.final_values())
        self._views_of_sources = [
            isinstance(last.bases()[-1].node.op, Source) for _, last in graph.writes
        ]
        self._mesh_ctx = mesh_ctx
        self._has_host_gradients = graph.has_host_gradients()
        self._contiguous = [value.contiguous for value in graph.outputs]
        self._copied = graph.shared_outputs()

    def run(
        self,
        sources: Sequence[Tensor],
        symbols: Symbols,
        seed: int,
        compiler: Compiler | None = None,
        before_writing: Callable[[], None] = lambda: None,
        live: LiveRows | None = None,
    ) -> list[Tensor]:
        """Parameters are `DTensor`s and all else is local. Adds what it learns to `symbols`."""
        if self._has_host_gradients:
            torch.autograd.set_multithreading_enabled(False)
        given = list(sources)
        for index in self._written if self._tracks else ():
            given[index] = given[index].clone()  # backward may need the value from before the write
        with torch_private.no_autocast(), torch.set_grad_enabled(self._tracks):
            finals = self.body.compute_finals(given, symbols, seed, compiler, live)
            outputs = [
                x.clone(memory_format=torch.contiguous_format)
                if copy
                else x.contiguous()
                if dense
                else x
                for x, copy, dense in zip(finals, self._copied, self._contiguous, strict=False)
            ]
            before_writing()
            lasts = self._synchronized(finals[len(outputs) :]) if self._written else []
            if not self._tracks:  # one write must not change what another is about to copy
                lasts = [
                    x.clone() if is_view else x
                    for x, is_view in zip(lasts, self._views_of_sources, strict=True)
                ]
            for index, last in zip(self._written, lasts, strict=True):
                if last is not sources[index]:
                    self._write(self.sources[index], sources[index], last)
        return outputs

    def _synchronized(self, lasts: Sequence[Tensor]) -> list[Tensor]:
        """State that replicas update for themselves, such as running averages, must not drift."""
        tensors, comm_steps = [], []
        for index, replica_axes, last in zip(self._written, self._replica_axes, lasts, strict=True):
            node = self.sources[index].node
            rounds = last.is_cuda and (last.is_floating_point() or last.is_complex())
            has_history = last.requires_grad and not node.is_parameter
            may_drift = rounds and node.source.kind != "input" and not has_history
            axes = replica_axes if may_drift else ()
            tensors.append(last.detach() if axes else last)
            comm_steps.append(synchronizing_steps(last.shape, axes, self._mesh_ctx))
        return AsyncRedistribute(tensors, comm_steps).finish()

    @staticmethod
    def _write(source: Value, target: Tensor, last: Tensor) -> None:
        if source.node.is_parameter:
            if isinstance(target, ShardedTensor) and target.sharding.is_elsewhere:
                return
            target = torch_private.piece_of(target)
        if source.node.is_parameter or (target.requires_grad and target.is_leaf):
            target, last = target.detach(), last.detach()
        target.copy_(last)

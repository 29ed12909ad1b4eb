"""The `ProgramBody` of a graph that runs in microbatches or stages."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import lcm
from typing import Any

import torch
from torch import Tensor

from shardwright.comm.mesh_context import MeshContext
from shardwright.compiler.compiler import Compiler
from shardwright.ir.graph import Graph, Value
from shardwright.ir.ops import Source
from shardwright.layout.placements import DTensorDims, FactorShard, bind
from shardwright.layout.sizes import is_symbolic, substitute
from shardwright.lower.instructions import Symbols
from shardwright.pipeline.body import BodyCall, Key, NoteScale
from shardwright.pipeline.ends import Values
from shardwright.pipeline.executor import Microbatch, Stage
from shardwright.pipeline.rows import Rows, ways
from shardwright.planner.spmd_program import SpmdProgram
from shardwright.planner.staged.batch_split import Part
from shardwright.planner.staged.estimate import Passes
from shardwright.planner.staged.result import StagedResult
from shardwright.runtime.live.packing import LiveRows
from shardwright.runtime.tensor.sharded import from_local, shard_in
from shardwright.runtime.tensor.sharding import Sharding


class StagedBody:
    """Runs the graph's prologue, a schedule of actions over its microbatches, and its epilogue."""

    def __init__(
        self, graph: Graph, result: StagedResult, spmd: SpmdProgram, mesh_ctx: MeshContext
    ) -> None:
        self._graph, self._split, self._mesh_ctx = graph, result.body.split, mesh_ctx
        self._stage, split = Stage(result, spmd, mesh_ctx), result.body.split
        self.sources: Sequence[Value] = [
            x.results[0] for x in graph.nodes if isinstance(x.op, Source)
        ]
        self.stored: Mapping[str, DTensorDims] = result.stored
        request, whole = result.request, Sharding.replicated(mesh_ctx).dims
        self._given = {
            v: spec.placements for v, spec in zip(graph.inputs, request.inputs, strict=True)
        }
        specs = zip(split.body.inputs, result.estimate.request.inputs, strict=True)
        self._fed = {value.node.source: spec.placements or whole for value, spec in specs}
        self._crossings = list(zip(split.crossings, spmd.outputs, strict=True))
        self._crossing_dims = spmd.returned
        made = {part.value: dims for part, dims in zip(split.crossings, spmd.returned, strict=True)}
        wanted = zip(graph.outputs, request.outputs, strict=True)
        self.returned: Sequence[DTensorDims] = [
            dims or made.get(value, whole) for value, dims in wanted
        ]
        parts = [(split.feeds[source], dims) for source, dims in self._fed.items()]
        parts += zip(split.crossings, spmd.returned, strict=True)
        self._groups = lcm(
            *(ways(dims, part.split, mesh_ctx.shape) for part, dims in parts if part.split)
        )
        if not is_symbolic(split.size) and split.size % self._groups:
            self._groups = 1
        self._in_call = result.estimate.passes is Passes.IN_CALL
        self._reached = lru_cache(8)(self._find_reached)

    def _find_reached(self, crossings: frozenset[int]) -> set[Source]:
        body = self._split.body
        tracked = {body.outputs[index] for index in crossings}
        for node in reversed(body.nodes):
            if not tracked.isdisjoint(node.results):
                tracked.update(value for value in node.operands if value.requires_grad)
        return {value.node.op for value in tracked if isinstance(value.node.op, Source)}

    def _split_rows(self, symbols: Symbols) -> Rows:
        return Rows(substitute(self._split.rows, symbols), self._split.count, self._groups)

    def list_microbatch_sequences(self, symbols: Symbols) -> Sequence[Tensor]:
        return self._split_rows(symbols).sequences()

    def list_replica_axes(self, source: Value) -> Sequence[int]:
        return range(len(self._mesh_ctx.shape))

    def compute_finals(
        self,
        sources: Sequence[Tensor],
        symbols: Symbols,
        seed: int,
        compiler: Compiler | None,
        live: LiveRows | None,
    ) -> Sequence[Tensor]:
        graph, split, values = self._graph, self._split, Values(self._mesh_ctx, symbols, seed)
        for value, x in zip(self.sources, sources, strict=True):
            values.put(value, x, self._given.get(value))
        values.run(split.head, -1)
        rows = self._split_rows(symbols)
        call = self._call(values, rows, symbols, seed, compiler, live)
        if self._in_call:
            call.assumed = self._gradients_of_loss(values, call, symbols, seed)
        self._join(values, call, rows, symbols)
        values.run(split.tail, -2)
        if self._in_call and split.loss:
            values.known[split.loss] = NoteScale.apply(call.scale, values.known[split.loss])
        outputs = [
            shard_in(values.known[value], Sharding(self._mesh_ctx, dims)).to(value.dtype)
            for value, dims in zip(graph.outputs, self.returned, strict=True)
        ]
        return [*outputs, *(values.whole(last).detach() for _, last in graph.writes)]

    def _call(
        self,
        values: Values,
        rows: Rows,
        symbols: Symbols,
        seed: int,
        compiler: Compiler | None,
        live: LiveRows | None,
    ) -> BodyCall:
        split = self._split
        parameters: dict[Source, Any] = {}
        size = (lambda n: {split.size: n}) if is_symbolic(split.size) else (lambda _: {})
        lives = [live] * len(rows.sizes)
        if live and len(lives) > 1:
            lives = [live.of_sequences(own) for own in rows.sequences()]
        microbatches = [
            Microbatch({}, symbols | size(n), own) for n, own in zip(rows.sizes, lives, strict=True)
        ]
        for source, part in split.feeds.items():
            if source.kind == "parameter":
                parameters[source] = values.known[part.value]
                continue
            for one, x in zip(
                microbatches, self._slices(values, source, part, rows, symbols), strict=True
            ):
                one.feeds[source] = x
        shares = [n / max(sum(rows.sizes), 1) for n in rows.sizes]
        return BodyCall(
            self._stage,
            self._crossings,
            self._reached,
            parameters,
            microbatches,
            shares,
            seed,
            compiler,
        )

    def _slices(
        self, values: Values, source: Source, part: Part, rows: Rows, symbols: Symbols
    ) -> list[Tensor]:
        mesh_ctx = self._mesh_ctx
        wanted = Sharding(mesh_ctx, self._fed.get(source) or Sharding.replicated(mesh_ctx).dims)
        if part.split is None:
            x = values.whole(part.value) if wanted.is_replicated else values.known[part.value]
            return [shard_in(x, wanted)] * len(rows.sizes)
        split, ranks = _bound(part.split, symbols), ways(wanted.dims, part.split, mesh_ctx.shape)
        if rows.suits(split, ranks) and not wanted.is_replicated:
            return rows.take(shard_in(values.known[part.value], wanted), split, ranks)
        return [shard_in(x, wanted) for x in rows.take(values.whole(part.value), split)]

    def _gradients_of_loss(
        self, values: Values, call: BodyCall, symbols: Symbols, seed: int
    ) -> dict[Key, Tensor | None]:
        """The tail is linear in the crossings, so zeros can stand in for them."""
        split, trial = self._split, Values(self._mesh_ctx, symbols, seed)
        trial.known = dict(values.known)
        assert split.loss is not None
        needed = {split.loss}
        for node in reversed(split.tail):
            if not needed.isdisjoint(node.results):
                needed.update(node.operands)
        tracked: dict[Key, Tensor] = {}
        for index, (value, _, _) in enumerate(split.crossings):
            if value in needed:
                shape = [substitute(size, symbols) for size in value.shape]
                x = torch.zeros(shape, dtype=value.dtype, device=self._mesh_ctx.device)
                trial.known[value] = x.requires_grad_(value.requires_grad)
                tracked |= {(index, None): x} if value.requires_grad else {}
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
            trial.run([node for node in split.tail if not needed.isdisjoint(node.results)], -2)
        grads = torch.autograd.grad(trial.known[split.loss], [*tracked.values()], allow_unused=True)
        return dict.fromkeys(call.keys) | dict(zip(tracked, grads, strict=True))

    def _join(self, values: Values, call: BodyCall, rows: Rows, symbols: Symbols) -> None:
        made, mesh_ctx = call.run(), self._mesh_ctx
        for index, ((part, slot), dims) in enumerate(
            zip(self._crossings, self._crossing_dims, strict=True)
        ):
            if part.split is None:
                values.put(part.value, made.pop((index, None)), dims)
                continue
            split, ranks = _bound(part.split, symbols), ways(dims, part.split, mesh_ctx.shape)
            parts = [made.pop((index, number)) for number in range(len(rows.sizes))]
            if rows.suits(split, ranks):
                values.put(part.value, rows.join(parts, split, ranks), dims)
                continue
            shapes = (
                [substitute(n, one.symbols) for n in slot.value.shape] for one in call.microbatches
            )
            wholes = [
                from_local(x, shape, dims, mesh_ctx).full_tensor()
                for x, shape in zip(parts, shapes, strict=True)
            ]
            values.put(part.value, rows.join(wholes, split), None)


def _bound(split: FactorShard, symbols: Symbols) -> FactorShard:
    (bound,) = bind((split,), symbols)
    assert isinstance(bound, FactorShard)
    return bound

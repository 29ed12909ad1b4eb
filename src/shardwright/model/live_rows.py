"""Before a call's program runs: finds its live rows, and deals its sequences by their number."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.host_copies import to_device
from shardwright.comm.mesh_context import MeshContext
from shardwright.ir.graph import Graph
from shardwright.ir.ops import Source
from shardwright.layout.placements import DTensorDims, FactorShard
from shardwright.layout.sizes import chunk, substitute
from shardwright.lower.instructions import Symbols
from shardwright.pipeline.ends import Values
from shardwright.planner.liveness.order import Reordering, find_reordering
from shardwright.planner.liveness.rows import BLOCKS, Liveness, Selected, mark_live_rows
from shardwright.planner.request import Request
from shardwright.planner.spmd_program import Compute, SpmdProgram
from shardwright.planner.staged.batch_analysis import BatchAnalysis
from shardwright.planner.staged.batch_split import batch_dims_of
from shardwright.runtime.live.attention import close_over_keys
from shardwright.runtime.live.dealing import deal
from shardwright.runtime.live.packing import LiveRows
from shardwright.runtime.tensor.sharded import from_local, shard_in
from shardwright.runtime.tensor.sharding import Sharding

_MOST_LIVE = 15 / 16  # of the rows; with more, packing costs about what it saves


class DeadRows(NamedTuple):
    """What a graph allows."""

    graph: Graph
    liveness: Liveness
    reordering: Reordering | None


def allow_dead_rows(graph: Graph, request: Request) -> DeadRows | None:
    """Marks the graph's nodes, so it comes before the search copies them."""
    if request.outputs_wanted == "all" or graph.as_written:
        return None
    specs = dict(zip(graph.inputs, request.inputs, strict=False))
    analysis = BatchAnalysis(graph, batch_dims_of(graph, (s.batch_dim for s in specs.values())))
    if (liveness := mark_live_rows(graph, analysis)) is None:
        return None
    reordering = find_reordering(graph, analysis, liveness.selecting)
    # Every rank would gather such an input whole.
    inputs = reordering.inputs if reordering else ()
    is_costly = any(specs[v].placements and v.dtype.is_floating_point for v in inputs)
    return DeadRows(graph, liveness, None if is_costly else reordering)


class LiveRowFinder:
    """All ranks call it together, with the same batch."""

    def __init__(
        self,
        allowed: DeadRows,
        request: Request,
        spmd: SpmdProgram,
        returned: Sequence[DTensorDims],
        mesh_ctx: MeshContext,
    ) -> None:
        graph, self._liveness, self._mesh_ctx = allowed.graph, allowed.liveness, mesh_ctx
        inputs, self._outputs = allowed.reordering or Reordering({}, {})
        is_whole = all(Sharding(mesh_ctx, returned[index]).is_replicated for index in self._outputs)
        self._reordered = {value.node.source: dim for value, dim in inputs.items() if is_whole}
        self._sources = {n.op: n.results[0] for n in graph.nodes if isinstance(n.op, Source)}
        self._placements: dict[Source, DTensorDims | None] = {
            value.node.source: spec.placements
            for value, spec in zip(graph.inputs, request.inputs, strict=False)
        }
        self._for_sets = graph.behind(self._liveness.selecting)
        self._for_masks = graph.behind(x for mask in self._liveness.masks for x in mask.inputs)
        self._batch_axes = _sizes_of_batch_axes(spmd)

    def __call__(
        self, tensors: dict[Source, Tensor], symbols: Symbols, microbatches: Sequence[Tensor] = ()
    ) -> tuple[LiveRows | None, Tensor | None]:
        """The rows, unless too few are dead; and the new order, if it has reordered `tensors`."""
        values = Values(self._mesh_ctx, symbols, 0)
        for source, value in self._sources.items():
            if source.kind != "parameter" and source in tensors:
                values.put(value, tensors[source], self._placements.get(source))
        with torch_private.no_modes(), torch_private.no_autocast(), torch.no_grad():
            values.run(self._for_sets, 0)
            live = LiveRows(self._selected(values, symbols))
            if not any(map(_is_sparse, live.flags.values())):
                return None, None
            if self._liveness.seeds:
                live = self._with_blocks(live, values)
            if (order := self._dealt(live, microbatches)) is None:
                return live, None
        index = to_device(order, self._mesh_ctx.device)
        for source, dim in self._reordered.items():
            dims = self._placements[source]
            x = values.whole(self._sources[source]) if dims else tensors[source]
            x = x.index_select(dim, index)
            tensors[source] = shard_in(x, Sharding(self._mesh_ctx, dims)) if dims else x
        return live.of_sequences(order), index

    def in_given_order(self, outputs: Sequence[Tensor], order: Tensor) -> list[Tensor]:
        if not self._outputs:
            return list(outputs)
        inverse = order.argsort()
        return [
            x.index_select(self._outputs[i], inverse) if i in self._outputs else x
            for i, x in enumerate(outputs)
        ]

    def _dealt(self, live: LiveRows, microbatches: Sequence[Tensor]) -> Tensor | None:
        if BLOCKS not in live.flags or not self._reordered:
            return None
        lengths = live.flags[BLOCKS].sum(1)
        whole = torch.arange(len(lengths), device="cpu")
        parts = microbatches if len(microbatches) > 1 else [whole]
        for ranks in self._batch_axes:
            parts = [piece for part in parts for piece in part.chunk(ranks)]
        return deal(lengths, parts)

    def _selected(self, values: Values, symbols: Symbols) -> dict[int, Tensor]:
        """All sets but that of the blocks."""
        batch, sets = substitute(self._liveness.batch, symbols), self._liveness.sets
        on_device = {
            rows: (values.whole(one.value) != one.dead).reshape(batch, -1)
            for rows, one in sets.items()
            if isinstance(one, Selected)
        }
        joined = torch.cat([*on_device.values()], 1).cpu()
        widths = [x.shape[1] for x in on_device.values()]
        flags = dict(zip(on_device, joined.split(widths, 1), strict=True))
        for rows, one in sets.items():
            if not isinstance(one, Selected):
                tokens, start, stop = (substitute(n, symbols) for n in (one.tokens, *one[2:]))
                flags[rows] = joined.new_zeros(batch, tokens)
                flags[rows][:, start:stop] = flags[one.earlier]
        return flags

    def _with_blocks(self, live: LiveRows, values: Values) -> LiveRows:
        """Each rank reads the masks for some of the sequences."""
        mesh_ctx, masks = self._mesh_ctx, self._liveness.masks
        seeds = torch.stack([live.flags[rows] for rows in self._liveness.seeds]).any(0)
        if not _is_sparse(seeds):
            return live
        (batch, tokens), own = seeds.shape, range(len(seeds))
        for ranks, index in zip(mesh_ctx.shape, mesh_ctx.coordinate, strict=True):
            piece = chunk(len(own), ranks, index)
            own = own[piece.start : piece.stop]

        def part(x: Tensor) -> Tensor:
            return x[own.start : own.stop] if x.ndim and len(x) == batch else x

        values.run(self._for_masks, 0)
        given = [(op, [part(values.whole(x)) for x in inputs]) for op, inputs in masks]
        local = close_over_keys(to_device(part(seeds), mesh_ctx.device), given)
        shape, dims = (batch, local.shape[1]), (0,) * len(mesh_ctx.shape)
        found = from_local(local, shape, dims, mesh_ctx).full_tensor().cpu()
        narrow, wide, faults = found.tensor_split([tokens, 2 * tokens], 1)
        is_open, *irregular = faults.any(0).tolist()
        is_causal = tuple(
            None if is_open or (not_causal and not_full) else not not_causal
            for not_causal, not_full in zip(irregular[::2], irregular[1::2], strict=True)
        )
        blocks = wide if is_open else narrow
        return LiveRows({**live.flags, BLOCKS: blocks}, is_causal) if _is_sparse(blocks) else live


def _is_sparse(flags: Tensor) -> bool:
    return int(flags.count_nonzero()) <= _MOST_LIVE * flags.numel()


def _sizes_of_batch_axes(spmd: SpmdProgram) -> list[int]:
    """As the largest product in the blocks is split."""
    steps = [
        (step, live.dims[0])
        for step in spmd.steps
        if isinstance(step, Compute) and (live := step.node.live) and live.rows == BLOCKS
    ]
    if not steps:
        return []
    step, dims = max(steps, key=lambda pair: pair[0].node.flops)
    return [
        ranks
        for p, ranks in zip(step.operands[0].layout, spmd.mesh, strict=True)
        if isinstance(p, FactorShard) and p.dim == dims.batch
    ]

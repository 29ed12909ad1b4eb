"""What a `RankProgram` runs between reading its sources and writing its results."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import torch
from torch import Tensor

from shardwright.comm.mesh_context import MeshContext
from shardwright.compiler.compiler import Compiler
from shardwright.ir.graph import Value
from shardwright.layout.placements import DTensorDims, unreduced_axes
from shardwright.lower.compiled.matmuls import find_merged_weights
from shardwright.lower.instructions import Symbols
from shardwright.lower.lowering import LoweringRequest
from shardwright.lower.variants import Lowered, VariantChooser
from shardwright.planner.spmd_program import SpmdProgram
from shardwright.runtime.live.packing import LiveRows


class ProgramBody(Protocol):
    """Computes a graph's final values on one rank.

    Attributes:
        sources: The inputs, parameters and buffers that `compute_finals` takes.
        stored: The placements of each parameter, by name.
        returned: The placements of each output.
    """

    sources: Sequence[Value]
    stored: Mapping[str, DTensorDims]
    returned: Sequence[DTensorDims]

    def compute_finals(
        self,
        sources: Sequence[Tensor],
        symbols: Symbols,
        seed: int,
        compiler: Compiler | None,
        live: LiveRows | None,
    ) -> Sequence[Tensor]:
        """Returns the outputs, and then the last value of each source that forward writes."""

    def list_replica_axes(self, source: Value) -> Sequence[int]:
        """Returns the mesh axes along which each rank computes all of a written source."""

    def list_microbatch_sequences(self, symbols: Symbols) -> Sequence[Tensor]:
        """Returns the batch indices of each microbatch, or nothing for a single one."""


class DirectBody:
    """One stage and one microbatch. The caller's autograd graph holds its backward."""

    def __init__(
        self, spmd: SpmdProgram, mesh_ctx: MeshContext, reduce_dtype: torch.dtype | None
    ) -> None:
        self.source_slots, self._mesh = spmd.sources, mesh_ctx.shape
        self.sources: Sequence[Value] = [slot.value for slot in spmd.sources]
        self.stored: Mapping[str, DTensorDims] = spmd.stored
        self.returned: Sequence[DTensorDims] = spmd.returned
        has_loss = any(x.value.requires_grad and not x.value.shape for x in spmd.outputs)
        unused_finals = {x for x in spmd.finals if has_loss and x.value.shape}
        merged_weights = find_merged_weights(spmd)
        request = LoweringRequest(spmd, mesh_ctx, reduce_dtype, merged_weights, unused_finals)
        self.lowered = Lowered(request, VariantChooser(spmd))

    def compute_finals(
        self,
        sources: Sequence[Tensor],
        symbols: Symbols,
        seed: int,
        compiler: Compiler | None,
        live: LiveRows | None,
    ) -> Sequence[Tensor]:
        return self.lowered(sources, symbols, seed, compiler, live)

    def list_replica_axes(self, source: Value) -> Sequence[int]:
        layout = self.source_slots[self.sources.index(source)].layout
        return unreduced_axes(layout, layout, self._mesh)

    def list_microbatch_sequences(self, symbols: Symbols) -> Sequence[Tensor]:
        return ()

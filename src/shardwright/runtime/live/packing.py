"""The live rows of one call, and tensors that hold just those.

A packed tensor has its rows along the dim of the tokens, sequence after sequence. Its dim for the
batch has size one, so ops take it with the arguments that they had.
"""

from collections.abc import Mapping
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.comm.host_copies import to_device
from shardwright.comm.mesh_context import MeshContext
from shardwright.compiler.arguments import DynamicSize
from shardwright.layout.placements import Layout, replicated
from shardwright.layout.sizes import Shape, Size, input_symbol, is_symbolic
from shardwright.runtime.attention.varlen import Packed, Packing
from shardwright.runtime.redistribute import (
    Redistribution,
    plan_redistribution,
    redistribute_no_grad,
)

COUNT = input_symbol(998, 1024)  # in a shape, the number of live rows on this rank
Symbols = dict[Size, int]


class Skipping(NamedTuple):
    """What a program must know of a call's live rows, to skip the others."""

    sets: frozenset[int]
    is_causal: tuple[bool | None, ...]  # each mask, among live rows: causal, full, or neither


class LiveRows(NamedTuple):
    """Each set of rows, as flags on the CPU for (batch, tokens). All ranks have the same."""

    flags: Mapping[int, Tensor]
    is_causal: tuple[bool | None, ...] = ()

    @property
    def skipping(self) -> Skipping:
        return Skipping(frozenset(self.flags), self.is_causal)

    def of_sequences(self, sequences: Tensor) -> "LiveRows":
        return self._replace(flags={rows: x[sequences] for rows, x in self.flags.items()})


class Share(NamedTuple):
    """A set of rows, and how ranks divide them."""

    rows: int
    shape: Shape  # the batch and the tokens, or their product
    layout: Layout


class LocalRows:
    """The live ones among this rank's rows."""

    def __init__(
        self, live: LiveRows, share: Share, mesh_ctx: MeshContext, symbols: Symbols
    ) -> None:
        flags, whole = live.flags[share.rows], replicated(mesh_ctx.shape)
        plan = plan_redistribution(whole, share.layout, share.shape, mesh_ctx, symbols)
        self.flags = redistribute_no_grad(flags.flatten(0, 2 - len(share.shape)), plan.forward)
        self._index = self.flags.flatten().nonzero()[:, 0]
        self.count, self._mesh_ctx = len(self._index), mesh_ctx
        sizes = zip(share.shape, self.flags.shape, strict=True)
        self.padded_shape = tuple(DynamicSize(n) if is_symbolic(size) else n for size, n in sizes)
        self._symbols = {**symbols, COUNT: self.count}
        self._plans: dict[object, Redistribution] = {}

    @cached_property
    def index(self) -> Tensor:
        return to_device(self._index, self._mesh_ctx.device)

    @cached_property
    def positions(self) -> Tensor:
        return self.index % self.flags.shape[-1]

    @cached_property
    def sequences(self) -> Tensor:
        return self.index // self.flags.shape[-1]

    @cached_property
    def lengths(self) -> list[int]:
        """Of the sequences that have live rows."""
        return [n for n in torch.atleast_2d(self.flags).sum(1).tolist() if n]

    @cached_property
    def _packed(self) -> Packed:
        starts = torch.from_numpy(np.cumsum([0, *self.lengths], dtype=np.int32))
        return Packed(None, to_device(starts, self._mesh_ctx.device), max(self.lengths))

    def packing(self, causal: bool) -> Packing:
        return Packing(causal, self._packed, self._packed, len(self.lengths), None)

    def get_graph_indices(self) -> "TokenIndices":
        count = DynamicSize(self.count)
        return TokenIndices(self.index, self.positions, self.sequences, self.padded_shape, count)

    def redistribution(self, source: Layout, target: Layout, shape: Shape) -> Redistribution:
        """For a packed tensor, between layouts that divide its rows alike."""
        if (key := (source, target, shape)) not in self._plans:
            self._plans[key] = plan_redistribution(*key, self._mesh_ctx, self._symbols)
        return self._plans[key]


class TokenIndices(NamedTuple):
    """What `pack` and `unpack` read of a `LocalRows`, as arguments of a compiled graph."""

    index: Tensor  # type: ignore[assignment]
    positions: Tensor
    sequences: Tensor
    padded_shape: tuple[int, ...]
    token_count: int


def count_of(rows: LocalRows) -> int:
    return DynamicSize(rows.count)


def pack(rows: LocalRows | TokenIndices, batch: int | None, tokens: int, x: Tensor) -> Tensor:
    """A tensor without the batch, or with one token for all, is spread over the rows."""
    if batch is None:
        return x.index_select(tokens, rows.positions)
    if batch == tokens:
        return x.index_select(tokens, rows.index)
    index = rows.sequences if x.shape[tokens] == 1 else rows.index
    flat = x.movedim((batch, tokens), (0, 1)).flatten(0, 1)
    return flat.index_select(0, index)[None].movedim((0, 1), (batch, tokens))


def unpack(rows: LocalRows | TokenIndices, batch: int, tokens: int, x: Tensor) -> Tensor:
    """With zeros in the dead rows."""
    places = (batch,) if batch == tokens else (batch, tokens)
    front = tuple(range(len(places)))
    flat = x.movedim(places, front).flatten(0, len(places) - 1)
    whole = flat.new_zeros(prod(rows.padded_shape), *flat.shape[1:]).index_copy_(
        0, rows.index, flat
    )
    return whole.unflatten(0, rows.padded_shape).movedim(front, places)

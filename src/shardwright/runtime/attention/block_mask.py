"""Reads a mask a strip of queries at a time, to find what can be skipped or left unmasked."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardwright import torch_private
from shardwright.ir.ops import Formula
from shardwright.runtime.attention.tiles import (
    Kind,
    Tile,
    causal_tiles,
    full_tiles,
    joined,
    shifted,
)
from shardwright.runtime.attention.token_layout import Ranges, with_offsets
from shardwright.runtime.attention.varlen import Packing, find_packing

STRIP = 512  # queries whose mask is built at once
TILE = 128  # the fewest keys worth skipping or leaving unmasked
_WIDEST_MASKED = 32  # tiles in one masked call
SWALLOWS = -1e9  # adding a bias below this leaves nothing of a float32 score


def evaluate(formula: Formula, inputs: Sequence[Tensor], rows: range, keys: range) -> Tensor:
    """The mask for some local queries and some key positions, at full size in those two dims."""
    mask = formula(*(window(x, rows, keys) for x in inputs))
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask.expand(-1, -1, len(rows), len(keys))


def window(x: Tensor, rows: range, keys: range) -> Tensor:
    for dim, part in ((2, rows), (3, keys)) if x.ndim else ():
        x = x if x.shape[dim] == 1 else x.narrow(dim, part.start, len(part))
    return x


class LocalMask(NamedTuple):
    """A mask as one rank needs it. Its inputs have this rank's queries, and all keys."""

    formula: Formula
    inputs: Sequence[Tensor]
    queries: Ranges
    keys: int
    batch: int
    may_pack: bool  # whether a variable-length kernel could run it

    @property
    def is_learned(self) -> bool:
        return any(x.requires_grad for x in self.inputs)

    @property
    def strips(self) -> list[tuple[range, range]]:
        """The local indices and the positions of each strip of queries."""
        return [
            (shifted(run[start : start + STRIP], shift), run[start : start + STRIP])
            for run, shift in with_offsets(self.queries)
            for start in range(0, len(run), STRIP)
        ]


class _Scan(NamedTuple):
    """What the device has found out about a mask."""

    by_key: Tensor  # for each strip: whether a key is reached, obstructed, or not as under causal
    # A row whose every bias swallows its scores attends evenly, and its log-sum-exp has no digits
    # left to merge by. `floor` lifts such rows back to zero.
    floor: Tensor | None
    spans: Tensor | None  # see `_spans`

    def for_host(self) -> list[Tensor | None]:
        return [self.by_key, None if self.floor is None else self.floor.any(), self.spans]


def _scan(local: LocalMask) -> _Scan:
    facts, peaks, spans = [], [], []
    for rows, positions in local.strips:
        mask = evaluate(local.formula, local.inputs, rows, range(local.keys))
        clear = reached = mask
        if mask.is_floating_point():
            clear, reached = mask == 0, mask != -torch.inf
            peaks.append(mask.amax(3, keepdim=True))
        steps = torch.arange(max(local.keys, positions.stop), device=mask.device)
        causal = steps[positions.start : positions.stop, None] >= steps[: local.keys]
        departs = clear != causal if clear is reached else (clear != causal) | (reached != causal)
        facts.append(torch.stack([_by_key(x) for x in (reached, ~clear, departs)]))
        if local.may_pack and mask.shape[1] == 1:
            spans.append(_spans(mask[:, 0], clear[:, 0], steps[: local.keys]))
    floor = None
    if peaks:
        peak = torch.cat(peaks, 2)
        floor = peak.where((peak <= SWALLOWS) & peak.isfinite(), 0)
    return _Scan(torch.stack(facts), floor, torch.cat(spans, 2) if spans else None)


def _spans(mask: Tensor, clear: Tensor, steps: Tensor) -> Tensor:
    """For each query, the start and stop of the keys that it sees, and whether that leaves out
    something: a gap between them, or a bias."""
    flags = clear.view(torch.uint8)
    sees, start = flags.max(2, keepdim=True)
    stop = (len(steps) - flags.flip(2).argmax(2, keepdim=True)) * sees
    irregular = ((steps >= start) & (steps < stop)) != clear
    if mask.is_floating_point():  # a very low bias hides a key only beside one that is seen
        hidden = mask.isneginf() | ((mask.float() <= SWALLOWS) & sees.bool())
        irregular |= ~(clear | hidden)
    return torch.stack([start, stop, irregular.any(2, keepdim=True).long()])[..., 0]


class BlockMask:
    """What a mask does to this rank's queries."""

    def __init__(self, local: LocalMask, by_key: NDArray[np.bool_], floor: Tensor | None) -> None:
        self.queries, self._strips, self.floor = local.queries, local.strips, floor
        # The zeros of a learned bias have gradients too.
        self._reached, self._obstructed = by_key[:, 0], by_key[:, 1] | local.is_learned
        self.is_full = not self._obstructed.any()
        self.is_causal = not local.is_learned and not by_key[:, 2].any()
        self.packing: Packing | None = None
        self._tiles: dict[Ranges, list[Tile]] = {}

    def tiles(self, keys: Ranges) -> list[Tile]:
        if self.is_full or self.is_causal:
            return (full_tiles if self.is_full else causal_tiles)(self.queries, keys)
        if keys not in self._tiles:
            self._tiles[keys] = joined(list(self._walk(keys)))
        return self._tiles[keys]

    def _walk(self, keys: Ranges) -> Iterator[Tile]:
        for run, shift in with_offsets(keys):
            starts = np.arange(0, len(run), TILE)
            reached, obstructed = (
                np.logical_or.reduceat(x[:, run.start : run.stop], starts, axis=1)
                for x in (self._reached, self._obstructed)
            )
            for (rows, _), states in zip(self._strips, reached * (1 + obstructed), strict=True):
                first = 0
                for state, alike in groupby(states.tolist()):
                    last = first + len(list(alike))
                    kind, width = (Kind.FULL, last) if state == 1 else (Kind.MASKED, _WIDEST_MASKED)
                    for tile in range(first, last, width) if state else ():
                        part = run[tile * TILE : min(tile + width, last) * TILE]
                        yield Tile(kind, rows, shifted(part, shift), part.start)
                    first = last


def _by_key(flags: Tensor) -> Tensor:
    """Whether each key has any flag set. On bytes this is many times quicker than `any`."""
    return flags.view(torch.uint8).amax((0, 1, 2)).bool()


@dataclass(eq=False)
class BlockMaskCache:
    """Where the layers that use one mask, and their recomputations, find its `BlockMask`."""

    is_static: bool = False  # the mask follows from shapes alone, so later calls use this too
    block_mask: BlockMask | None = None


def read_masks(masks: Sequence[LocalMask]) -> list[BlockMask]:
    """Waits for the device once, however many masks there are."""
    block_masks = []
    # Selective checkpointing must see the same ops in both passes.
    with torch_private.no_modes(), torch.no_grad():
        scans = [_scan(local) for local in masks]
        arrays = _on_host([x for scan in scans for x in scan.for_host()])
        for local, scan in zip(masks, scans, strict=True):
            by_key, has_floor, spans = islice(arrays, 3)
            assert by_key is not None
            found = BlockMask(local, by_key, scan.floor if has_floor else None)
            if spans is not None and not (found.is_full or found.is_causal or spans[2].any()):
                starts, stops = (np.broadcast_to(x, (local.batch, x.shape[1])) for x in spans[:2])
                found.packing = find_packing(starts, stops, local.keys, scan.by_key.device)
            block_masks.append(found)
    return block_masks


def assume_irregular(local: LocalMask) -> BlockMask:
    """A `BlockMask` that is right for any mask and needs no wait, but skips nothing."""
    with torch_private.no_modes(), torch.no_grad():
        floor = _scan(local).floor
    return BlockMask(local, np.ones((len(local.strips), 3, local.keys), bool), floor)


def _on_host(tensors: Sequence[Tensor | None]) -> Iterator[np.ndarray | None]:
    """Those on a device come over in one copy."""
    raw = [x.reshape(-1).view(torch.uint8) for x in tensors if x is not None and not x.is_cpu]
    copies = iter(torch.cat(raw).cpu().split([len(x) for x in raw]) if raw else ())
    for x in tensors:
        if x is not None and not x.is_cpu:
            x = next(copies).clone().view(x.dtype).view(x.shape)  # the clone is aligned
        yield None if x is None else x.numpy()

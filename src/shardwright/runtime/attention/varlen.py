"""Padding, packed documents and sliding windows as one variable-length call of a CUDA kernel.

The tokens that take part are packed into one run, in which `cu_seqlens` mark off the sequences.
A padded query that sees keys stays in its sequence; one that sees none gets zeros, as in torch.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend

from shardwright.runtime.attention.backends import usable_backends, with_repeated_heads
from shardwright.torch_private import sdpa

Integers = NDArray[np.int64]
_MOST_SEQUENCES = 65535  # CUDA's limit on a grid's dim
_MOST_WORKSPACE = 16  # rows of backward's workspace for each token
_FLASH_WORKSPACE = 128  # rows for each sequence; the efficient kernel takes the longest one's
_TOP_LEFT_CAUSAL = 1  # among the efficient kernel's kinds of mask


@dataclass(frozen=True)
class Packed:
    """Queries or keys in packed order."""

    index: Tensor | None  # into the flattened (batch, tokens); None for all of them, in order
    cu_seqlens: Tensor
    longest: int

    def gather(self, x: Tensor) -> Tensor:
        x = x.transpose(1, 2).flatten(0, 1)
        return x.contiguous() if self.index is None else x.index_select(0, self.index)


@dataclass(frozen=True)
class Packing:
    """A mask restated as sequences for a variable-length kernel."""

    causal: bool  # a sequence's first query sees its first key
    queries: Packed
    keys: Packed
    sequences: int
    # Back to front, where a causal or windowed sequence has unequal numbers of queries and keys:
    # see `_flash`.
    backwards: tuple[Packed, Packed] | None
    # (left, right): query i of a sequence sees its keys i - left to i + right. Excludes `causal`.
    window: tuple[int, int] | None = None


def find_packing(
    starts: Integers, stops: Integers, keys: int, device: torch.device
) -> Packing | None:
    """For queries, (batch, tokens), that each see the keys from a start to a stop."""
    offsets = np.arange(len(starts))[:, None] * keys
    rows = np.flatnonzero(stops > starts)
    if not len(rows):
        return None
    all_rows, all_keys = starts.size, len(starts) * keys
    starts, stops = ((x + offsets).ravel()[rows] for x in (starts, stops))
    # Within a sequence, each query shares a key with the previous one.
    firsts = np.flatnonzero(np.append(True, starts[1:] >= stops[:-1]))
    query_lengths = np.diff(firsts, append=len(rows))
    key_starts, key_stops = starts[firsts], np.maximum.reduceat(stops, firsts)
    if (key_starts[1:] < key_stops[:-1]).any() or len(firsts) > _MOST_SEQUENCES:
        return None
    begins, ends = key_starts.repeat(query_lengths), key_stops.repeat(query_lengths)
    diagonal = begins + _positions(query_lengths)
    left, right = int((diagonal - starts).max()), int((stops - 1 - diagonal).max())
    is_left_open = np.array_equal(starts, begins)
    is_full = is_left_open and np.array_equal(stops, ends)
    if not is_full and not (
        np.array_equal(starts, np.maximum(diagonal - left, begins))
        and np.array_equal(stops, np.minimum(diagonal + right + 1, ends))
    ):
        return None
    causal = not is_full and is_left_open and right == 0
    window = None if is_full or causal else (left, right)
    key_lengths = key_stops - key_starts
    columns = key_starts.repeat(key_lengths) + _positions(key_lengths)

    def packed(step: int) -> tuple[Packed, Packed]:
        return (
            _upload(rows[::step], query_lengths[::step], all_rows, device),
            _upload(columns[::step], key_lengths[::step], all_keys, device),
        )

    ragged = not is_full and not np.array_equal(query_lengths, key_lengths)
    return Packing(causal, *packed(1), len(firsts), packed(-1) if ragged else None, window)


def _positions(lengths: Integers) -> Integers:
    """Each token's position in its own sequence."""
    return np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)


def _upload(index: Integers, lengths: Integers, tokens: int, device: torch.device) -> Packed:
    def on_device(array: NDArray[np.integer]) -> Tensor:
        return torch.from_numpy(array.copy()).to(device, non_blocking=True)

    cu_seqlens = on_device(np.append(0, lengths.cumsum()).astype(np.int32))
    in_order = np.array_equal(index, np.arange(tokens))
    return Packed(None if in_order else on_device(index), cu_seqlens, int(lengths.max()))


def attend_packed(
    packing: Packing, query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> Tensor | None:
    """None if no enabled kernel can take it."""
    batch, _, tokens, width = query.shape
    most_rows = _MOST_WORKSPACE * batch * max(tokens, _FLASH_WORKSPACE) / packing.sequences
    # With one query a sequence, flash assumes that it is decoding and lays its results out anew.
    fits_flash = width % 8 == 0 and packing.queries.longest > 1 and most_rows >= _FLASH_WORKSPACE
    # torch does not pass the efficient kernel's window on to its backward.
    fits_efficient = packing.window is None and most_rows >= packing.queries.longest
    for backend in usable_backends(query, key, value, None, False, 0.0):
        if backend == SDPBackend.FLASH_ATTENTION and fits_flash:
            out, index = _flash(packing, query, key, value, scale)
        elif backend == SDPBackend.EFFICIENT_ATTENTION and fits_efficient:
            out, index = _efficient(packing, query, key, value, scale)
        else:
            continue
        if index is not None:
            out = out.new_zeros(batch * tokens, *out.shape[1:]).index_copy(0, index, out)
        return out.unflatten(0, (batch, tokens)).transpose(1, 2)
    return None


def _flash(
    packing: Packing, query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> tuple[Tensor, Tensor | None]:
    """Flash lines up a sequence's last query with its last key, but under right padding it is
    the first ones that meet. So the tokens go in back to front, and each sees those after it."""
    queries, keys = packing.backwards or (packing.queries, packing.keys)
    window, longest_key = {}, keys.longest
    if packing.backwards or packing.window:
        left, right = packing.window or (-1, 0)
        left, right = (right, left) if packing.backwards else (left, right)
        window = {"window_size_left": left, "window_size_right": right}
        # It takes an open side of a window to be as wide as the longest run of keys, and a side
        # that is as wide as that to be open.
        longest_key = max(queries.longest, keys.longest)
    out, *_ = sdpa.FLASH_VARLEN(
        *(queries.gather(query), keys.gather(key), keys.gather(value)),
        *(queries.cu_seqlens, keys.cu_seqlens, queries.longest, longest_key),
        dropout_p=0.0,
        is_causal=packing.causal and not window,
        return_debug_mask=False,
        scale=scale,
        **window,
    )
    return out, queries.index


def _efficient(
    packing: Packing, query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> tuple[Tensor, Tensor | None]:
    queries, keys = packing.queries, packing.keys
    tensors = with_repeated_heads(queries.gather(query), keys.gather(key), keys.gather(value))
    out, *_ = sdpa.EFFICIENT_VARLEN(
        *(x[None] for x in tensors),
        bias=None,
        cu_seqlens_q=queries.cu_seqlens,
        cu_seqlens_k=keys.cu_seqlens,
        max_seqlen_q=queries.longest,
        max_seqlen_k=keys.longest,
        dropout_p=0.0,
        custom_mask_type=_TOP_LEFT_CAUSAL if packing.causal else 0,
        compute_log_sumexp=any(x.requires_grad for x in tensors),
        scale=scale,
    )
    return out.squeeze(0), queries.index

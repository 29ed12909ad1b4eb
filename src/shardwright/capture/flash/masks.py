"""Restates the sequences, causality and window of a flash attention call as a boolean mask.

The mask is built from per-token tensors by element-wise ops, so that a later pass can turn it into
a formula. Lengths and boundaries are then data of the program.
"""

from functools import reduce
from operator import and_
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.capture.flash.call import FlashCall


class FlashMask(NamedTuple):
    """The mask of one call, and what must be done around the attention."""

    visible: Tensor | None  # broadcasts to (batch, 1, queries, keys); None if `causal` says all
    causal: bool = False
    is_padding: Tensor | None = None  # (batch, queries, 1, 1), for queries whose result is zero
    flattens_batch: bool = False  # `visible` is for all rows concatenated into one


def build_mask(call: FlashCall) -> FlashMask:
    if call.padding_mask is not None:
        return _build_padding_mask(call, call.padding_mask)
    if call.cu_seqlens is not None:
        return _build_varlen_mask(call, *call.cu_seqlens)
    query_length, key_length = call.query.shape[1], call.key.shape[1]
    if call.position_ids is None and call.window == (None, None):
        if not call.causal or query_length == 1:
            return FlashMask(None)
        if query_length == key_length:
            return FlashMask(None, causal=True)
    conditions = []
    if call.position_ids is not None:
        position_ids = call.position_ids.to(call.query.device)
        sequence_ids = (position_ids == position_ids.amin(1, keepdim=True)).cumsum(1)
        conditions.append(_by_query(sequence_ids) == _by_key(sequence_ids))
    # The last query is aligned with the last key.
    query_positions = _make_indices(call, query_length) + (key_length - query_length)
    conditions += _compare_positions(call, query_positions, _make_indices(call, key_length))
    return FlashMask(reduce(and_, conditions))


def _build_padding_mask(call: FlashCall, padding_mask: Tensor) -> FlashMask:
    """The kernel gets no padding tokens, so a position counts only the others."""
    query_length, key_length = call.query.shape[1], padding_mask.shape[1]
    is_key = padding_mask.to(call.query.device) != 0
    key_positions = is_key.cumsum(1)
    is_query: Tensor | None
    if query_length == key_length:
        is_query, query_positions = is_key, key_positions
    elif query_length == 1 or not call.causal:
        offsets = _make_indices(call, query_length) + (1 - query_length)
        is_query, query_positions = None, key_positions[:, -1:] + offsets
    else:
        is_query, query_positions = is_key[:, -query_length:], key_positions[:, -query_length:]
    conditions = [_by_key(is_key), *_compare_positions(call, query_positions, key_positions)]
    if is_query is None:
        return FlashMask(reduce(and_, conditions))
    visible = reduce(and_, conditions, _by_query(is_query))
    return FlashMask(visible, is_padding=(~is_query)[:, :, None, None])


def _build_varlen_mask(call: FlashCall, query_offsets: Tensor, key_offsets: Tensor) -> FlashMask:
    """The offsets are `cu_seqlens`, which index the tokens of all rows, concatenated."""
    batch_size = call.query.shape[0]
    query_offsets, key_offsets = (
        x.to(call.query.device, torch.int64) for x in (query_offsets, key_offsets)
    )
    query_ids, query_positions = _locate_tokens(call, query_offsets, call.query)
    key_ids, key_positions = _locate_tokens(call, key_offsets, call.key)
    flattens_batch = False
    if batch_size != 1:
        last_ids = torch.maximum(query_ids[:, -1], key_ids[:, -1])
        first_ids = torch.minimum(query_ids[:, 0], key_ids[:, 0])
        # This becomes a guard, so a batch with a sequence across rows gets its own program.
        flattens_batch = bool((last_ids[:-1] >= first_ids[1:]).any())
    if flattens_batch:
        query_ids, query_positions, key_ids, key_positions = (
            x.reshape(1, -1) for x in (query_ids, query_positions, key_ids, key_positions)
        )
    same_sequence = _by_query(query_ids) == _by_key(key_ids)
    visible = reduce(and_, _compare_positions(call, query_positions, key_positions), same_sequence)
    return FlashMask(visible, flattens_batch=flattens_batch)


def _locate_tokens(call: FlashCall, offsets: Tensor, states: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each token's sequence index, and its position relative to that sequence's end."""
    batch_size, length = states.shape[:2]
    token_count, ends = batch_size * length, offsets[1:]
    end_counts = ends.new_zeros(token_count + 1).scatter_add(0, ends, torch.ones_like(ends))
    sequence_ids = end_counts[:-1].cumsum(0)
    # Tokens past the last sequence have the index `len(ends)`, and no defined result.
    own_ends = torch.cat([ends, ends[-1:]]).index_select(0, sequence_ids)
    positions = _make_indices(call, token_count)[0] - own_ends
    return sequence_ids.reshape(batch_size, length), positions.reshape(batch_size, length)


def _compare_positions(call: FlashCall, queries: Tensor, keys: Tensor) -> list[Tensor]:
    left, right = call.window[0], 0 if call.causal else call.window[1]
    conditions = [] if left is None else [_by_key(keys) >= _by_query(queries - left)]
    return (
        conditions if right is None else [*conditions, _by_key(keys) <= _by_query(queries + right)]
    )


def _make_indices(call: FlashCall, length: int) -> Tensor:
    return torch.arange(length, device=call.query.device)[None]


def _by_query(per_token: Tensor) -> Tensor:
    return per_token[:, None, :, None]


def _by_key(per_token: Tensor) -> Tensor:
    return per_token[:, None, None, :]

"""Attention among live rows: which rows that takes, and the op itself on packed tensors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.ir.ops import Attention
from shardwright.runtime.attention.attend import aligned, attend_in_one_call
from shardwright.runtime.attention.block_mask import STRIP, SWALLOWS, evaluate
from shardwright.runtime.attention.varlen import attend_packed
from shardwright.runtime.live.packing import LocalRows
from shardwright.runtime.local_op import zeros_from
from shardwright.torch_private import sdpa

Masks = Sequence[tuple[Attention, Sequence[Tensor]]]


class _Strip(NamedTuple):
    queries: slice
    sees: Tensor  # (batch, heads, queries, keys), or what broadcasts to that
    is_biased: Tensor | None


def _strips(op: Attention, inputs: Sequence[Tensor], tokens: int) -> Iterator[_Strip]:
    assert op.mask is not None
    for start in range(0, tokens, STRIP):
        queries = range(tokens)[start : start + STRIP]
        mask, where = evaluate(op.mask, inputs, queries, range(tokens)), slice(start, queries.stop)
        if mask.is_floating_point():  # a very low bias hides a key only beside one that is seen
            wide = mask.to(torch.promote_types(mask.dtype, torch.float32))
            sees = wide - wide.amax(3, keepdim=True) > SWALLOWS
            yield _Strip(where, sees, sees & (mask != 0))
        else:
            yield _Strip(where, mask, None)


def _any(flags: Tensor, *dims: int) -> Tensor:
    """On bytes this is many times quicker."""
    return flags.view(torch.uint8).amax(dims).bool()


def _seen_without_mask(op: Attention, queries: Tensor) -> Tensor:
    if op.causal:
        return queries.flip(1).cumsum(1).flip(1) > 0
    return _any(queries, 1)[:, None].expand_as(queries)


def close_over_keys(seeds: Tensor, masks: Masks) -> Tensor:
    """For each sequence of `seeds`, side by side: the seeds with the keys that they see; a wider
    set that needs no others for certain; whether the first does need others; and for each mask,
    whether it is not causal among those rows, and whether it is not full."""
    tokens, live, wide = seeds.shape[1], seeds, seeds
    for op, inputs in masks:
        for strip in _strips(op, inputs, tokens) if op.mask else ():
            live = live | _any(strip.sees & seeds[:, None, strip.queries, None], 1, 2)
            wide = wide | _any(strip.sees, 1, 2)
    for op in (op for op, _ in masks if not op.mask):
        live, wide = _seen_without_mask(op, live), _seen_without_mask(op, wide)
    no, steps = live.new_zeros(len(live)), torch.arange(tokens, device=seeds.device)
    is_open, keys = no, live[:, None, None]
    faults: list[Tensor] = []
    for op, inputs in masks:
        not_causal, not_full = (no, ~no) if op.causal else (~no, no)
        if op.mask:
            not_causal = not_full = no
        for where, sees, is_biased in _strips(op, inputs, tokens) if op.mask else ():
            queries, causal = live[:, None, where], steps[where, None] >= steps
            facts = [sees & ~keys, sees != (keys & causal), sees != keys]
            facts[1:] = (one if is_biased is None else one | is_biased for one in facts[1:])
            found = [_any(_any(one, 3) & queries, 1, 2) for one in facts]
            is_open, not_causal = is_open | found[0], not_causal | found[1]
            not_full = not_full | found[2]
        faults += not_causal, not_full
    return torch.cat([live, wide, torch.stack([is_open, *faults], 1)], 1)


def attend_live(
    op: Attention, rows: LocalRows, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """`op` has no mask: within a sequence, live rows see all others, or those before them."""
    if not rows.count:
        return zeros_from([query, key, value], (*query.shape[:3], value.shape[3]), query.dtype)
    tensors = query, key, value = aligned(query), aligned(key), aligned(value)
    with sdpa.attention_backends(op.backends):
        # Also for one sequence, since cuDNN's dense kernel builds a plan for each new length.
        if query.is_cuda and not op.dropout:
            out = attend_packed(rows.packing(op.causal), *tensors, op.scale)
            if out is not None:
                return out
        if len(rows.lengths) == 1:
            return attend_in_one_call(op, *tensors)
        # Split and joined with the tokens outermost, as the ops before and after have them.
        parts = zip(*(x.transpose(1, 2).split(rows.lengths, 1) for x in tensors), strict=True)
        outs = [attend_in_one_call(op, *(x.transpose(1, 2) for x in part)) for part in parts]
    return torch.cat([x.transpose(1, 2) for x in outs], 1).transpose(1, 2)

"""Picks the cheapest exact way to run one attention."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from shardwright.ir.ops import Attention
from shardwright.runtime.attention.backends import usable_backends, with_repeated_heads
from shardwright.runtime.attention.block_mask import (
    BlockMaskCache,
    LocalMask,
    assume_irregular,
    read_masks,
)
from shardwright.runtime.attention.exchange import exchange_tokens
from shardwright.runtime.attention.ring import Ring, RingPlan
from shardwright.runtime.attention.tiles import causal_tiles, full_tiles
from shardwright.runtime.attention.token_layout import TokenLayout, count, take
from shardwright.runtime.attention.varlen import attend_packed
from shardwright.runtime.rng import draw_seed, mix
from shardwright.torch_private import sdpa

DENSE_SCORES = 1 << 20  # up to this many for each head, a mask is cheaper to build than to walk
_ALIGNMENT = 16  # bytes


def attend(
    attention: Attention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask_inputs: Sequence[Tensor],
    queries: TokenLayout,
    keys: TokenLayout,
    cache: BlockMaskCache | None = None,
) -> Tensor:
    """Attention of this rank's queries to the keys of all of `keys`.

    A mask input has all keys. It has all queries too, unless it varies with both.
    """
    mask = local_mask(attention, mask_inputs, queries, keys, len(query))
    given = queries
    if _is_balanced(attention, queries):
        queries = queries.balanced
        (query,) = exchange_tokens(given, queries, query)
        key, value = exchange_tokens(keys, keys.balanced, key, value)
        keys = keys.balanced
    query, key, value = map(aligned, (query, key, value))
    with sdpa.attention_backends(attention.backends):
        out = _attend_here(attention, query, key, value, mask, queries, keys, cache)
    return exchange_tokens(queries, given, out)[0]


def _is_balanced(attention: Attention, queries: TokenLayout) -> bool:
    return attention.is_ordered and len(queries.members) > 1


def local_mask(
    attention: Attention,
    given: Sequence[Tensor],
    queries: TokenLayout,
    keys: TokenLayout,
    batch: int,
) -> LocalMask | None:
    """The mask for the queries that `attend` will have this rank work on."""
    if attention.mask is None:
        return None
    own = (queries.balanced if _is_balanced(attention, queries) else queries).own
    inputs = [take(x, 2, own) if x.ndim and x.shape[3] == 1 < x.shape[2] else x for x in given]
    unsplit = len(queries.members) == len(keys.members) == 1
    may_pack = unsplit and not attention.dropout and any(x.is_cuda for x in given)
    return LocalMask(attention.mask, inputs, own, sum(map(count, keys.ranges)), batch, may_pack)


def _attend_here(
    attention: Attention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: LocalMask | None,
    queries: TokenLayout,
    keys: TokenLayout,
    cache: BlockMaskCache | None,
) -> Tensor:
    all_keys, inputs = sum(map(count, keys.ranges)), mask.inputs if mask else ()
    has_scores = query.numel() > 0 and all_keys > 0
    has_every_key = len(keys.members) == 1 and has_scores
    small = query.shape[2] * all_keys <= DENSE_SCORES
    builds_mask = has_every_key and (small or attention.mask_is_dense)
    plan = RingPlan(
        attention, keys, partial(causal_tiles if attention.causal else full_tiles, queries.own)
    )
    if mask and has_scores:
        cache = cache or BlockMaskCache()
        if cache.block_mask is None:
            # A wait in the middle of a step pays only if it lets much work be skipped.
            no_wait = query.is_cuda and not cache.is_static and (small or mask.is_learned)
            if builds_mask and (no_wait or (mask.is_learned and attention.mask_is_dense)):
                return attend_in_one_call(attention, query, key, value, *inputs)
            cache.block_mask = assume_irregular(mask) if no_wait else read_masks([mask])[0]
        found = cache.block_mask
        plan.tiles, plan.floor = found.tiles, found.floor
        if found.is_full or found.is_causal:
            attention = replace(attention, mask=None, causal=not found.is_full)
        elif found.packing and not mask.is_learned:
            out = attend_packed(found.packing, query, key, value, attention.scale)
            if out is not None:
                return out
    if attention.mask and builds_mask:
        return attend_in_one_call(attention, query, key, value, *inputs)
    from_the_start = queries.own == (range(query.shape[2]),)
    if has_every_key and not attention.mask and (from_the_start or not attention.causal):
        return attend_in_one_call(attention, query, key, value)
    if attention.dropout:
        plan.seed = mix(draw_seed(), queries.index)
    if plan.floor is not None:
        query = query * (plan.floor == 0)
    return Ring.apply(plan, query, key, value, *inputs)


def attend_in_one_call(
    attention: Attention, query: Tensor, key: Tensor, value: Tensor, *mask_inputs: Tensor
) -> Tensor:
    """torch's own call, on operands that give it no needless reason to use its math kernel."""
    mask = attention.mask(*mask_inputs) if attention.mask else None
    causal, dropout = attention.causal, attention.dropout
    if query.is_cuda:
        if mask is not None and mask.ndim and mask.stride(-1) != 1:
            mask = mask.contiguous()
        if query.shape[1] != key.shape[1]:
            usable = usable_backends(query, key, value, mask, causal, dropout)
            if next(usable, None) == SDPBackend.EFFICIENT_ATTENTION:
                query, key, value = with_repeated_heads(query, key, value)
    grouped = query.shape[1] != key.shape[1]
    return scaled_dot_product_attention(
        query, key, value, mask, dropout, causal, scale=attention.scale, enable_gqa=grouped
    )


def aligned(x: Tensor) -> Tensor:
    """Fused kernels need dense rows, and CUDA's need them aligned, which a shard may not be."""
    fits = x.stride(3) == 1
    if fits and x.is_cuda and x.shape[3] * x.itemsize % _ALIGNMENT == 0:
        offsets = x.storage_offset(), *x.stride()[:3]  # symbolic in a compiled graph
        fits = all(offset * x.itemsize % _ALIGNMENT == 0 for offset in offsets)
    return x if fits else x.clone(memory_format=torch.contiguous_format)

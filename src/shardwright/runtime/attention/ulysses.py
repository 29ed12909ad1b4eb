"""The ways to run attention on tokens that the caller has already split over a mesh."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from shardwright.ir.ops import Attention
from shardwright.layout.sizes import chunk
from shardwright.runtime.attention.attend import attend
from shardwright.runtime.attention.exchange import exchange_tokens
from shardwright.runtime.attention.token_layout import TokenLayout, in_order, kv_heads_for, take


def gather_tokens(layout: TokenLayout, *tensors: Tensor) -> Sequence[Tensor]:
    everything = in_order(run for ranges in layout.ranges for run in ranges)
    return exchange_tokens(
        layout, replace(layout, ranges=(everything,) * len(layout.ranges)), *tensors
    )


def gathered(
    attention: Attention,
    qkv: Sequence[Tensor],
    masks: Sequence[Tensor],
    queries: TokenLayout,
    keys: TokenLayout,
) -> Tensor:
    """All-gathers keys and values, and leaves the queries where they are."""
    key, value = gather_tokens(keys, *qkv[1:])
    return attend(attention, qkv[0], key, value, masks, queries, TokenLayout.alone(key.shape[2]))


def by_heads(
    attention: Attention,
    qkv: Sequence[Tensor],
    masks: Sequence[Tensor],
    queries: TokenLayout,
    keys: TokenLayout,
    inner: int,
) -> Tensor:
    """Ulysses among each `inner` neighbours, who gather their tokens and split the heads, and
    a ring between those sets. With `inner` of one this is the ring alone."""
    if inner == 1:
        return attend(attention, qkv[0], qkv[1], qkv[2], masks, queries, keys)
    heads, group = qkv[0].shape[1], qkv[0].shape[1] // qkv[1].shape[1]
    query_heads = [chunk(heads, inner, i % inner) for i in range(len(queries.members))]
    kv_heads = [
        range(h.start // group, -(-h.stop // group)) if h else range(0) for h in query_heads
    ]

    def ulysses_layout(layout: TokenLayout, head_ranges: Sequence[range]) -> TokenLayout:
        sets = [layout.ranges[i - i % inner :][:inner] for i in range(len(layout.ranges))]
        ranges = tuple(
            in_order(run for ranges in neighbours for run in ranges) for neighbours in sets
        )
        return TokenLayout(layout.group, layout.members, ranges, tuple(head_ranges))

    def ring(layout: TokenLayout) -> TokenLayout:
        first = layout.index % inner
        return TokenLayout(layout.group, layout.members[first::inner], layout.ranges[first::inner])

    own = query_heads[queries.index]
    inner_queries, inner_keys = ulysses_layout(queries, query_heads), ulysses_layout(keys, kv_heads)
    (query,) = exchange_tokens(queries, inner_queries, qkv[0])
    index = kv_heads_for(own, group, kv_heads[queries.index].start)
    key, value = (take(x, 1, index) for x in exchange_tokens(keys, inner_keys, *qkv[1:]))
    own_masks: list[Tensor] = []
    for mask in masks:
        per_head = mask.shape[1] > 1
        if attention.mask_is_dense:
            wanted = ulysses_layout(
                queries, query_heads if per_head else [range(1)] * len(query_heads)
            )
            own_masks += exchange_tokens(queries, wanted, mask)
        else:
            own_masks.append(mask[:, own.start : own.stop] if per_head else mask)
    out = attend(attention, query, key, value, own_masks, ring(inner_queries), ring(inner_keys))
    return exchange_tokens(inner_queries, queries, out)[0]

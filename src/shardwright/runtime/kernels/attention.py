"""Adapts `runtime.attention` to a planned op: finds its token layouts, KV heads and masks."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from shardwright.runtime.attention import TokenLayout, attend, token_layout_of
from shardwright.runtime.attention.attend import local_mask
from shardwright.runtime.attention.block_mask import BlockMaskCache, read_masks
from shardwright.runtime.attention.token_layout import Ranges, kv_heads_for, take
from shardwright.runtime.live.attention import attend_live
from shardwright.runtime.live.packing import LocalRows
from shardwright.runtime.local_op import LocalOp


def attention(
    local_op: LocalOp,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *masks: Tensor,
    cache: BlockMaskCache | None = None,
    rows: LocalRows | None = None,
    causal: bool = False,
) -> Tensor:
    """With `rows` the tensors are packed, and `causal` takes the place of the mask."""
    if (heads := find_kv_heads(local_op)) is not None:
        key, value = take(key, 1, heads), take(value, 1, heads)
    if rows:
        return attend_live(replace(local_op.op, mask=None, causal=causal), rows, query, key, value)
    return attend(local_op.op, query, key, value, masks, *_token_layouts(local_op), cache=cache)


def _token_layouts(local_op: LocalOp) -> tuple[TokenLayout, TokenLayout]:
    if "token_layouts" not in local_op.memo:
        local_op.memo["token_layouts"] = token_layout_of(local_op, 0), token_layout_of(local_op, 1)
    return local_op.memo["token_layouts"]


def build_block_masks(
    *masks: tuple[LocalOp, BlockMaskCache | None, Sequence[Tensor] | None],
) -> list[BlockMaskCache]:
    """Runs first in a call. Each mask has an attention that uses it, the cache that outlives the
    call if it follows from shapes alone, and its inputs if they are known this early."""
    caches, pending = [], {}
    for local_op, static, inputs in masks:
        caches.append(cache := static or BlockMaskCache())
        if cache.block_mask is None and inputs is not None:
            shape = local_op.local_shape(0)
            local = local_mask(local_op.op, inputs, *_token_layouts(local_op), shape[0])
            if local and local.keys and local.strips and 0 not in shape:
                pending[cache] = local
    if pending:
        for cache, found in zip(pending, read_masks([*pending.values()]), strict=True):
            cache.block_mask = found
    return caches


def find_kv_heads(local_op: LocalOp) -> Ranges | None:
    if "heads" not in local_op.memo:
        local_op.memo["heads"] = _kv_heads_to_use(local_op)
    return local_op.memo["heads"]


def _kv_heads_to_use(local_op: LocalOp) -> Ranges | None:
    """Where query heads are split further than KV heads, an index of those that they need."""
    if local_op.axes(0, [1]) == local_op.axes(1, [1]) or local_op.shapes[1][1] == 1:
        return None
    group = local_op.shapes[0][1] // local_op.shapes[1][1]
    return kv_heads_for(local_op.span(0, 1), group, local_op.span(1, 1).start)

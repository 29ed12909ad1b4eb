"""One call of `scaled_dot_product_attention` under `context_parallel`."""

from collections.abc import Collection
from contextlib import nullcontext
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.ir.ops import Attention, Formula
from shardwright.manual import context_layouts
from shardwright.runtime.attention import ulysses
from shardwright.runtime.attention.token_layout import TokenLayout, count, take
from shardwright.runtime.rng import draw_seed, seeded
from shardwright.torch_private import sdpa

_ADVICE = (
    "Pass the same on every rank. A model that builds its mask from its own tokens, as those of "
    "transformers do, needs parallelize with the role 'context' instead."
)


@dataclass
class SplitAttention:
    """Stands in for `scaled_dot_product_attention` on tokens that are sharded over a mesh."""

    mesh_ctx: MeshContext
    method: str
    buffer_lengths: Collection[int]  # of the sequences that were split with load balancing
    calls: int = 0
    saw_softmax: bool = False  # without any call, attention was probably written out by hand

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        def describe() -> tuple[dict[str, object], list[int]]:
            _check(query, key, value, attn_mask, is_causal, enable_gqa)
            named = {"query": query, "key": key, "value": value}
            facts: dict[str, object] = {
                f"attention's {name}": (
                    x.dtype,
                    (*x.shape[:-2], "tokens", x.shape[-1]),
                    x.requires_grad,
                )
                for name, x in named.items()
            }
            facts |= {"is_causal": bool(is_causal), "dropout_p": dropout_p, "scale": scale}
            facts["attn_mask"] = attn_mask is not None and (
                attn_mask.dtype,
                attn_mask.shape[:-2],
                attn_mask.requires_grad,
            )
            mask_shape = (1, 1) if attn_mask is None else (1, 1, *attn_mask.shape)[-2:]
            return facts, [query.shape[-2], key.shape[-2], *mask_shape]

        lengths = list(zip(*self.mesh_ctx.control.compare(describe, 4, _ADVICE), strict=True))
        positional = is_causal or attn_mask is not None
        queries, keys = (self._token_layout(held, positional) for held in lengths[:2])
        ndim, batch = query.ndim, query.shape[:-3]
        if torch.is_autocast_enabled(kind := query.device.type):
            dtype = torch.get_autocast_dtype(kind)
            query, key, value = (
                x if x.dtype == torch.float64 else x.to(dtype) for x in (query, key, value)
            )
        qkv = [_four_dims(x, batch) for x in (query, key, value)]
        masks, dense = [], False
        if attn_mask is not None:
            mask = attn_mask if attn_mask.dtype == torch.bool else attn_mask.to(query.dtype)
            mask, dense = _read_mask(_four_dims(mask, batch), queries, keys, lengths)
            masks = [mask]
        backends = sdpa.chosen_attention_backends()
        attention = Attention(
            is_causal, Formula(()) if masks else None, scale, dropout_p, backends, dense
        )
        random = seeded(query.device, draw_seed(), queries.index) if dropout_p else nullcontext()
        with random, torch_private.no_autocast():
            if self.method == "gather":
                out = ulysses.gathered(attention, qkv, masks, queries, keys)
            else:
                out = ulysses.by_heads(attention, qkv, masks, queries, keys, self._inner(qkv[1]))
        return out.reshape((*batch, *out.shape[1:])[-ndim:])

    def _inner(self, key: Tensor) -> int:
        """How many ranks share out the heads. Where KV heads divide, that sends the least."""
        shape = self.mesh_ctx.shape
        if self.method != "auto":
            return prod(shape) if self.method == "ulysses" else 1
        return shape[-1] if len(shape) == 2 or key.shape[1] % shape[0] == 0 else 1

    def _token_layout(self, lengths: tuple[int, ...], positional: bool) -> TokenLayout:
        held = context_layouts.contiguous(self.mesh_ctx, lengths)
        if not self.buffer_lengths or not positional:
            return held
        balanced = context_layouts.balanced(self.mesh_ctx, sum(lengths))
        if sum(lengths) not in self.buffer_lengths or list(map(count, balanced.ranges)) != list(
            map(count, held.ranges)
        ):
            raise ShardingError(
                f"Attention has {list(lengths)} tokens on the ranks, which is not how any buffer "
                f"of length {sorted(self.buffer_lengths)} was split, so their positions are "
                "unknown. List the tensor that they come from in `buffers`."
            )
        return balanced


def _check(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, grouped: bool
) -> None:
    shapes = f"query {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"
    if not 2 <= query.ndim == key.ndim == value.ndim or key.shape[:-1] != value.shape[:-1]:
        raise ShardingError(
            f"Attention needs matching dims, and a value for each key, not {shapes}."
        )
    if query.shape[:-3] != key.shape[:-3] or query.shape[-1] != key.shape[-1]:
        raise ShardingError(f"Attention needs one batch and one width, not {shapes}.")
    heads, kv_heads = ((1, *x.shape)[-3] for x in (query, key))
    if heads % kv_heads or (kv_heads not in (1, heads) and not grouped):
        raise ShardingError(
            f"{heads} query heads do not match {kv_heads} key and value heads. They must be "
            "equal, or a multiple with enable_gqa=True."
        )
    if causal and mask is not None:
        raise ShardingError("Pass attn_mask or is_causal=True, not both.")


def _four_dims(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    if len(batch) <= 1:
        return x[(None,) * (4 - x.ndim)]
    tail = (1, 1, 1, *x.shape)[-3:]
    return x.expand(*batch, *tail).reshape(prod(batch), *tail)


def _read_mask(
    mask: Tensor, queries: TokenLayout, keys: TokenLayout, lengths: list[tuple[int, ...]]
) -> tuple[Tensor, bool]:
    """The mask with all keys and this rank's queries, and whether it varies with the query."""
    own_queries, own_keys, rows, columns = lengths
    all_queries, all_keys = sum(own_queries), sum(own_keys)
    if set(rows) == {1}:
        if columns == own_keys:
            return ulysses.gather_tokens(keys, mask.mT)[0].mT, False
        if set(columns) <= {1} or set(columns) == {all_keys}:
            return mask, False
    if set(columns) in ({1}, {all_keys}) and (rows == own_queries or set(rows) == {all_queries}):
        mask = mask if rows == own_queries else take(mask, 2, queries.own)
        return mask.expand(-1, -1, -1, all_keys), all_keys > 1
    raise ShardingError(
        f"attn_mask ends in {(rows[0], columns[0])} on the first rank, which does not say what "
        f"its {own_queries[0]} queries may see of all {all_keys} keys. Give a mask of all keys by "
        "all queries or this rank's, or one of shape (..., 1, keys) for padding."
    )

"""The flash and efficient kernels on packed sequences, which `cu_seqlens` mark off."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch

from simulated_gpu.attention import ALIGNMENT, HALF, blank_results
from simulated_gpu.kernels import register

ops = torch.ops.aten
MOST_SEQUENCES = 65535  # a dim of the grid


def install(aten: torch.library.Library) -> None:
    for kind in ("flash", "efficient"):
        op = getattr(ops, f"_{kind}_attention_forward").default
        register(aten, op, partial(forward, kind, op))
        register(aten, getattr(ops, f"_{kind}_attention_backward").default, partial(backward, kind))


class Sequence(NamedTuple):
    """Its tensors are (heads, tokens, width), in float32 and with repeated KV heads."""

    rows: slice
    columns: slice
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    scores: torch.Tensor


def packed(kind: str, x: torch.Tensor) -> torch.Tensor:
    """A view as (heads, tokens, width)."""
    return (x if kind == "flash" else x[0]).transpose(0, 1)


def scale_of(call) -> float:
    return call.query.shape[-1] ** -0.5 if call.scale is None else call.scale


def checked_bounds(kind: str, call) -> list[list[tuple[int, int]]]:
    def require(condition: bool, problem: str) -> None:
        if not condition:
            raise RuntimeError(f"{kind} attention: {problem}")

    query, key, value = tensors = call.query, call.key, call.value
    if kind == "flash":
        offsets, longest = (call.cum_seq_q, call.cum_seq_k), (call.max_q, call.max_k)
    else:
        offsets = call.cu_seqlens_q, call.cu_seqlens_k
        longest = call.max_seqlen_q, call.max_seqlen_k
    extras = "seqused_k", "alibi_slopes", "block_table", "seqlen_k", "window_size"
    if call.dropout_p or offsets[0] is None or any(vars(call).get(n) is not None for n in extras):
        raise NotImplementedError(f"simulated_gpu: {kind} attention has only plain cu_seqlens")
    require(query.dtype in HALF or (kind, query.dtype) == ("efficient", torch.float32), "bad dtype")
    require(query.dtype == key.dtype == value.dtype, "dtypes differ")
    require(key.shape[:-1] == value.shape[:-1], "keys and values differ in number")
    if kind == "flash":
        require(query.ndim == key.ndim == 3, "tensors must be (tokens, heads, width)")
        require(query.shape[1] % key.shape[1] == 0, "KV heads must divide the query's")
        require(query.shape[2] == value.shape[2] <= 256, "widths must be equal and at most 256")
    else:
        require(query.ndim == key.ndim == 4 and len(query) == 1, "cu_seqlens need a batch of 1")
        require(query.shape[2] == key.shape[2], "query and key must have as many heads")
        require(call.bias is None, "cu_seqlens do not go with a bias")
        require(longest[0] <= query.shape[1] and longest[1] <= key.shape[1], "bad max_seqlen")
    for x in tensors:
        steps = [x.storage_offset(), x.shape[-1], *x.stride()[:-1]]
        aligned = x.stride(-1) == 1 and all(n * x.itemsize % ALIGNMENT == 0 for n in steps)
        require(aligned, f"strides {x.stride()} are not correctly aligned")
    require(1 < len(offsets[0]) == len(offsets[1]) <= MOST_SEQUENCES + 1, "bad cu_seqlens")
    for cu_seqlens, most, x in zip(offsets, longest, (query, key), strict=True):
        require(cu_seqlens.dtype == torch.int32, "cu_seqlens must be int32")
        require(cu_seqlens.is_contiguous(), "cu_seqlens must be contiguous")
        # CUDA does not check the next two, and leaves garbage.
        require(cu_seqlens[0] == 0 and cu_seqlens[-1] == x.shape[-3], "tokens are left out")
        require(0 < cu_seqlens.diff().min() <= cu_seqlens.diff().max() <= most, "bad lengths")
    return [list(pairwise(x.tolist())) for x in offsets]


def seen(kind: str, call, queries: int, keys: int) -> torch.Tensor:
    ahead = torch.arange(keys) - torch.arange(queries)[:, None]  # of the top left diagonal
    if kind == "efficient":
        return ahead <= (keys, 0, keys - queries)[call.custom_mask_type]
    sides = call.window_size_left, 0 if call.is_causal else call.window_size_right
    left, right = (-1 if n is None or n >= call.max_k else n for n in sides)
    ahead -= keys - queries  # flash aligns at the bottom right
    if left < 0:
        return ahead <= (right if right >= 0 else queries)
    return (ahead >= -left) & (ahead <= (right if right >= 0 else call.max_k))


def sequences(kind: str, call):
    bounds = checked_bounds(kind, call)
    query, key, value = (packed(kind, x).float() for x in (call.query, call.key, call.value))
    key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
    for row_bounds, column_bounds in zip(*bounds, strict=True):
        rows, columns = slice(*row_bounds), slice(*column_bounds)
        scores = query[:, rows] @ key[:, columns].mT * scale_of(call)
        scores.masked_fill_(~seen(kind, call, *scores.shape[1:]), -torch.inf)
        yield Sequence(rows, columns, query[:, rows], key[:, columns], value[:, columns], scores)


def log_sum_of(kind: str, saved: torch.Tensor, number: int, rows: slice) -> torch.Tensor:
    return saved[:, rows] if kind == "flash" else saved[number, :, : rows.stop - rows.start]


def forward(kind: str, op, call) -> tuple:
    checked_bounds(kind, call)
    out, saved, *rest = blank_results(op, call)
    for number, one in enumerate(sequences(kind, call)):
        log_sum = one.scores.logsumexp(-1).nan_to_num(nan=torch.nan, neginf=0.0)
        packed(kind, out)[:, one.rows] = (one.scores - log_sum[..., None]).exp() @ one.value
        if saved.numel():
            log_sum_of(kind, saved, number, one.rows).copy_(log_sum)
    return out, saved, *rest


def backward(kind: str, call) -> tuple:
    if not call.logsumexp.numel():
        raise RuntimeError(f"{kind} attention: forward did not compute the logsumexp")
    grads = [torch.empty_like(x) for x in (call.query, call.key, call.value)]
    grad_out = packed(kind, call.grad_out if kind == "flash" else call.grad_out_).float()
    for number, one in enumerate(sequences(kind, call)):
        grad, out = grad_out[:, one.rows], packed(kind, call.out)[:, one.rows]
        weights = (one.scores - log_sum_of(kind, call.logsumexp, number, one.rows)[..., None]).exp()
        grad_scores = weights * (grad @ one.value.mT - (grad * out).sum(-1, keepdim=True))
        grad_scores *= scale_of(call)
        parts = grad_scores @ one.key, grad_scores.mT @ one.query, weights.mT @ grad
        places = one.rows, one.columns, one.columns
        for total, tokens, part in zip(grads, places, parts, strict=True):
            packed(kind, total)[:, tokens] = part.unflatten(0, (total.shape[-2], -1)).sum(1)
    return tuple(grads) if kind == "flash" else (*grads, None)

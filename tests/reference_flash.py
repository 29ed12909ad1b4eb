"""The functions of the flash-attn packages in plain torch, installed where transformers looks."""

from contextlib import contextmanager
from itertools import pairwise
from unittest import mock

import torch
from transformers import PreTrainedModel
from transformers import modeling_flash_attention_utils as utilities


def attend_sequence(query, key, value, scale, causal, window_size, softcap=0.0, sinks=None):
    """Attention within one sequence of (tokens, heads, head_dim), aligned at the bottom right."""
    dtype, (query_count, head_count, head_dim) = query.dtype, query.shape
    key, value = (x.repeat_interleave(head_count // x.shape[1], 1).double() for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * (scale or head_dim**-0.5)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    diagonal = len(key) - query_count
    left, right = window_size[0], 0 if causal else window_size[1]
    visible = torch.ones(query_count, len(key), dtype=torch.bool, device=query.device)
    visible = visible if left < 0 else visible.triu(diagonal - left)
    visible = visible if right < 0 else visible.tril(diagonal + right)
    weights = scores.exp() * visible
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total.clamp(min=1e-100), value).to(dtype)


def attend_batch(q, k, v, *options):
    q.data_ptr()  # like a compiled kernel, it cannot be traced
    return torch.stack([attend_sequence(*row, *options) for row in zip(q, k, v, strict=True)])


def attend_varlen(q, k, v, query_offsets, key_offsets, max_query_length, max_key_length, *options):
    q.data_ptr()
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert query_offsets.diff().max() <= max_query_length
    assert key_offsets.diff().max() <= max_key_length
    bounds = zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True)
    return torch.cat(
        [attend_sequence(q[a:b], k[c:d], v[c:d], *options) for (a, b), (c, d) in bounds]
    )


class Version2:
    """Has dropout, and no sinks."""

    @staticmethod
    def batched(q, k, v, softmax_scale, causal, dropout_p=0.0, window_size=(-1, -1), softcap=0.0):
        assert not dropout_p
        return attend_batch(q, k, v, softmax_scale, causal, window_size, softcap)

    @staticmethod
    def varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal,
        dropout_p=0.0, window_size=(-1, -1), softcap=0.0,
    ):  # fmt: skip
        assert not dropout_p
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return attend_varlen(q, k, v, *lengths, softmax_scale, causal, window_size, softcap)


class Version3:
    """Has sinks, and no dropout."""

    @staticmethod
    def batched(q, k, v, softmax_scale, causal, window_size=(-1, -1), softcap=0.0, s_aux=None):
        return attend_batch(q, k, v, softmax_scale, causal, window_size, softcap, s_aux)

    @staticmethod
    def varlen(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal,
        window_size=(-1, -1), softcap=0.0, s_aux=None,
    ):  # fmt: skip
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return attend_varlen(q, k, v, *lengths, softmax_scale, causal, window_size, softcap, s_aux)


def import_functions(implementation, *_, **__):
    package = Version2 if implementation == "flash_attention_2" else Version3
    return package.batched, package.varlen, None, utilities._pad_input, utilities._unpad_input


@contextmanager
def installed():
    """Inside, models can be built and run with `attn_implementation="flash_attention_2"` or 3."""

    def accept_implementation(_, attn_implementation, *args, **kwargs):
        return attn_implementation

    with (
        mock.patch.object(utilities, "_lazy_imports", import_functions),
        mock.patch.object(utilities, "_loaded_implementation", None),
        mock.patch.object(
            PreTrainedModel, "_check_and_adjust_attn_implementation", accept_implementation
        ),
    ):
        yield

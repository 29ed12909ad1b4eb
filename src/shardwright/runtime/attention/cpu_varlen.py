"""Variable-length attention on CPUs as one graph op, which calls a kernel for each sequence."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor

from shardwright.runtime.attention.backends import precise
from shardwright.runtime.attention.varlen import Packing
from shardwright.torch_private import sdpa
from shardwright.utils.autograd import Ctx

_LIBRARY = torch.library.Library("shardwright", "FRAGMENT")
_ARGUMENTS = "(Tensor[] tensors, Tensor offsets, bool causal, float? scale) -> Tensor[]"
_LIBRARY.define("varlen_attention" + _ARGUMENTS)
_LIBRARY.define("varlen_attention_backward" + _ARGUMENTS)
_FORWARD = torch.ops.shardwright.varlen_attention.default
_BACKWARD = torch.ops.shardwright.varlen_attention_backward.default


def attend_packed_on_cpu(
    packing: Packing, query: Tensor, key: Tensor, value: Tensor, scale: float | None
) -> Tensor | None:
    """For unpadded tokens in one row. Returns None if the fused kernel cannot take them."""
    if query.shape[3] != value.shape[3] or not torch.backends.cuda.flash_sdp_enabled():
        return None
    return _Attention.apply(query, key, value, packing.queries.cu_seqlens, packing.causal, scale)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, query: Tensor, key: Tensor, value: Tensor, *options: object) -> Tensor:
        output, log_sum_exp = (x.transpose(1, 2) for x in _FORWARD([query, key, value], *options))
        ctx.save_for_backward(query, key, value, output, log_sum_exp)
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Ctx, gradient: Tensor) -> tuple[Tensor | None, ...]:
        gradients = _BACKWARD([gradient, *ctx.saved_tensors], *ctx.options)
        return *(x.transpose(1, 2) for x in gradients), None, None, None


def _run_each_sequence(
    kernel: Callable[..., Sequence[Tensor]],
    tensors: Sequence[Tensor],
    offsets: Tensor,
    causal: bool,
    scale: float | None,
) -> list[Tensor]:
    """Takes tensors with heads before tokens, and returns contiguous ones with tokens first."""
    lengths = [stop - start for start, stop in pairwise(offsets.tolist())]
    if len(lengths) == 1:
        return [x.transpose(1, 2).contiguous() for x in kernel(*tensors, 0.0, causal, scale=scale)]
    sequences = zip(*(x.split_with_sizes(lengths, 2) for x in tensors), strict=True)
    results = zip(*(kernel(*x, 0.0, causal, scale=scale) for x in sequences), strict=True)
    return [torch.cat([x.transpose(1, 2) for x in parts], 1).contiguous() for parts in results]


_LIBRARY.impl(_FORWARD, partial(_run_each_sequence, sdpa.CPU_FLASH), "CPU")
_LIBRARY.impl(_BACKWARD, partial(_run_each_sequence, sdpa.CPU_FLASH_BACKWARD), "CPU")


@torch.library.register_fake(_FORWARD, lib=_LIBRARY)
def _forward_fake(tensors: Sequence[Tensor], *_: object) -> list[Tensor]:
    query = tensors[0].transpose(1, 2)
    return [
        query.new_empty(query.shape),
        query.new_empty(query.shape[:3], dtype=precise(query.dtype)),
    ]


@torch.library.register_fake(_BACKWARD, lib=_LIBRARY)
def _backward_fake(tensors: Sequence[Tensor], *_: object) -> list[Tensor]:
    return [x.new_empty(x.transpose(1, 2).shape) for x in tensors[1:4]]

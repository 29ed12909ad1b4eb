"""Attention on one rectangle of scores, with the log-sum-exp that lets rectangles be merged.

Backward is given the output and log-sum-exp of full rows, and returns this rectangle's part of
each gradient. A row without any key has a log-sum-exp of -inf going out, and of 0 coming back.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend

from shardwright.torch_private import sdpa

S = TypeVar("S")


class Block(NamedTuple):
    """The arguments of attention on one tile."""

    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    causal: bool
    scale: float
    dropout: float = 0.0
    seed: int = 0


def precise(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _repeat_heads(x: Tensor, heads: int) -> Tensor:
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def with_repeated_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return query, _repeat_heads(key, query.shape[1]), _repeat_heads(value, query.shape[1])


def _sum_heads(grad: Tensor, heads: int) -> Tensor:
    return grad if grad.shape[1] == heads else grad.unflatten(1, (heads, -1)).sum(2)


class Kernel(Protocol[S]):
    """One implementation of attention. `S` is what its forward saves for its backward."""

    side: int | None = None  # the most rows and columns of a block

    def forward(self, b: Block) -> tuple[Tensor, Tensor, S]: ...

    def backward(
        self, b: Block, grad: Tensor, out: Tensor, lse: Tensor, saved: S
    ) -> Sequence[Tensor]: ...


class Math(Kernel[None]):
    """Ordinary tensor ops, which take every case. Backward also returns the bias's gradient."""

    side = 512

    def forward(self, b: Block) -> tuple[Tensor, Tensor, None]:
        scores, _, _, value = self._scores(b)
        lse = scores.logsumexp(-1)
        weights = scores.sub_(lse.masked_fill(lse.isneginf(), 0)[..., None]).exp_()
        return self._drop(weights, self._dropout_mask(b, weights)) @ value, lse, None

    def backward(
        self, b: Block, grad: Tensor, out: Tensor, lse: Tensor, saved: None
    ) -> Sequence[Tensor]:
        scores, query, key, value = self._scores(b)
        grad, weights = grad.to(scores.dtype), scores.sub_(lse[..., None]).exp_()
        keep = self._dropout_mask(b, weights)
        grad_value = self._drop(weights, keep).mT @ grad
        grad_weights = self._drop(grad @ value.mT, keep)
        grad_scores = grad_weights.sub_((grad * out).sum(-1, keepdim=True)).mul_(weights)
        grad_key, heads = grad_scores.mT @ query * b.scale, b.key.shape[1]
        grad_query = grad_scores @ key * b.scale
        return grad_query, _sum_heads(grad_key, heads), _sum_heads(grad_value, heads), grad_scores

    @staticmethod
    def _scores(b: Block) -> tuple[Tensor, ...]:
        query, key, value = (_repeat_heads(x, b.query.shape[1]).to(precise(x.dtype)) for x in b[:3])
        scores = query @ key.mT * b.scale
        if b.bias is not None:
            scores += b.bias
        if b.causal:
            scores.masked_fill_(
                scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf
            )
        return scores, query, key, value

    @staticmethod
    def _dropout_mask(b: Block, weights: Tensor) -> Tensor | None:
        if not b.dropout:
            return None
        generator = torch.Generator(weights.device).manual_seed(b.seed)
        keep = torch.empty_like(weights).bernoulli_(1 - b.dropout, generator=generator)
        return keep.div_(1 - b.dropout) if b.dropout < 1 else keep

    @staticmethod
    def _drop(weights: Tensor, keep: Tensor | None) -> Tensor:
        return weights if keep is None else weights * keep


def _mark_empty_rows(out: Tensor, lse: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Fused kernels give such rows a log-sum-exp of 0, which would count in a merge."""
    if bias is None:
        return out, lse
    empty = bias.amax(-1).isneginf()
    return out.masked_fill(empty[..., None], 0), lse.masked_fill(empty, -torch.inf)


class CpuFlash(Kernel[None]):
    def forward(self, b: Block) -> tuple[Tensor, Tensor, None]:
        out, lse = sdpa.CPU_FLASH(*b[:3], 0.0, b.causal, attn_mask=b.bias, scale=b.scale)
        return *_mark_empty_rows(out, lse, b.bias), None

    def backward(
        self, b: Block, grad: Tensor, out: Tensor, lse: Tensor, saved: None
    ) -> Sequence[Tensor]:
        options = {"attn_mask": b.bias, "scale": b.scale}
        return sdpa.CPU_FLASH_BACKWARD(grad, *b[:3], out, lse, 0.0, b.causal, **options)


class Flash(Kernel[Sequence[object]]):
    def forward(self, b: Block) -> tuple[Tensor, Tensor, Sequence[object]]:
        out, lse, *saved = sdpa.FLASH(*b[:3], 0.0, b.causal, scale=b.scale)
        return out, lse, saved[:6]

    def backward(
        self, b: Block, grad: Tensor, out: Tensor, lse: Tensor, saved: Sequence[object]
    ) -> Sequence[Tensor]:
        rest = (*saved[:4], 0.0, b.causal, *saved[4:])
        return sdpa.FLASH_BACKWARD(grad, *b[:3], out, lse.contiguous(), *rest, scale=b.scale)


class _CudnnSaved(NamedTuple):
    lse_shape: torch.Size
    out_strides: tuple[int, ...]
    rest: Sequence[object]


class Cudnn(Kernel[_CudnnSaved]):
    def forward(self, b: Block) -> tuple[Tensor, Tensor, _CudnnSaved]:
        out, lse, *saved = sdpa.CUDNN(*b[:3], None, True, 0.0, b.causal, scale=b.scale)
        return out, lse.reshape(out.shape[:3]), _CudnnSaved(lse.shape, out.stride(), saved[:6])

    def backward(
        self, b: Block, grad: Tensor, out: Tensor, lse: Tensor, saved: _CudnnSaved
    ) -> Sequence[Tensor]:
        shape, strides, (*sizes, seed, offset) = saved
        # Its cached graph expects the output, and the output's gradient, as forward laid it out.
        grad, out = (x.new_empty_strided(x.shape, strides).copy_(x) for x in (grad, out))
        rest = (lse.contiguous().view(shape), seed, offset, None, *sizes, 0.0, b.causal)
        return sdpa.CUDNN_BACKWARD(grad, *b[:3], out, *rest, scale=b.scale)


class Efficient(Kernel[tuple[int, Tensor, Tensor]]):
    @staticmethod
    def _arguments(b: Block) -> tuple[Tensor | None, ...]:
        bias = b.bias
        if bias is not None:  # its rows must start on multiples of 16
            keys = bias.shape[-1]
            bias = F.pad(bias, (0, -keys % 16))[..., :keys].expand(*b.query.shape[:3], keys)
        return *(_repeat_heads(x, b.query.shape[1]) for x in b[:3]), bias

    def forward(self, b: Block) -> tuple[Tensor, Tensor, tuple[int, Tensor, Tensor]]:
        out, lse, seed, offset = sdpa.EFFICIENT(
            *self._arguments(b), True, 0.0, b.causal, scale=b.scale
        )
        marked = _mark_empty_rows(out, lse[..., : out.shape[2]], b.bias)
        return *marked, (lse.shape[-1], seed, offset)

    def backward(
        self, b: Block, grad: Tensor, out: Tensor, lse: Tensor, saved: tuple[int, Tensor, Tensor]
    ) -> Sequence[Tensor]:
        padded, seed, offset = saved
        lse = F.pad(lse, (0, padded - lse.shape[-1]), value=torch.inf).contiguous()
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
        rest = (out, lse, seed, offset, 0.0, [True, True, True, False], b.causal)
        query, key, value, _ = sdpa.EFFICIENT_BACKWARD(
            grad, *self._arguments(b), *rest, scale=b.scale
        )
        return query, _sum_heads(key, b.key.shape[1]), _sum_heads(value, b.key.shape[1])


PLAIN = Math()


def usable_backends(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, dropout: float
) -> Iterator[SDPBackend]:
    """The fused CUDA kernels that torch would try before its math kernel, in its order.

    The efficient kernel is judged on repeated KV heads, which it needs.
    """
    cuda, heads = torch.backends.cuda, query.shape[1]
    grouped = cuda.SDPAParams(query, key, value, mask, dropout, causal, heads != key.shape[1])
    checks = {
        SDPBackend.CUDNN_ATTENTION: cuda.can_use_cudnn_attention,
        SDPBackend.FLASH_ATTENTION: cuda.can_use_flash_attention,
    }
    for backend in sdpa.chosen_attention_backends():
        if backend == SDPBackend.MATH:
            return
        if backend in checks and checks[backend](grouped):
            yield backend
        elif backend == SDPBackend.EFFICIENT_ATTENTION:
            wide_key, wide_value = (x[:, :1].expand(-1, heads, -1, -1) for x in (key, value))
            repeated = cuda.SDPAParams(query, wide_key, wide_value, mask, dropout, causal, False)
            if cuda.can_use_efficient_attention(repeated):
                yield backend


def choose_kernel(b: Block, learns_bias: bool, needs_grad: bool = False) -> Kernel[Any]:
    if b.dropout or learns_bias:
        return PLAIN
    if not b.query.is_cuda:
        fits = b.query.is_cpu and b.query.shape[3] == b.value.shape[3]
        return CpuFlash() if fits and torch.backends.cuda.flash_sdp_enabled() else PLAIN
    with torch.set_grad_enabled(needs_grad):  # otherwise torch skips its limits on backward
        query = b.query.detach().requires_grad_(needs_grad)
        backends = list(usable_backends(query, b.key, b.value, None, b.causal, 0.0))
    # For these tiles, cuDNN before 9.26 can return NaN in the query's gradient on SM90.
    avoids_cudnn = needs_grad and not b.causal and b.key.shape[2] % 128 == 64
    for backend in backends:
        if backend == SDPBackend.CUDNN_ATTENTION and avoids_cudnn:
            continue
        if backend == SDPBackend.EFFICIENT_ATTENTION:
            return Efficient()
        if b.bias is None and b.query.shape[3] % 8 == 0:
            return Cudnn() if backend == SDPBackend.CUDNN_ATTENTION else Flash()
    return PLAIN

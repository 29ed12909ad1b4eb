"""The parts of the fused linear cross-entropy that are compiled. Each takes one chunk of tokens.

A label is an index into this rank's shard of the vocabulary, or -1 where another rank has it.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.compiler.function import FunctionOptions
from shardwright.compiler.partitioning import SavePolicy
from shardwright.ir.head import HeadLoss
from shardwright.runtime.local_op import LocalOp

_NAME = "the loss"


def compute_chunk_losses(
    local_op: LocalOp,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    recompute: bool,
) -> Tensor:
    """Returns the loss of each token, differentiably. `recompute` saves no logits."""
    assert local_op.compiler is not None
    options = FunctionOptions(SavePolicy.INPUTS if recompute else SavePolicy.FASTEST)
    function = local_op.compiler.compile_function(_NAME, _project_to_statistics, options)
    (statistics,) = function((local_op.op, x, weight, bias, labels), [x.shape[:1]])
    gathered = local_op.all_gather_stacked(statistics, local_op.axes(1, [0]), used_alike=True)
    return _combine_statistics(local_op.op, gathered, local_op.shapes[1][0])[0]


def compute_losses_and_gradient(
    local_op: LocalOp, logits: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the loss of each token, and the gradient of their sum with respect to `logits`."""
    compiler, op, token_count = local_op.compiler, local_op.op, [logits.shape[:1]]
    assert compiler is not None
    summarize, differentiate = (
        compiler.compile_function(_NAME, function, FunctionOptions())
        for function in (_compute_statistics, _compute_logit_gradient)
    )
    (statistics,) = summarize((op, logits, labels), token_count)
    gathered = local_op.all_gather_stacked(statistics, local_op.axes(1, [0]), used_alike=True)
    losses, gradient = differentiate(
        (op, logits, labels, gathered, local_op.shapes[1][0]), token_count
    )
    return losses, gradient


def _to_precise(scores: Tensor) -> Tensor:
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


def _project_to_statistics(
    op: HeadLoss, x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
) -> list[Tensor]:
    return _compute_statistics(op, F.linear(x, weight, bias), labels)


def _compute_statistics(op: HeadLoss, logits: Tensor, labels: Tensor) -> list[Tensor]:
    """Stacks each token's log-sum-exp, label score and, under label smoothing, sum of scores."""
    scores = _to_precise(op.scores_of(logits))
    finite = scores.clamp(min=torch.finfo(scores.dtype).min)
    maximum = finite.detach().amax(1, keepdim=True)
    statistics = [(maximum + (finite - maximum).exp().sum(1, keepdim=True).log())[:, 0]]
    if scores.requires_grad:  # the gradient of `gather` would be a tensor as large as the logits
        statistics.append(scores.where(_find_label_columns(scores, labels), 0).sum(1))
    else:
        statistics.append(
            scores.gather(1, labels.clamp(min=0)[:, None])[:, 0].where(labels >= 0, 0)
        )
    return [torch.stack([*statistics, scores.sum(1)] if op.smoothing else statistics)]


def _find_label_columns(scores: Tensor, labels: Tensor) -> Tensor:
    return torch.arange(scores.shape[1], device=scores.device) == labels[:, None]


def _combine_statistics(op: HeadLoss, gathered: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
    """From the statistics of all shards, returns each token's loss and log-sum-exp."""
    is_sharded = gathered.shape[0] > 1
    log_sum_exp = gathered[:, 0].logsumexp(0) if is_sharded else gathered[0, 0]
    _, label_score, *total = gathered.sum(0) if is_sharded else gathered[0]
    if op.smoothing:
        label_score = (1 - op.smoothing) * label_score + op.smoothing / vocab_size * total[0]
    return log_sum_exp - label_score, log_sum_exp


def _compute_logit_gradient(
    op: HeadLoss, logits: Tensor, labels: Tensor, gathered: Tensor, vocab_size: int
) -> list[Tensor]:
    losses, log_sum_exp = _combine_statistics(op, gathered, vocab_size)
    with torch.enable_grad():
        leaf = logits.detach().requires_grad_()
        scores = _to_precise(op.scores_of(leaf))
    probabilities = (scores.detach() - log_sum_exp[:, None]).exp()
    targets = _find_label_columns(scores, labels).to(scores.dtype) * (1 - op.smoothing)
    gradient = probabilities - targets - op.smoothing / vocab_size
    return [losses, *torch.autograd.grad(scores, leaf, gradient)]

"""The head and its loss, over chunks of rows, so that no rank holds all its logits.

Where the losses are summed, each row's gradient is known but for one factor. It is then made with
the loss, while the chunk's logits are at hand. Otherwise backward makes the logits again.
"""

from collections.abc import Sequence
from enum import Enum
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardwright.compiler.compiler import MIN_COMPILED_ELEMENTS
from shardwright.ir.head import HeadLoss
from shardwright.layout.placements import leaves_a_rank_empty
from shardwright.runtime.kernels import compiled_head
from shardwright.runtime.kernels.vocab_parallel import look_up, split_losses
from shardwright.runtime.local_op import LocalOp
from shardwright.utils.autograd import Ctx

LEAST_LOGITS = 1 << 22  # in a chunk, over all ranks
_LEAST_ROWS = 256  # thinner products are slow
_MOST_CHUNKS = 32  # each reads the weight's gradient, and rounds it once more
_CLASSES = 1, 0  # the weight, and its dim


class Way(Enum):
    """How the gradients are made."""

    KEPT = "from logits that are kept"
    EARLY = "with the loss"
    AGAIN = "from logits that are made again"


def rows_per_chunk(rows: int, classes: int, features: int) -> int:
    """Equal on the ranks that split the classes. Logits take about as much as the weight."""
    least = max(LEAST_LOGITS // classes, _LEAST_ROWS, features // 2)
    return -(-rows // min(max(rows // least, 1), _MOST_CHUNKS)) or 1


def way_for(op: HeadLoss, dtype: torch.dtype, rows: int, classes: int, features: int) -> Way:
    """float16 needs the loss's scale, which only backward knows, to keep gradients in range."""
    is_small = rows * classes <= LEAST_LOGITS or 2 * rows <= features
    if op.is_summed and dtype != torch.float16 and not is_small:
        return Way.EARLY
    return Way.KEPT if rows <= rows_per_chunk(rows, classes, features) else Way.AGAIN


def head_loss(
    local_op: LocalOp, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None
) -> Tensor:
    op, operands = local_op.op, (x, weight, target, bias)
    tracks = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in operands)
    if tracks and way_for(op, x.dtype, len(x), *local_op.shapes[1]) is Way.EARLY:
        return _WithGradients.apply(local_op, *operands)
    return (_by_compiled_chunks if _is_compiled(local_op) else _by_autograd)(local_op, *operands)


def _is_compiled(local_op: LocalOp) -> bool:
    """Gives the same answer on all ranks that split the vocabulary."""
    if "is_compiled" not in local_op.memo:
        weight = local_op.layouts[1], local_op.shapes[1], local_op.mesh_ctx.shape
        is_large = local_op.shapes[0][0] * local_op.shapes[1][0] >= MIN_COMPILED_ELEMENTS
        is_filled = not leaves_a_rank_empty(*weight)
        local_op.memo["is_compiled"] = bool(local_op.compiler) and is_large and is_filled
    return local_op.memo["is_compiled"]


def _find_local_labels(local_op: LocalOp, target: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each label's index in this rank's shard, or -1, and whether the label counts."""
    counted = local_op.op.counted(target)
    return look_up(local_op.local_index(*_CLASSES), target * counted), counted


def _by_compiled_chunks(
    local_op: LocalOp, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None
) -> Tensor:
    labels, counted = _find_local_labels(local_op, target)
    chunks = _chunks(local_op, x, labels)
    parts = [
        compiled_head.compute_chunk_losses(local_op, rows, weight, bias, own, len(chunks) > 1)
        for rows, own in chunks
    ]
    losses = (torch.cat(parts) if len(parts) > 1 else parts[0]).where(counted, 0)
    return (losses.sum() if local_op.op.is_summed else losses).to(local_op.op.dtype)


def _chunks(local_op: LocalOp, *tensors: Tensor) -> list[Sequence[Tensor]]:
    size = rows_per_chunk(len(tensors[0]), *local_op.shapes[1])
    if len(tensors[0]) <= size:
        return [tensors]
    return list(zip(*(x.split(size) for x in tensors), strict=True))


def _by_autograd(
    local_op: LocalOp, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None
) -> Tensor:
    op = local_op.op

    def losses(rows: Tensor, labels: Tensor) -> Tensor:
        scores = op.scores_of(F.linear(rows, weight, bias))
        if not local_op.axes(1, [0]):
            return op.losses(scores, labels)
        counted = op.counted(labels)
        return split_losses(local_op, _CLASSES, scores, labels, counted, None, op.smoothing)

    again = partial(checkpoint, losses, use_reentrant=False, preserve_rng_state=False)
    *firsts, last = _chunks(local_op, x, target)
    parts = [(again if torch.is_grad_enabled() else losses)(*chunk) for chunk in firsts]
    joined = torch.cat([*parts, losses(*last)]) if parts else losses(*last)
    return (joined.sum() if op.is_summed else joined).to(op.dtype)


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Ctx, local_op: LocalOp, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.local_op = local_op
        ctx.save_for_backward(x, weight, target, bias)  # type: ignore[arg-type]
        _, for_x, for_weight, _, for_bias = ctx.needs_input_grad
        labels, counted = _find_local_labels(local_op, target)
        # The compiled chunks return the loss over all shards of the vocabulary.
        axes = [] if _is_compiled(local_op) else local_op.axes(1, [0])
        totals, to_x, to_weight, to_bias = [], [], None, []
        for rows, own, counts in _chunks(local_op, x, labels[:, None], counted[:, None]):
            losses, grad = _one_chunk(local_op, rows, weight, bias, own)
            # Rows without a label are cleared in the narrow tensors, not in `grad`.
            totals.append(losses.where(counts, 0).sum())
            if for_x:
                to_x.append((grad @ weight).where(counts, 0))
            if for_weight and to_weight is None:
                to_weight = grad.T @ rows.where(counts, 0)
            elif to_weight is not None:
                to_weight.addmm_(grad.T, rows.where(counts, 0))
            if for_bias:
                to_bias.append(counts.to(grad.dtype).T @ grad)
            del grad
        ctx.has_labels = counted.any()
        ctx.grads = [
            torch.cat(to_x) if for_x else None,
            to_weight,
            None,
            torch.cat(to_bias).sum(0) if for_bias else None,
        ]
        total = local_op.all_gather_stacked(torch.stack(totals), axes, used_alike=True).sum()
        return total.to(local_op.op.dtype)

    @staticmethod
    def backward(ctx: Ctx, scale: Tensor) -> tuple[Tensor | None, ...]:
        grads, ctx.grads = ctx.grads, None
        operands, has_history = ctx.saved_tensors, torch.is_grad_enabled()
        if grads is not None and not has_history:
            scale = scale.where(ctx.has_labels, 0)  # a mean over no label has an infinite one
            return None, *(x if x is None else x.mul_(scale) for x in grads)
        # A second backward, or one that builds a graph.
        needs = ctx.needs_input_grad[1:]
        with torch.enable_grad():
            own = [x.view_as(x) if need else x for x, need in zip(operands, needs, strict=True)]
            total = _by_autograd(ctx.local_op, *own)
        wanted = [x for x, need in zip(own, needs, strict=True) if need]
        found = iter(torch.autograd.grad(total, wanted, scale, create_graph=has_history))
        return None, *(next(found) if need else None for need in needs)


def _one_chunk(
    local_op: LocalOp, rows: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """This rank's part of each row's loss, and the gradient of its logits."""
    op, logits = local_op.op, F.linear(rows, weight, bias)
    if _is_compiled(local_op):
        losses, grad = compiled_head.compute_losses_and_gradient(local_op, logits, labels[:, 0])
        return losses[:, None], grad
    if op.scores is None:
        return _losses_and_gradient(local_op, logits, labels)
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(*[Tensor.detach] * 2):
        scores = op.scores(logits.requires_grad_())
    losses, grad = _losses_and_gradient(local_op, scores.detach().clone(), labels)
    return losses, torch.autograd.grad(scores, logits, grad)[0]


def _losses_and_gradient(
    local_op: LocalOp, scores: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Overwrites `scores`. A label is -1 where another rank has its class."""
    dtype, axes = torch.promote_types(scores.dtype, torch.float32), local_op.axes(1, [0])
    smoothing, is_here, labels = local_op.op.smoothing, labels >= 0, labels.clamp(min=0)
    if not scores.shape[1]:
        nothing = torch.full(labels.shape, -torch.inf, dtype=dtype, device=scores.device)
        local_op.all_gather_stacked(nothing, axes, used_alike=True)
        return torch.zeros_like(nothing), scores
    # Over this rank's classes: the label's log-probability, and the sum of them all.
    if scores.dtype != dtype and not axes:  # in the fewest passes
        logs = scores.log_softmax(1, dtype)
        picked, total = logs.gather(1, labels), logs.sum(1, True) if smoothing else 0
        grad = torch.exp(logs, out=scores)
    else:  # in place, as far as the dtype allows
        picked = scores.gather(1, labels)
        total = scores.sum(1, True, dtype=dtype) if smoothing else 0
        peak = scores.amax(1, True).to(dtype).clamp(min=torch.finfo(dtype).min)
        shares = torch.sub(scores, peak, out=scores if scores.dtype == dtype else None).exp_()
        own = peak + shares.sum(1, True).log()
        lse = local_op.all_gather_stacked(own, axes, used_alike=True).logsumexp(0)
        picked, total = picked - lse, total - lse * scores.shape[1]
        grad = torch.mul(shares, (peak - lse).exp(), out=scores)
    spread = smoothing / local_op.shapes[1][0]
    losses = picked.where(is_here, 0) * (smoothing - 1) - spread * total
    # The label's entry is a difference of near numbers, so it is taken before rounding.
    grad.scatter_(1, labels, (picked.exp() - is_here.to(dtype) * (1 - smoothing)).to(grad.dtype))
    return losses, grad.sub_(spread) if smoothing else grad

"""Embedding and cross-entropy with the vocabulary split."""

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.runtime.local_op import LocalOp
from shardwright.utils.autograd import Ctx


def look_up(table: Tensor, ids: Tensor) -> Tensor:
    """Unlike indexing, this rejects a negative id, as the unsharded op would."""
    return table.index_select(0, ids.reshape(-1)).view(ids.shape)


def embedding(
    local_op: LocalOp, weight: Tensor, ids: Tensor, padding_idx: int = -1, *_: object
) -> Tensor:
    """Each rank gives the rows that it holds and zeros for the others; their sum is the result."""
    table = local_op.local_index(0, 0)
    if "padding" not in local_op.memo:
        local_op.memo["padding"] = int(table[padding_idx]) if padding_idx >= 0 else -1
    rows = look_up(table, ids)
    found = torch.ops.aten.embedding(weight, rows.clamp(min=0), local_op.memo["padding"])
    return found.masked_fill((rows < 0)[..., None], 0)


def cross_entropy(
    local_op: LocalOp,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 0,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor:
    dim = min(1, logits.ndim - 1)
    scores, counted = logits.movedim(dim, -1), target != ignore_index
    losses = split_losses(local_op, (0, dim), scores, target, counted, weight, label_smoothing)
    return losses.to(logits.dtype)


def split_losses(
    local_op: LocalOp,
    classes: tuple[int, int],
    scores: Tensor,
    target: Tensor,
    counted: Tensor,
    weight: Tensor | None,
    label_smoothing: float,
) -> Tensor:
    """The loss at each position. Ranks exchange a few numbers for each, and never logits.

    `classes` has a tensor of the op and its dim that is split as the last of `scores` is.
    """
    table, labels = local_op.local_index(*classes), (target * counted).long()
    local = list(_Scores.apply(scores, look_up(table, labels)))
    if label_smoothing:
        weighted = scores if weight is None else scores * weight[table >= 0]
        local.append(weighted.sum(-1, dtype=local[0].dtype))
    gathered = local_op.all_gather_stacked(
        torch.stack(local), local_op.axes(classes[0], classes[1:]), used_alike=True
    )
    lse = gathered[:, 0].logsumexp(0)
    loss = lse - gathered[:, 1].sum(0)
    if weight is not None:
        loss = loss * look_up(weight, labels)
    if label_smoothing:
        total_weight = len(table) if weight is None else weight.sum()
        spread = lse * total_weight - gathered[:, 2].sum(0)
        loss = (1 - label_smoothing) * loss + label_smoothing / len(table) * spread
    return loss.masked_fill(~counted, 0)


class _Scores(torch.autograd.Function):
    """Over this rank's classes: the log-sum-exp, and the label's score if it is among them."""

    @staticmethod
    def forward(ctx: Ctx, scores: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        precise = scores.to(torch.promote_types(scores.dtype, torch.float32))
        lse = precise.logsumexp(-1)
        ctx.save_for_backward(scores, labels, lse)
        precise = precise if precise.shape[-1] else F.pad(precise, (0, 1))
        picked = precise.gather(-1, labels.clamp(min=0)[..., None])[..., 0]
        return lse, picked.masked_fill(labels < 0, 0)

    @staticmethod
    def backward(ctx: Ctx, grad_lse: Tensor, grad_picked: Tensor) -> tuple[Tensor, None]:
        scores, labels, lse = ctx.saved_tensors
        lse = lse.masked_fill(lse.isneginf(), 0)  # all this rank's classes are ruled out
        shares = (scores - lse[..., None]).exp_()
        # A backward that builds a graph needs `shares` again.
        grad = (torch.mul if torch.is_grad_enabled() else Tensor.mul_)(shares, grad_lse[..., None])
        if grad.shape[-1]:
            picked = grad_picked.masked_fill(labels < 0, 0)
            grad.scatter_add_(-1, labels.clamp(min=0)[..., None], picked[..., None])
        return grad.to(scores.dtype), None

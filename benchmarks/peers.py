"""What users do by hand to make PyTorch's own wrappers faster, or right."""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_outputs import CausalLMOutput


def checkpoint_block(block):
    block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def compile_blocks(module):
    """Compiles each entry of every outermost `ModuleList`."""
    for child in module.children():
        child.compile() if isinstance(module, nn.ModuleList) else compile_blocks(child)


def packed(batch, mesh):
    """This rank's sequences in one row. Each goes to the rank with the fewest tokens so far."""
    lengths, parts = batch["attention_mask"].sum(1).tolist(), [[] for _ in range(mesh.size())]
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        min(parts, key=lambda part: sum(lengths[i] for i in part)).append(row)
    own, targets = parts[mesh.get_local_rank()], F.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    return {
        "ids": torch.cat([batch["input_ids"][i, : lengths[i]] for i in own]),
        "targets": torch.cat([targets[i, : lengths[i]] for i in own]),
        "positions": torch.cat([torch.arange(lengths[i]) for i in own]),
        "lengths": [lengths[i] for i in own],
        "count": (targets >= 0).sum() / mesh.size(),
    }


def _by_sequence(module, query, key, value, mask, lengths, scaling, **_):
    attend = partial(F.scaled_dot_product_attention, is_causal=True, scale=scaling, enable_gqa=True)
    outs = map(attend, *(x.split(lengths, 2) for x in (query, key, value)))
    return torch.cat([x.transpose(1, 2) for x in outs], 1), None


class _ChunkedLoss(torch.autograd.Function):
    """Makes the gradients with the loss, so that no logits are made twice."""

    @staticmethod
    def forward(ctx, x, weight, targets):
        total, to_x, to_weight = 0, [], torch.zeros_like(weight)
        for rows, labels in zip(x.split(256), targets[:, None].split(256), strict=True):
            logs = (rows @ weight.T).log_softmax(1)
            total -= logs.gather(1, labels).sum()
            grad = logs.exp_().scatter_add_(1, labels, -torch.ones(labels.shape))
            to_x.append(grad @ weight)
            to_weight.addmm_(grad.T, rows)
        ctx.grads = torch.cat(to_x), to_weight
        return total

    @staticmethod
    def backward(ctx, scale):
        return *(x.mul_(scale) for x in ctx.grads), None


class PackedLlama(nn.Module):
    """No padding, attention within each sequence, and a head for the labelled tokens alone."""

    def __init__(self, model):
        super().__init__()
        transformers.AttentionInterface.register("by_sequence", _by_sequence)
        model.set_attn_implementation("by_sequence")
        self.body, self.head = model.model, model.lm_head

    def forward(self, ids, targets, positions, lengths, count):
        hidden = self.body(ids[None], position_ids=positions[None], lengths=lengths)[0][0]
        total = _ChunkedLoss.apply(hidden[targets >= 0], self.head.weight, targets[targets >= 0])
        return CausalLMOutput(loss=total / count)


class _SynchronizedNorm(torch.autograd.Function):
    """The work of `SyncBatchNorm`, which runs only on GPUs: a collective each way."""

    @staticmethod
    def forward(ctx, x, weight, bias, norm, group):
        own = torch.stack(torch.batch_norm_update_stats(x, None, None, 0.0))
        parts = [torch.empty_like(own) for _ in range(group.size())]
        dist.all_gather(parts, own, group)
        means, variances = torch.stack(parts, 1)
        mean, variance = means.mean(0), variances.mean(0) + means.var(0, correction=0)
        norm.running_mean.lerp_(mean, norm.momentum)
        norm.running_var.lerp_(variance, norm.momentum)
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.group, ctx.eps = group, norm.eps
        return F.batch_norm(x, mean, variance, weight, bias, eps=norm.eps)

    @staticmethod
    def backward(ctx, grad):
        x, weight, mean, variance = ctx.saved_tensors
        to_x, to_weight, to_bias = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, mean, variance, None, None, False, ctx.eps, [True] * 3
        )
        sums, scale = torch.stack([to_weight, to_bias]), (variance + ctx.eps).rsqrt()
        dist.all_reduce(sums, group=ctx.group)
        slope, shift = sums * weight * scale / (x[:, 0].numel() * ctx.group.size())
        to_x.addcmul_(x, -(slope * scale)[:, None, None])
        return (
            to_x.sub_((shift - slope * scale * mean)[:, None, None]),
            to_weight,
            to_bias,
            None,
            None,
        )


def synchronize_batch_norms(model, group):
    for norm in (m for m in model.modules() if isinstance(m, nn.BatchNorm2d)):
        norm.forward = lambda x, m=norm: _SynchronizedNorm.apply(x, m.weight, m.bias, m, group)

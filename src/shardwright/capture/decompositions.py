"""Reduces the many ways to say one thing in torch to the few that rules know.

A *decomposition* is torch code that runs under the recorder in place of an op, and returns
NotImplemented to let the op stand.
"""

import sys
from collections.abc import Callable
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright import torch_private
from shardwright.errors import ShardingError
from shardwright.torch_private import Kwargs, OpOverload

aten = torch.ops.aten
NONE, MEAN = 0, 1  # ATen's codes for `reduction`

Decomposition = Callable[[OpOverload, Kwargs], object]  # is given all arguments by name
DECOMPOSITIONS: dict[OpOverload, Decomposition] = {}


def _decomposes(*ops: object) -> Callable[[Decomposition], Decomposition]:
    def register(decomposition: Decomposition) -> Decomposition:
        for op in ops:
            for overload in torch_private.overloads(op):
                if not torch_private.written_arguments(overload):
                    DECOMPOSITIONS[overload] = decomposition
        return decomposition

    return register


def _options(a: Kwargs) -> Kwargs:
    like = a["self"]
    return {"dtype": a.get("dtype") or like.dtype, "device": a.get("device") or like.device}


def _filled_with(constant: int) -> Decomposition:
    """Factories that take a tensor only for its shape or dtype must not depend on its layout."""

    def decomposition(op: OpOverload, a: Kwargs) -> Tensor:
        shape = a["size"] if "size" in a else a["self"].shape
        value = a["fill_value"] if "fill_value" in a else a.get("value", constant)
        return torch.full(shape, value, **_options(a))

    return decomposition


# `empty` becomes zeros so that replicas hold the same.
_decomposes(aten.empty_like, aten.new_empty, aten.zeros_like, aten.new_zeros)(_filled_with(0))
_decomposes(aten.zero, aten.full_like, aten.new_full, aten.fill.Scalar)(_filled_with(0))
_decomposes(aten.ones_like, aten.new_ones)(_filled_with(1))


@_decomposes(aten.empty.memory_format)
def _empty(op: OpOverload, a: Kwargs) -> Tensor:
    return torch.zeros(a["size"], dtype=a["dtype"], device=a["device"])


@_decomposes(aten.rand_like.default, aten.randn_like.default)
def _noise_like(op: OpOverload, a: Kwargs) -> Tensor:
    draw = torch.rand if op is aten.rand_like.default else torch.randn
    return draw(a["self"].shape, **_options(a))


@_decomposes(aten.copy.default, aten.fill.Tensor)
def _copy(op: OpOverload, a: Kwargs) -> Tensor:
    source = a["src"] if "src" in a else a["value"]
    return source.to(**_options(a)).expand(a["self"].shape)


@_decomposes(aten.lift_fresh, aten.lift_fresh_copy)
def _literal(op: OpOverload, a: Kwargs) -> Tensor:
    return a["self"].clone()  # forward may write to it, and the next call must not see that


@_decomposes(aten.type_as.default, aten.to.other)
def _cast_like(op: OpOverload, a: Kwargs) -> Tensor:
    return a["self"].to(a["other"].device, a["other"].dtype, copy=a.get("copy", False))


@_decomposes(aten.unbind.int)
def _unbind(op: OpOverload, a: Kwargs) -> list[Tensor]:
    return [a["self"].select(a["dim"], i) for i in range(a["self"].shape[a["dim"]])]


@_decomposes(aten.stack.default)
def _stack(op: OpOverload, a: Kwargs) -> Tensor:
    return torch.cat([x.unsqueeze(a["dim"]) for x in a["tensors"]], a["dim"])


@_decomposes(aten.cat.default)
def _cat(op: OpOverload, a: Kwargs) -> Tensor:
    """Drops the `torch.tensor([])` that caches start from."""
    kept = [x for x in a["tensors"] if not (x.ndim == 1 and type(x.shape[0]) is int and not len(x))]
    if not kept or (len(kept) == len(a["tensors"]) > 1):
        return NotImplemented
    joined = kept[0].clone() if len(kept) == 1 else torch.cat(kept, a["dim"])
    for x in a["tensors"]:
        joined = joined.to(torch.promote_types(joined.dtype, x.dtype))
    return joined.contiguous()


@_decomposes(aten.dropout.default, aten.feature_dropout.default, aten.alpha_dropout.default)
def _dropout(op: OpOverload, a: Kwargs) -> Tensor:
    return NotImplemented if a["train"] and a["p"] else a["input"]


@_decomposes(aten.embedding.default)
def _embedding(op: OpOverload, a: Kwargs) -> Tensor:
    if a["sparse"] and a["weight"].requires_grad:
        raise ShardingError("Sparse gradients cannot be sharded. Pass sparse=False.")
    return NotImplemented


@_decomposes(
    aten.mse_loss,
    aten.l1_loss,
    aten.smooth_l1_loss,
    aten.huber_loss,
    aten.soft_margin_loss,
    aten.binary_cross_entropy,
    aten.binary_cross_entropy_with_logits,
    aten.kl_div,
)
def _elementwise_loss(op: OpOverload, a: Kwargs) -> Tensor:
    if a["reduction"] == NONE:
        return NotImplemented
    losses = op(**a | {"reduction": NONE})
    return losses.mean() if a["reduction"] == MEAN else losses.sum()


@_decomposes(aten.cross_entropy_loss, aten.nll_loss_nd)
def _class_loss(op: OpOverload, a: Kwargs) -> Tensor:
    """A mean over labels is a sum over a count, and each splits on its own."""
    if a["reduction"] == NONE:
        return NotImplemented
    losses, target = op(**a | {"reduction": NONE}), a["target"]
    total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
    if a["reduction"] == MEAN and target.is_floating_point():
        total = total / losses.numel()
    elif a["reduction"] == MEAN:
        counted = target != a["ignore_index"]
        if a["weight"] is not None:
            counted = F.embedding(target * counted, a["weight"][:, None])[..., 0] * counted
        total = total / counted.sum()
    return total.to(losses.dtype)


@_decomposes(aten.scaled_dot_product_attention.default)
def _attention(op: OpOverload, a: Kwargs) -> Tensor:
    """Gives queries, keys, values and the mask four dims, and the first three one batch."""
    q, k, v, mask = a["query"], a["key"], a["value"], a["attn_mask"]
    if mask is not None and a["is_causal"]:
        seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()
        mask = mask & seen if mask.dtype == torch.bool else mask.masked_fill(~seen, -torch.inf)
        return op(**a | {"attn_mask": mask, "is_causal": False})
    ndim = max(x.ndim for x in (q, k, v))
    q, k, v = (
        x[(None,) * (max(ndim, 4) - x.ndim)] if x.ndim < max(ndim, 4) else x for x in (q, k, v)
    )
    batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    heads = [x.shape[-3] for x in (q, k, v)]
    if not a["enable_gqa"] and not (heads[1] == heads[2] == 1):
        heads = [*torch.broadcast_shapes(*((n,) for n in heads))] * 3

    def fold(x: Tensor, count: int) -> Tensor:
        if x.ndim == 4 and x.shape[:2] == (*batch, count):
            return x
        return x.expand(*batch, count, *x.shape[-2:]).reshape(prod(batch), count, *x.shape[-2:])

    q, k, v = fold(q, heads[0]), fold(k, heads[1]), fold(v, heads[2])
    if mask is not None and mask.ndim != 4:
        mask = mask[(None,) * max(4 - mask.ndim, 0)]
    if mask is not None and len(batch) > 1:
        mask = fold(mask, mask.shape[-3])
    new = {"query": q, "key": k, "value": v, "attn_mask": mask}
    if all(a[name] is x for name, x in new.items()):
        return NotImplemented
    out = op(**a | new | {"enable_gqa": True})
    return out.reshape((*batch, *out.shape[1:])[-ndim:])


@_decomposes(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
def _reduce_halves(op: OpOverload, a: Kwargs) -> Tensor:
    """One device adds float16 in float32. A shard's part may overflow where the total does not."""
    if (a["dtype"] or a["self"].dtype) != torch.float16:
        return NotImplemented
    return op(**a | {"self": a["self"].half(), "dtype": torch.float32}).half()


@_decomposes(aten.masked_scatter.default)
def _masked_scatter(op: OpOverload, a: Kwargs) -> Tensor:
    """Whole rows, as images are put among words, are looked up. That splits by batch and tokens."""
    target, mask, source = a["self"], a["mask"], a["source"]
    if not (target.ndim and mask.ndim) or any(type(n) is int and not n for n in source.shape):
        return NotImplemented
    if type(mask.shape[-1]) is not int or (mask.shape[-1] > 1 and mask.stride(-1) != 0):
        return NotImplemented
    if source.ndim < 2 or source.shape[-1] != target.shape[-1] or mask.ndim > target.ndim:
        return NotImplemented
    chosen, rows = mask[..., :1].expand(*target.shape[:-1], 1), source.flatten(0, -2)
    places = (chosen.flatten().cumsum(0) - 1).clamp(min=0).view(target.shape[:-1])
    torch._assert_async(chosen.sum() <= rows.shape[0], "masked_scatter has too few rows to scatter")
    return torch.where(chosen, rows[places], target)


@_decomposes(aten.slice.Tensor)
def _whole_slice(op: OpOverload, a: Kwargs) -> Tensor:
    """torch skips `x[:]` unless the size is symbolic. A write through it could not be split."""
    bounds = a["start"], a["end"], a["step"]
    is_whole = all(type(x) is int for x in bounds) and bounds == (0, sys.maxsize, 1)
    return aten.alias(a["self"]) if is_whole else NotImplemented

"""The two ops that judge all of a model's gradients at once, each in one collective an axis."""

import math
from typing import Any

import torch

from shardwright import torch_private
from shardwright.layout.placements import PARTIAL, REPLICATE
from shardwright.runtime.tensor.call import OpCall
from shardwright.runtime.tensor.sharded import describe, wrap
from shardwright.runtime.tensor.sharding import Sharding, agree
from shardwright.torch_private import piece_of


def norms(call: OpCall) -> Any:
    """Of whole tensors. Ranks may list them in any order, as a set does."""
    named, mesh_ctx = torch_private.named_arguments(call.op, call.args, call.kwargs), call.mesh_ctx
    order, replicated = named["ord"], Sharding.replicated(mesh_ctx)
    dims = [getattr(x, "sharding", replicated).dims for x in call.tensors]
    if named.get("dim") is not None or named.get("keepdim") or order <= 0:
        return NotImplemented
    if any(PARTIAL in one for one in dims) or any(x.is_meta or not x.numel() for x in call.tensors):
        return NotImplemented
    names = list(map(describe, call.tensors))
    by_name = sorted(range(len(names)), key=names.__getitem__)
    shards = [piece_of(call.tensors[i]).detach() for i in by_name]
    shards = [x if x.numel() else x.new_zeros(1) for x in shards]
    precise = named["dtype"] or (torch.float32 if shards[0].dtype == torch.float16 else None)
    own = torch_private.foreach_norm(shards, order, precise)
    total = torch.stack([norm.to(mesh_ctx.device, torch.float64) for norm in own])
    splits = [[dims[i][axis] is not REPLICATE for i in by_name] for axis in range(len(dims[0]))]
    if any(map(any, splits)):
        torch_private.refuse_fakes(call.op, shards)
        agree(mesh_ctx, {"the tensors whose norms they take": sorted(names), "the order": order})
    for group, split in zip(mesh_ctx.groups, splits, strict=True):
        if any(split):
            parts = group.all_gather(total)()
            is_max = order == math.inf
            joined = parts.amax(0) if is_max else torch.linalg.vector_norm(parts, order, 0)
            total = torch.stack(
                [a if s else b for a, b, s in zip(joined, total, split, strict=True)]
            )
    results: list[Any] = [None] * len(names)
    for index, norm in zip(by_name, total, strict=True):
        x = call.tensors[index]
        norm = norm.to(x.device, (named["dtype"] or x.dtype).to_real())
        results[index] = wrap(norm, (), replicated)
    return results if call.op is torch_private.FOREACH_NORM else results[0]


def unscale(call: OpCall) -> None:
    """`GradScaler`'s check. An overflow in any shard must make every rank skip the step."""
    (grads, overflowed, *_), mesh_ctx = call.args, call.mesh_ctx
    args, kwargs = call.mapped(piece_of)
    call.op(*args, **kwargs)
    torch.autograd.graph.increment_version(grads)
    agree(mesh_ctx, {"the op that they run on a sharded tensor": call.op.name()})
    for group in mesh_ctx.groups:
        counted = group.all_reduce(overflowed.reshape(1).to(mesh_ctx.device))()
        overflowed.copy_(counted.clamp(max=1).view_as(overflowed))

"""Moves the inputs, and the gradients of the outputs, between ranks that run each other's calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.comm.host_copies import to_device
from shardwright.comm.mesh_context import MeshContext
from shardwright.utils.trees import flatten


class TensorMetadata(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def from_tensor(cls, tensor: Tensor) -> "TensorMetadata":
        return cls(tuple(tensor.shape), tensor.dtype)


def exchange_tensors(
    pool_ctx: MeshContext, own: Sequence[Tensor], metadata: Sequence[Sequence[TensorMetadata]]
) -> list[list[Tensor]]:
    """Returns the tensors of each member of the pool. `metadata` describes them, by member."""
    device, control = pool_ctx.device, pool_ctx.control
    own = [to_device(tensor.detach(), device).contiguous() for tensor in own]
    if control.is_fake:
        return [list(own)] * len(pool_ctx.members)
    group, _ = pool_ctx.along([axis for axis, size in enumerate(pool_ctx.shape) if size > 1])
    tensors = [
        list(own)
        if position == control.index
        else [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in described]
        for position, described in enumerate(metadata)
    ]
    peers = [
        (group.members.index(member), received)
        for position, (member, received) in enumerate(zip(pool_ctx.members, tensors, strict=True))
        if position != control.index
    ]
    sends = [(index, tensor) for index, _ in peers for tensor in own]
    receives = [(index, tensor) for index, received in peers for tensor in received]
    group.exchange(sends, receives, "pooled calls")()
    return tensors


def exchange_arguments(pool_ctx: MeshContext, arguments: object) -> list[Any] | None:
    """Returns each member's `arguments`, or None on all if any member's cannot be sent.

    Arguments that need a gradient are not sent, since `torch.autograd.grad` for them would run
    the backward of one call only. Nor are those that refer to objects of one process.
    """
    control = pool_ctx.control
    tensors, spec = flatten(arguments)
    can_send = not spec.references and all(
        type(x) is Tensor and x.layout == torch.strided and not (x.requires_grad or vars(x))
        for x in tensors
    )
    own = (spec, list(map(TensorMetadata.from_tensor, tensors))) if can_send else None
    descriptions: list[Any] = control.gather(own) * (len(pool_ctx.members) // control.size)
    if None in descriptions:
        return None
    received = exchange_tensors(pool_ctx, tensors, [metadata for _, metadata in descriptions])
    calls = [spec.unflatten(x) for (spec, _), x in zip(descriptions, received, strict=True)]
    calls[control.index] = arguments
    return calls

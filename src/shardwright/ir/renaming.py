"""Gives the many ops that reshape, transpose or split a tensor the few names that rules know."""

import torch

from shardwright import torch_private
from shardwright.ir.graph import Value
from shardwright.ir.ops import Op
from shardwright.torch_private import Args, Kwargs, OpOverload

aten = torch.ops.aten


def _packets(*packets: object) -> frozenset[OpOverload]:
    return frozenset(op for packet in packets for op in torch_private.overloads(packet))


_RESHAPES = _packets(
    *(aten.view.default, aten.reshape, aten.view_as, aten.reshape_as, torch_private.UNSAFE_VIEW),
    *(aten.squeeze, aten.unsqueeze, aten.flatten, aten.unflatten),
)
_EXPANDS = _packets(aten.expand, aten.expand_as, aten.broadcast_to)
_SPLITS = _packets(
    aten.split, aten.chunk, aten.split_with_sizes, aten.unsafe_split, aten.unsafe_chunk
)
_TRANSPOSES = _packets(aten.transpose.int, aten.t)
_CASTS = _packets(aten.to, torch_private.COPY_TO)


def rename(op: Op, args: Args, kwargs: Kwargs, results: list[Value]) -> tuple[Op, Args, Kwargs]:
    """The op and arguments to record, now that the results' shapes are known."""
    if op in _RESHAPES:
        return aten.reshape.default, (args[0], list(results[0].shape)), {}
    if op in _EXPANDS:
        return aten.expand.default, (args[0], list(results[0].shape)), {}
    if isinstance(op, OpOverload) and op in _SPLITS:
        dim = torch_private.named_arguments(op, args, kwargs)["dim"] % len(args[0].shape)
        return aten.split_with_sizes.default, (args[0], [v.shape[dim] for v in results], dim), {}
    if op in _TRANSPOSES:
        order = list(range(len(args[0].shape)))
        first, second = args[1:] or (0, -1)
        if order:
            order[first], order[second] = order[second], order[first]
        return aten.permute.default, (args[0], order), {}
    if op is aten.permute.default:
        return op, (args[0], [dim % len(args[1]) for dim in args[1]]), {}
    return op, args, kwargs


def is_cast(op: Op) -> bool:
    return op in _CASTS

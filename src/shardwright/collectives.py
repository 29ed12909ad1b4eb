"""Differentiable collectives, for code that splits tensors by hand.

`group` is a mesh of one axis or a process group. Chunks are those of `torch.chunk`, empty ones
included, and callers never pad. A replicated tensor is taken to have its full gradient on every
rank, so weights used between `split` and `gather` hold partial gradients, to be summed.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from shardwright import torch_private
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.layout.placements import PARTIAL, REPLICATE, REPLICATE_PARTIAL_GRAD, FactorShard
from shardwright.layout.sizes import chunk
from shardwright.manual import collective_ops
from shardwright.utils.autograd import Ctx

__all__ = ["all_to_all", "broadcast", "broadcast_object", "gather", "reduce", "replicate", "split"]
T = TypeVar("T")
Group = DeviceMesh | dist.ProcessGroup


def split(x: Tensor, dim: int, group: Group, *, average: bool = False) -> Tensor:
    """Keeps this rank's chunk of a tensor that all hold. Backward gathers.

    With `average`, for use under DDP or FSDP, the gradient is divided by the group's size.
    """
    axis_ctx, shape = _prepare("split", x, group, lambda: {"dim": _dim(x, dim), "average": average})
    out = collective_ops.move(axis_ctx, x, shape, REPLICATE, FactorShard(dim % x.ndim))
    return _ScaleGradient.apply(out, 1 / axis_ctx.shape[0]) if average else out


def gather(x: Tensor, dim: int, group: Group, frames: int = 1, *, average: bool = False) -> Tensor:
    """Joins the ranks' chunks. Backward keeps this rank's chunk.

    With `frames`, `dim` is that many runs, each of which is split. With `average`, for use under
    DDP or FSDP, the gradient is multiplied by the group's size.
    """

    def arguments() -> dict[str, object]:
        if type(frames) is not int or frames < 1 or x.shape[_dim(x, dim)] % frames:
            raise ShardingError(
                f"gather cannot read dim {dim} of {tuple(x.shape)} as {frames!r} frames."
            )
        return {"dim": _dim(x, dim), "frames": frames, "average": average}

    axis_ctx, shape = _prepare("gather", x, group, arguments, dim, frames)
    out = collective_ops.move(
        axis_ctx, x, shape, FactorShard(dim % x.ndim, outer=frames), REPLICATE
    )
    return _ScaleGradient.apply(out, axis_ctx.shape[0]) if average else out


def reduce(x: Tensor, group: Group) -> Tensor:
    """The sum over ranks. Backward passes the gradient on."""
    axis_ctx, shape = _prepare("reduce", x, group, dict)
    return collective_ops.move(axis_ctx, x, shape, PARTIAL, REPLICATE)


def replicate(x: Tensor, group: Group) -> Tensor:
    """`x`, for ranks to put to different use. Backward sums the gradient over them."""
    axis_ctx, shape = _prepare("replicate", x, group, dict)
    return collective_ops.move(axis_ctx, x, shape, REPLICATE, REPLICATE_PARTIAL_GRAD)


def all_to_all(x: Tensor, scatter_dim: int, gather_dim: int, group: Group) -> Tensor:
    """Moves the split from `gather_dim` to `scatter_dim`. Backward moves it back."""

    def arguments() -> dict[str, object]:
        if _dim(x, scatter_dim) == _dim(x, gather_dim):
            raise ShardingError(
                f"all_to_all has dim {gather_dim} as both scatter_dim and gather_dim."
            )
        return {"scatter_dim": _dim(x, scatter_dim), "gather_dim": _dim(x, gather_dim)}

    axis_ctx, shape = _prepare("all_to_all", x, group, arguments, gather_dim)
    return collective_ops.move(
        axis_ctx, x, shape, FactorShard(gather_dim % x.ndim), FactorShard(scatter_dim % x.ndim)
    )


def broadcast(x: Tensor, group: Group, src: int = 0) -> Tensor:
    """The tensor of the group's `src`-th member, as a new tensor without a gradient."""
    axis_ctx, _ = _prepare("broadcast", x, group, lambda: {"src": _member(group, src)})
    return collective_ops.broadcast(axis_ctx, x, src)


def broadcast_object(obj: T, group: Group, src: int = 0) -> T:
    """The object of the group's `src`-th member."""
    axis_ctx = _axis_context(group)
    if collective_ops.is_dry_run():
        return obj
    axis_ctx.control.compare_briefly(
        lambda: ({"the collective": "broadcast_object", "src": _member(group, src)}, [0]), 1
    )
    box = [obj]
    dist.broadcast_object_list(box, axis_ctx.members[src], axis_ctx.groups[0].process_group)
    return box[0]


def _axis_context(group: Group) -> MeshContext:
    if torch_private.is_tracing() and not collective_ops.is_dry_run():
        raise ShardingError("In a sharded model, collectives belong in a local_map region.")
    axis_ctx = MeshContext.of(group)
    if len(axis_ctx.shape) != 1:
        raise ShardingError(f"A collective runs along one axis. Pick one of {group} by name.")
    return axis_ctx


def _dim(x: Tensor, dim: int) -> int:
    if type(dim) is not int or not -x.ndim <= dim < x.ndim:
        raise ShardingError(f"dim {dim!r} is out of range for a tensor of shape {tuple(x.shape)}.")
    return dim % x.ndim


def _member(group: Group, src: int) -> int:
    if src not in range(size := _axis_context(group).shape[0]):
        raise ShardingError(f"src={src!r} is not a member of a group of {size}.")
    return src


def _prepare(
    name: str,
    x: Tensor,
    group: Group,
    arguments: Callable[[], dict[str, object]],
    split_dim: int | None = None,
    frames: int = 1,
) -> tuple[MeshContext, tuple[int, ...]]:
    """Checks the call on all ranks. Returns the group, and the shape of the full tensor."""
    axis_ctx = _axis_context(group)

    def describe() -> tuple[dict[str, object], list[int]]:
        if not isinstance(x, Tensor):
            raise ShardingError(f"{name} needs a tensor, not a {type(x).__name__}.")
        facts: dict[str, object] = {"the collective": name}
        facts |= {f"{name}'s {key}": item for key, item in arguments().items()}
        shape: list[int | str] = [*x.shape]
        own = 0
        if split_dim is not None:
            own, shape[split_dim] = x.shape[split_dim] // frames, "split"
        facts[f"{name}'s tensor"] = x.dtype, shape, x.requires_grad and name != "broadcast"
        return facts, [own]

    if collective_ops.is_dry_run():
        lengths = collective_ops.dry_run_lengths(axis_ctx, describe()[1][0])
    else:
        lengths = [row[0] for row in axis_ctx.control.compare_briefly(describe, 1)]
    if lengths != [len(chunk(sum(lengths), len(lengths), i)) for i in range(len(lengths))]:
        raise ShardingError(f"{name} got chunks of {lengths}, which is not how torch.chunk cuts.")
    shape = list(x.shape)
    if split_dim is not None:
        shape[split_dim] = frames * sum(lengths) * (axis_ctx.shape[0] // len(lengths))
    return axis_ctx, tuple(shape)


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, x: Tensor, factor: float) -> Tensor:
        ctx.factor = factor
        return x.detach()

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> tuple[Tensor, None]:
        return grad * ctx.factor, None

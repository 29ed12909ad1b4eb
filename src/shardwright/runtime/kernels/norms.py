"""Means and normalisations over dims that are split."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

from shardwright.runtime.local_op import LocalOp


def _precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def mean(
    local_op: LocalOp,
    x: Tensor,
    dim: list[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """This rank's partial mean."""
    count = prod(local_op.shapes[0]) // prod(local_op.shapes[1])
    precise = torch.promote_types(local_op.dtypes[0], torch.float32)
    return (x.sum(dim, keepdim, dtype=precise) / count).to(local_op.dtypes[0])


def _centre(local_op: LocalOp, x: Tensor, dims: list[int], axes: list[int]) -> tuple[Tensor, ...]:
    """`x` less its mean over `dims` of all ranks, the variance, and that mean.

    Each rank measures from its own rough mean, so data far from zero lose no digits. The result
    does not depend on those origins, which therefore need no gradient.
    """
    count = prod(x.shape[dim] for dim in dims)
    origin = x.detach().sum(dims, keepdim=True) / max(count, 1)
    offsets = x - origin
    local = (
        origin,
        torch.full_like(origin, count),
        offsets.sum(dims, True),
        offsets.square().sum(dims, True),
    )
    gathered = local_op.all_gather_stacked(torch.stack(local), axes, used_alike=False)
    origins, counts, sums, squares = gathered.unbind(1)
    origins, counts = origins.detach(), counts.detach()
    base, total = origins[0], counts.sum(0)  # the first rank is never empty
    shift = (sums + counts * (origins - base)).sum(0) / total
    apart = origins - base - shift
    variance = (squares + 2 * apart * sums + counts * apart.square()).sum(0) / total
    return offsets + (origin - base - shift), variance, base + shift


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, trailing: int = 0) -> Tensor:
    spread = (..., *[None] * trailing)
    x = x if weight is None else x * weight[spread]
    return x if bias is None else x + bias[spread]


def layer_norm(
    local_op: LocalOp,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: object,
) -> Tensor:
    dims = list(range(x.ndim - len(shape), x.ndim))
    centred, variance, _mean = _centre(local_op, _precise(x), dims, local_op.axes(0, dims))
    return _affine(centred * (variance + eps).rsqrt(), weight, bias).to(local_op.dtypes[0])


def rms_norm(
    local_op: LocalOp,
    x: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    dims = list(range(x.ndim - len(shape), x.ndim))
    precise = _precise(x)
    squares = local_op.all_gather_stacked(
        precise.square().sum(dims, True), local_op.axes(0, dims), used_alike=False
    )
    eps = torch.finfo(precise.dtype).eps if eps is None else eps
    scale = (squares.sum(0) / prod(shape) + eps).rsqrt()
    return _affine(precise * scale, weight, None).to(local_op.dtypes[0])


def group_norm(
    local_op: LocalOp,
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *_: object,
) -> Tensor:
    grouped = _precise(x).unflatten(1, (groups, x.shape[1] // max(groups, 1)))
    axes = local_op.axes(0, range(2, x.ndim))
    centred, variance, _mean = _centre(local_op, grouped, list(range(2, grouped.ndim)), axes)
    normal = (centred * (variance + eps).rsqrt()).flatten(1, 2)
    return _affine(normal, weight, bias, x.ndim - 2).to(local_op.dtypes[0])


def batch_norm(
    local_op: LocalOp,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *_: object,
) -> Tensor | tuple[Tensor, ...]:
    """Returns the new running statistics too, if there are any."""
    dims = [0, *range(2, x.ndim)]
    centred, variance, average = _centre(local_op, _precise(x), dims, local_op.axes(0, dims))
    normal = centred * (variance + eps).rsqrt()
    out = _affine(normal, weight, bias, x.ndim - 2).to(local_op.dtypes[0])
    if running_mean is None or running_var is None:
        return out
    count = prod(local_op.shapes[0][dim] for dim in dims)
    updates = (running_mean, average), (running_var, variance * (count / (count - 1)))
    return out, *(old.lerp(new.detach().flatten().to(old.dtype), momentum) for old, new in updates)

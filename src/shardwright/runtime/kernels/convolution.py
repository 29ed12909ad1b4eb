"""A convolution over space that is split. Ranks exchange only the edges of their shards."""

import itertools
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.host_copies import to_device
from shardwright.rules.matmul import halo_of, per_dim
from shardwright.runtime.local_op import LocalOp, run_local


def convolution(
    local_op: LocalOp, x: Tensor, weight: Tensor, *args: object, **kwargs: object
) -> Tensor:
    named = torch_private.named_arguments(local_op.op, (x, weight, *args), kwargs)
    space = range(x.ndim - weight.ndim + 2, x.ndim)
    padding = [per_dim(named["padding"], number) for number in range(len(space))]
    for number, dim in enumerate(space):  # one after another, which brings the corners too
        halo = halo_of(named, local_op.shapes[1][2 + number], number)
        if any(halo) and local_op.axes(0, [dim]):
            x, padding[number] = _with_halo(local_op, x, dim, *halo), 0
    if "plain" not in local_op.memo:
        plain = replace(local_op, kernel=None, skips_when_empty=True, autocast=None, memo={})
        local_op.memo["plain"] = plain
    given = named | {"input": x, "padding": padding}
    out = run_local(local_op.memo["plain"], None, *given.values())
    assert isinstance(out, Tensor)
    return out[tuple(map(slice, local_op.local_shape(-1)))]


def _with_halo(local_op: LocalOp, x: Tensor, dim: int, before: int, after: int) -> Tensor:
    """Each rank sends its first `after` and last `before` indices, and a zero for the padding."""
    last, size = x.movedim(dim, -1), x.shape[dim]
    edges = (
        F.pad(last[..., :after], (0, max(after - size, 0) + 1)),
        F.pad(last[..., max(size - before, 0) :], (max(before - size, 0), 0)),
    )
    axes = local_op.axes(0, [dim])
    gathered = local_op.all_gather_stacked(torch.cat(edges, -1), axes, used_alike=False)
    if ("halo", dim) not in local_op.memo:
        local_op.memo["halo", dim] = _places(local_op, dim, before, after)
    halo = gathered.movedim(0, -2).flatten(-2).index_select(-1, local_op.memo["halo", dim])
    first, second = halo.movedim(-1, dim).split([before, after], dim)
    return torch.cat([first, x, second], dim)


def _places(local_op: LocalOp, dim: int, before: int, after: int) -> Tensor:
    """Of this rank's halo among the edges. A short shard's neighbours reach past it."""
    mesh_ctx, axes = local_op.mesh_ctx, local_op.axes(0, [dim])[::-1]
    firsts: dict[int, int] = {}
    lasts: dict[int, int] = {}
    for number, place in enumerate(itertools.product(*(range(mesh_ctx.shape[a]) for a in axes))):
        coordinate = dict(enumerate(mesh_ctx.coordinate)) | dict(zip(axes, place, strict=True))
        span, length = local_op.span(0, dim, [*coordinate.values()]), before + after + 1
        firsts |= {i: number * length + i - span.start for i in span[:after]}
        lasts |= {i: (number + 1) * length + i - span.stop for i in span[::-1][:before]}
    own = local_op.span(0, dim)
    places = [lasts.get(i, after) for i in range(own.start - before, own.start)]
    places += [firsts.get(i, after) for i in range(own.stop, own.stop + after)]
    with torch.inference_mode(False):
        return to_device(torch.tensor(places, device="cpu"), mesh_ctx.device)

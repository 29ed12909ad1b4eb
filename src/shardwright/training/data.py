"""Lets each rank load only its own part of a batch."""

import hashlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from shardwright.comm.checksums import checksum
from shardwright.comm.control import SyncPoint
from shardwright.comm.host_copies import to_device
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.layout.placements import REPLICATE, DTensorDims, from_dims, local_shape
from shardwright.model.parallelize import plan_of, sharded_model
from shardwright.runtime.tensor.sharded import ShardedTensor, from_local
from shardwright.utils.trees import flatten

T = TypeVar("T")


class DataShard(NamedTuple):
    """Which part of each batch a rank loads, and of how many."""

    rank: int
    num_replicas: int


class _Sizes(NamedTuple):
    """Of one dim of a tensor, over the parts of the batch."""

    most: int
    least: int
    total: int


def _batch_axes(model: nn.Module) -> list[int]:
    plan = plan_of(model)
    return [axis for axis, name in enumerate(plan.mesh) if name in plan.batch_axes]


def _shard_at(coordinate: Sequence[int], axes: list[int], mesh: tuple[int, ...]) -> DataShard:
    index, count = 0, 1
    for axis in axes:
        index, count = index * mesh[axis] + coordinate[axis], count * mesh[axis]
    return DataShard(index, count)


def data_shard(model: nn.Module) -> DataShard:
    """Which part of the data this rank loads, and of how many, as `DistributedSampler` names them.

    Ranks that split something other than the batch between them load the same part.
    """
    if (sharded := sharded_model(model)) is None:
        return DataShard(0, 1)
    if sharded.local:
        return DataShard(sharded.control.index, len(sharded.mesh_ctx.members))
    return _shard_at(sharded.mesh_ctx.coordinate, _batch_axes(model), sharded.mesh_ctx.shape)


def join_batch(
    model: nn.Module,
    part: T,
    *,
    pad: float | Mapping[Any, float] | None = None,
    pad_left: bool = False,
    batch_dim: int = 0,
) -> T:
    """The model's input, from the part that this rank loaded. No data moves if parts are even.

    `part` is a tensor, or any container of them. Where ranks padded to different lengths, `pad`
    gives the value to extend them with: one for all tensors, or one for each key of `part`.
    """
    if (sharded := sharded_model(model)) is None or sharded.local:
        return part
    mesh_ctx, axes = sharded.mesh_ctx, _batch_axes(model)
    tensors, spec = flatten(part)
    keys = _keys(part)
    names = [keys.get(id(x), index) for index, x in enumerate(tensors)]
    values = [pad.get(name) if isinstance(pad, Mapping) else pad for name in names]
    facts = {
        "the batch's tensors": [
            (name, x.dtype, x.ndim) for name, x in zip(names, tensors, strict=True)
        ],
        "batch_dim": batch_dim,
        "the tensors that pad covers": [value is not None for value in values],
    }
    digest = _digest(facts)
    highest, lowest, *_ = mesh_ctx.control.sync(SyncPoint.JOIN, [digest, -digest, 0, 0])
    if highest != -lowest:
        mesh_ctx.control.require_same(facts, "Pass the same on every rank.")

    joined = []
    sizes = _sizes_over_ranks(tensors, axes, mesh_ctx)
    for name, x, value, dims in zip(names, tensors, values, sizes, strict=True):
        if x.ndim > max(batch_dim, ~batch_dim) and axes:
            dim = batch_dim % x.ndim
            if value is None:
                _refuse_ragged(x, name, dims, dim, axes, mesh_ctx)
            x = _extended(x, dims, dim, value, pad_left)
            x = _joined(to_device(x, mesh_ctx.device), dims[dim], dim, axes, mesh_ctx)
            if isinstance(x, ShardedTensor):
                x.sharding = x.sharding._replace(label=f"the batch's {name!r}")
        joined.append(x)
    return spec.unflatten(joined)


def gather(item: T) -> T:
    """A tensor, or a container of them, with each `DTensor` gathered. Gradients flow through."""
    tensors, spec = flatten(item)
    return spec.unflatten([x.full_tensor() if hasattr(x, "full_tensor") else x for x in tensors])


def _keys(part: object) -> dict[int, Hashable]:
    """By the id of each item, its key or position in the container that holds it."""
    listed = enumerate(part if isinstance(part, (list, tuple)) else ())
    keys: dict[int, Hashable] = {}
    for key, item in part.items() if isinstance(part, Mapping) else listed:
        keys |= {id(item): key} | _keys(item)
    return keys


def _digest(item: object) -> int:
    """Of 40 bits, so that a sum over the largest mesh fits in 64."""
    return int.from_bytes(hashlib.blake2b(repr(item).encode(), digest_size=5).digest(), "little")


def _sizes_over_ranks(
    tensors: list[Tensor], axes: list[int], mesh_ctx: MeshContext
) -> list[list[_Sizes]]:
    """By tensor and dim. The same reduction checks that ranks which share a part have equal data,
    so no rank handles anything that grows with their number."""
    shard = _shard_at(mesh_ctx.coordinate, axes, mesh_ctx.shape)
    replicas = len(mesh_ctx.members) // shard.num_replicas
    # Parts on a GPU are worth a wait only where they have replicas that the call will not compare.
    waits = replicas > 1 and bool(axes)
    loaded = _digest((shard.rank, [(checksum(x, waits), *x.shape) for x in tensors]))
    # The weights of a part's replicas come to zero, and so does the sum if they loaded the same.
    is_first = not any(index for axis, index in enumerate(mesh_ctx.coordinate) if axis not in axes)
    weight = 1 - replicas if is_first else 1
    own = [size for x in tensors for size in x.shape]
    bounds, (imbalance, *sums) = mesh_ctx.control.largest_and_sums(
        [*own, *(-size for size in own)], [weight * loaded, *own]
    )
    if imbalance and not mesh_ctx.control.is_fake:
        first: dict[int, int] = {}
        parts = mesh_ctx.control.gather((shard.rank, loaded))
        index = next(i for i, digest in parts if first.setdefault(i, digest) != digest)
        raise ShardingError(
            f"Ranks that share part {index} of the batch loaded different data. Give the "
            "sampler what data_shard(model) returns, and seed their loaders alike."
        )
    found = (_Sizes(bounds[i], -bounds[len(own) + i], sums[i] // replicas) for i in range(len(own)))
    return [[next(found) for _ in x.shape] for x in tensors]


def _of_each_part(size: int, axes: list[int], mesh_ctx: MeshContext) -> list[int]:
    rows = mesh_ctx.control.compare(lambda: ({}, [size]), 1)
    coordinates = map(mesh_ctx.coordinate_of, mesh_ctx.members)
    by_part = {
        _shard_at(coordinate, axes, mesh_ctx.shape).rank: row[0]
        for coordinate, row in zip(coordinates, rows, strict=True)
    }
    return [by_part[index] for index in sorted(by_part)]


def _refuse_ragged(
    x: Tensor,
    name: object,
    dims: list[_Sizes],
    batch_dim: int,
    axes: list[int],
    mesh_ctx: MeshContext,
) -> None:
    for dim, sizes in enumerate(dims):
        if dim != batch_dim and sizes.most != sizes.least:
            lengths = _of_each_part(x.shape[dim], axes, mesh_ctx)
            raise ShardingError(
                f"Ranks loaded {name!r} with the lengths {lengths} in dim {dim}. Say what to "
                f"extend it with: pad={{{name!r}: ...}}."
            )


def _extended(
    x: Tensor, dims: list[_Sizes], batch_dim: int, value: float | None, left: bool
) -> Tensor:
    widths: list[int] = []
    for dim, sizes in enumerate(dims):
        missing = (sizes.most - x.shape[dim]) * (dim != batch_dim)
        widths = [missing * left, missing * (not left), *widths]
    return torch.nn.functional.pad(x, widths, value=value) if any(widths) else x


def _joined(x: Tensor, rows: _Sizes, dim: int, axes: list[int], mesh_ctx: MeshContext) -> Tensor:
    shape = (*x.shape[:dim], rows.total, *x.shape[dim + 1 :])
    shard_dims: DTensorDims = tuple(
        dim if axis in axes else REPLICATE for axis in range(len(mesh_ctx.shape))
    )
    if rows.most == rows.least:
        return from_local(x, shape, shard_dims, mesh_ctx)
    chunk = local_shape(
        shape, from_dims(shard_dims, shape, mesh_ctx.shape), mesh_ctx.shape, mesh_ctx.coordinate
    )
    if not mesh_ctx.control.largest([int(x.shape != chunk)])[0]:
        return from_local(x, shape, shard_dims, mesh_ctx)
    # These are not the chunks of any `DTensor`, so every rank gets the full batch.
    full = x.new_zeros(shape)
    index = _shard_at(mesh_ctx.coordinate, axes, mesh_ctx.shape).rank
    start = sum(_of_each_part(x.shape[dim], axes, mesh_ctx)[:index])
    full.narrow(dim, start, x.shape[dim]).copy_(x)
    for axis in axes:
        full = mesh_ctx.groups[axis].all_reduce(full.view(-1))().view(shape)
    return full

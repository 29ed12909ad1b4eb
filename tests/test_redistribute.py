"""Moves between layouts, checked element by element and by the adjoint identity."""

import itertools
import random

import pytest
import torch
import torch.distributed as dist
from pool import on_ranks
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import shardwright as sw
from shardwright.comm.mesh_context import MeshContext
from shardwright.layout.placements import (
    PARTIAL,
    REPLICATE,
    REPLICATE_PARTIAL_GRAD,
    FactorShard,
    canonical,
    from_dims,
    local_shape,
    of_gradient,
)
from shardwright.runtime.redistribute import plan_redistribution, redistribute

SHAPE = (5, 12, 2)
PLACEMENTS = [
    REPLICATE,
    REPLICATE_PARTIAL_GRAD,
    PARTIAL,
    *map(FactorShard, range(3)),
    FactorShard(1, outer=3),
    FactorShard(1, inner=4),
]


def shard(tensor, layout, mesh_ctx):
    """This rank's part, worked out from the definition of each placement."""
    keep = [torch.ones(size, dtype=torch.bool) for size in tensor.shape]
    for axis, placement in enumerate(layout):
        index, size = mesh_ctx.coordinate[axis], mesh_ctx.shape[axis]
        if placement is PARTIAL:
            tensor = tensor * (index + 1) / (size * (size + 1) / 2)
        elif isinstance(placement, FactorShard):
            length = placement.length(tensor.shape)
            own = torch.arange(length)
            for cutter in (*placement.within, axis):
                chunks = own.chunk(mesh_ctx.shape[cutter])
                own = (
                    chunks[mesh_ctx.coordinate[cutter]]
                    if mesh_ctx.coordinate[cutter] < len(chunks)
                    else own[:0]
                )
            factor = torch.arange(tensor.shape[placement.dim]) // placement.inner % length
            keep[placement.dim] &= torch.isin(factor, own)
    return tensor[keep[0]][:, keep[1]][:, :, keep[2]]


def summed(local, layout, mesh_ctx):
    local = local.detach().clone(memory_format=torch.contiguous_format)
    for axis, placement in enumerate(layout):
        if placement is PARTIAL:
            dist.all_reduce(local, group=mesh_ctx.groups[axis].process_group)
    return local


def check_moves(mesh, most):
    mesh_ctx = MeshContext(mesh)
    combinations = itertools.product(PLACEMENTS, repeat=mesh.ndim)
    layouts = list(filter(None, (canonical(one, SHAPE, mesh_ctx.shape) for one in combinations)))
    pairs = list(itertools.product(layouts, repeat=2))
    value, gradient = torch.randn(2, *SHAPE, dtype=torch.float64)

    def settled(layout):
        return tuple(REPLICATE if p is PARTIAL else p for p in layout)

    for source, target in random.Random(0).sample(pairs, min(most, len(pairs))):
        x = shard(value, source, mesh_ctx).requires_grad_()
        y = redistribute(plan_redistribution(source, target, SHAPE, mesh_ctx), x)
        assert y.shape == local_shape(SHAPE, target, mesh_ctx.shape, mesh_ctx.coordinate)
        torch.testing.assert_close(
            summed(y, target, mesh_ctx), shard(value, settled(target), mesh_ctx)
        )
        # Forward is the identity on the full tensor, so its adjoint must be too.
        y.backward(shard(gradient, of_gradient(target), mesh_ctx))
        back = of_gradient(source)
        torch.testing.assert_close(
            summed(x.grad, back, mesh_ctx), shard(gradient, settled(back), mesh_ctx)
        )


@pytest.mark.parametrize("shape", [(2,), (3,), (2, 2), (2, 1, 2), (2, 2, 2)], ids=str)
def test_moves(shape):
    axes = dict(zip("abc", shape, strict=False))
    on_ranks(torch.Size(shape).numel(), lambda: check_moves(sw.init_mesh(**axes), 250))


def test_moves_in_a_group_without_rank_zero():
    def run():
        mesh = DeviceMesh("cpu", [1, 2, 3])
        if dist.get_rank():
            check_moves(mesh, 64)

    on_ranks(4, run)


def test_large_sums_are_the_same_bits_on_every_rank():
    def run():
        group = MeshContext(sw.init_mesh(a=3)).groups[0]
        parts = torch.randn(3, 100_001)
        total = group.all_reduce(parts[group.index])()
        torch.testing.assert_close(total, parts.sum(0))
        return total

    first, *others = on_ranks(3, run)
    assert all(torch.equal(first, other) for other in others)


def test_dtensor_layouts_hold_what_dtensor_holds():
    def run():
        mesh_ctx, value = MeshContext(sw.init_mesh(a=2, b=2)), torch.randn(SHAPE)
        for dims in itertools.product([REPLICATE, 0, 1, 2], repeat=2):
            placements = [Replicate() if dim is REPLICATE else Shard(dim) for dim in dims]
            theirs = distribute_tensor(
                value, mesh_ctx.mesh, placements, src_data_rank=None
            ).to_local()
            ours = shard(value, from_dims(dims, SHAPE, mesh_ctx.shape), mesh_ctx)
            assert torch.equal(ours.flatten(), theirs.flatten())

    on_ranks(4, run)

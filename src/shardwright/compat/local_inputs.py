"""Forwards that take and return each rank's own part, not the whole batch."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from shardwright.capture.arguments import Arguments
from shardwright.comm.host_copies import to_device
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.layout.dtensor import torch_placements
from shardwright.layout.placements import DTensorDims, from_dims, local_shape
from shardwright.layout.sizes import chunk
from shardwright.runtime.tensor.sharded import from_local
from shardwright.utils.trees import flatten


def part_shape(shape: tuple[int, ...], dims: DTensorDims, mesh_ctx: MeshContext) -> tuple[int, ...]:
    layout = from_dims(dims, shape, mesh_ctx.shape)
    return local_shape(shape, layout, mesh_ctx.shape, mesh_ctx.coordinate)


def parts_of_known_shapes(
    shapes: Sequence[tuple[int, ...]],
    placements: Sequence[DTensorDims],
    mesh_ctx: MeshContext,
    arguments: Arguments,
) -> Arguments:
    tensors, spec = flatten(arguments)
    if len(tensors) != len(shapes):
        raise ShardingError(f"The model was planned for {len(shapes)} tensors, not {len(tensors)}.")
    for index, (x, shape, dims) in enumerate(zip(tensors, shapes, placements, strict=True)):
        expected = part_shape(shape, dims, mesh_ctx)
        if tuple(x.shape) != expected:
            raise ShardingError(
                f"Input {index} has the shape {tuple(x.shape)}. Pass this rank's part: the global "
                f"shape {shape}, as {torch_placements(dims)}, has the local shape {expected}."
            )
    tensors = [x if x.is_meta else to_device(x, mesh_ctx.device) for x in tensors]
    return spec.unflatten(
        list(map(partial(from_local, mesh_ctx=mesh_ctx), tensors, shapes, placements))
    )


def rows_of_each_rank(mesh_ctx: MeshContext, arguments: Arguments) -> Arguments:
    tensors, spec = flatten(arguments)
    mesh_ctx.control.compare_briefly(
        lambda: ({"the inputs": [x.shape[1:] for x in tensors]}, []), 0
    )
    rows = mesh_ctx.control.compare_briefly(
        lambda: ({}, [len(x) if x.ndim else 0 for x in tensors]), len(tensors)
    )

    def join(x: Tensor, lengths: Sequence[int]) -> Tensor:
        if list(lengths) != [
            len(chunk(sum(lengths), len(lengths), i)) for i in range(len(lengths))
        ]:
            raise ShardingError(
                f"Ranks passed {list(lengths)} rows, which is not how torch.chunk cuts."
            )
        shape = (sum(lengths) * (len(mesh_ctx.members) // len(lengths)), *x.shape[1:])
        return from_local(to_device(x, mesh_ctx.device), shape, (0,), mesh_ctx) if x.ndim else x

    return spec.unflatten(list(map(join, tensors, zip(*rows, strict=True))))

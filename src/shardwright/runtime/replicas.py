"""Keeps replicas bit-equal on GPUs.

Many CUDA kernels, attention's backward among them, add in an order that changes from run to run.
Ranks that do the same work then round differently, and without a reduction their copies of a
weight would drift apart. So each replica supplies one chunk of the result, and takes the others'.
"""

from collections.abc import Iterable, Sequence
from math import prod

from shardwright.comm.mesh_context import MeshContext
from shardwright.layout.redistribute import Move
from shardwright.layout.sizes import chunk
from shardwright.runtime.comm_steps import CommStep


def synchronizing_steps(
    shape: Sequence[int], axes: Iterable[int], mesh_ctx: MeshContext
) -> tuple[CommStep, ...]:
    """Makes a local tensor of this shape the same on all ranks along `axes`."""
    comm_steps, elements = [], prod(shape)
    for axis in axes if mesh_ctx.device.type == "cuda" else ():
        if mesh_ctx.shape[axis] == 1:
            continue
        group = mesh_ctx.groups[axis]
        own = chunk(elements, group.size, group.index)
        comm_steps.append(CommStep(Move.SLICE, group, [elements], None, 0, [len(own)]))
        comm_steps.append(CommStep(Move.ALL_GATHER, group, [elements], 0, None, shape))
    return tuple(comm_steps)

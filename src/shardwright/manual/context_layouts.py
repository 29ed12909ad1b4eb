"""Which tokens the ranks of a context mesh hold."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from shardwright.comm.mesh_context import MeshContext
from shardwright.runtime.attention.token_layout import Ranges, TokenLayout


def _token_layout(mesh_ctx: MeshContext, ranges: Sequence[Ranges]) -> TokenLayout:
    group, coordinates = mesh_ctx.along(range(len(mesh_ctx.shape)))
    return TokenLayout(group, tuple(coordinates), tuple(ranges))


def contiguous(mesh_ctx: MeshContext, lengths: Sequence[int]) -> TokenLayout:
    """`lengths` is by rising global rank, as `ControlGroup.compare` gives it."""
    group, coordinates = mesh_ctx.along(range(len(mesh_ctx.shape)))
    by_rank = dict(zip(mesh_ctx.members, lengths, strict=True))
    in_mesh_order = [by_rank[group.members[i]] for i in coordinates]
    return _token_layout(
        mesh_ctx, [(range(*ends),) for ends in pairwise([0, *accumulate(in_mesh_order)])]
    )


def balanced(mesh_ctx: MeshContext, tokens: int) -> TokenLayout:
    """Of `2n` chunks, rank `i` holds the `i`-th from the start and the `i`-th from the end."""
    size = len(mesh_ctx.members)
    chunks = [
        range(*ends) for ends in pairwise(tokens * i // (2 * size) for i in range(2 * size + 1))
    ]
    return _token_layout(mesh_ctx, [(chunks[i], chunks[-1 - i]) for i in range(size)])

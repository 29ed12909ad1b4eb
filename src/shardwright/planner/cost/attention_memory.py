"""What attention holds besides its operands and result, which depends on torch's kernel for it."""

from math import prod
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend

from shardwright.ir import ops
from shardwright.ir.graph import Graph, Node
from shardwright.layout.placements import FactorShard, largest_piece, shares
from shardwright.layout.sizes import Shape, typical
from shardwright.planner.cost.op_costs import CostModel
from shardwright.planner.spmd_program import Compute
from shardwright.rules.attention import RING
from shardwright.runtime.attention.attend import DENSE_SCORES
from shardwright.runtime.attention.backends import PLAIN

_HALF = (torch.float16, torch.bfloat16)
_WIDEST_HEAD = 256  # for flash and cuDNN
_TILES_HELD = 4  # by the blockwise kernel's backward


class Scratch(NamedTuple):
    saved: float = 0.0  # bytes, until backward
    working: float = 0.0  # beside those, during its own forward or backward


def expected_backend(node: Node, device: str, masked: bool) -> SDPBackend:
    """From the kernels' limits, since a plan may be for GPUs that are not at hand."""
    attention = node.attention
    query, _, value, *mask_inputs = node.operands
    widths = [typical(x.shape[3]) for x in (query, value)]
    learned = any(x.requires_grad for x in mask_inputs)
    enabled = attention.backends or (SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
    if device == "cpu":
        fused = widths[0] == widths[1] and not (attention.dropout or learned)
        flash = SDPBackend.FLASH_ATTENTION
        return flash if fused and flash in enabled else SDPBackend.MATH
    aligned = all(width * query.dtype.itemsize % 16 == 0 for width in widths)
    narrow_half = query.dtype in _HALF and max(widths) <= _WIDEST_HEAD
    fits = {
        SDPBackend.FLASH_ATTENTION: narrow_half and widths[0] == widths[1] and not masked,
        SDPBackend.CUDNN_ATTENTION: narrow_half and aligned and not learned,
        SDPBackend.EFFICIENT_ATTENTION: query.dtype in (*_HALF, torch.float32) and aligned,
        SDPBackend.MATH: True,
    }
    return next((backend for backend in enabled if fits.get(backend)), SDPBackend.MATH)


def held_scores(graph: Graph, device: str) -> set[Shape]:
    """The shapes of the scores that the math kernel holds, which outgrow all else."""
    return {
        (*node.operands[0].shape[:3], node.operands[1].shape[2])
        for node in graph.nodes
        if isinstance(node.op, ops.Attention)
        and expected_backend(node, device, node.attention.mask_is_dense) == SDPBackend.MATH
    }


def attention_scratch(step: Compute, costs: CostModel) -> Scratch:
    node, mesh = step.node, costs.mesh
    attention = node.attention
    query, key, value = step.operands[:3]
    shape = query.value.shape
    by_axis = zip(query.layout, shares(query.layout, shape, mesh), strict=True)
    share = prod(part for p, part in by_axis if isinstance(p, FactorShard) and p.dim == 2)
    queries, keys = typical(shape[2]) * share, typical(key.value.shape[2])
    rows = largest_piece(query.layout, shape, mesh) / max(typical(shape[3]), 1)
    # A mask too large to build leads to one call only if it turns out to be plain.
    builds_mask = attention.mask_is_dense or queries * keys <= DENSE_SCORES
    masked = attention.mask is not None and builds_mask
    backend = expected_backend(node, costs.cluster.device, masked)
    itemsize = query.value.dtype.itemsize
    if not rows:
        return Scratch()
    if RING in step.strategy.choices or (share < 1 and attention.is_ordered and not masked):
        learned = any(x.requires_grad for x in node.operands[3:])
        if backend != SDPBackend.MATH and not (attention.dropout or learned):
            return Scratch()
        side = PLAIN.side or keys
        tile = rows / queries * min(queries, side) * min(keys * share, side)
        return Scratch(0, _TILES_HELD * tile * max(itemsize, 4))
    if backend not in (SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION):
        return Scratch()
    # Both keep copies with repeated KV heads, and the math kernel's have at least 32 bits.
    size = max(itemsize, 4) if backend == SDPBackend.MATH else itemsize
    repeated = rows / queries * keys * (typical(shape[3]) + typical(value.value.shape[3])) * size
    given = sum(costs.local_bytes(slot.value, slot.layout) for slot in (key, value))
    copies = max(repeated - given, 0) + rows * typical(shape[3]) * (size - itemsize)
    if backend != SDPBackend.MATH:
        return Scratch(copies, copies)
    scores = rows * keys * size
    if attention.dropout:  # the draws, and the weights that they leave, are kept too
        return Scratch(copies + 3 * scores, scores)
    return Scratch(copies + scores, 2 * scores)

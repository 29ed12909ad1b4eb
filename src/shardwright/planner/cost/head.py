"""What the head with its loss costs, in the way that `runtime.kernels.head` runs it."""

from typing import NamedTuple

from shardwright.ir.graph import Node
from shardwright.ir.head import HeadLoss
from shardwright.layout.placements import largest_piece
from shardwright.planner.cost.links import op_seconds
from shardwright.planner.request import Request
from shardwright.rules.strategies import Strategy
from shardwright.runtime.kernels.head import Way, rows_per_chunk, way_for

_SMALL_OPS = 16  # for each chunk


class HeadCost(NamedTuple):
    """Seconds, and then bytes beyond the operands."""

    forward: float
    backward: float
    saved: float
    working: float  # beyond what is saved and the operands' gradients


def price_head(node: Node, strategy: Strategy, request: Request) -> HeadCost:
    op, (x, weight), cluster = node.op, node.operands[:2], request.cluster
    assert isinstance(op, HeadLoss)
    size, features = x.dtype.itemsize, weight.shape[1]
    rows, classes = (
        round(largest_piece(layout, value.shape, request.mesh) / features)
        for value, layout in zip((x, weight), strategy.operands, strict=False)
    )
    chunk = rows_per_chunk(rows, *weight.shape)
    chunks, steps = -(-rows // chunk), len(op.scores.steps) if op.scores else 0
    moved = (chunk * classes + (chunk + classes) * features) * size
    product = chunks * op_seconds(cluster, 2 * chunk * classes * features, moved, size)
    products = (x.requires_grad + weight.requires_grad) * product

    def passes(bytes_per_logit: float) -> float:
        small = chunks * _SMALL_OPS * cluster.op_latency
        return small + rows * classes * bytes_per_logit / cluster.memory_bandwidth

    precise, scoring = max(size, 4), 2 * steps * size
    is_split, casts = classes < weight.shape[0], size < precise
    way = way_for(op, x.dtype, rows, *weight.shape)
    if way is Way.EARLY and node.results[0].requires_grad:
        held = size * features * (rows * x.requires_grad + classes * weight.requires_grad)
        in_place = (size + 3 * precise) * (is_split or not casts)
        forward = product + passes(2 * (size + precise) + in_place + 3 * scoring)
        scratch = chunk * classes * (size * (1 + 2 * steps) + precise * casts)
        scaling = op_seconds(cluster, 0, 2 * held, size)
        return HeadCost(forward + products, scaling, held, scratch - held)
    forward = product + passes((size + precise) * casts + 2 * precise + scoring)
    backward = products + passes((size + precise) * casts + 4 * precise + 2 * scoring)
    backward += forward * (chunks - 1) / max(chunks, 1)
    adding = (chunks > 1) * weight.requires_grad * size * classes * features
    saved = chunk * classes * (precise + steps * size)
    tracked = node.results[0].requires_grad
    return HeadCost(forward, backward * tracked, saved, 2 * chunk * classes * precise + adding)

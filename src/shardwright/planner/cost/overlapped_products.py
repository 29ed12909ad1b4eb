"""Finds the collectives on activations that can hide behind the `linear`s beside them.

The tensor that moves is cut into chunks of its features. While one chunk travels another is
multiplied, and in backward the weights' gradients are made while the rest travel.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeGuard

import torch

from shardwright.ir.graph import Node
from shardwright.layout.placements import FactorShard, MeshShape, of_data, of_gradient
from shardwright.layout.redistribute import Move, RouteStep, route
from shardwright.planner.cost.op_costs import CostModel
from shardwright.planner.cost.segments import checkpoint_around, repeated_steps
from shardwright.planner.spmd_program import Compute, Redistribute, Slot, Step

_CHUNKS = (1, 2, 4)
_WORTH_IT = 0.9  # of the time that the collectives take on their own
_OPS_OF_A_CHUNK = 4


class Overlap(NamedTuple):
    """A move and the products that all read its result, or else one that makes its operand."""

    move: Redistribute
    products: list[Compute]
    follows: bool  # the move comes after the product
    before: list[Step]  # those between the products, which make their weights

    @property
    def key(self) -> tuple[Node, bool]:
        return self.products[0].node.representative, self.follows


class OverlapPrice(NamedTuple):
    chunks: int
    waits: tuple[float, float]  # in forward and in backward


def _routes(move: Redistribute, mesh: MeshShape) -> list[tuple[RouteStep, ...]]:
    (source,), (target,) = move.operands, move.results
    back = route(of_gradient(target.layout), of_gradient(source.layout), source.value.shape, mesh)
    there = route(of_data(source.layout), of_data(target.layout), source.value.shape, mesh)
    return [there, back if source.value.requires_grad else ()]


def _may_hide(step: Step, mesh: MeshShape) -> TypeGuard[Redistribute]:
    if not isinstance(step, Redistribute) or step.of_parameters or not step.node.block:
        return False
    slots, shape = (*step.operands, *step.results), step.operands[0].value.shape
    splits = (p for slot in slots for p in slot.layout if isinstance(p, FactorShard))
    if len(shape) < 2 or type(shape[-1]) is not int or any(p.dim == len(shape) - 1 for p in splits):
        return False
    routes = _routes(step, mesh)
    is_simple = all(len(r) < 2 and all(one.move.communicates for one in r) for r in routes)
    return is_simple and any(routes) and not any(scope.is_selective for scope in step.scopes)


def _is_linear(step: Step, move: Redistribute) -> TypeGuard[Compute]:
    node = step.node
    return (
        isinstance(step, Compute)
        and node.op is torch.ops.aten.linear.default
        and step.scopes == move.scopes
        and [len(value.shape) for value in node.operands[1:]] in ([2], [2, 1])
        and all(value.shape[0] == node.results[0].shape[-1] for value in node.operands[1:])
        and node.results[0].dtype.is_floating_point
        and not (node.autocast or node.annotations or node.has_data_dependent_shape)
    )


def find_overlaps(
    steps: Sequence[Step], mesh: MeshShape, all_recomputed: bool
) -> Iterator[Overlap]:
    """Among the steps of one block."""
    moves = [step for step in steps if _may_hide(step, mesh)]
    if not moves:
        return
    users: dict[Slot, list[Step]] = defaultdict(list)
    for step in steps:
        for slot in step.operands:
            users[slot].append(step)
    makers = {slot: step for step in steps for slot in step.results}
    again, taken = repeated_steps(list(steps), all_recomputed), set[Step]()
    for move in moves:
        (source,), (target,) = move.operands, move.results
        maker = makers.get(source)
        products = [s for s in users[target] if _is_linear(s, move) and s.operands[0] is target]
        if maker and _is_linear(maker, move) and users[source] == [move] and maker not in taken:
            # Recomputation stops short of a checkpoint's last product, unless it is one with this.
            if maker in again or not (all_recomputed or checkpoint_around(maker)):
                taken.add(maker)
                yield Overlap(move, [maker], True, [])
        elif products and len(products) == len(users[target]) == len(set(products)):
            between = steps[steps.index(products[0]) : steps.index(products[-1])]
            if (before := _making_weights(products, between)) is not None:
                taken.update(products)
                yield Overlap(move, products, False, before)


def _making_weights(products: list[Compute], between: Sequence[Step]) -> list[Step] | None:
    """None unless those steps can run ahead of all the products."""
    needed = {slot for step in products for slot in step.operands[1:]}
    found: list[Step] = []
    for step in reversed(between):
        if not needed.isdisjoint(step.results):
            is_aten = getattr(step.node.op, "namespace", None) == "aten"
            if step in products or not is_aten or step.scopes != products[0].scopes:
                return None
            found.insert(0, step)
            needed.update(step.operands)
    return found


def price_overlap(one: Overlap, costs: CostModel) -> OverlapPrice | None:
    """In the best number of chunks. None if that gains too little."""
    cluster, value = costs.cluster, one.move.operands[0].value
    seconds = [costs.compute(s.node, s.rule, s.strategy)[0] for s in one.products]
    trained = sum(
        t for t, s in zip(seconds, one.products, strict=True) if s.node.operands[1].requires_grad
    )

    def wait(steps: Sequence[RouteStep], backward: bool, chunks: int, hides: bool) -> float:
        if not steps:
            return 0.0
        move, axis, size = steps[0].move, steps[0].axis, steps[0].elements * value.dtype.itemsize
        each = costs.step_seconds(move, axis, size / chunks)
        if not hides:
            return each
        # One chunk travels with no product beside it, unless the weights' gradients follow it.
        beside = min(sum(seconds), chunks * each) * (chunks - 1) / chunks
        if backward:
            beside += trained * (1 if move is not Move.ALL_GATHER else (chunks - 1) / chunks)
        most = each * (chunks - (not backward or move is Move.ALL_GATHER))
        joining = (
            2 * size / cluster.memory_bandwidth + chunks * _OPS_OF_A_CHUNK * cluster.op_latency
        )
        return chunks * each - cluster.overlap * min(beside, most) + joining * (chunks > 1)

    there, back = _routes(one.move, costs.mesh)
    prices = [
        OverlapPrice(n, (wait(there, False, n, True), wait(back, True, n, True)))
        for n in _CHUNKS
        if not value.shape[-1] % n
    ]
    best = min(prices, key=lambda price: sum(price.waits))
    alone = wait(there, False, 1, False) + wait(back, True, 1, False)
    return best if sum(best.waits) < _WORTH_IT * alone else None

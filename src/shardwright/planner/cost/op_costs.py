"""What a strategy, and a change of layout, cost in one training step."""

from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from functools import cache
from math import prod

import numpy as np
from numpy.typing import NDArray

from shardwright.ir import ops
from shardwright.ir.experts import Experts
from shardwright.ir.graph import Node, Value
from shardwright.ir.head import HeadLoss
from shardwright.layout.placements import (
    REPLICATE,
    FactorShard,
    Layout,
    largest_piece,
    of_data,
    of_gradient,
    shares,
)
from shardwright.layout.redistribute import Move, move_tables
from shardwright.layout.sizes import typical
from shardwright.planner.cost.experts import MixtureCost, price_mixture
from shardwright.planner.cost.head import HeadCost, price_head
from shardwright.planner.cost.links import Amount, Message, links, op_seconds
from shardwright.planner.request import Request
from shardwright.rules.attention import RING
from shardwright.rules.rule import Rule
from shardwright.rules.strategies import Strategy

# Backward's time, as a multiple of forward's.
_PASSES_IF_SAVING, _PASSES_IF_NOT, _ATTENTION_BACKWARD = 1.7, 0.7, 2.5


class CostModel:
    """Prices ops and redistributions for one request's cluster and mesh."""

    def __init__(self, request: Request) -> None:
        self.request, self.mesh, self.cluster = request, request.mesh, request.cluster
        self.links = links(request.cluster, request.placed or request.mesh)
        self._tables: dict[Hashable, NDArray[np.float64]] = {}
        self.compute = cache(self._compute)
        self._mixtures: dict[tuple[Node, Strategy], MixtureCost] = {}

    def mixture(self, node: Node, strategy: Strategy) -> MixtureCost | None:
        """None for any other op."""
        if not isinstance(node.op, Experts):
            return None
        if (key := (node.representative, strategy)) not in self._mixtures:
            self._mixtures[key] = price_mixture(node, strategy, self.request, self.links)
        return self._mixtures[key]

    def priced_apart(self, node: Node, strategy: Strategy) -> HeadCost | MixtureCost | None:
        """For the ops that run many kernels."""
        if isinstance(node.op, HeadLoss):
            return price_head(node, strategy, self.request)
        return self.mixture(node, strategy)

    def local_bytes(self, value: Value, layout: Layout) -> float:
        return largest_piece(layout, value.shape, self.mesh) * value.dtype.itemsize

    def gradient_size(self, value: Value) -> int:
        """The bytes per element in which the value's gradient travels; 0 if it has none."""
        reduce_dtype = self.request.reduce_dtype if value.node.is_parameter else None
        return (reduce_dtype or value.dtype).itemsize * value.requires_grad

    def step_seconds(
        self, move: Move, axis: int, size: Amount, latency_share: float = 1.0
    ) -> Amount:
        copying = size / self.cluster.memory_bandwidth
        if not move.communicates:
            return copying + self.cluster.op_latency
        return copying + self.links[axis].seconds(move, size, latency_share)

    def redistributions(
        self, value: Value, sources: Sequence[Layout], targets: Sequence[Layout], share: float = 1.0
    ) -> NDArray[np.float64]:
        """Seconds from each source to each target and back. Buckets `share` their latency."""
        sizes = value.dtype.itemsize, self.gradient_size(value)
        key = value.shape, sizes, value.node.is_parameter, tuple(sources), tuple(targets), share
        if key not in self._tables:
            table = self._one_direction(
                value, map(of_data, sources), map(of_data, targets), sizes[0], share
            )
            if value.requires_grad:
                back = map(of_gradient, targets), map(of_gradient, sources)
                table = table + self._one_direction(value, *back, sizes[1], share).T
            if self.synchronizes(value):
                table = table + self._synchronizing(value, sources, targets, share)
            self._tables[key] = table
        return self._tables[key]

    def synchronizes(self, value: Value) -> bool:
        """Whether a gradient of it that no axis reduces is all-gathered: see `runtime.replicas`."""
        return self.cluster.device == "cuda" and value.node.is_parameter and value.requires_grad

    def _synchronizing(
        self, value: Value, stored: Sequence[Layout], used: Sequence[Layout], share: float
    ) -> NDArray[np.float64]:
        """As `unreduced_axes`, for all pairs at once."""
        elements = np.array([largest_piece(one, value.shape, self.mesh) for one in stored])
        table = np.zeros((len(stored), len(used)))
        for axis in (axis for axis, ranks in enumerate(self.mesh) if ranks > 1):
            size = elements * self.gradient_size(value)
            seconds = self.step_seconds(Move.ALL_GATHER, axis, size, share)
            table += np.outer(
                seconds * [one[axis] is REPLICATE for one in stored],
                [of_gradient(one)[axis] is REPLICATE for one in used],
            )
        return table

    def _one_direction(
        self,
        value: Value,
        sources: Iterable[Layout],
        targets: Iterable[Layout],
        size: int,
        share: float,
    ) -> NDArray[np.float64]:
        sources, targets = list(sources), list(targets)
        table = np.zeros((len(sources), len(targets)))
        for move, axis, taken, elements in move_tables(sources, targets, value.shape, self.mesh):
            table += taken * self.step_seconds(move, axis, elements * size, share)
        return table

    def node(self, node: Node, rule: Rule | None, strategy: Strategy) -> float:
        messages = self.messages(node, rule, strategy)
        return sum(self.compute(node, rule, strategy)) + sum(one.seconds for one in messages)

    def _compute(self, node: Node, rule: Rule | None, strategy: Strategy) -> tuple[float, float]:
        """Seconds in forward and in backward, which for a parameter is the optimizer's step."""
        if node.is_parameter:
            value = node.results[0]
            size = (
                largest_piece(strategy.results[0], value.shape, self.mesh)
                * node.source.stored_itemsize
            )
            passes = 3 + 2 * self.request.optimizer_states  # reads and writes, in one fused kernel
            rate = self.cluster.memory_bandwidth * self.cluster.optimizer_efficiency
            return 0.0, passes * size * value.requires_grad / rate
        if not callable(node.op) or not node.results or node.op is ops.reshard_point:
            return 0.0, 0.0
        if priced := self.priced_apart(node, strategy):
            return priced.forward, priced.backward
        tracked, latency = node.results[0].requires_grad, self.cluster.op_latency
        if node.view:
            return latency / 2, latency * tracked
        values, layouts = (*node.operands, *node.results), (*strategy.operands, *strategy.results)
        sizes = list(map(self.local_bytes, values, layouts))
        # Backward makes a gradient for each operand, or only hands one on if nothing was saved.
        flops, backward = (
            float(node.flops),
            _PASSES_IF_SAVING if any(node.saved) else _PASSES_IF_NOT,
        )
        if flops:
            backward = 2
            flops *= self._share(rule, strategy, values, layouts) if rule else 1
        if rule and rule.flops == 0:  # a lookup reads only its rows, but fills a whole gradient
            filling = op_seconds(self.cluster, 0, 2 * sum(sizes), 4)
            return op_seconds(self.cluster, 0, 2 * sizes[-1], 4), filling * tracked
        if rule and rule.flops is not None:
            flops = typical(rule.flops) * self._share(rule, strategy, values, layouts)
            backward = min(sum(v.requires_grad and len(v.shape) > 1 for v in node.operands), 2)
        if isinstance(node.op, ops.Attention):
            flops, backward = flops / self.cluster.attention_efficiency, _ATTENTION_BACKWARD
        forward = op_seconds(self.cluster, flops, sum(sizes), values[0].dtype.itemsize)
        return forward, tracked * (latency + backward * (forward - latency))

    def kept_bytes(self, node: Node, strategy: Strategy) -> float:
        """Roughly what the node adds to memory until backward; views and sharing are ignored."""
        if not node.results or not node.results[0].requires_grad:
            return 0.0
        if priced := self.priced_apart(node, strategy):
            return priced.saved
        operands, results, _ = node.saved
        kept = [(node.operands[i], strategy.operands[i]) for i in operands]
        kept += [(node.results[i], strategy.results[i]) for i in results]
        return sum(self.local_bytes(*pair) for pair in kept if not pair[0].node.is_parameter)

    def _share(
        self,
        rule: Rule,
        strategy: Strategy,
        values: Sequence[Value],
        layouts: Sequence[Layout],
        only: Collection[str] | None = None,
    ) -> float:
        """The fullest rank's part of the op's factors, or of `only` these."""
        share = 1.0
        for axis, choice in enumerate(strategy.choices):
            if isinstance(choice, tuple) and (only is None or choice[0].factor in only):
                i = next(i for i, places in enumerate(rule.tensors) if choice[0].factor in places)
                share *= shares(layouts[i], values[i].shape, self.mesh)[axis]
        return share

    def messages(self, node: Node, rule: Rule | None, strategy: Strategy) -> Iterator[Message]:
        if rule is None or rule.kernel is None:
            return
        if isinstance(node.op, ops.Attention):
            yield from self._attention_messages(node, rule, strategy)
        if mixture := self.mixture(node, strategy):
            yield from mixture.messages
        yield from self._halo_messages(node, rule, strategy)
        if rule.statistics is None:
            return
        per, count, in_backward = rule.statistics
        values, layouts = (*node.operands, *node.results), (*strategy.operands, *strategy.results)
        size = 4.0 * count * prod(typical(rule.sizes.get(factor, 1)) for factor in per)
        size *= self._share(rule, strategy, values, layouts, per)
        for axis, choice in enumerate(strategy.choices):
            if isinstance(choice, tuple) and choice[0].factor in rule.joined:
                size *= self.mesh[axis]
                moves = [Move.ALL_GATHER, Move.REDUCE_SCATTER]
                for move in moves[: 1 + (in_backward and node.operands[0].requires_grad)]:
                    sent, seconds = (
                        self.links[axis].bytes_sent(move, size),
                        self.step_seconds(move, axis, size),
                    )
                    yield Message(move.value, axis, move is moves[1], sent, seconds)

    def _halo_messages(self, node: Node, rule: Rule, strategy: Strategy) -> Iterator[Message]:
        x, layout = node.operands[0], strategy.operands[0]
        for axis, choice in enumerate(strategy.choices):
            if isinstance(choice, tuple) and (halo := rule.halos.get(choice[0].factor)):
                whole, ranks = self.local_bytes(x, layout), self.mesh[axis]
                length = typical(x.shape[rule.tensors[0][choice[0].factor].dim]) / ranks
                size = whole / length * (halo + 1) * ranks
                joining = op_seconds(self.cluster, 0, 2 * whole, 4) + 8 * self.cluster.op_latency
                for move in (Move.ALL_GATHER, Move.REDUCE_SCATTER)[: 1 + x.requires_grad]:
                    sent = self.links[axis].bytes_sent(move, size)
                    seconds = self.step_seconds(move, axis, size) + joining
                    yield Message("halo", axis, move is Move.REDUCE_SCATTER, sent, seconds)

    def _attention_messages(self, node: Node, rule: Rule, strategy: Strategy) -> Iterator[Message]:
        query, key, value = map(self.local_bytes, node.operands[:3], strategy.operands[:3])
        out = self.local_bytes(node.results[0], strategy.results[0])
        directions = (False, True) if node.results[0].requires_grad else (False,)
        ring = [axis for axis, choice in enumerate(strategy.choices) if choice == RING]
        token_axes = [
            a
            for a, p in enumerate(strategy.operands[0])
            if isinstance(p, FactorShard) and p.dim == 2
        ]
        if token_axes and node.attention.is_ordered:
            # Mirrored ranks swap half of their tokens, to even out the work.
            for axes, size in (token_axes, query), (token_axes, out), (ring, key + value):
                for backward in directions if axes else ():
                    link = self.links[axes[0]]
                    seconds = link.latency + size / 2 / link.direct_bandwidth
                    yield Message("swap", axes[0], backward, size / 2, seconds)
        if not ring:
            return
        ranks = prod(self.mesh[axis] for axis in ring)
        link = self.links[ring[0]]
        turns = [self.cluster.overlap * t / ranks for t in self.compute(node, rule, strategy)]
        for backward in directions:
            # Backward passes float32 gradients along too, and one more send returns them.
            gradients = backward * (key + value) * max(4 / node.operands[1].dtype.itemsize, 1)
            hop = (key + value + gradients) / link.direct_bandwidth
            exposed = (ranks - 1) * (link.latency + max(hop - turns[backward], 0.0))
            merging = ranks * (1 + backward) * op_seconds(self.cluster, 0, 6 * out, 4)
            sent = (ranks - 1) * (key + value) + ranks * gradients
            yield Message(
                "ring",
                ring[0],
                backward,
                sent,
                exposed + merging + gradients / link.direct_bandwidth,
            )

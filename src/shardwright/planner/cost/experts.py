"""What a mixture of experts costs, which depends on where its tokens go."""

from collections.abc import Sequence
from math import log2, prod
from typing import NamedTuple

from shardwright.ir.experts import FIRST_STACK, RowCosts, project
from shardwright.ir.graph import Node
from shardwright.layout.placements import largest_piece, shares
from shardwright.layout.redistribute import Move
from shardwright.layout.sizes import typical
from shardwright.planner.cost.links import Link, Message, op_seconds
from shardwright.planner.request import Request
from shardwright.rules.experts import BY_EXPERT, BY_FEATURE
from shardwright.rules.strategies import Strategy
from shardwright.runtime.experts.routes import LEAST_CAPACITY

DISPATCH = "dispatch"
_CHUNKS = (1, 2, 4)
_SKEW = 0.05  # assumed: what the busiest rank gets over its share, for each doubling of the ranks
_OPS_TO_SORT, _OPS_OF_A_HOP = 12, 25
_OPS_OF_A_WAIT = 25  # to count tokens, and to refill the device's queue afterwards
_INDEX_BYTES = 40  # for each row, to sort it and to weigh it


class MixtureCost(NamedTuple):
    """On the busiest rank."""

    forward: float
    backward: float
    messages: list[Message]
    saved: float  # bytes, until backward
    working: float  # beside those
    chunks: int
    skew: float  # the rows that the times assume, over an even share; 0 if tokens stay

    @property
    def seconds(self) -> float:
        return self.forward + self.backward + sum(one.seconds for one in self.messages)


def expert_axes(strategy: Strategy) -> list[int]:
    choices = enumerate(strategy.choices)
    return [axis for axis, choice in choices if isinstance(choice, tuple) and BY_EXPERT in choice]


def dispatch_axes(strategy: Strategy) -> list[int]:
    return [axis for axis in expert_axes(strategy) if strategy.choices[axis] != (BY_EXPERT,)]


def price_mixture(
    node: Node, strategy: Strategy, request: Request, links: Sequence[Link]
) -> MixtureCost:
    """With the number of chunks that is quickest."""
    mixture = _Mixture(node, strategy, request, links)
    # Ranks with local batches plan separately, and must all choose the same number.
    may_overlap = mixture.arrivals and request.cluster.overlap and not request.has_local_batches
    return min(map(mixture.cost, _CHUNKS if may_overlap else [1]), key=lambda one: one.seconds)


def _reach(experts: int, top_k: int, share: float) -> float:
    """The chance that a token, choosing at random, wants any of this share of the experts."""
    others = experts * (1 - share)
    return 1 - prod(max(others - n, 0) / (experts - n) for n in range(min(top_k, experts)))


class _Mixture:
    def __init__(
        self, node: Node, strategy: Strategy, request: Request, links: Sequence[Link]
    ) -> None:
        self._node, self._request, self._links = node, request, links
        op, mesh = node.experts, request.mesh
        parts = [
            shares(layout, value.shape, mesh)
            for value, layout in zip(node.operands, strategy.operands, strict=True)
        ]
        self._top_k, self._experts = node.operands[1].shape[1], node.operands[FIRST_STACK].shape[0]
        self._tokens = tokens = typical(node.operands[0].shape[0]) * prod(parts[0])
        by_expert, hops = expert_axes(strategy), dispatch_axes(strategy)
        share = prod(parts[FIRST_STACK][axis] for axis in by_expert if axis not in hops)
        self.arrivals: dict[int, float] = {}  # the tokens at a rank after the hop along each axis
        for axis in hops:
            tokens *= mesh[axis] if axis in request.local_axes else 1 / parts[0][axis]
            share *= parts[FIRST_STACK][axis]
            self.arrivals[axis] = tokens * _reach(self._experts, self._top_k, share)
        pairs, ranks = tokens * self._top_k, min(prod(mesh[a] for a in by_expert), self._experts)
        self._skew = min(1 + _SKEW * log2(ranks), request.imbalance, 1 / share)
        self._rows, self._is_split = pairs * share * self._skew, bool(by_expert)
        self._capacity = min(max(pairs * share * request.imbalance, LEAST_CAPACITY), pairs)
        self._peers_tokens, self._own_experts = tokens, self._experts * share
        by_feature = [a for a, choice in enumerate(strategy.choices) if choice == (BY_FEATURE,)]
        split = next((i for i, one in enumerate(op.inner, FIRST_STACK) if one), 0)
        inner = prod(parts[split][axis] for axis in by_feature)
        pairs_of_costs = zip(op.inner_costs, op.other_costs, strict=True)
        widest = max(op.inner_costs.widest * inner, op.other_costs.widest)
        self._per_row = RowCosts(*(a * inner + b for a, b in pairs_of_costs))._replace(
            widest=widest
        )
        held = list(zip(node.operands, strategy.operands, strict=True))[FIRST_STACK:]
        sizes = {v: largest_piece(at, v.shape, mesh) * v.dtype.itemsize for v, at in held}
        self._weights = sum(sizes.values())
        self._gradients = sum(size for value, size in sizes.items() if value.requires_grad)
        # Of one token, on its way out and back.
        self._widths = [v.shape[1] * v.dtype.itemsize for v in (node.operands[0], node.results[0])]

    def cost(self, chunks: int) -> MixtureCost:
        forward, backward, late = self._compute(chunks)
        tracked = self._node.results[0].requires_grad
        messages = self._messages(False, chunks, forward, 0)
        messages += self._messages(True, chunks, backward - late, late) if tracked else []
        saved = self._capacity * (self._per_row.saved + _INDEX_BYTES)
        in_flight = min(self._capacity, self._peers_tokens) * len(self.arrivals) * sum(self._widths)
        # A second chunk or round makes the weights' gradients again, beside the first's.
        working = self._capacity * 2 * self._per_row.widest + in_flight
        working += self._gradients * (self._is_split and (chunks > 1 or self._may_overflow()))
        if not tracked:
            return MixtureCost(
                forward, 0, messages, 0, working + saved, chunks, self._stated_skew()
            )
        return MixtureCost(forward, backward, messages, saved, working, chunks, self._stated_skew())

    def _may_overflow(self) -> bool:
        return self._capacity < self._peers_tokens * self._top_k

    def _stated_skew(self) -> float:
        return self._skew * self._is_split

    def _compute(self, chunks: int) -> tuple[float, float, float]:
        """Forward, backward, and the part of that which makes the weights' gradients."""
        cluster, node = self._request.cluster, self._node
        op, itemsize = node.experts, node.operands[FIRST_STACK].dtype.itemsize
        ops = len(op.steps)
        if not op.is_grouped:
            ops *= round(self._own_experts)
        elif cluster.device == "cpu" or itemsize != 2:
            ops += round(self._own_experts) * sum(step.op is project for step in op.steps)
        sorting = _OPS_TO_SORT + _OPS_OF_A_HOP * len(self.arrivals)
        waits = self._is_split or ops > len(op.steps)
        flops = self._rows * self._per_row.flops
        # Few rows, as in generation, leave most experts unread.
        read = self._weights * min(chunks, self._rows / self._own_experts)
        products = op_seconds(cluster, flops, read, itemsize)
        copied = self._rows + 2 * self._skew * sum(self.arrivals.values())
        moved = self._rows * self._per_row.moved + copied * (sum(self._widths) + self._widths[0])
        moving = moved / cluster.memory_bandwidth
        launches = chunks * (ops + sorting) + _OPS_OF_A_WAIT * waits
        adding = 3 * (chunks - 1) * self._gradients / cluster.memory_bandwidth
        passes = 1 + bool(self._gradients)
        return (
            products + moving + launches * cluster.op_latency,
            passes * (products + chunks * ops * cluster.op_latency) + 1.5 * moving + adding,
            (products + adding) * bool(self._gradients) * op.is_grouped,
        )

    def _messages(
        self, in_backward: bool, chunks: int, compute: float, late: float
    ) -> list[Message]:
        found = []
        for number, (axis, tokens) in enumerate(self.arrivals.items()):
            link = self._links[axis]
            if not in_backward:
                size = 4.0 * chunks * (self._experts + link.ranks) * link.ranks
                sent, seconds = (f(Move.ALL_GATHER, size) for f in (link.bytes_sent, link.seconds))
                found.append(Message("counts", axis, False, sent, seconds))
            sizes = [tokens * (self._widths[0] + 8 * self._top_k), tokens * self._widths[1]]
            times = [
                link.seconds(Move.ALL_TO_ALL, size * self._skew, calls * chunks)
                for size, calls in zip(sizes, (2, 1), strict=True)
            ]
            # Only the first hop runs beside the experts, and not for the first and last chunk.
            hidden = (1 - 1 / chunks) * min(compute / max(sum(times), 1e-12), 1)
            behind = [min(times[0] * hidden + late, times[0]), times[1] * hidden]
            for i, name in enumerate((DISPATCH, "combine")):
                sent = link.bytes_sent(Move.ALL_TO_ALL, sizes[i])
                exposed = times[i] - (number == 0) * self._request.cluster.overlap * behind[i]
                found.append(Message(name, axis, in_backward, sent, exposed))
        return found

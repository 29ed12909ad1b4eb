"""One mixture on this rank: tokens go out to their experts, and the weighted sums come back.

It has two halves, so that other work can run while the tokens travel.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from shardwright import torch_private
from shardwright.runtime.experts.grouping import Grouping, distinct
from shardwright.runtime.experts.index_check import check_expert_indices
from shardwright.runtime.experts.local import run_experts
from shardwright.runtime.experts.products import has_grouped_kernel, with_late_gradient
from shardwright.runtime.experts.routes import Peers, Route, Routes
from shardwright.runtime.local_op import LocalOp

Later = Callable[[], Tensor]  # waits for a tensor that is on its way


class Schedule(NamedTuple):
    """What the plan has settled for a mixture."""

    chunks: int  # of tokens, one of which travels while the experts work on another
    imbalance: float  # times its even share of rows, for which each rank has memory
    hides: bool = False  # from the policy of a selective checkpoint


class Started(NamedTuple):
    """What the first half leaves for the second."""

    hides: bool
    finish: Callable[[], Tensor]


def start_mixture(
    local_op: LocalOp,
    schedule: Schedule,
    memo: list[Any] | None,
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    *held: Tensor,
) -> Started:
    """`memo` outlives a checkpoint, so that recomputation takes the same routes without a wait."""
    memo = [] if memo is None else memo
    with torch_private.hidden_from_policies() if schedule.hides else nullcontext():
        if "peers" not in local_op.memo:
            local_op.memo["peers"] = Peers(local_op)
        peers = local_op.memo["peers"]
        if not memo:
            if local_op.op.checks_index:
                check_expert_indices(index, peers.experts)
            waits = not (peers.has_all_experts and has_grouped_kernel(local_op.op, held))
            index = peers.held(index) if waits else index
            chunks = index.tensor_split(schedule.chunks)
            memo += index, peers.routes(chunks, schedule.imbalance) if waits else None
        finish = _Mixture(local_op, peers, held).start(hidden, memo[0], weights, memo[1])
        return Started(schedule.hides, finish)


def finish_mixture(local_op: LocalOp, started: Started) -> Tensor:
    with torch_private.hidden_from_policies() if started.hides else nullcontext():
        return started.finish().to(local_op.dtypes[0])


class _Mixture:
    def __init__(self, local_op: LocalOp, peers: Peers, held: Sequence[Tensor]) -> None:
        self._op, self._peers, self._held = local_op.op, peers, held
        self._compiler = local_op.compiler

    def start(self, hidden: Tensor, index: Tensor, weights: Tensor, routes: Routes | None) -> Later:
        if routes is None:
            return partial(
                run_experts, self._op, hidden, index, weights, self._held, None, self._compiler
            )
        if routes.in_rounds:
            return partial(self._in_rounds, routes.each, hidden, index, weights)
        count = len(routes.each)
        chunks = [_chunks(x, count) for x in (hidden, index, weights)]
        arriving = list(map(partial(self._dispatch, 0), routes.each, *chunks))
        if routes.each[
            0
        ].hops:  # the gradients of the tokens then travel behind those of the weights
            self._held = [with_late_gradient(x) if x.ndim == 3 else x for x in self._held]

        def finish() -> Tensor:
            returning = [arriving.pop(0)() for _ in range(count)]
            sums = [returning.pop(0)() for _ in range(count)]
            return torch.cat(sums) if count > 1 else sums[0]

        return finish

    def _dispatch(
        self, number: int, route: Route, hidden: Tensor, index: Tensor, weights: Tensor
    ) -> Callable[[], Later]:
        """Starts the hop with this number. What it returns does the rest, up to its way back."""
        peers = self._peers
        if number == len(route.hops):

            def here() -> Later:
                local = index if peers.has_all_experts else peers.local_index[index]
                out = run_experts(
                    self._op, hidden, local, weights, self._held, route.sizes, self._compiler
                )
                return lambda: out

            return here
        hop = route.hops[number]
        ranks = distinct(peers.next_ranks[number][index], hop.group.size)
        grouping = Grouping(ranks, hop.group.size, sum(hop.sent))
        # One message has both. Any index is exact in float32.
        exact = torch.promote_types(weights.dtype, torch.float32)
        choices = hop.send(grouping.spread(torch.cat([weights.to(exact), index.to(exact)], 1)))
        tokens, dtype = hop.send(grouping.spread(hidden)), weights.dtype

        def there() -> Later:
            weights, index = choices().tensor_split(2, 1)
            onward = self._dispatch(number + 1, route, tokens(), index.long(), weights.to(dtype))
            sums = hop.back().send(onward()())
            return lambda: grouping.collect(sums())

        return there

    def _in_rounds(
        self, routes: list[Route], hidden: Tensor, index: Tensor, weights: Tensor
    ) -> Tensor:
        """Each round takes some pairs of token and expert. Only the last keeps its activations,
        so no rank holds more rows at once than it has memory for."""
        none, in_order = self._peers.experts, index.flatten().argsort(stable=True)
        dealt = (in_order.argsort() % len(routes)).view_as(index)

        def one_round(number: int, hidden: Tensor, weights: Tensor) -> Tensor:
            route = routes[number]
            total = sum(route.hops[0].sent if route.hops else route.sizes)
            pairs = Grouping(index.masked_fill(dealt != number, none), none, total)
            rows = pairs.spread(hidden), pairs.keys[:, None], pairs.pick(weights)
            return pairs.collect(self._dispatch(0, route, *rows)()())

        again = partial(
            checkpoint, one_round, use_reentrant=False, preserve_rng_state=self._op.is_random
        )
        total = torch.zeros((), device=hidden.device)
        for number in range(len(routes)):
            keeps = number == len(routes) - 1 or not torch.is_grad_enabled()
            part = (one_round if keeps else again)(number, hidden, weights)
            total = total + part.to(torch.promote_types(part.dtype, torch.float32))
        return total


def _chunks(x: Tensor, count: int) -> Sequence[Tensor]:
    """As `tensor_split`, whose backward would pad each gradient with zeros and add them."""
    sizes = [(len(x) + count - 1 - number) // count for number in range(count)]
    return x.split(sizes) if count > 1 else [x]

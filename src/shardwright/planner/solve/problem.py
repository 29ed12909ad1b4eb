"""States the choice of strategies as tables for `elimination`, and reads the answer back.

Each matrix op, parameter and reshard point is a variable whose states are its strategies. A light
op that can work in any layout that its main operand may have takes that layout, and so shares the
variable. A repeated block appears once, with its costs multiplied.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.typing import NDArray

from shardwright.errors import ShardingError
from shardwright.ir import ops
from shardwright.ir.graph import Node
from shardwright.layout.placements import REPLICATE, Layout
from shardwright.planner.cost.op_costs import CostModel
from shardwright.planner.request import Request
from shardwright.planner.solve import elimination
from shardwright.planner.solve.bounds import cheapest_that
from shardwright.planner.solve.elimination import Solution
from shardwright.planner.space.candidates import Candidates
from shardwright.planner.space.choices import Choices
from shardwright.planner.space.local_axes import mark_partial_gradients
from shardwright.planner.space.propagation import Cuts
from shardwright.planner.space.search_graph import SearchGraph, Use
from shardwright.rules.strategies import Strategy, cut_of, matching

_TIE_BREAK = 1e-13  # seconds per place in the list of candidates, which puts simple ones first


Tables = dict[tuple[int, ...], NDArray[np.float64]]


def _add(tables: Tables, variables: tuple[int, ...], table: NDArray) -> None:
    tables[variables] = tables.get(variables, 0.0) + table


@dataclass
class _Options:
    variable: int
    strategies: list[Strategy]
    by_state: NDArray[np.intp]  # which strategy each state of the variable means


class Problem:
    """The cost tables of one graph on one mesh, to be solved under several weightings."""

    def __init__(self, search_graph: SearchGraph, cuts: Cuts, request: Request) -> None:
        self._search_graph, self._cuts, self._mesh = search_graph, cuts, request.mesh
        self._candidates, self.costs = Candidates(search_graph, cuts, request), CostModel(request)
        self._request = request
        self.sizes: list[int] = []
        self.tables: Tables = {}  # as last solved
        self._seconds: Tables = {}
        self._moving_weights: Tables = {}
        self._state: Tables = {}
        self._kept: Tables = {}
        self._options: dict[Node, _Options] = {}
        self._incoming: dict[Node, list[Use]] = defaultdict(list)
        uses = [use for use in search_graph.uses if use.producer not in search_graph.followers]
        for use in uses:
            self._incoming[use.consumer].append(use)
        for node, count in search_graph.count.items():
            if node not in search_graph.followers:
                self._add_node(node, count)
        bucket_sizes = Counter(use.consumer.block for use in uses if use.producer.is_parameter)
        for use in uses:
            bucketed = use.producer.is_parameter
            self._add_use(use, 1 / bucket_sizes[use.consumer.block] if bucketed else 1.0)

    def solve(
        self, weights: float = 1.0, memory_price: float = 0.0, activations: float = 1.0
    ) -> Choices:
        """`weights` scales the time of collectives on parameters. `memory_price` is in seconds a
        byte, for all that cannot be recomputed and for this share of the blocks' `activations`."""
        self.tables = dict(self._seconds)
        terms = (
            (self._moving_weights, weights),
            (self._state, memory_price),
            (self._kept, memory_price * activations),
        )
        for tables, factor in terms:
            for variables, table in tables.items() if factor else ():
                _add(self.tables, variables, factor * table)
        solution = elimination.minimize(self.sizes, self.tables)
        if self._request.parameter_share:
            solution = self._bound_parameters(solution, *self._request.parameter_share)
        states, is_optimal = solution
        chosen = {n: o.strategies[o.by_state[states[o.variable]]] for n, o in self._options.items()}
        known = self._candidates.placements
        placements = {node: known[node, s] for node, s in chosen.items() if (node, s) in known}
        return Choices(chosen, placements, is_optimal)

    def _bound_parameters(self, free: Solution, low: float, high: float) -> Solution:
        """Uneven shards and scalars cannot be split evenly, so `high` gives way to them."""
        stored: dict[tuple[int, ...], NDArray] = {}
        total = unavoidable = 0.0
        for node in (n for n in self._options if n.is_parameter):
            value, options, count = (
                node.results[0],
                self._options[node],
                self._search_graph.count[node],
            )
            sizes = np.array(
                [count * self.costs.local_bytes(value, s.results[0]) for s in options.strategies]
            )
            stored[options.variable,] = sizes
            whole = count * self.costs.local_bytes(value, (REPLICATE,) * len(self._mesh))
            total += whole
            unavoidable += (
                0 if value in self._search_graph.fixed else sizes.min() - whole / prod(self._mesh)
            )

        def solve(price: float) -> Solution:
            priced = {key: self.tables[key] + price * sizes for key, sizes in stored.items()}
            return elimination.minimize(self.sizes, self.tables | priced)

        def share(solution: Solution) -> float:
            return elimination.total(stored, solution.states) / max(total, 1)

        most = max(high, min(high, 1 / prod(self._mesh)) + unavoidable / max(total, 1)) * (1 + 1e-9)
        natural, found = elimination.total(self.tables, free.states) / max(total * most, 1), free
        if share(free) > most:
            found = cheapest_that(solve, lambda s: share(s) <= most, natural)
        elif share(free) < low:
            found = cheapest_that(solve, lambda s: share(s) >= low, -natural)
        if total and not low <= share(found) <= most:
            pinned = [
                value.node.source.name
                for value in self._search_graph.fixed
                if value.node.is_parameter
            ]
            others = (
                f"the parameter constraints on {', '.join(pinned[:4])}"
                if pinned
                else "the mesh and roles"
            )
            raise ShardingError(
                f"The parameter memory constraint (low={low:g}, high={high:g}) conflicts with "
                f"{others}: the nearest share that a rank can hold is {share(found):g}."
            )
        return found

    def _add_node(self, node: Node, count: int) -> None:
        rule = self._search_graph.rules[node]
        if leader := self._leader(node):
            layouts, by_state = self._layouts(leader.producer, leader.result, of_result=True)
            matched = (matching(node, rule, leader.operand, x, self._mesh) for x in layouts)
            strategies = [mark_partial_gradients(node, x, self._request) for x in matched]
            options = _Options(self._options[leader.producer].variable, strategies, by_state)
        else:
            strategies = self._candidates.of(node)
            options = _Options(len(self.sizes), strategies, np.arange(len(strategies)))
            self.sizes.append(len(strategies))
            _add(self._seconds, (options.variable,), options.by_state * _TIE_BREAK)
        self._options[node] = options
        seconds = np.array([self.costs.node(node, rule, one) for one in strategies])
        _add(self._seconds, (options.variable,), count * seconds[options.by_state])
        if node.is_parameter:
            copies = 1.0 + node.results[0].requires_grad * (1 + self._request.optimizer_states)
            copies *= node.source.stored_itemsize / node.results[0].dtype.itemsize
            sizes = [
                copies * self.costs.local_bytes(node.results[0], one.results[0])
                for one in strategies
            ]
            _add(self._state, (options.variable,), count * np.array(sizes))
        elif any(node.saved):
            sizes = [self.costs.kept_bytes(node, one) for one in strategies]
            into = self._kept if node.block else self._state  # only blocks can be recomputed
            _add(into, (options.variable,), count * np.array(sizes)[options.by_state])
        if mixtures := [*filter(None, (self.costs.mixture(node, one) for one in strategies))]:
            sizes = [one.saved + one.working for one in mixtures]  # even if it is recomputed
            _add(self._state, (options.variable,), np.array(sizes))

    def _leader(self, node: Node) -> Use | None:
        """The operand whose layout the node takes, if it need not choose for itself."""
        search_graph = self._search_graph
        rule = search_graph.rules[node]
        if rule is None or search_graph.is_matmul(node) or node.op is ops.reshard_point:
            return None
        uses = self._incoming[node]
        for use in uses:
            producer = use.producer
            if producer not in self._options or sum(u.operand == use.operand for u in uses) > 1:
                continue
            # A matrix op may leave a pending sum, and a weight lies as it is stored: what to
            # make of either is a choice.
            if search_graph.rules[producer] is None or search_graph.is_matmul(producer):
                continue
            if node in search_graph.before_batch and producer not in search_graph.weights:
                continue
            splits = self._cuts.of_result[producer, use.result]
            has_every_factor = rule.tensors[use.operand].keys() >= set(rule.splittable())
            if has_every_factor and all(cut_of(rule, use.operand, split) for split in splits):
                return use
        return None

    def _layouts(self, node: Node, index: int, of_result: bool) -> tuple[list[Layout], NDArray]:
        """The distinct layouts of one of a node's tensors, and which one each state means."""
        options = self._options[node]
        numbers: dict[Layout, int] = {}
        layouts = ((s.results if of_result else s.operands)[index] for s in options.strategies)
        by_strategy = np.array([numbers.setdefault(layout, len(numbers)) for layout in layouts])
        return list(numbers), by_strategy[options.by_state]

    def _add_use(self, use: Use, latency_share: float) -> None:
        sources, rows = self._layouts(use.producer, use.result, of_result=True)
        targets, columns = self._layouts(use.consumer, use.operand, of_result=False)
        first, second = (self._options[node].variable for node in (use.producer, use.consumer))
        if first == second and sources == targets and (rows == columns).all():
            return
        value = use.producer.results[use.result]
        seconds = self._search_graph.uses[use] * self.costs.redistributions(
            value, sources, targets, latency_share
        )
        if use.producer.is_parameter:  # as it is used, and its gradient; blocks take turns
            used = [(1 + value.requires_grad) * self.costs.local_bytes(value, t) for t in targets]
            _add(self._state, (second,), np.array(used)[columns])
        into = self._moving_weights if use.producer.is_parameter else self._seconds
        if first == second:
            _add(into, (first,), seconds[rows, columns])
        else:
            table = seconds[np.ix_(rows, columns)]
            _add(
                into, (min(first, second), max(first, second)), table if first < second else table.T
            )

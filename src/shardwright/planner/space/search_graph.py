"""The graph as the search sees it: each repeated node once, and what kind of node it is."""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from shardwright.ir import ops
from shardwright.ir.graph import Graph, Node, Scope, Value, fill
from shardwright.ir.ops import Source
from shardwright.layout.sizes import depends_on_data
from shardwright.planner.request import Request
from shardwright.rules import find_rule
from shardwright.rules.rule import Rule
from shardwright.utils.trees import leaves


class Use(NamedTuple):
    """An edge of the graph, from a result to an operand."""

    producer: Node
    result: int
    consumer: Node
    operand: int


class SearchGraph:
    """A copy of a graph with reshard points and output nodes. Tables hold representatives only."""

    def __init__(self, captured: Graph, request: Request) -> None:
        self.graph = graph = _copy(captured)
        self.inputs = dict(zip(graph.inputs, request.inputs, strict=False))
        # Placements that are not the search's to choose: of pinned weights and sharded inputs.
        self.fixed = {
            node.results[0]: request.stored[node.source.name]
            for node in graph.nodes
            if node.is_parameter and node.source.name in request.stored
        } | {value: spec.placements for value, spec in self.inputs.items() if spec.placements}
        self.rules: dict[Node, Rule | None] = {}
        # Followers, such as positions and masks, follow cheaply from inputs and need no
        # gradient. The search leaves them out: each is made in the layouts that its users want.
        self.followers: set[Node] = set()
        self.weights: set[Node] = set()  # made from parameters alone
        self.before_batch: set[Node] = set()  # no input reaches them
        self._sort_nodes()
        self.shared: set[Value] = set()  # read by several blocks
        self._add_reshard_points()
        self.exits = [Node(ops.output, (value,), {}, []) for value in graph.final_values()]
        graph.nodes += self.exits
        self.rules |= dict.fromkeys(self.exits)
        self.differentiated = {value for value in graph.outputs if value.requires_grad}
        for node in reversed(graph.nodes):
            if not self.differentiated.isdisjoint(node.results):
                self.differentiated.update(value for value in node.operands if value.requires_grad)
        self.like = self._match_blocks()
        stand_ins = (n.block if n.block and n.block in self.like else n for n in graph.nodes)
        self.condensed_nodes = list(dict.fromkeys(stand_ins))  # such a block in place of its nodes
        self.count = Counter(node.representative for node in graph.nodes)
        self.uses = Counter(
            Use(value.node.representative, value.index, node.representative, operand)
            for node in graph.nodes
            for operand, value in enumerate(node.operands)
        )

    def is_matmul(self, node: Node) -> bool:
        rule = self.rules[node.representative]
        return rule is not None and rule.flops is not None

    def passes_gradient(self, node: Node) -> bool:
        return node.op is ops.output or not self.differentiated.isdisjoint(node.results)

    def _match_blocks(self) -> dict[Scope, Scope]:
        """For a block that will take the very steps of an earlier one, that one."""

        def origin(value: Value) -> Hashable:
            """Blocks may each have a buffer of their own, as routers have a bias."""
            is_held = isinstance(value.node.op, Source) and value.node in self.followers
            return self.fixed.get(value) if is_held else value.node.representative

        wiring: dict[Scope, list[Hashable]] = defaultdict(list)
        for node in self.graph.nodes:
            if block := node.block:
                wiring[block] += [node.representative, *map(origin, node.operands)]
        firsts: dict[tuple[Hashable, ...], Scope] = {}
        pairs = ((block, firsts.setdefault(tuple(nodes), block)) for block, nodes in wiring.items())
        return {block: first for block, first in pairs if first is not block}

    def _sort_nodes(self) -> None:
        for node in self.graph.nodes:
            if node.representative not in self.rules:
                self.rules[node.representative] = _rule_for(node.representative)
        from_inputs = {value.node for value in self.graph.inputs}
        for node in self.graph.nodes:
            if any(value.node in from_inputs for value in node.operands):
                from_inputs.add(node)
            if self._follows_users(node):
                self.followers.add(node)
            elif node not in from_inputs and (node.operands or node.is_parameter):
                self.before_batch.add(node)
                if all(v.node in self.weights or not v.shape for v in node.operands):
                    self.weights.add(node)
        for node in self.graph.nodes:
            kinds = (self.followers, self.weights, self.before_batch)
            pins = [
                self.fixed.get(n.results[0]) for n in (node, node.representative) if n.is_parameter
            ]
            pinned_apart = len(set(pins)) > 1
            if pinned_apart or any(
                (node in kind) != (node.representative in kind) for kind in kinds
            ):
                self.rules[node], node.representative = self.rules[node.representative], node

    def _follows_users(self, node: Node) -> bool:
        if node.is_parameter or any(value.requires_grad for value in node.results):
            return False
        if isinstance(node.op, Source):
            value = node.results[0]
            return not (value in self.fixed and value.dtype.is_floating_point)
        if (
            node.random
            or node.reveals
            or node.placements
            or not node.results
            or isinstance(node.op, ops.Opaque)
        ):
            return False
        if not all(value.node in self.followers for value in node.operands) or self.is_matmul(node):
            return False
        return not any(map(depends_on_data, leaves((node.args, node.kwargs))))

    def _add_reshard_points(self) -> None:
        """Gives a value one layout where it enters a block, and one for all matrix ops it feeds.

        Queries, keys and values then share one reshard in the search as they do at run time.
        """
        before: dict[Node, list[Node]] = defaultdict(list)
        representatives: dict[tuple[Node, int, bool], Node] = {}

        def reshard_point(value: Value, users: list[Node], is_port: bool) -> Value:
            first = users[0]
            scope = _common(users)
            if is_port:
                scope = scope[: scope.index(first.block) + 1] if first.block else scope
            node = Node(ops.reshard_point, (value,), {}, [value.like()], scope, view=True)
            if node.block:
                node.representative = representatives.setdefault(
                    (first.representative, first.operands.index(value), is_port), node
                )
            if node.representative is node:
                self.rules[node] = _rule_for(node)
            before[first].append(node)
            for user in users:
                user.replace_operands({value: node.results[0]})
            return node.results[0]

        def share(value: Value, users: list[Node]) -> None:
            if len(matmuls := [user for user in users if self.is_matmul(user)]) > 1:
                reshard_point(value, matmuls, is_port=False)

        for value, users in self.graph.consumers().items():
            if value.node in self.followers or value.node.is_parameter:
                continue
            by_block: dict[Scope | None, list[Node]] = defaultdict(list)
            for user in dict.fromkeys(users):
                by_block[user.block].append(user)
            share(value, by_block.pop(value.node.block, []))
            share(value, by_block.pop(None, []))
            if len(by_block) > 1:
                value = reshard_point(
                    value, [user for group in by_block.values() for user in group], False
                )
                self.shared.add(value)
            for group in by_block.values():
                share(reshard_point(value, group, is_port=True), group)
        self.graph.nodes = [
            new for node in self.graph.nodes for new in (*before.get(node, ()), node)
        ]


def _copy(graph: Graph) -> Graph:
    values: dict[Value, Value] = {}
    nodes: dict[Node, Node] = {}
    for node in graph.nodes:
        for v in node.results:
            values[v] = Value(v.shape, v.dtype, v.requires_grad, v.contiguous, v.on_host)
        args, kwargs = fill(node, [values[value] for value in node.operands])
        results = [values[value] for value in node.results]
        nodes[node] = replace(node, args=args, kwargs=kwargs, results=results)
    for node, copy in nodes.items():
        copy.representative = nodes[node.representative]
    return Graph(
        list(nodes.values()),
        [values[value] for value in graph.inputs],
        [values[value] for value in graph.outputs],
        [(values[source], values[last]) for source, last in graph.writes],
        graph.as_written,
    )


def _rule_for(node: Node) -> Rule | None:
    return None if isinstance(node.op, Source) or node.runs_on_host else find_rule(node)


def _common(nodes: list[Node]) -> tuple[Scope, ...]:
    scopes = zip(*(node.scope for node in nodes), strict=False)
    return tuple(level[0] for level in scopes if all(scope is level[0] for scope in level))

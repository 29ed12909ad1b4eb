"""Finds the blocks that a model repeats, by their structure and not by their names."""

from collections import Counter, defaultdict
from collections.abc import Hashable

from shardwright.ir.graph import Graph, Node, Scope, Value
from shardwright.ir.ops import Source
from shardwright.ir.renaming import is_cast
from shardwright.utils.trees import frozen

_LEAST_MATRICES = 2  # tying single layers together would rule out a column-then-row split


def mark_repeated_blocks(graph: Graph) -> None:
    """Sets `first` on the outermost sibling scopes that match, and `representative` within."""
    learned: set[Value] = set()
    users: dict[Value, list[Node]] = graph.consumers()
    for node in graph.nodes:
        if node.is_parameter or not learned.isdisjoint(node.operands):
            learned.update(node.results)

    def visit(nodes: list[Node], depth: int) -> None:
        calls: dict[Scope, list[Node]] = defaultdict(list)
        for node in nodes:
            if len(node.scope) > depth:
                calls[node.scope[depth]].append(node)
        kinds: dict[Hashable, list[tuple[Scope, list[Node]]]] = defaultdict(list)
        for scope, members in calls.items():
            own = _own_parameters(members, users)
            signature = _signature(members, own, learned) if len(calls) > 1 else None
            kinds[signature or scope].append((scope, [*members, *own]))
        # Behind frozen embeddings, the first block differs only in what needs a gradient.
        outlines = {kind: _describe_outline(calls[scopes[0][0]]) for kind, scopes in kinds.items()}
        outline_counts = Counter(outlines[kind] for kind in kinds if not isinstance(kind, Scope))
        for kind, ((first, first_nodes), *others) in kinds.items():
            if not others and (isinstance(kind, Scope) or outline_counts[outlines[kind]] < 2):
                visit(calls[first], depth + 1)
                continue
            first.first = first
            for scope, members in others:
                scope.first = first
                for node, representative in zip(members, first_nodes, strict=True):
                    node.representative = representative

    visit(graph.nodes, 0)


def _describe_outline(members: list[Node]) -> Hashable:
    """Equal for calls that run the same ops on tensors of the same shapes.

    Casts are left out, since autocast reuses only those of tensors that need a gradient.
    """
    nodes = (node for node in members if not is_cast(node.op))
    return tuple((node.op, *(value.shape for value in node.operands)) for node in nodes)


def _own_parameters(members: list[Node], users: dict[Value, list[Node]]) -> dict[Node, None]:
    inside = set(members)
    parameters = (v for node in members for v in node.operands if v.node.is_parameter)
    return {v.node: None for v in parameters if inside.issuperset(users[v])}


def _signature(members: list[Node], own: dict[Node, None], learned: set[Value]) -> Hashable:
    """Equal for calls that do the same to like tensors; None for one too small to be a block."""
    matrices = {v for n in members for v in n.operands if v.node.is_parameter and len(v.shape) > 1}
    if len(matrices) < _LEAST_MATRICES:
        return None
    numbers: dict[Value, int] = {}

    def describe(item: Hashable) -> Hashable:
        if type(item) is not Value:
            return item
        if item in numbers:
            return Value, numbers[item]
        numbers[item] = len(numbers)
        origin = item.node in own, item.node.is_parameter, item in learned
        return item.shape, item.dtype, item.requires_grad, origin

    return tuple(
        (
            node.op,
            frozen((node.args, node.kwargs, node.results), describe),
            node.autocast,
            node.placements,
            sum(scope.checkpoint is not None for scope in node.scope),
        )
        for node in members
    )


def mark_as_one_block(graph: Graph) -> None:
    """For a layer that is planned on its own, so that it can be resharded and recomputed."""
    if any(node.is_parameter for node in graph.nodes) and not any(n.block for n in graph.nodes):
        block = Scope("")
        block.first = block
        for node in graph.nodes:
            if not isinstance(node.op, Source):
                node.scope = (block, *node.scope)

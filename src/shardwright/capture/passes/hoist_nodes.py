"""Moves nodes that several layers share out of the layer in which they were recorded."""

from collections.abc import Collection

from shardwright.ir.graph import Graph, Node
from shardwright.ir.ops import Source


def hoist_nodes(graph: Graph, nodes: Collection[Node]) -> None:
    """Puts each of `nodes` right after its last operand, and in that operand's scope.

    Otherwise the first layer would differ from the others, and not count as a repeated block.
    """
    sort_keys: dict[Node, tuple[int, int]] = {}
    barrier: list[Node] = []  # the last source, or node that reveals a data-dependent size
    for index, node in enumerate(graph.nodes):
        sort_keys[node] = index, index
        predecessors = [*barrier, *(value.node for value in node.operands)]
        if node.reveals or isinstance(node.op, Source):
            barrier = [node]
        elif node in nodes and predecessors:
            anchor = max(predecessors, key=sort_keys.__getitem__)
            sort_keys[node], node.scope = (sort_keys[anchor][0], index), anchor.scope
    graph.nodes.sort(key=sort_keys.__getitem__)

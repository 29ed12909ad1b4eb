"""Passes that leave a recorded graph meaning the same, in fewer and better-placed nodes."""

from collections.abc import Mapping

import torch

from shardwright.capture.failures import Uncapturable
from shardwright.ir import ops
from shardwright.ir.graph import Graph, Node, Value
from shardwright.ir.ops import LITERAL, Source

aten = torch.ops.aten
_COPIES = (aten.clone.default, aten.contiguous.default, aten.alias.default)
_IDLE_IF_SAME_SHAPE = (aten.reshape.default, aten.expand.default, aten.slice.Tensor)


def route_through_hooks(graph: Graph, hooks: Mapping[Value, list[Node]]) -> None:
    """A hook sees the gradient of every use of its tensor, also of uses that came before it."""
    if not hooks:
        return
    operands = {node: list(node.operands) for nodes in hooks.values() for node in nodes}
    graph.replace({value: nodes[0].results[0] for value, nodes in hooks.items()})
    for value, nodes in hooks.items():
        # Backward meets the first hook first, so it lies farthest from the source.
        inner = [*(node.results[0] for node in nodes[1:]), value]
        for node, source in zip(nodes, inner, strict=True):
            node.operands = [source, *operands[node][1:]]
            node.args = tuple(node.operands)
    placed: dict[Node, None] = {}

    def place(node: Node, waiting: frozenset[Node]) -> None:
        if node in waiting:
            raise Uncapturable("A gradient hook closes over a tensor made from the hooked one.")
        for operand in node.operands:
            if operand.node not in placed:
                place(operand.node, waiting | {node})
        placed[node] = None

    for node in graph.nodes:
        place(node, frozenset())
    graph.nodes = list(placed)


def drop_idle_nodes(graph: Graph) -> None:
    """Nothing in a graph is written to, so copies are as idle as a reshape to the same shape."""
    if not any(value.requires_grad for value in graph.final_values()):
        for value in (value for node in graph.nodes for value in node.results):
            value.requires_grad = False
    same: dict[Value, Value] = {}
    for node in graph.nodes:
        node.replace_operands(same)
        if not node.operands or len(node.results) != 1 or node.reveals:
            continue
        operand, result = node.operands[0], node.results[0]
        if (
            (node.op in _COPIES and node.kwargs.get("memory_format") in _PLAIN_FORMATS)
            or (node.op in _IDLE_IF_SAME_SHAPE and operand.shape == result.shape)
            or (node.op is aten.to.dtype and operand.dtype == result.dtype)
            or (node.op is aten.detach.default and not operand.requires_grad)
        ):
            same[result] = operand
    graph.replace(same)


_PLAIN_FORMATS = (None, torch.contiguous_format, torch.preserve_format)


def drop_unused_nodes(graph: Graph) -> None:
    needed = {value.node for value in graph.final_values()}
    for node in reversed(graph.nodes):
        is_held = isinstance(node.op, Source) and node.op.name != LITERAL
        acts = is_held or isinstance(node.op, ops.Opaque) or not node.results or node.reveals
        if acts or node in needed:
            needed.add(node)
            needed.update(value.node for value in node.operands)
    graph.nodes = [node for node in graph.nodes if node in needed]


def keep_loose_ends(graph: Graph) -> None:
    """Where capture passed over some code, makes an output of what that code would have used."""
    users = graph.consumers()
    for value in [v for v, nodes in users.items() if v.requires_grad and not nodes]:
        if not isinstance(value.node.op, Source) and value not in graph.outputs:
            graph.outputs.append(value.like(()))
            graph.nodes.append(Node(aten.sum.default, (value,), {}, graph.outputs[-1:]))

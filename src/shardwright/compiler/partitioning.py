"""Activation checkpointing: decides what forward saves, and splits a joint graph there."""

import operator
from collections.abc import Collection, Sequence
from enum import Enum
from typing import Any

import torch
from torch import fx

from shardwright.torch_private import inductor

aten = torch.ops.aten
# Recomputed scores may round differently, and a near tie would then select another index.
_SELECTING_OPS = (aten.topk, aten.sort, aten.argmax, aten.argmin, aten.max, aten.min)


class SavePolicy(Enum):
    """Which activations a forward graph saves for its backward."""

    FASTEST = "recompute only what fuses into backward's kernels"
    SMALLEST = "recompute everything but matmuls, attention and collectives"
    INPUTS = "recompute everything"


def partition_graph(
    joint: fx.GraphModule, output_count: int, policy: SavePolicy
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Returns forward, whose outputs are followed by what it saves, and backward.

    Backward's inputs have the names of the forward nodes that they stand for, and end with the
    tangents. The first `output_count` results of `joint` are forward's.
    """
    results: Any = joint.graph.output_node().args[0]
    forward_nodes = _find_ancestors(results[:output_count], ())
    if policy is not SavePolicy.INPUTS:
        _tag_nodes(forward_nodes)
        return inductor.partition_joint_graph(joint, output_count, policy is SavePolicy.SMALLEST)
    placeholders = joint.graph.find_nodes(op="placeholder")
    primals = [node for node in placeholders if node.name.startswith("primals")]
    saved = [x for x in forward_nodes if _is_selection(x) and torch.is_tensor(x.meta.get("val"))]
    return (
        _extract_graph(joint, primals, [*results[:output_count], *saved]),
        _extract_graph(
            joint, [*primals, *saved, *placeholders[len(primals) :]], results[output_count:]
        ),
    )


def _find_ancestors(
    results: Sequence[fx.Node | None], inputs: Collection[fx.Node]
) -> list[fx.Node]:
    """Returns the nodes that compute `results` from `inputs`, in the graph's order."""
    needed = {node for node in results if node is not None}
    for node in reversed(next(iter(needed)).graph.nodes) if needed else ():
        if node in needed and node not in inputs:
            needed.update(node.all_input_nodes)
    return sorted(needed.difference(inputs))


def _extract_graph(
    joint: fx.GraphModule, inputs: Sequence[fx.Node], results: Sequence[fx.Node | None]
) -> fx.GraphModule:
    graph = fx.Graph()
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, placeholder in copies.items():
        placeholder.meta["val"] = node.meta["val"]
    for node in _find_ancestors(results, set(inputs)):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(node and copies[node] for node in results))
    return fx.GraphModule(joint, graph)


def _is_selection(node: fx.Node) -> bool:
    producer: Any = node.args[0] if node.target is operator.getitem else node
    return getattr(producer.target, "overloadpacket", None) in _SELECTING_OPS


def _tag_nodes(forward_nodes: Sequence[fx.Node]) -> None:
    """Views of inputs are recomputed, so that no merged copy of weights is saved.

    Our own ops and some attention kernels are unknown to torch, which might recompute them.
    """
    input_views = {node for node in forward_nodes if node.op == "placeholder"}
    for node in (node for node in forward_nodes if node.op == "call_function"):
        is_ours = getattr(node.target, "namespace", None) == "shardwright"
        if getattr(node.target, "is_view", False) and node.args[0] in input_views:
            input_views.add(node)
            inductor.tag_for_recomputation(node, True)
        elif is_ours or _is_selection(node) or "attention" in str(node.target):
            inductor.tag_for_recomputation(node, False)

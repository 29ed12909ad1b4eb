"""Strategies for mesh axes along which each rank runs its own call.

A graph then describes one call. Its values are unsharded on those axes, and each rank's gradients
are partial. Only the experts of an MoE layer may be sharded there, with the tokens dispatched.
"""

from collections import Counter
from collections.abc import Sequence

import torch

from shardwright.ir.experts import FIRST_STACK, Experts
from shardwright.ir.graph import Node, Value
from shardwright.layout.placements import REPLICATE, REPLICATE_PARTIAL_GRAD, FactorShard, Layout
from shardwright.planner.request import Request
from shardwright.planner.space.search_graph import SearchGraph
from shardwright.rules.experts import BY_EXPERT
from shardwright.rules.rule import Cut, Rule
from shardwright.rules.strategies import Choice, Strategy, cut_of, strategy

aten = torch.ops.aten
_DISPATCH = (Cut("t"), BY_EXPERT)
_OPS_WITHOUT_SIZES = (aten.to.dtype, aten.transpose.int, aten.permute.default)


def mark_partial_gradients(node: Node, unmarked: Strategy, request: Request) -> Strategy:
    """Gives every unsharded tensor of `node` its placement on `request.local_axes`."""
    if not request.local_axes or node.is_parameter:
        return unmarked

    def mark_layout(value: Value, layout: Layout) -> Layout:
        local = REPLICATE_PARTIAL_GRAD if value.requires_grad else REPLICATE
        return tuple(
            local if axis in request.local_axes and not isinstance(p, FactorShard) else p
            for axis, p in enumerate(layout)
        )

    return unmarked._replace(
        operands=tuple(map(mark_layout, node.operands, unmarked.operands)),
        results=tuple(map(mark_layout, node.results, unmarked.results)),
    )


def build_strategy(
    node: Node, rule: Rule, choices: Sequence[Choice], request: Request
) -> Strategy | None:
    """As `strategy`, but a local axis that dispatches tokens does not shard them."""
    sharding_choices = [
        (BY_EXPERT,) if axis in request.local_axes and choice == _DISPATCH else choice
        for axis, choice in enumerate(choices)
    ]
    built = strategy(node, rule, sharding_choices, request.mesh)
    return built and mark_partial_gradients(node, built._replace(choices=tuple(choices)), request)


def find_dispatch_choices(search_graph: SearchGraph, request: Request) -> dict[Node, Choice]:
    """Returns the choice, on a local axis for experts, of MoE layers and of their weights' casts.

    A layer is left out if its expert weights are computed in any other way, or shard unevenly.
    """
    axes = [axis for axis in request.local_axes if request.roles[axis] == "expert"]
    if not axes:
        return {}
    rank_count = torch.Size(request.mesh[axis] for axis in axes).numel()
    use_counts = Counter(value for node in search_graph.graph.nodes for value in node.operands)
    choices: dict[Node, Choice] = {}
    for node in search_graph.count:
        if not isinstance(node.op, Experts) or search_graph.rules[node] is None:
            continue
        stacks = node.operands[FIRST_STACK:][: node.experts.stacks]
        chains = [_find_weight_chain(value, search_graph, use_counts) for value in stacks]
        if stacks and None not in chains and not stacks[0].shape[0] % rank_count:
            choices[node] = _DISPATCH
            for chain in chains:
                choices |= chain or {}
    return choices


def _find_weight_chain(
    value: Value, search_graph: SearchGraph, use_counts: Counter[Value]
) -> dict[Node, Choice] | None:
    """Returns the choices that shard dim 0 of the ops between a parameter and `value`."""
    choices: dict[Node, Choice] = {}
    while not (node := value.node).is_parameter:
        rule = search_graph.rules[node.representative]
        if node.op not in _OPS_WITHOUT_SIZES or use_counts[value] > 1 or rule is None:
            return None
        cut = cut_of(rule, 1, FactorShard(0))
        if cut is None or cut != cut_of(rule, 0, FactorShard(0)):
            return None
        choices[node.representative], value = (cut,), node.operands[0]
    return choices

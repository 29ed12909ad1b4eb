"""A plan's choices as plain data, so that a saved plan runs without a search."""

import zlib
from collections.abc import Mapping
from typing import Any

from shardwright.errors import ShardingError
from shardwright.ir.graph import Node, Scope
from shardwright.ir.ops import op_name
from shardwright.layout.placements import Unsharded, from_dims
from shardwright.layout.sizes import is_symbolic
from shardwright.planner.request import Request
from shardwright.planner.solve.proposals import Proposal
from shardwright.planner.space.candidates import Candidates
from shardwright.planner.space.choices import Choices
from shardwright.planner.space.local_axes import build_strategy
from shardwright.planner.space.propagation import Cuts
from shardwright.planner.space.search_graph import SearchGraph
from shardwright.planner.spmd_program import BlockPolicies, BlockPolicy
from shardwright.rules.rule import Cut
from shardwright.rules.strategies import Choice, holding

_VERSION = 1  # raise it when a rule renames its factors: old choices then give way to a search
_SAVED_NAMES = {"reshard_point": "relay", "output": "hand_over"}  # in the graph's fingerprint


def _saved_name(node: Node) -> str:
    name = op_name(node.op)
    return _SAVED_NAMES.get(name, name)


def _searched(search_graph: SearchGraph) -> list[Node]:
    return [node for node in search_graph.count if node not in search_graph.followers]


def _fingerprint(search_graph: SearchGraph) -> int:
    facts = [
        (_saved_name(n), search_graph.count[n], [v.shape for v in (*n.operands, *n.results)])
        for n in _searched(search_graph)
    ]
    return zlib.crc32(repr((_VERSION, facts)).encode())


def _blocks(search_graph: SearchGraph) -> list[Scope]:
    return list(dict.fromkeys(node.block for node in search_graph.graph.nodes if node.block))


def _to_json(choice: object) -> object:
    if isinstance(choice, tuple):
        return [*map(list, choice)]
    return choice.value if isinstance(choice, Unsharded) else choice


def _from_json(item: str | int | list[list[Any]]) -> Choice | int:
    if isinstance(item, str):
        return Unsharded(item)
    return item if isinstance(item, int) else tuple(Cut(*cut) for cut in item)


def write_decisions(search_graph: SearchGraph, chosen: Proposal) -> dict[str, object]:
    nodes = _searched(search_graph)
    strategies, placements = chosen.choices.strategies, chosen.choices.placements
    if any(is_symbolic(size) for node in nodes for value in node.results for size in value.shape):
        return {}

    return {
        "graph": _fingerprint(search_graph),
        "ops": [
            [*map(_to_json, placements.get(node) or strategies[node].choices)] for node in nodes
        ],
        "blocks": [
            chosen.policies.get(block, BlockPolicy.KEEP).value for block in _blocks(search_graph)
        ],
    }


def read_decisions(
    decisions: Mapping[str, Any], search_graph: SearchGraph, cuts: Cuts, request: Request
) -> tuple[Choices, BlockPolicies] | None:
    """None if they were made for another graph, as for inputs of another shape."""
    if decisions.get("graph") != _fingerprint(search_graph):
        return None
    choices, candidates = Choices({}, {}, True), Candidates(search_graph, cuts, request)
    try:
        for node, entry in zip(_searched(search_graph), decisions["ops"], strict=True):
            items = list(map(_from_json, entry))
            _restore(node, items, search_graph, candidates, request, choices)
        return choices, dict(
            zip(_blocks(search_graph), map(BlockPolicy, decisions["blocks"]), strict=True)
        )
    except (KeyError, ValueError, TypeError, IndexError, AssertionError) as error:
        raise ShardingError(f"The plan's decisions are damaged ({error!r}). Plan again.") from error


def _restore(
    node: Node,
    items: list[Any],
    search_graph: SearchGraph,
    candidates: Candidates,
    request: Request,
    into: Choices,
) -> None:
    rule = search_graph.rules[node]
    if rule is not None and not node.placements:
        for item in items:
            if item is Unsharded.PARTIAL or (
                isinstance(item, tuple)
                and item not in rule.pairs
                and (item not in rule.choices(item[:1]) or item[0].factor not in rule.splittable())
            ):
                raise ValueError(f"{op_name(node.op)} cannot be split as {item}")
        if (found := build_strategy(node, rule, items, request)) is None:
            raise ValueError(f"{op_name(node.op)} cannot be split as {items}")
        into.strategies[node] = found
        return
    # What comes in and goes out is settled by this call; the saved choice holds if it is allowed.
    into.strategies[node] = (allowed := candidates.of(node))[0]
    if len(allowed) > 1:
        saved = holding(
            from_dims(items, (node.results or node.operands)[0].shape, request.mesh), node
        )
        into.strategies[node] = saved if saved in allowed else allowed[0]
    if (node, into.strategies[node]) in candidates.placements:
        into.placements[node] = candidates.placements[node, into.strategies[node]]

"""Whether a graph gives the same results for the sequences of a batch in any order."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from shardwright.ir.graph import Graph, Node, Value
from shardwright.ir.ops import Source
from shardwright.layout.placements import FactorShard
from shardwright.planner.staged.batch_analysis import BatchAnalysis, Splits, for_any_rows
from shardwright.rules import find_rule

aten = torch.ops.aten


class Reordering(NamedTuple):
    """The inputs to reorder together, and by number the outputs to put back. Each has its dim."""

    inputs: Mapping[Value, int]
    outputs: Mapping[int, int]


def find_reordering(
    graph: Graph, analysis: BatchAnalysis, following: Iterable[Value]
) -> Reordering | None:
    """None if it would show, or if one of `following` would not be reordered with the inputs."""
    inputs = {value: analysis.split[value] for value in graph.inputs if value in analysis.split}
    moved = dict(inputs)
    for node in graph.nodes:
        if not any(value in moved for value in node.operands):
            continue
        if (splits := _follow(node, moved)) is None:
            return None
        results = zip(node.results, splits[len(node.operands) :], strict=True)
        moved |= {value: split for value, split in results if split}
    agrees = all(analysis.split.get(value, split) == split for value, split in moved.items())
    written = (value for pair in graph.writes for value in pair)
    outputs = {index: moved[value] for index, value in enumerate(graph.outputs) if value in moved}
    if not (agrees and moved.keys() >= set(following) and moved.keys().isdisjoint(written)):
        return None
    if any(split != FactorShard(split.dim) for split in outputs.values()):
        return None
    return Reordering({v: x.dim for v, x in inputs.items()}, {i: x.dim for i, x in outputs.items()})


def _splits(node: Node, tensor: int, split: FactorShard) -> Splits | None:
    rule = None if isinstance(node.op, Source) or node.placements else find_rule(node)
    return for_any_rows(rule, tensor, split) if rule else None


def _follow(node: Node, moved: Mapping[Value, FactorShard]) -> Splits | None:
    index = next(i for i, value in enumerate(node.operands) if value in moved)
    splits = _own_row(node, moved) or _splits(node, index, moved[node.operands[index]])
    fits = splits and all(
        split == moved[value] if value in moved else not split or _is_uniform(value, split)
        for value, split in zip(node.operands, splits, strict=False)
    )
    return splits if fits else None


def _is_uniform(value: Value, split: FactorShard) -> bool:
    """Whether all sequences have the same of it, or draw it alike."""
    node = value.node
    splits = _splits(node, len(node.operands) + value.index, split)
    pairs = zip(node.operands, splits or (), strict=False)
    return bool(splits) and all(not one or _is_uniform(operand, one) for operand, one in pairs)


def _own_row(node: Node, moved: Mapping[Value, FactorShard]) -> Splits | None:
    """`x[arange(len(x))[:, None], ...]`, where each sequence picks from itself."""
    if node.op is not aten.index.Tensor or moved.get(node.operands[0]) != FactorShard(0):
        return None
    (source, indices), result = node.args, node.results[0]
    if any(index is None for index in indices) or source.shape[0] != result.shape[0]:
        return None
    first, picked = indices[0], len(result.shape) - len(source.shape) + len(indices)
    if first.shape != (source.shape[0], *[1] * (picked - 1)):
        return None
    while first.node.op is aten.reshape.default:
        first = first.node.operands[0]
    splits = _splits(node, 1, FactorShard(0))
    if first.node.op is not aten.arange.default or splits is None:
        return None
    return FactorShard(0), None, *splits[2:]

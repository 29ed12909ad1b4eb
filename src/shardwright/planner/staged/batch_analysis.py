"""Finds out, from the rules, which values of a graph can be made one microbatch at a time.

A value is *early* if it follows from inputs and buffers alone, and *late* if it needs all the
microbatches. Of the others, some are *split* along the batch, and the rest do not depend on it.
"""

from collections.abc import Mapping, Sequence
from enum import Enum

import torch

from shardwright.ir import ops
from shardwright.ir.graph import Graph, Node, Value
from shardwright.layout.placements import FactorShard
from shardwright.layout.sizes import Size, depends_on_data
from shardwright.rules import find_rule
from shardwright.rules.rule import Rule
from shardwright.rules.strategies import cut_of, split_of
from shardwright.utils.trees import leaves

aten = torch.ops.aten
Splits = tuple[FactorShard | None, ...]  # of a node's operands, and then its results
_KERNELS_FOR_ANY_ROWS = {"attention": "b", "experts": "t", "head_loss": "t"}


class Unstageable(Exception):
    """Its text says why a graph cannot have microbatches, or stages."""


class Join(Enum):
    """How the microbatches' values give the whole batch's."""

    CONCATENATE = "concatenate"
    SUM = "sum"
    MEAN = "mean"


def where(node: Node) -> str:
    return f"{ops.op_name(node.op)} in {node.module or 'the model'!r}"


def for_any_rows(rule: Rule, tensor: int, split: FactorShard) -> Splits | None:
    """Where each tensor has this factor, if the op can run on any of its indices in any order."""
    if (cut := cut_of(rule, tensor, split)) is None:
        return None
    needs_kernel = rule.kernel and (rule.kernel_for is None or cut.factor in rule.kernel_for)
    is_plain = rule.kernel in ("mean", "as_complex") or not needs_kernel
    if not (is_plain or _KERNELS_FOR_ANY_ROWS.get(rule.kernel or "") == cut.factor):
        return None
    return tuple(split_of(rule, i, cut) for i in range(len(rule.tensors)))


def refuse_unless_pure(graph: Graph) -> None:
    """Stages run apart and out of order, so nothing may steer or change the graph as it runs."""
    for module, cause in graph.as_written.items():
        raise Unstageable(f"{module or 'forward'!r} runs as written. {cause}")
    for node in graph.nodes:
        items = leaves((node.args, node.kwargs))
        if node.reveals or node.has_data_dependent_shape or any(map(depends_on_data, items)):
            raise Unstageable(f"{where(node)} depends on the values of an activation.")
        if any(isinstance(x, torch.Generator) for x in items):
            raise Unstageable(f"{where(node)} draws from a generator of its own.")
        if node.runs_on_host and node.operands and not node.operands[0].on_host:
            raise Unstageable(f"{where(node)} moves a tensor to the CPU.")
    for source, _ in graph.writes:
        if source.node.source.kind in ("input", "parameter"):
            raise Unstageable(f"Forward writes to {source.node.source.name!r}.")


class BatchAnalysis:
    """Sorts the values of a graph. Without `batch_dims`, nothing is split or late."""

    def __init__(self, graph: Graph, batch_dims: Mapping[Value, int]) -> None:
        self.rows: Size = next((value.shape[dim] for value, dim in batch_dims.items()), 1)
        self.early: set[Value] = set()
        self.late: set[Node] = set()
        self.varying: set[Value] = set()  # early ones that inputs or random numbers reach
        self.split = {v: FactorShard(d) for v, d in batch_dims.items() if v.shape[d] == self.rows}
        self.splits: dict[Node, Splits] = {}  # of the nodes that only microbatches run
        self.summed: dict[Value, Join] = {}
        self._possible: dict[tuple[Value, FactorShard], Splits | None] = {}
        for node in graph.nodes:
            self._sort(node)

    def is_only_split(self, value: Value) -> bool:
        return value.node in self.splits and value not in self.summed

    def _sort(self, node: Node) -> None:
        tracked = any(value.requires_grad for value in node.results)
        if isinstance(node.op, ops.Source):
            if not (node.is_parameter or tracked):
                self.early.update(node.results)
                self.varying.update(node.results if node.op.kind == "input" else ())
        elif any(v.node in self.late or v in self.summed for v in node.operands):
            self.late.add(node)
        elif self.early.issuperset(node.operands) and not (tracked or node.placements):
            self._sort_early(node)
        elif splits := self._follow(node):
            self.splits[node] = splits
            for value, split in zip(node.results, splits[len(node.operands) :], strict=True):
                if split:
                    self.split[value] = split
                else:
                    is_mean = node.op in (aten.mean.default, aten.mean.dim)
                    self.summed[value] = Join.MEAN if is_mean else Join.SUM
        elif any(map(self.is_only_split, node.operands)):
            self.late.add(node)

    def _sort_early(self, node: Node) -> None:
        """Any split will do for these, since the whole is at hand to be sliced."""
        self.early.update(node.results)
        if node.random or not self.varying.isdisjoint(node.operands):
            self.varying.update(node.results)
        followed = (self._follow(node) or ())[len(node.operands) :]
        for value, split in zip(node.results, followed or [None] * len(node.results), strict=True):
            if split or (value in self.varying and self.split and value.shape[:1] == (self.rows,)):
                self.split[value] = split or FactorShard(0)

    def _follow(self, node: Node) -> Splits | None:
        """The first way to run the node that leaves one of its operands split as it is."""
        order = sorted(enumerate(node.operands), key=lambda pair: pair[1] in self.early)
        found = (self._like(node, i, self.split[v]) for i, v in order if v in self.split)
        return next(filter(None, found), None)

    def _like(self, node: Node, tensor: int, split: FactorShard) -> Splits | None:
        rule = None if node.placements else find_rule(node)
        if rule is None or (splits := for_any_rows(rule, tensor, split)) is None:
            return None
        operands, results = splits[: len(node.operands)], splits[len(node.operands) :]
        if not all(results) and (any(results) or not _adds_only_zeros(node, rule.addends)):
            return None
        return splits if all(map(self._can_have, node.operands, operands)) else None

    def _can_have(self, value: Value, split: FactorShard | None) -> bool:
        if self.is_only_split(value):
            return split == self.split[value]
        if split is None or value in self.early:
            return True
        if isinstance(value.node.op, ops.Source):
            return not value.node.is_parameter
        return self.way_to(value, split) is not None

    def way_to(self, value: Value, split: FactorShard) -> Splits | None:
        """How the node of a value that could be whole makes just a microbatch of it, if it can."""
        if (value, split) not in self._possible:
            node, found = value.node, None
            if not (isinstance(node.op, ops.Source) or (node.random and value in self.early)):
                found = self._like(node, len(node.operands) + value.index, split)
            self._possible[value, split] = found
        return self._possible[value, split]


def _adds_only_zeros(node: Node, addends: Sequence[int]) -> bool:
    added = (node.operands[i].node for i in addends if i < len(node.operands))
    return all(
        one.op is aten.zeros.default or (one.op is aten.full.default and one.args[1] == 0)
        for one in added
    )

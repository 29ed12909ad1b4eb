"""Divides a graph into a head, a body and a tail.

The head runs once on the whole batch, and needs no weight. The body runs once for each microbatch.
The tail joins what they made: for a language model, it divides the summed loss by a count.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from shardwright.ir import ops
from shardwright.ir.graph import Graph, Node, Value, fill
from shardwright.layout.placements import FactorShard
from shardwright.layout.sizes import Size, input_symbol, product, quotient, typical
from shardwright.planner.staged.batch_analysis import (
    BatchAnalysis,
    Join,
    Splits,
    Unstageable,
    where,
)
from shardwright.rules import find_rule

aten = torch.ops.aten
_SYMBOL = 999  # past those of the inputs' sizes
_LINEAR = {
    *(aten.add.Tensor, aten.sub.Tensor, aten.neg.default, aten.to.dtype, aten.reshape.default),
    *(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim, aten.cat.default),
}


class Part(NamedTuple):
    """A value of the whole graph, and how a microbatch has it."""

    value: Value
    split: FactorShard | None = None
    join: Join = Join.SUM


@dataclass(frozen=True)
class BatchSplit:
    """The three parts of a graph, and what passes between them."""

    count: int
    rows: Size  # of the batch
    size: Size  # of a microbatch; a symbol unless all are alike
    head: list[Node]
    body: Graph
    tail: list[Node]
    feeds: dict[ops.Source, Part]  # each of the body's sources
    crossings: list[Part]  # each of its outputs
    loss: Value | None  # if its gradient by each crossing is known before the body runs


def split_batch(graph: Graph, analysis: BatchAnalysis, count: int) -> BatchSplit:
    rows = analysis.rows
    even = quotient(rows, count) if type(rows) is int else None
    size = even or input_symbol(_SYMBOL, -(-typical(rows) // count))
    return _Divider(graph, analysis, count, size).divided()


def batch_dims_of(graph: Graph, dims: Iterable[int | None]) -> Mapping[Value, int]:
    return {v: dim for v, dim in zip(graph.inputs, dims, strict=False) if dim is not None}


def _is_users(node: Node) -> bool:
    """Its backward need not be linear, and may act on the world."""
    return isinstance(node.op, ops.Opaque) and node.op.factors is None


def _must_run_once(node: Node) -> bool:
    return bool(node.random) or _is_users(node)


def _not_once(node: Node) -> Unstageable:
    return Unstageable(f"{where(node)} must run just once for the whole batch.")


class _Divider:
    def __init__(self, graph: Graph, analysis: BatchAnalysis, count: int, size: Size) -> None:
        self._graph, self._analysis, self._count, self._size = graph, analysis, count, size
        self._made: dict[tuple[Value, FactorShard | None], Value] = {}
        self._feeds: dict[ops.Source, Part] = {}
        self._sources: list[Node] = []
        self._nodes: list[Node] = []
        self._copied: set[Node] = set()  # of those that must run once
        self._representatives: dict[tuple[Node, Splits], Node] = {}

    def divided(self) -> BatchSplit:
        graph, analysis = self._graph, self._analysis
        acting = [n for n in graph.nodes if not n.results or isinstance(n.op, ops.Opaque)]
        in_body = [node for node in acting if self._runs_in_body(node)]
        outside = {value.node for value in graph.final_values()} | {*acting} - {*in_body}
        crossing = {value: None for value in graph.final_values() if self._runs_in_body(value.node)}
        for node in reversed(graph.nodes):
            if node in outside and not self._runs_in_body(node):
                outside.update(value.node for value in node.operands)
                crossing |= {v: None for v in node.operands if self._runs_in_body(v.node)}
        crossings = [self._crossing(value) for value in crossing]
        if not crossings:
            raise Unstageable("Nothing that it returns can be made a part of the batch at a time.")
        self._build_body(crossings, in_body)
        outside.update(part.value.node for part in self._feeds.values())
        for node in reversed(graph.nodes):
            if node in outside and not self._runs_in_body(node):
                outside.update(value.node for value in node.operands)
        ends = [
            n for n in graph.nodes if n in outside and callable(n.op) and not self._runs_in_body(n)
        ]
        if twice := [node for node in ends if node in self._copied]:
            raise _not_once(twice[0])
        is_early = {n: analysis.early.issuperset((*n.operands, *n.results)) for n in ends}
        tail = [node for node in ends if not is_early[node]]
        self._refuse_a_long(tail)
        body = Graph(
            [*self._sources, *self._nodes],
            [node.results[0] for node in self._sources if node.source.kind == "input"],
            [self._made[part[:2]] for part in crossings],
            [],
        )
        head = [node for node in ends if is_early[node]]
        loss = None if any(map(_is_users, graph.nodes)) else self._loss_if_linear(crossings)
        return BatchSplit(
            self._count, analysis.rows, self._size, head, body, tail, self._feeds, crossings, loss
        )

    def _runs_in_body(self, node: Node) -> bool:
        if self._count > 1:
            return node in self._analysis.splits
        is_early = self._analysis.early.issuperset((*node.operands, *node.results))
        return callable(node.op) and not is_early

    def _crossing(self, value: Value) -> Part:
        if self._count == 1 or value in self._analysis.summed:
            return Part(value, None, self._analysis.summed.get(value, Join.SUM))
        return Part(value, self._analysis.split[value], Join.CONCATENATE)

    def _refuse_a_long(self, tail: list[Node]) -> None:
        """Every rank runs the tail whole, and keeps all that it makes."""
        analysis = self._analysis
        weighted = [n for n in tail if any(v.node.is_parameter for v in n.operands)]
        is_most = 2 * sum(n.flops for n in weighted) > sum(n.flops for n in self._graph.nodes)
        # These follow from sums over the batch alone, as a router's token counts do.
        statistics: set[Node] = set()
        for node in tail:
            is_reduced = (
                v in analysis.summed or v in analysis.early or v.node in statistics
                for v in node.operands
            )
            if all(is_reduced) and not node.placements:
                statistics.add(node)
        late = [node for node in tail if node in analysis.late]
        if is_most or any(n.block or n.placements for n in late if n not in statistics):
            first = next(iter(late), tail[0])
            raise Unstageable(
                f"{where(first)} needs the whole batch at once. If the batch was looked for in the "
                "wrong dim of an input, say where it is with `dims`."
            )

    def _way(self, value: Value, split: FactorShard | None) -> Splits | None:
        """How the body's copy of its node is split. None if the body is fed the value."""
        node, analysis = value.node, self._analysis
        if node in analysis.splits:
            return analysis.splits[node]
        if split:
            return analysis.way_to(value, split)
        if isinstance(node.op, ops.Source) or value in analysis.varying:
            return None
        return (None,) * (len(node.operands) + len(node.results))

    def _build_body(self, crossings: list[Part], acting: list[Node]) -> None:
        ways: dict[Node, dict[Splits, None]] = defaultdict(dict)
        fed: dict[Node, dict[Part, None]] = defaultdict(dict)

        def want(value: Value, split: FactorShard | None) -> None:
            if way := self._way(value, split):
                ways[value.node][way] = None
            else:
                fed[value.node][Part(value, split)] = None

        for part in crossings:
            want(part.value, part.split)
        for node in acting:
            whole = (None,) * (len(node.operands) + len(node.results))
            ways[node][self._analysis.splits.get(node, whole)] = None
        for node in reversed(self._graph.nodes):
            if node.is_parameter:
                want(node.results[0], None)
            for way in ways[node]:
                for value, split in zip(node.operands, way, strict=False):
                    want(value, split)
        for node in self._graph.nodes:
            for part in fed[node]:
                self._feed(part)
            for way in ways[node]:
                self._copy(node, way)

    def _like(self, value: Value, split: FactorShard | None) -> Value:
        shape = list(value.shape)
        if split:
            shape[split.dim] = product((split.outer, self._size, split.inner))
        return Value(
            tuple(shape), value.dtype, value.requires_grad, value.contiguous, value.on_host
        )

    def _feed(self, part: Part) -> None:
        node = part.value.node
        is_held = isinstance(node.op, ops.Source) and node.op.kind != "input" and not part.split
        name = node.source.name if isinstance(node.op, ops.Source) else ops.op_name(node.op)
        source = node.source if is_held else ops.Source("input", name)
        self._made[part[:2]] = value = self._like(*part[:2])
        self._feeds[source] = part
        self._sources.append(new := Node(source, (), {}, [value]))
        if node.is_parameter:
            new.representative = self._representatives.setdefault((node.representative, ()), new)

    def _copy(self, node: Node, way: Splits) -> None:
        given, made = way[: len(node.operands)], way[len(node.operands) :]
        if _must_run_once(node):
            if node in self._copied or (self._count > 1 and not any(way)):
                raise _not_once(node)
            self._copied.add(node)
        results = list(map(self._like, node.results, made))
        args, kwargs = fill(
            node, [self._made[pair] for pair in zip(node.operands, given, strict=True)]
        )
        if any(way) and (rule := find_rule(node)) and rule.resize:
            args = tuple(rule.resize(args, [value.shape for value in results]))
        flops = node.flops // (self._count if any(way) else 1)
        self._nodes.append(
            new := replace(node, args=args, kwargs=kwargs, results=results, flops=flops)
        )
        if node.block:
            new.representative = self._representatives.setdefault((node.representative, way), new)
        self._made.update(zip(zip(node.results, made, strict=True), results, strict=True))

    def _loss_if_linear(self, crossings: list[Part]) -> Value | None:
        tracked = [value for value in self._graph.final_values() if value.requires_grad]
        if len(tracked) != 1 or tracked[0].shape:
            return None
        summed = {part.value for part in crossings if part.join is not Join.CONCATENATE}
        pending, early = list(tracked), self._analysis.early
        while pending:
            if (value := pending.pop()) in summed:
                continue
            node = value.node
            scales = node.op in (aten.mul.Tensor, aten.div.Tensor) and not node.kwargs
            known = [operand in early for operand in node.operands]
            is_linear = node.op in _LINEAR or (
                scales
                and known.count(False) == 1
                and (
                    node.op is aten.mul.Tensor or not (type(node.args[0]) is not Value or known[0])
                )
            )
            if not is_linear or self._runs_in_body(node):
                return None
            pending += [operand for operand in node.operands if operand.requires_grad]
        return tracked[0]

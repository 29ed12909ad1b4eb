"""Folds the nodes of one traced expert into the steps of an `Experts` op.

Ranks will run those steps on other rows than one device does. The rules say whether that is right.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import torch

from shardwright import torch_private
from shardwright.ir.experts import (
    FIRST_STACK,
    Experts,
    ExpertStep,
    RowCosts,
    for_each_row,
    project,
    weigh,
)
from shardwright.ir.graph import Node, Saved, Value, fill
from shardwright.ir.ops import LITERAL, Source, Term, op_name
from shardwright.layout.placements import FactorShard
from shardwright.rules import find_rule
from shardwright.rules.elementwise import elementwise
from shardwright.rules.registry import builder_for
from shardwright.rules.strategies import cut_of, split_of
from shardwright.utils.trees import frozen, leaves

aten = torch.ops.aten
_ROWS, _FEATURES = FactorShard(0), FactorShard(1)
_TAKE_SHAPES = (aten.reshape.default, aten.expand.default)
_PRODUCTS = (aten.linear.default, aten.matmul.default, aten.mm.default)
_ADDED_ONCE = FactorShard(-1)
Splits = dict[Value, FactorShard | None]


class NotRowWise(Exception):
    """Its text completes "Its expert ..."."""


class Folded(NamedTuple):
    """The op, and what its node needs."""

    op: Experts
    operands: list[Value]  # from `FIRST_STACK` on
    outside: list[Node]  # that stay in the graph, since they do not depend on the rows
    width: int
    requires_grad: bool

    def recipes(self) -> list[Hashable]:
        """Equal for two traces only if their operands are."""
        own = set(self.outside)

        def recipe(item: object) -> Hashable:
            if type(item) is not Value:
                return item if isinstance(item, (int, float, str)) else repr(item)
            node = item.node
            if isinstance(node.op, Source) and node.op.name == LITERAL:
                with torch_private.no_modes():
                    return repr(node.op.tensor().tolist())
            if node in own:
                return node.op, item.index, frozen((node.args, node.kwargs), recipe)
            return item

        return list(map(recipe, self.operands))


class _Operand(NamedTuple):
    """One of the op's own operands, by what the traced expert saw of it."""

    seen: Value
    is_transposed: bool = False  # what it saw is the operand's slice, transposed


def fold(
    nodes: Sequence[Node], rows: Value, own_id: Value, stack_of: Mapping[Value, Value], out: Value
) -> Folded:
    """`stack_of` has the stack behind each slice that the expert was given."""
    return _Folder(nodes, rows, own_id, stack_of, out).folded()


def _splits_like(node: Node, tensor: int, split: FactorShard) -> list[FactorShard | None] | None:
    """How all the node's tensors are split, if the op itself works with this one split so."""
    rule = find_rule(node)
    if rule is None or (cut := cut_of(rule, tensor, split)) is None:
        return None
    if rule.kernel and (rule.kernel_for is None or cut.factor in rule.kernel_for):
        return None
    return [split_of(rule, i, cut) for i in range(len(rule.tensors))]


def _is_elementwise(node: Node) -> bool:
    return builder_for(node) is elementwise


class _Folder:
    def __init__(
        self,
        nodes: Sequence[Node],
        rows: Value,
        own_id: Value,
        stack_of: Mapping[Value, Value],
        out: Value,
    ) -> None:
        self._rows, self._own_id, self._out = rows, own_id, out
        self._stack_of = dict(stack_of)
        self._count = next(iter(stack_of.values())).shape[0]
        self._row_dims: Splits = {rows: _ROWS}
        self._outside: list[Node] = []
        self._inside: list[Node] = []
        self._made: set[Value] = {rows, own_id}  # by the nodes inside
        for node in nodes:
            self._sort(node)
        needed = {out}
        for node in reversed(self._inside):
            if not needed.isdisjoint(node.results):
                needed.update(node.operands)
        self._inside = [node for node in self._inside if not needed.isdisjoint(node.results)]
        if len(out.shape) != 2 or self._row_dims.get(out) != _ROWS or own_id in needed:
            raise NotRowWise("does not return one row for each that it gets")

    def _sort(self, node: Node) -> None:
        tensors = [*node.operands, *node.results]
        if not any(v in self._made or v in self._stack_of for v in node.operands):
            if node.random:  # which each expert would draw anew
                raise NotRowWise("draws numbers that its rows share")
            self._outside.append(node)
            return
        numbers = [*leaves((node.args, node.kwargs)), *(n for v in tensors for n in v.shape)]
        if (
            getattr(node.op, "namespace", None) != "aten"
            or not isinstance(node.op, torch_private.OpOverload)
            or not node.results
            or node.reveals
            or node.autocast
            or any(isinstance(x, (torch.SymInt, torch.SymFloat, torch.Generator)) for x in numbers)
        ):
            raise NotRowWise(
                f"calls {op_name(node.op)}, which cannot be traced on a part of the rows"
            )
        if self._lift(node):
            return
        self._inside.append(node)
        self._made.update(node.results)
        known = [self._row_dims.get(value) for value in node.operands]
        for tensor, split in [pair for pair in enumerate(known) if pair[1]][:1]:
            splits = _splits_like(node, tensor, split)  # type: ignore[arg-type]
            if not splits or splits[: len(known)] != known or not all(splits[len(known) :]):
                raise NotRowWise(f"mixes its rows in {op_name(node.op)}, or that op has no rule")
            self._row_dims.update(zip(node.results, splits[len(known) :], strict=True))
        if node.random and not any(known):  # a draw for each expert, whose rows lie on many ranks
            raise NotRowWise("draws numbers that its rows share")

    def _lift(self, node: Node) -> bool:
        """Moves a step on weights alone, such as a cast, to the graph, where it takes stacks."""
        (first, *rest), result = node.operands, node.results[0]
        stacked = result.like((self._count, *result.shape))
        op, args, kwargs = node.op, node.args, node.kwargs
        if node.op is aten.index.Tensor and list(node.args[1]) == [self._own_id]:
            if first in self._made or first in self._stack_of or first.shape[0] != self._count:
                return False
            op, args = aten.reshape.default, (first, list(stacked.shape))
            node = replace(node, view=True, saved=Saved(), results=[])
        elif node.random or not all(value in self._stack_of for value in node.operands):
            return False
        elif node.op is aten.permute.default:
            order = [0, *(dim + 1 for dim in node.args[1])]
            args = self._stack_of[first], order
        elif _is_elementwise(node) and all(len(v.shape) == len(first.shape) > 0 for v in rest):
            args, kwargs = fill(node, map(self._stack_of.get, node.operands))
        else:
            return False
        self._outside.append(replace(node, op=op, args=args, kwargs=kwargs, results=[stacked]))
        self._stack_of[result] = stacked
        return True

    def _is_projection(self, node: Node) -> bool:
        if node.op not in _PRODUCTS:
            return False
        rows, matrix, *bias = node.operands
        return (
            self._row_dims.get(rows) == _ROWS
            and len(rows.shape) == len(matrix.shape) == 2
            and matrix in self._stack_of
            and all(map(self._is_vector, bias))
        )

    def _is_vector(self, value: Value) -> bool:
        is_row = len(value.shape) == 1 or (len(value.shape) == 2 and value.shape[0] == 1)
        return value in self._stack_of and is_row

    def _broadcasts_vectors(self, node: Node) -> bool:
        result = node.results[0]
        own = [value for value in node.operands if value in self._stack_of]
        on_rows = len(result.shape) == 2 and self._row_dims.get(result) == _ROWS
        return on_rows and _is_elementwise(node) and all(map(self._is_vector, own))

    def _inner_splits(self) -> Splits:
        """Works back from the features that the last projection sums over. Empty if it fails."""
        if not self._inside or not self._is_projection(last := self._inside[-1]):
            return {}
        wanted: Splits = {self._rows: None}

        def want(values: Sequence[Value], splits: Sequence[FactorShard | None]) -> bool:
            return all(wanted.setdefault(v, s) == s for v, s in zip(values, splits, strict=False))

        first = _splits_like(last, 0, _FEATURES)
        if not first or not want(last.operands, [*first[:2], _ADDED_ONCE]):
            return {}
        for node in reversed(self._inside[:-1]):
            splits: Sequence[FactorShard | None] | None = [None] * len(node.operands)
            for index, split in enumerate(map(wanted.get, node.results), len(node.operands)):
                if split:
                    splits = _splits_like(node, index, split)
                    splits = None if node.op in _TAKE_SHAPES else splits
            if splits is None or node.random or not want([*node.operands, *node.results], splits):
                return {}
        return wanted

    def _operand(self, node: Node, value: Value) -> _Operand:
        """A transposed matrix is taken as it is stored, and so is its gradient made."""
        stack = self._stack_of.get(value)
        is_matrix = self._is_projection(node) and value is node.operands[1]
        if not stack or not is_matrix or stack.node.op is not aten.permute.default:
            return _Operand(value)
        return _Operand(value, list(stack.node.args[1]) == [0, 2, 1])

    def folded(self) -> Folded:
        used = dict.fromkeys(
            self._operand(node, value)
            for node in self._inside
            for value in node.operands
            if value not in self._made
        )
        operands = sorted(used, key=lambda one: one.seen not in self._stack_of)
        stacks = sum(one.seen in self._stack_of for one in operands)
        if not stacks:
            raise NotRowWise("reads none of its stacks")
        steps, weighed, is_grouped = self._steps(operands)
        splits = self._inner_splits()
        values, inner, bias = [], [], None
        for position, (seen, is_transposed) in enumerate(operands, FIRST_STACK):
            value, split = self._stack_of.get(seen, seen), splits.get(seen)
            if split == _ADDED_ONCE:
                split, bias = None, position
            elif split and value is not seen:
                split = split._replace(dim=2 - split.dim if is_transposed else split.dim + 1)
            values.append(value.node.operands[0] if is_transposed else value)
            inner.append(split)
        costs = self._costs(splits, weighed, True), self._costs(splits, weighed, False)
        is_random = any(node.random for node in self._inside)
        op = Experts(steps, stacks, is_grouped, is_random, tuple(inner), bias, *costs)
        return Folded(op, values, self._outside, self._out.shape[1], self._out.requires_grad)

    def _steps(self, operands: list[_Operand]) -> tuple[tuple[ExpertStep, ...], Value, bool]:
        """Also returns the value that the routing weights multiply, and `Experts.is_grouped`."""
        terms = {one: Term(number) for number, one in enumerate(operands, 2)}
        terms[_Operand(self._rows)] = Term(0)
        steps: list[ExpertStep] = []
        count, weighed, is_grouped = len(terms) + 1, self._out, True

        def add(op: object, args: object, kwargs: object = (), results: int = 1) -> list[Term]:
            nonlocal count
            steps.append(ExpertStep(op, args, kwargs))  # type: ignore[arg-type]
            count += results
            return list(map(Term, range(count - results, count)))

        for node in self._inside:
            taken = [self._operand(node, value) for value in node.operands]
            given = [terms[one] for one in taken]
            is_projection = self._is_projection(node)
            if is_projection or self._broadcasts_vectors(node):
                for i, value in enumerate(node.operands):
                    if value in self._stack_of and not (is_projection and i == 1):
                        (given[i],) = add(for_each_row, (given[i],))
            else:
                is_grouped &= self._stack_of.keys().isdisjoint(node.operands)
            if not is_projection:
                made = add(*self._call(node, given), len(node.results))
            else:
                rows, matrix, *bias = given
                # Before the last projection, if that is narrower. Backward then does not need it.
                is_last = node.results[0] is self._out and not bias
                if is_last and node.operands[0].shape[1] <= self._out.shape[1]:
                    weighed, (rows,) = node.operands[0], add(weigh, (rows, Term(1)))
                transposes = (node.op is aten.linear.default) != taken[1].is_transposed
                made = add(project, (rows, matrix, transposes))
                made = add(aten.add.Tensor, (*made, *bias)) if bias else made
            terms.update(zip(map(_Operand, node.results), made, strict=True))
        if weighed is self._out:
            add(weigh, (terms[_Operand(self._out)], Term(1)))
        return tuple(steps), weighed, is_grouped

    def _call(self, node: Node, terms: list[Term]) -> tuple[object, object, object]:
        """The op and its arguments, without the sizes that differ from rank to rank."""
        supply = iter(terms)
        op, args = node.op, node.args
        if op in _TAKE_SHAPES and (rows := self._row_dims.get(node.results[0])):
            args = args[0], [-1 if dim == rows.dim else n for dim, n in enumerate(args[1])]
        elif op is aten.split_with_sizes.default and len(set(args[1])) == 1:
            op, args = aten.chunk.default, (args[0], len(args[1]), args[2])
        arguments: Any = frozen(
            (args, node.kwargs), lambda x: next(supply) if type(x) is Value else x
        )
        return op, arguments[0], arguments[1]

    def _costs(self, splits: Splits, weighed: Value, is_inner: bool) -> RowCosts:
        count = self._rows.shape[0]

        def size(value: Value) -> float:
            counts = value in self._row_dims and bool(splits.get(value)) == is_inner
            return counts * prod(value.shape) * value.dtype.itemsize / count

        flops, moved, saved, scratch = 0.0, 2 * size(weighed), {weighed}, 0.0
        for node in (node for node in self._inside if node.results[0] in self._row_dims):
            tensors = [*node.operands, *node.results]
            if any(map(splits.get, tensors)) == is_inner:
                flops += node.flops / count
                scratch += node.saved.scratch * prod(node.results[0].shape) / count
            if not (node.view or node.flops):
                moved += sum(map(size, tensors))
            saved.update(node.operands[i].bases()[-1] for i in node.saved.operands)
            saved.update(node.results[i] for i in node.saved.results)
        scratch += size(weighed) * (weighed is not self._out)
        widest = max(map(size, self._row_dims))
        return RowCosts(flops, moved, sum(map(size, saved)) + scratch, widest)

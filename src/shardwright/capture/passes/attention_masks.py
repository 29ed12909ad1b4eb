"""Recovers what attention was given before the model expanded it for the kernel.

Models build a dense mask and repeat their KV heads. The mask becomes a `Formula` over the small
tensors that it was built from, to be evaluated a block at a time, and the repeat is undone.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import TypeVar

import torch

from shardwright.ir import ops
from shardwright.ir.graph import Graph, Node, Value
from shardwright.layout.sizes import Shape, is_symbolic
from shardwright.torch_private import Args, Kwargs, OpOverload

aten = torch.ops.aten
T = TypeVar("T")
QUERIES, KEYS = 2, 3
Dims = tuple[int | None, ...]  # for each dim of a value, the dim of the mask that it spans

_ELEMENTWISE = {aten.to, aten.where, aten.masked_fill, aten.__and__, aten.__or__, aten.rsub}
_CONSTANTS = {aten.full.default: None, aten.ones.default: 1, aten.zeros.default: 0}


def restore_attention(graph: Graph, device: torch.device) -> None:
    added: dict[Node, list[Node]] = {}  # after the key
    shared: dict[Hashable, Value] = {}
    for node in graph.nodes:
        if not isinstance(node.op, ops.Attention):
            continue
        query, key, value, *masks = node.operands
        if (k := _before_repeat(key)) and (v := _before_repeat(value)) and k.shape[1] == v.shape[1]:
            key, value = k, v
        if masks:
            reader = _MaskReader(added, shared, device)
            formula = reader.formula(masks[0])
            masks = reader.inputs
            dense = any(ops.is_dense(x.shape) for x in masks)
            node.op = replace(node.op, mask=formula, mask_is_dense=dense)
        node.operands = [query, key, value, *masks]
        node.args = tuple(node.operands)
    graph.nodes = [new for node in graph.nodes for new in (node, *added.get(node, ()))]


def _before_repeat(value: Value) -> Value | None:
    """`x` if `value` is `x` with each head repeated."""
    node = value.node
    if node.op is aten.repeat_interleave.self_int and node.named()["dim"] in (1, -3):
        return node.operands[0]
    if node.op is not aten.reshape.default or node.operands[0].node.op is not aten.expand.default:
        return None
    batch, _, tokens, width = value.shape
    expanded = node.operands[0]
    narrow = expanded.node.operands[0]
    if len(narrow.shape) != 5 or narrow.node.op is not aten.reshape.default:
        return None
    source, heads = narrow.node.operands[0], narrow.shape[1]
    repeats = narrow.shape == (batch, heads, 1, tokens, width) and expanded.shape[1] == heads
    return source if repeats and source.shape == (batch, heads, tokens, width) else None


class _MaskReader:
    """Follows a mask back through the ops that built it, and writes them as a `Formula`."""

    def __init__(
        self, added: dict[Node, list[Node]], shared: dict[Hashable, Value], device: torch.device
    ) -> None:
        self.inputs: list[Value] = []
        self._added, self._shared, self._device = added, shared, device
        self._steps: list[tuple[OpOverload, Args, Kwargs]] = []
        self._terms: dict[tuple[Value, Dims], ops.Term | Value] = {}

    def formula(self, mask: Value) -> ops.Formula:
        self._term(mask, _spanned(mask, range(4)))

        def number(x: object) -> object:
            if isinstance(x, Value):
                return ops.Term(self.inputs.index(x))
            return ops.Term(len(self.inputs) + x.number) if isinstance(x, ops.Term) else x

        return ops.Formula(
            tuple((op, tuple(map(number, a)), tuple(k.items())) for op, a, k in self._steps)
        )

    def _term(self, value: Value, dims: Dims) -> ops.Term | Value:
        if (value, dims) not in self._terms:
            inner = self._look_inside(value, dims) if QUERIES in dims and KEYS in dims else None
            self._terms[value, dims] = inner or self._input(value, dims)
        return self._terms[value, dims]

    def _step(self, op: OpOverload, *args: object, **kwargs: object) -> ops.Term:
        self._steps.append((op, args, kwargs))
        return ops.Term(len(self._steps) - 1)

    def _broadcast(self, operand: T, dims: Dims) -> T | ops.Term | Value:
        if not isinstance(operand, Value):
            return operand
        return self._term(operand, _spanned(operand, dims[len(dims) - len(operand.shape) :]))

    def _look_inside(self, value: Value, dims: Dims) -> ops.Term | Value | None:
        node = value.node
        if not isinstance(node.op, OpOverload) or node.random:
            return None
        if node.op is aten.expand.default:
            return self._broadcast(node.operands[0], dims)
        if node.op is aten.permute.default:
            order = node.args[1]
            return self._term(
                node.operands[0], tuple(dims[order.index(d)] for d in range(len(dims)))
            )
        if node.op is aten.reshape.default:
            source = node.operands[0]
            if [n for n in source.shape if n != 1] != [n for n in value.shape if n != 1]:
                return None
            spanned = iter(d for d in dims if d is not None)
            return self._term(
                source, tuple(None if n == 1 else next(spanned) for n in source.shape)
            )
        if node.op in _CONSTANTS:
            args = ([1] * 4, *node.args[1:])
            constant = self._add(
                value, "constant", node.op, args, node.kwargs, (1,) * 4, value.dtype
            )
            return self._register(constant)
        if any(map(is_symbolic, node.args)) or any(
            isinstance(x, Value) for x in node.kwargs.values()
        ):
            return None
        if node.op in (aten.tril.default, aten.triu.default) and None not in dims[-2:]:
            return self._triangle(value, dims)
        if torch.Tag.pointwise in node.op.tags or node.op.overloadpacket in _ELEMENTWISE:
            terms = [self._broadcast(x, dims) for x in node.args]
            return self._step(node.op, *terms, **node.kwargs) if node.single else None
        return None

    def _triangle(self, value: Value, dims: Dims) -> ops.Term:
        node = value.node
        positions = []
        for size, dim in zip(value.shape[-2:], dims[-2:], strict=True):
            on_device = {"device": torch.device("cpu") if value.on_host else self._device}
            steps = self._add(
                value, ("steps", dim), aten.arange.default, (size,), on_device, (size,)
            )
            positions.append(self._input(steps, (dim,)))
        above = self._step(aten.sub.Tensor, positions[1], positions[0])
        outside = aten.gt.Scalar if node.op is aten.tril.default else aten.lt.Scalar
        cleared = self._step(outside, above, node.named()["diagonal"])
        return self._step(aten.masked_fill.Scalar, self._term(node.operands[0], dims), cleared, 0)

    def _input(self, value: Value, dims: Dims) -> Value:
        """`value` with four dims, in the mask's order. A scalar stays one, to promote as one."""
        order = sorted(range(len(dims)), key=lambda d: dims[d] or 0)
        spanned = [d for d in dims if d is not None]
        sizes = dict(zip(dims, value.shape, strict=True))
        if spanned != sorted(spanned):
            permuted = tuple(value.shape[d] for d in order)
            value = self._add(value, dims, aten.permute.default, (value, order), {}, permuted)
        shape = tuple(sizes.get(d, 1) for d in range(4))
        if value.shape not in (shape, ()):
            value = self._add(value, shape, aten.reshape.default, (value, list(shape)), {}, shape)
        return self._register(value)

    def _register(self, value: Value) -> Value:
        if value not in self.inputs:
            self.inputs.append(value)
        return value

    def _add(
        self,
        after: Value,
        purpose: Hashable,
        op: OpOverload,
        args: Args,
        kwargs: Kwargs,
        shape: Shape,
        dtype: torch.dtype = torch.int64,
    ) -> Value:
        """A new node right behind the one that made `after`; layers that use one mask share it."""
        if (after, op, purpose) not in self._shared:
            derived = args[0] is after
            result = after.like(shape) if derived else Value(shape, dtype, on_host=after.on_host)
            node = Node(op, args, kwargs, [result], after.node.scope, view=derived)
            anchor = self._shared.get(after, after).node
            self._added.setdefault(anchor, []).append(node)
            self._shared[after, op, purpose], self._shared[result] = result, anchor.results[0]
        return self._shared[after, op, purpose]


def _spanned(value: Value, dims: Iterable[int | None]) -> Dims:
    return tuple(None if size == 1 else dim for size, dim in zip(value.shape, dims, strict=True))

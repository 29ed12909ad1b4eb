"""Traces a function that loops on its own, with every size left open, and sums up what it does."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from math import prod
from typing import Any

import sympy
import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture.dynamic_shapes import Symbols
from shardwright.capture.fake_eval import dense
from shardwright.capture.loops import Operand, Signature, Summary
from shardwright.capture.opaque import TensorSlot, with_tensors
from shardwright.capture.passes.simplify import drop_idle_nodes, drop_unused_nodes
from shardwright.capture.recorder import Recorder
from shardwright.ir import ops
from shardwright.ir.graph import Graph, Node, Value
from shardwright.layout.placements import FactorShard
from shardwright.layout.sizes import Size, is_symbolic, quotient, typical
from shardwright.rules import find_rule
from shardwright.rules.strategies import cut_of, split_of
from shardwright.torch_private import Args, Kwargs
from shardwright.utils.frames import is_users
from shardwright.utils.trees import leaves, map_leaves

aten = torch.ops.aten
_ODD = FactorShard(-1)  # the size is in several dims, or not as a factor
_FILLS = (aten.full.default, aten.zeros.default, aten.ones.default)


def summarise(
    signature: Signature,
    call: tuple[Args, Kwargs],
    recorder: Recorder,
    tracing: Callable[[], Any],
) -> Summary | None:
    """None unless it only computes tensors from its arguments, and can be split along some dim."""
    symbols = Symbols(recorder.inference.shapes, {})
    sizes = [symbols.size(number, size) for number, size in enumerate(signature.sizes)]
    inputs = []
    for one in signature.operands:
        shape = [1 if dim is None else dim[0] * sizes[dim[1]] for dim in one.dims]
        meta = dense(shape, one.dtype, signature.device, one.requires_grad)
        inputs.append(recorder.add_source(ops.Source("input", ""), meta))
    sources = list(map(recorder.read, inputs))
    args, kwargs = with_tensors(call, inputs)
    counted: list[Any] = []
    branches: list[tuple[Any, bool]] = []
    autocast = torch.autocast(signature.device.type, signature.autocast, bool(signature.autocast))
    with autocast, torch.enable_grad(), tracing(), _watching(counted, branches):
        returned = signature.function(*args, **kwargs)
    results = [x for x in leaves([returned]) if x is not None]
    has_other_sources = any(n.source.name not in ("", ops.LITERAL) for n, _ in recorder.sources)
    if (
        has_other_sources
        or not (results and all(isinstance(x, Tensor) for x in results))
        or any(node.results[0] is not memory.value for node, memory in recorder.sources)
        or any(n.random or n.reveals or isinstance(n.op, ops.Opaque) for n in recorder.nodes)
        or any(x.alias.memory is y.alias.memory for x in results for y in inputs)  # type: ignore[attr-defined]
        or recorder.values.guards.sequence
    ):
        return None
    outputs = list(map(recorder.read, results))
    graph = Graph([*(node for node, _ in recorder.sources), *recorder.nodes], sources, outputs, [])
    symbols.convert_graph(graph)
    drop_idle_nodes(graph)
    drop_unused_nodes(graph)
    ours = [symbols.convert(size) for size in sizes]
    looped = {s for x in map(symbols.convert, counted) for s in getattr(x, "free_symbols", ())}
    dims = [[_dim(size, ours, looped) for size in value.shape] for value in outputs]
    if any(dim is NotImplemented for shape in dims for dim in shape):
        return None
    conditions = [(symbols.convert(condition), outcome) for condition, outcome in branches]
    free = {
        number
        for number, symbol in enumerate(ours)
        if is_symbolic(symbol)
        and symbol not in looped
        and not _mentions([condition for condition, _ in conditions], symbol)
        and _passes_through(graph, symbol)
    }
    if not free:
        return None
    # Sizes that the trace found to be equal are one factor.
    firsts = {number: ours.index(symbol) for number, symbol in enumerate(ours)}
    elements = prod(map(typical, outputs[0].shape))
    return Summary(
        map_leaves(lambda x: None if x is None else TensorSlot, returned),
        tuple(
            Operand(tuple(d), v.dtype, v.requires_grad) for d, v in zip(dims, outputs, strict=True)
        ),
        {number: firsts[number] for number in free},
        partial(_holds, [pair for pair in conditions if is_symbolic(pair[0])], ours),
        sum(node.flops for node in graph.nodes) / elements,
        _saved_bytes(graph) / elements,
    )


@contextmanager
def _watching(counted: list[Any], branches: list[tuple[Any, bool]]) -> Iterator[None]:
    """Notes the sizes that the function counts up to, and its branches on sizes."""

    def index(original: Callable[[object], int], size: Any) -> int:
        if not is_users(sys._getframe(2).f_code.co_filename):
            return original(size)
        counted.append(size)
        return size.node.hint

    def truth(original: Callable[[object], bool], condition: Any) -> bool:
        outcome = original(condition)
        if is_users(sys._getframe(2).f_code.co_filename):
            branches.append(
                (condition if type(condition) is torch.SymBool else condition != 0, outcome)
            )
        return outcome

    with (
        torch_private.intercept(torch.SymInt, "__index__", index),
        torch_private.intercept(torch.SymInt, "__bool__", truth),
        torch_private.intercept(torch.SymBool, "__bool__", truth),
    ):
        yield


def _dim(size: Size, symbols: Sequence[Size], looped: set[Size]) -> Any:
    """A result's size as a multiple of a symbol, or of none, which has the number -1."""
    if size == 1:
        return None
    for number, symbol in enumerate(symbols):
        if is_symbolic(symbol) and type(factor := quotient(size, symbol)) is int:
            return factor, number
    if type(size) is not int:
        return NotImplemented
    # A list of each step's result has become a constant, which may also be a coincidence.
    return NotImplemented if looped else (size, -1)


def _holds(
    conditions: list[tuple[sympy.Basic, bool]], symbols: Sequence[Size], sizes: Sequence[Any]
) -> bool:
    """The trace may also have fixed a symbol, or tied it to another. This adds guards."""
    pairs = list(zip(symbols, sizes, strict=True))
    values = {symbol: size for symbol, size in pairs if isinstance(symbol, sympy.Symbol)}
    return all(
        torch_private.interpret(sympy.sympify(expression), values) == wanted
        for expression, wanted in pairs
    ) and all(bool(torch_private.interpret(c, values)) == outcome for c, outcome in conditions)


def _passes_through(graph: Graph, symbol: Size) -> bool:
    """Whether every op works on shards along this size, and none uses it as a number."""

    def split(value: Value) -> FactorShard | None:
        dims = [dim for dim, size in enumerate(value.shape) if _mentions(size, symbol)]
        inner = quotient(value.shape[dims[0]], symbol) if len(dims) == 1 else None
        return (
            FactorShard(dims[0], 1, inner)
            if dims and type(inner) is int
            else _ODD
            if dims
            else None
        )

    for node in graph.nodes:
        splits = [split(value) for value in (*node.operands, *node.results)]
        numbers = any(_mentions(x, symbol) for x in leaves((node.args, node.kwargs)))
        if _ODD in splits:
            return False
        if isinstance(node.op, ops.Source) or not (numbers or any(splits)):
            continue
        if node.op in _FILLS and not _mentions(node.args[1:], symbol):
            continue
        if not all(splits[len(node.operands) :]) or not _splits_so(node, splits, numbers):
            return False
    return all(map(split, graph.outputs))


def _mentions(item: object, symbol: Size) -> bool:
    return any(symbol in getattr(x, "free_symbols", ()) for x in leaves([item]))


def _splits_so(node: Node, splits: list[FactorShard | None], has_size_arguments: bool) -> bool:
    rule, last = find_rule(node), splits[-1]
    if node.op is aten.repeat_interleave.self_int and not has_size_arguments:
        return True  # each index becomes a run of them, as the shapes say
    cut = cut_of(rule, len(splits) - 1, last) if rule and last and node.operands else None
    if rule is None or cut is None or (has_size_arguments and not rule.resize):
        return False
    needs_kernel = rule.kernel and (rule.kernel_for is None or cut.factor in rule.kernel_for)
    return not needs_kernel and all(split_of(rule, i, cut) == one for i, one in enumerate(splits))


def _saved_bytes(graph: Graph) -> float:
    saved = {n.operands[i].bases()[-1] for n in graph.nodes for i in n.saved.operands}
    saved |= {n.results[i] for n in graph.nodes for i in n.saved.results}
    scratch = (
        n.saved.scratch * prod(map(typical, n.results[0].shape))
        for n in graph.nodes
        if n.saved.scratch
    )
    return sum(prod(map(typical, value.shape)) * value.dtype.itemsize for value in saved) + sum(
        scratch
    )

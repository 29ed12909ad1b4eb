"""Answers forward when it asks for the values in a tensor.

What follows cheaply from inputs and buffers is worked out, and becomes a guard. A branch on an
activation is guessed, and the program checks the guess when it gets there.
"""

from collections.abc import Callable
from enum import IntEnum
from math import prod
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright.capture import value_guards
from shardwright.capture.assumptions import Assumptions
from shardwright.capture.failures import Uncapturable
from shardwright.capture.fake_eval import Inference
from shardwright.capture.flops import example_value
from shardwright.capture.value_guards import Check, Evaluation, Step, ValueGuards
from shardwright.ir import ops
from shardwright.ir.graph import Node, Value
from shardwright.utils.trees import SYMBOLIC_NUMBERS, leaves

aten = torch.ops.aten
_MOST_CONSTANT_ELEMENTS = 1 << 20
_MOST_WEIGHT_ELEMENTS = 1 << 10  # a gate or a temperature, and not an embedding


class Origin(IntEnum):
    """The least predictable thing that a value follows from."""

    CONSTANT = 0
    STATE = 1  # buffers, small weights and sizes
    INPUT = 2
    ACTIVATION = 3  # too costly to work out twice, or without values as yet


class Values:
    """The values that one capture has read."""

    def __init__(self, assumed: Assumptions, inference: Inference, device: torch.device) -> None:
        self.assumed, self._inference = assumed, inference
        self.real: dict[Value, Tensor] = {}  # of each source, as it was before forward
        self.guards = ValueGuards([], device)
        self.outcomes: tuple[bool, ...] = ()
        self.read_count = 0
        self.examples: dict[sympy.Symbol, int] = {}  # of sizes that depend on data
        self._evaluation = Evaluation(self.real, device, _example)
        self._origins: dict[Node, Origin] = {}
        self._guarded: set[Node] = set()

    def origin(self, value: Value) -> Origin:
        for node in _ancestors(value, self._origins.__contains__):
            inherited = (self._origins[operand.node] for operand in node.operands)
            self._origins[node] = max([self._own_origin(node), *inherited])
        return self._origins[value.node]

    def _own_origin(self, node: Node) -> Origin:
        if isinstance(source := node.op, ops.Source):
            x = self.real[node.results[0]]
            if x.is_meta or (node.is_parameter and x.numel() > _MOST_WEIGHT_ELEMENTS):
                return Origin.ACTIVATION
            if not self.assumed.may_read_shards and (node.is_parameter or isinstance(x, DTensor)):
                return Origin.ACTIVATION
            if source.kind == "input":
                return Origin.INPUT
            return Origin.CONSTANT if source.name == ops.LITERAL else Origin.STATE
        symbols = [x for x in leaves((node.args, node.kwargs)) if isinstance(x, SYMBOLIC_NUMBERS)]
        is_costly = node.flops or isinstance(node.op, (ops.Opaque, ops.Attention))
        if is_costly or node.random or any(x.node.hint is None for x in symbols):
            return Origin.ACTIVATION
        elements = max(prod(map(example_value, value.shape)) for value in node.results)
        return Origin.STATE if symbols or elements > _MOST_CONSTANT_ELEMENTS else Origin.CONSTANT

    def evaluate(self, value: Value) -> Tensor:
        known = self._evaluation.known
        with self._inference.outer_dispatch():
            for node in _ancestors(value, lambda node: node.results[0] in known):
                self._evaluation.run(_step(node))
        return known[value]

    def read(self, value: Value, how: Callable[[Tensor], object] = value_guards.contents) -> Any:
        """For a value that is no activation. The graph then holds only while it reads the same."""
        self.read_count += 1
        x, origin = self.evaluate(value), self.origin(value)
        with self._inference.outer_dispatch():
            seen = how(x)
        if origin is not Origin.CONSTANT and not self.assumed.is_estimate:
            nodes = _ancestors(value, self._guarded.__contains__)
            self._guarded.update(nodes)
            self.guards.sequence += [*map(_step, nodes), Check(value, how, seen)]
            self.guards.fix_inputs |= origin is Origin.INPUT and not isinstance(seen, bool)
        return seen

    def make_up(self, value: Value) -> bool:
        """For an estimate, takes an activation for ones. Returns whether it did."""
        if self.origin(value) is not Origin.ACTIVATION:
            return False
        with self._inference.outer_dispatch():
            for one in value.node.results:
                ones = torch.ones((), dtype=one.dtype, device=self.guards.device)
                self._evaluation.known[one] = ones.expand([*map(example_value, one.shape)])
        self._origins = {
            node: origin
            for node, origin in self._origins.items()
            if origin is not Origin.ACTIVATION
        } | {value.node: Origin.STATE}
        return True

    def guess(self, earlier: list[Node]) -> tuple[bool, ...]:
        """The outcomes so far, and last that of a new branch on an activation."""
        if any(node.random for node in earlier):
            raise Uncapturable("It branches on values that depend on random numbers.")
        repeatable = not any(isinstance(node.op, ops.Opaque) for node in earlier)
        if not (self.assumed.may_guess and repeatable):
            raise Uncapturable("It branches on the values of an activation.")
        known = self.assumed.outcomes[len(self.outcomes) :]
        self.outcomes += known[:1] or self.outcomes[-1:] or (False,)
        return self.outcomes


def foregone(value: Value) -> bool | None:
    """Layer drop asks `torch.rand([]) < rate` even when the rate is zero."""
    node = value.node
    if node.op is not aten.lt.Scalar or node.operands[0].node.op is not aten.rand.default:
        return None
    return False if node.args[1] <= 0 else True if node.args[1] >= 1 else None


def _example(item: Any) -> object:
    return item.node.hint if isinstance(item, SYMBOLIC_NUMBERS) else item


def _step(node: Node) -> Step:
    return Step(node.op, (node.args, node.kwargs), node.results)


def _ancestors(value: Value, is_done: Callable[[Node], bool]) -> list[Node]:
    """The nodes that lead to a value, each after its operands."""
    found: dict[Node, None] = {}
    stack = [value.node]
    while stack:
        node = stack[-1]
        if node in found or is_done(node):
            stack.pop()
        elif waiting := [v.node for v in node.operands if not (v.node in found or is_done(v.node))]:
            stack += waiting
        else:
            found[stack.pop()] = None
    return list(found)

"""Turns writes to tensors, and to views of them, into new values."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shardwright.ir import ops
from shardwright.ir.graph import Value, fill
from shardwright.ir.ops import op_name

aten = torch.ops.aten
_KEEP_THE_START = (aten.reshape.default, aten.permute.default, aten.alias.default)
Emit = Callable[..., Value]  # (op, args, result) -> result, with a node added to the graph


@dataclass(eq=False)
class Memory:
    """What the model sees as one block of memory."""

    value: Value
    contiguous: bool  # as it was allocated, which writes do not change
    tensors: list[weakref.ref] = field(default_factory=list)


@dataclass(eq=False)
class Alias:
    """Ties a traced tensor to its value in the graph."""

    memory: Memory
    path: tuple[Value, ...]  # the results of the view ops that lead here from the memory
    value: Value
    derived_from: Value  # `value` is stale once the memory holds another

    def view(self, value: Value) -> "Alias":
        return Alias(self.memory, (*self.path, value), value, self.memory.value)

    def ordered_base(self) -> "Alias | None":
        """All the memory, if it is in order and this view starts where it does."""
        starts_there = all(step.node.op in _KEEP_THE_START for step in self.path)
        value = self.memory.value
        return (
            Alias(self.memory, (), value, value)
            if starts_there and self.memory.contiguous
            else None
        )

    def read(self, emit: Emit) -> Value:
        if self.derived_from is not self.memory.value:
            self.value, self.derived_from = self._replay(emit)[-1], self.memory.value
        return self.value

    def write(self, value: Value, emit: Emit) -> None:
        for step, parent in reversed(list(zip(self.path, self._replay(emit), strict=False))):
            value = _put_back(step, parent, value, emit)
        self.memory.value = value
        if value.requires_grad:
            for tensor in [t for ref in self.memory.tensors if (t := ref()) is not None]:
                if all(step.node.op is not aten.detach.default for step in tensor.alias.path):
                    tensor.requires_grad_()

    def _replay(self, emit: Emit) -> list[Value]:
        """The memory's current value, and then each view along the path of it."""
        values = [self.memory.value]
        for step in self.path:
            node = step.node
            tracks = values[-1].requires_grad and node.op is not aten.detach.default
            results = [
                Value(v.shape, v.dtype, tracks, v.contiguous, v.on_host) for v in node.results
            ]
            args, kwargs = fill(node, [values[-1], *node.operands[1:]])
            emit(node.op, args, *results, kwargs=kwargs, single=node.single, view=True)
            values.append(results[step.index])
        return values


def fresh(value: Value) -> Alias:
    return Alias(Memory(value, value.contiguous), (), value, value)


def attach(tensor: Any, alias: Alias) -> Tensor:
    tensor.alias = alias
    alias.memory.tensors.append(weakref.ref(tensor))
    return tensor


def _put_back(step: Value, parent: Value, new: Value, emit: Emit) -> Value:
    """`parent` with `new` in place of the view `step` of it."""
    node = step.node
    result = parent.like()
    result.requires_grad |= new.requires_grad
    if node.op is aten.reshape.default:
        return emit(node.op, (new, list(parent.shape)), result, view=True)
    if node.op is aten.permute.default:
        order = node.args[1]
        return emit(node.op, (new, [order.index(d) for d in range(len(order))]), result, view=True)
    if node.op is aten.slice.Tensor:
        return emit(aten.slice_scatter.default, (parent, new, *node.args[1:]), result)
    if node.op is aten.select.int:
        return emit(aten.select_scatter.default, (parent, new, *node.args[1:]), result)
    if node.op is aten.detach.default:
        return emit(ops.overwrite, (parent, new), result) if parent.requires_grad else new
    if node.op is aten.alias.default:
        return new
    args, kwargs = fill(node, [None, *node.operands[1:]])
    writer = _WriteThrough(node.function, step.index)
    return emit(writer, (parent, new, *args[1:]), result, kwargs=kwargs)


@dataclass(frozen=True)
class _WriteThrough:
    """Writes through any view op, on a copy."""

    view: Callable[..., Tensor]
    index: int

    @property
    def __name__(self) -> str:
        return f"write_through_{op_name(self.view)}"

    def __call__(self, base: Tensor, new: Tensor, *args: Any, **kwargs: object) -> Tensor:
        base = base.clone(memory_format=torch.contiguous_format)
        if self.view is aten.split_with_sizes.default:  # autograd bars writes to its results
            sizes, dim = args
            base.narrow(dim, sum(sizes[: self.index]), sizes[self.index]).copy_(new)
        else:
            self.view(base, *args, **kwargs).copy_(new)
        return base

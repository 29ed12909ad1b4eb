"""The captured forward pass: a list of ops that mutate nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch.utils.checkpoint import noop_context_fn

from shardwright import torch_private
from shardwright.ir.experts import Experts
from shardwright.ir.ops import Attention, OnCopies, Op, Source
from shardwright.layout.placements import DTensorDims
from shardwright.layout.sizes import Shape, Size, depends_on_data
from shardwright.torch_private import Args, Kwargs
from shardwright.utils.trees import leaves, map_leaves


@dataclass(eq=False, slots=True)
class Value:
    """A tensor as the one-device program has it."""

    shape: Shape
    dtype: torch.dtype
    requires_grad: bool = False
    contiguous: bool = True
    on_host: bool = False  # forward keeps it on the CPU, although the model is on a GPU
    node: Node = field(init=False, repr=False)
    index: int = 0  # among the results of `node`

    def like(self, shape: Shape | None = None) -> Value:
        shape = self.shape if shape is None else shape
        return Value(shape, self.dtype, self.requires_grad, on_host=self.on_host)

    def bases(self) -> list[Value]:
        """This value, the one that it is a view of, and so on to the owner of the memory."""
        chain = [self]
        while chain[-1].node.view:
            chain.append(chain[-1].node.operands[0])
        return chain


@dataclass(eq=False)
class Scope:
    """One call of a module, or one call of `checkpoint`."""

    name: str  # the module's path; a checkpoint has the path of the module that opened it
    checkpoint: Kwargs | None = None  # the options to call `checkpoint` with
    first: Scope | None = None  # for a repeated block, the first call of its kind

    @property
    def is_selective(self) -> bool:
        return bool(self.checkpoint and self.checkpoint["context_fn"] is not noop_context_fn)


class Saved(NamedTuple):
    """What autograd keeps of an op until backward."""

    operands: tuple[int, ...] = ()
    results: tuple[int, ...] = ()
    scratch: float = 0.0  # other bytes, per element of the first result


class RowDims(NamedTuple):
    """The dims of a tensor that have the batch and the tokens. One dim may have both."""

    batch: int | None
    tokens: int | None

    @property
    def has_both(self) -> bool:
        return None not in self


class LiveOnly(NamedTuple):
    """Of an op that treats rows alone: only some rows of its results can reach the loss."""

    rows: int  # the number of that set of rows
    dims: tuple[RowDims, ...]  # of the operands, and then the results
    mask: int | None = None  # for an attention, the number of its mask


@dataclass(eq=False, slots=True)
class Node:
    """One call of an op. Its tensors are `Value`s, wherever they are among its arguments."""

    op: Op
    args: Args
    kwargs: Kwargs
    results: list[Value]
    scope: tuple[Scope, ...] = ()
    single: bool = True  # the op returns a tensor, not a sequence of them
    random: bool = False
    view: bool = False
    autocast: torch.dtype | None = None  # set where casts happen inside the op
    saved: Saved = field(default_factory=Saved)
    reveals: tuple[tuple[Size, int, int | None], ...] = ()  # symbol, result, dim (None: its item)
    expects: tuple[bool, ...] = ()  # of a branch: the outcomes that were guessed, its own last
    annotations: Mapping[str, object] | None = None
    # Of the operands and of the results, where the user has given them.
    placements: tuple[tuple[DTensorDims, ...], tuple[DTensorDims, ...]] | None = None
    kept_by_policy: bool = False  # a selective checkpoint saves its results
    flops: int = 0  # of its matrix products; for `local_map`, on the fullest rank
    live: LiveOnly | None = None
    operands: list[Value] = field(init=False)
    representative: Node = field(init=False, repr=False)  # itself in the first repeated block

    def __post_init__(self) -> None:
        self.operands = [x for x in leaves((self.args, self.kwargs)) if type(x) is Value]
        self.representative = self
        for index, value in enumerate(self.results):
            value.node, value.index = self, index

    def replace_operands(self, new: Mapping[Value, Value]) -> None:
        if any(value in new for value in self.operands):
            self.args, self.kwargs = fill(self, [new.get(value, value) for value in self.operands])
            self.operands = [new.get(value, value) for value in self.operands]

    def named(self) -> Kwargs:
        """The arguments by name, with defaults filled in."""
        op = self.op.op if isinstance(self.op, OnCopies) else self.op
        assert isinstance(op, torch_private.OpOverload)
        return torch_private.named_arguments(op, self.args, self.kwargs)

    @property
    def source(self) -> Source:
        """The op, where it is known to be of this kind. So too the next three."""
        assert isinstance(self.op, Source)
        return self.op

    @property
    def attention(self) -> Attention:
        assert isinstance(self.op, Attention)
        return self.op

    @property
    def experts(self) -> Experts:
        assert isinstance(self.op, Experts)
        return self.op

    @property
    def function(self) -> Callable[..., Any]:
        assert callable(self.op)
        return self.op

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.op, Source) and self.op.kind == "parameter"

    @property
    def module(self) -> str:
        return self.scope[-1].name if self.scope else ""

    @property
    def block(self) -> Scope | None:
        for scope in self.scope:
            if scope.first:
                return scope
        return None

    @property
    def runs_on_host(self) -> bool:
        """Whether a result or a gradient of it is on the CPU, where NCCL cannot reach it."""
        tracked = (value for value in self.operands if value.requires_grad)
        return any(value.on_host for value in (*self.results, *tracked))

    @property
    def has_data_dependent_shape(self) -> bool:
        return any(depends_on_data(n) for v in (*self.operands, *self.results) for n in v.shape)


@dataclass(eq=False)
class Graph:
    """The whole of one forward, as one device would run it."""

    nodes: list[Node]  # in the order to run them, sources first
    inputs: list[Value]
    outputs: list[Value]
    writes: list[tuple[Value, Value]]  # a source that forward changed in place, and its last value
    # If the graph is only an estimate: the modules that will run as written, and why.
    as_written: Mapping[str, str] = field(default_factory=dict)

    def replace(self, new: Mapping[Value, Value]) -> None:
        """Redirects every use of each key to its value."""
        for node in self.nodes:
            node.replace_operands(new)
        self.outputs = [new.get(value, value) for value in self.outputs]
        self.writes = [(source, new.get(value, value)) for source, value in self.writes]

    def consumers(self) -> dict[Value, list[Node]]:
        found: dict[Value, list[Node]] = {v: [] for node in self.nodes for v in node.results}
        for node in self.nodes:
            for value in node.operands:
                found[value].append(node)
        return found

    def behind(self, values: Iterable[Value]) -> list[Node]:
        """The nodes that must run to make them, in order."""
        needed = {value.node for value in values}
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(value.node for value in node.operands)
        return [node for node in self.nodes if node in needed and callable(node.op)]

    def trains(self) -> bool:
        return any(value.requires_grad for value in self.outputs)

    def shared_outputs(self) -> list[bool]:
        """The graph has dropped copies, but callers may write to what they are given."""
        roots = [value.bases()[-1] for value in self.outputs]
        return [not callable(root.node.op) or root in roots[:i] for i, root in enumerate(roots)]

    def has_host_gradients(self) -> bool:
        """Autograd's threads for the CPU and the GPU would then race, and reorder collectives."""
        return any(v.on_host and v.requires_grad for node in self.nodes for v in node.results)

    def final_values(self) -> list[Value]:
        return [*self.outputs, *(value for _, value in self.writes)]


def fill(node: Node, operands: Iterable[object]) -> tuple[Args, Kwargs]:
    """The node's arguments with `operands` in place of its own."""
    supply = iter(operands)
    return map_leaves(lambda x: next(supply) if type(x) is Value else x, (node.args, node.kwargs))

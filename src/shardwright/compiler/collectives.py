"""Collectives as graph ops: one starts a transfer, and another waits for it.

Each op takes the token of the one before it. No compiler can then reorder or drop one, so a rank
that runs a graph issues the same collectives, in the same order, as one that runs eagerly.
"""

import itertools
import operator
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from shardwright.compiler.arguments import RuntimeInteger

Wait = Callable[[], Tensor]

_LIBRARY = torch.library.Library("shardwright", "FRAGMENT")
_LIBRARY.define(
    "start_collective(Tensor? after, Tensor x, SymInt handle, int chunk_count) -> Tensor"
)
_LIBRARY.define(
    "wait_collective(Tensor? after, Tensor started, SymInt[] shape, ScalarType dtype)"
    " -> (Tensor, Tensor)"
)
_START = torch.ops.shardwright.start_collective.default
_WAIT = torch.ops.shardwright.wait_collective.default
_ALIGNMENT_BYTES = 16  # that Inductor expects of an op's result
_HANDLES = itertools.count()
_COLLECTIVES: "weakref.WeakValueDictionary[int, GraphCollective]" = weakref.WeakValueDictionary()
_PENDING_ATTRIBUTE = "_shardwright_pending"


class GraphCollective:
    """A collective that a graph can start."""

    def __init__(self, start: Callable[[Tensor, int], Wait]) -> None:
        """`start(x, chunk_count)` begins the transfer of `x`, one of so many equal chunks."""
        self.start, self._number = start, next(_HANDLES)
        _COLLECTIVES[self._number] = self

    def create_handle(self) -> RuntimeInteger:
        """Returns the number by which graphs refer to this object, which keeps it alive."""
        handle = RuntimeInteger(self._number)
        vars(handle)["collective"] = self
        return handle


def start_collective(x: Tensor, handle: int, chunk_count: int, shape: Sequence[int]) -> Wait:
    """Starts a `GraphCollective` whose result has `shape`. Not differentiable."""
    started = _START(None, x.detach(), handle, chunk_count)
    return partial(_wait_for_result, started, shape, x.dtype)


def _wait_for_result(started: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return _WAIT(None, started, shape, dtype)[0]


def _create_token(like: Tensor) -> Tensor:
    return like.new_empty(1, dtype=torch.uint8)


def _run_start(after: Tensor | None, x: Tensor, handle: int, chunk_count: int) -> Tensor:
    token = _create_token(x)
    vars(token)[_PENDING_ATTRIBUTE] = x, _COLLECTIVES[handle].start(x, chunk_count)
    return token


def _run_wait(
    after: Tensor | None, started: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    x, wait = vars(started).pop(_PENDING_ATTRIBUTE)
    result = wait().contiguous()
    is_misaligned = result.storage_offset() * result.itemsize % _ALIGNMENT_BYTES
    if is_misaligned or result.untyped_storage() is x.untyped_storage():
        result = result.clone()
    return result, _create_token(started)


_LIBRARY.impl(_START, _run_start, "CompositeExplicitAutograd")
_LIBRARY.impl(_WAIT, _run_wait, "CompositeExplicitAutograd")


@torch.library.register_fake(_START, lib=_LIBRARY)
def _start_fake(after: Tensor | None, x: Tensor, handle: int, chunk_count: int) -> Tensor:
    return _create_token(x)


@torch.library.register_fake(_WAIT, lib=_LIBRARY)
def _wait_fake(
    after: Tensor | None, started: Tensor, shape: Sequence[int], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return started.new_empty(shape, dtype=dtype), _create_token(started)


def chain_collectives(nodes: Sequence[fx.Node], token: fx.Node | None) -> fx.Node | None:
    """Orders the collectives among `nodes` after `token`. Returns the last one's token."""
    for node in nodes:
        if node.target is _START:
            node.update_arg(0, token)
            token = node
        elif node.target is _WAIT:
            node.update_arg(0, token)
            with node.graph.inserting_after(node):
                token = node.graph.call_function(operator.getitem, (node, 1))
            values: Any = node.meta["val"]
            token.meta["val"] = values[1]
    return token

"""Lets the owner of a weight take its gradient from a backward graph, bypassing autograd.

Autograd would convert the gradient to the weight's dtype, and cannot postpone computing it.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from shardwright.torch_private import OpOverload

aten = torch.ops.aten
_ATTRIBUTE = "_shardwright_gradient_sink"
_HALF_DTYPES = (torch.float16, torch.bfloat16)


class GradientRoute(NamedTuple):
    """What a sink takes. Graphs are specialized on it."""

    dtype: torch.dtype | None = None  # the computed gradient, in this dtype
    deferred_op: OpOverload | None = None  # the operands, if this op computes the gradient


class GradientSink(ABC):
    """Receives the gradient of one weight."""

    route: GradientRoute

    @abstractmethod
    def receive_gradient(self, *tensors: Tensor) -> None:
        """Takes the gradient, or the operands of `route.deferred_op`."""

    def attach_to(self, weight: Tensor) -> None:
        vars(weight)[_ATTRIBUTE] = self


def get_gradient_sink(weight: Tensor) -> GradientSink | None:
    return weight.__dict__.get(_ATTRIBUTE)


def get_gradient_route(weight: Tensor) -> GradientRoute | None:
    sink = weight.__dict__.get(_ATTRIBUTE)
    return sink and sink.route


def route_gradient(node: fx.Node, route: GradientRoute | None) -> Sequence[fx.Node] | None:
    """Returns the nodes of a backward graph that a sink receives for the gradient `node`.

    Returns None if the gradient must go through autograd.
    """
    if route is None:
        return None
    matmul, is_transposed = _skip_transposes(node)
    is_private = len(matmul.users) == 1
    with node.graph.inserting_before(node.next):
        if route.deferred_op is not None:
            if matmul.target is not route.deferred_op or not is_private:
                return None
            operands: Any = matmul.args
            if is_transposed:  # only `mm` has a matrix as its result
                return [_add_node(aten.permute.default, x, [1, 0]) for x in reversed(operands)]
            return operands
        value = node.meta["val"]
        if value.dtype not in _HALF_DTYPES or route.dtype != torch.float32:
            return None
        if not (value.is_cuda and is_private and matmul.target is aten.mm.default):
            return [_add_node(torch.ops.prims.convert_element_type.default, node, route.dtype)]
        widened = _add_node(aten.mm.dtype, *matmul.args, route.dtype)
        return [_add_node(aten.permute.default, widened, [1, 0]) if is_transposed else widened]


def _skip_transposes(node: fx.Node) -> tuple[fx.Node, bool]:
    is_transposed = False
    while len(node.users) == 1 and (
        node.target is aten.t.default
        or (node.target is aten.permute.default and list(node.args[1]) == [1, 0])  # type: ignore[arg-type]
    ):
        node, is_transposed = node.all_input_nodes[0], not is_transposed
    return node, is_transposed


def _add_node(op: OpOverload, first: Any, *others: Any) -> fx.Node:
    node = first.graph.call_function(op, (first, *others))
    with first.meta["val"].fake_mode:
        node.meta["val"] = op(*fx.map_arg(node.args, lambda argument: argument.meta["val"]))
    return node

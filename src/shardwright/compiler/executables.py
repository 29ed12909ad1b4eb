"""The two ways to run one call of a compiled function: as graphs, or as eager ops."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.compiler.gradient_sinks import GradientSink
from shardwright.compiler.tracing import TracedGraphs
from shardwright.torch_private.inductor import BoxedFunction

Gradients = Sequence[Tensor | None]


class GraphExecutable:
    """A compiled forward graph and its backward graph."""

    def __init__(
        self, graphs: TracedGraphs, forward: BoxedFunction, backward: BoxedFunction | None
    ) -> None:
        self._forward, self._backward = forward, backward
        self.output_count, self.is_differentiable = graphs.output_count, graphs.is_differentiable
        self._gradients = graphs.gradients
        self._tangent_orders = {
            index: None if order == tuple(range(len(order))) else order
            for index, order in graphs.tangent_orders.items()
        }
        self.used_outputs: Collection[int] = self._tangent_orders.keys()
        self._backward_inputs = graphs.backward_inputs
        self._input_count = len(graphs.forward.graph.find_nodes(op="placeholder"))
        self._saved_results = [
            index - self._input_count
            for index in graphs.backward_inputs
            if index >= self._input_count
        ]

    def run_forward(self, inputs: list[Any]) -> tuple[Sequence[Tensor], list[Any]]:
        """Returns the outputs, and the tensors and integers to pass to `run_backward`."""
        results = self._forward(inputs)
        return results[: self.output_count], [results[index] for index in self._saved_results]

    def run_backward(
        self, inputs: list[Any], saved: list[Any], output_gradients: Gradients
    ) -> list[tuple[Sequence[Tensor], bool]]:
        """Empties `saved`. Returns each tensor input's results, and whether its sink gets them."""
        assert self._backward is not None
        saved.reverse()
        arguments = [
            inputs[index] if index < self._input_count else saved.pop()
            for index in self._backward_inputs
        ]
        for index, order in self._tangent_orders.items():
            arguments.append(_to_dim_order(output_gradients[index], order))  # type: ignore[arg-type]
        results = self._backward(arguments)
        return [(results[span], is_routed) for span, is_routed in self._gradients]


def _to_dim_order(x: Tensor, order: tuple[int, ...] | None) -> Tensor:
    if order is None:
        return x.contiguous()
    return x.permute(order).contiguous().permute([order.index(dim) for dim in range(x.ndim)])


def split_gradient(
    results: Sequence[Tensor],
    is_routed: bool,
    row_counts: Sequence[int],
    sinks: Sequence[GradientSink | None],
) -> Gradients:
    """Returns autograd's gradient for each member of a tensor input, after serving the sinks."""
    if not results:
        return [None] * len(sinks)
    first, *others = results
    parts = first.split_with_sizes(list(row_counts)) if len(sinks) > 1 else [first]
    if not is_routed:
        return parts
    for part, sink in zip(parts, sinks, strict=True):
        assert sink is not None
        sink.receive_gradient(part, *others)
    return [None] * len(sinks)


def differentiate_eagerly(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    output_gradients: Gradients,
    retain_graph: bool,
) -> Gradients:
    """Returns the gradient of each input. Builds a graph if grad mode is enabled."""
    pairs = zip(outputs, output_gradients, strict=True)
    roots = [(x, gradient) for x, gradient in pairs if gradient is not None and x.requires_grad]
    leaves = [x for x in inputs if x.requires_grad]
    if not roots:
        return [None] * len(inputs)
    computed = iter(
        torch.autograd.grad(
            [x for x, _ in roots],
            leaves,
            [gradient for _, gradient in roots],
            retain_graph=retain_graph,
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
    )
    return [next(computed) if x.requires_grad else None for x in inputs]


def run_with_private_graph(
    function: Callable[[Sequence[Tensor]], Sequence[Tensor]], tensors: Sequence[Tensor]
) -> tuple[Sequence[Tensor], list[Tensor]]:
    """Runs `function` on new leaves. Returns its outputs and those leaves."""
    leaves = [x.detach().requires_grad_(x.requires_grad) for x in tensors]
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(*[Tensor.detach] * 2):
        return function(leaves), leaves

"""Traces a function and its backward into one graph, and connects the two that it is split into."""

from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from shardwright.compiler.arguments import list_tensor_structures, rebuild_arguments
from shardwright.compiler.collectives import chain_collectives
from shardwright.compiler.gradient_sinks import route_gradient
from shardwright.compiler.partitioning import SavePolicy, partition_graph
from shardwright.compiler.signature import Signature
from shardwright.torch_private import inductor


@dataclass
class TracedGraphs:
    """The graphs of one function. Both take symbols, runtime integers and then tensors."""

    forward: fx.GraphModule  # returns the outputs, and then what it saves
    output_count: int
    is_differentiable: list[bool]  # for each output
    has_collectives: bool
    backward: fx.GraphModule | None = None  # takes `backward_inputs`, and then the tangents
    # Indices into forward's inputs followed by forward's results.
    backward_inputs: list[int] = field(default_factory=list)
    # For each output with a tangent: its index, and its dims by falling stride.
    tangent_orders: dict[int, tuple[int, ...]] = field(default_factory=dict)
    # For each tensor input: backward's results for it, and whether its sink receives them.
    gradients: list[tuple[slice, bool]] = field(default_factory=list)


def trace_function(
    function: Callable[..., Sequence[Tensor]],
    structure: Sequence[Hashable],
    signature: Signature,
    *,
    policy: SavePolicy,
    unused_outputs: Collection[int] | None,
    decompose: bool,
) -> TracedGraphs:
    """Traces `function` on the fake inputs of `signature`.

    Args:
        unused_outputs: The outputs that will get no gradient. None traces forward alone.
        decompose: Whether to decompose ops for Inductor.
    """
    scalars = [*signature.symbols, *signature.integers]
    is_differentiable: list[bool] = []
    tangent_orders: dict[int, tuple[int, ...]] = {}

    def run_joint(*inputs: Any) -> tuple[Any, ...]:
        tensors = inputs[len(scalars) :]
        arguments = rebuild_arguments(structure, tensors, signature.sizes, signature.integers)
        with torch.set_grad_enabled(unused_outputs is not None):
            outputs = list(function(*arguments))
        is_differentiable.extend(unused_outputs is not None and x.requires_grad for x in outputs)
        used = [i for i, x in enumerate(is_differentiable) if x and i not in (unused_outputs or ())]
        if not used:
            return tuple(outputs)
        tangents = [torch.empty_like(outputs[index]) for index in used]
        tangent_orders.update(zip(used, map(_sort_dims_by_stride, tangents), strict=True))
        leaves = [x for x in tensors if x.requires_grad]
        roots = [outputs[index] for index in used]
        computed = iter(torch.autograd.grad(roots, leaves, tangents, allow_unused=True))
        return *outputs, *(next(computed) if x.requires_grad else None for x in tensors), *tangents

    joint = inductor.trace_graph(
        run_joint, [*scalars, *signature.tensors], signature.mode, decompose
    )
    output_count = len(is_differentiable)
    first_tangent = _replace_tangents_with_inputs(joint, len(tangent_orders))
    if any(map(inductor.is_mutating, joint.graph.nodes)):
        joint, first_tangent = _functionalize_graph(joint, signature, first_tangent, decompose)
    _rename_placeholders(joint, len(tangent_orders))
    nodes = list(joint.graph.nodes)
    boundary = nodes.index(first_tangent) if first_tangent else len(nodes)
    forward_token = chain_collectives(nodes[:boundary], None)
    last_token = chain_collectives(nodes[boundary:], forward_token)
    results = list(joint.graph.output_node().args[0])  # type: ignore[arg-type]
    forward_results = [*results[:output_count], *[forward_token] * (forward_token is not None)]
    graphs = TracedGraphs(joint, output_count, is_differentiable, last_token is not None)
    if not tangent_orders:
        _set_results(joint, forward_results)
        return graphs
    # Recomputation repeats every collective of forward, as it does on a rank that runs eagerly.
    keeps_token = last_token is not forward_token or policy is SavePolicy.INPUTS
    gradients = [*results[output_count:], *[last_token] * (keeps_token and last_token is not None)]
    _set_results(joint, [*forward_results, *gradients])
    graphs.tangent_orders = tangent_orders
    graphs.forward, graphs.backward = partition_graph(joint, len(forward_results), policy)
    graphs.backward_inputs = _connect_graphs(graphs, len(forward_results))
    graphs.gradients = _route_gradients(graphs.backward, structure)
    return graphs


def _sort_dims_by_stride(x: Tensor) -> tuple[int, ...]:
    hints = [stride if type(stride) is int else stride.node.hint for stride in x.stride()]  # type: ignore[attr-defined]
    return tuple(sorted(range(x.ndim), key=lambda dim: -hints[dim]))


def _set_results(module: fx.GraphModule, results: Sequence[Any]) -> None:
    module.graph.output_node().args = (tuple(results),)
    module.graph.eliminate_dead_code(lambda node: node.op != "call_function" or _has_effect(node))
    module.recompile()


def _has_effect(node: fx.Node) -> bool:
    return inductor.is_mutating(node) or node.is_impure()


def _replace_tangents_with_inputs(joint: fx.GraphModule, count: int) -> fx.Node | None:
    """Returns the node at which backward starts."""
    if not count:
        return None
    graph = joint.graph
    results: Any = graph.output_node().args[0]
    last_placeholder = graph.find_nodes(op="placeholder")[-1]
    graph.output_node().args = (tuple(results[:-count]),)
    for index, node in enumerate(results[-count:]):
        with graph.inserting_after(last_placeholder):
            last_placeholder = graph.placeholder(f"tangents_{index}")
        last_placeholder.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(last_placeholder)
    return results[-count]


def _functionalize_graph(
    joint: fx.GraphModule, signature: Signature, first_tangent: fx.Node | None, decompose: bool
) -> tuple[fx.GraphModule, fx.Node | None]:
    """Removes in-place ops. A marker op shows where backward starts in the new graph."""
    if first_tangent is not None:
        with joint.graph.inserting_before(first_tangent):
            joint.graph.call_function(_MARKER, (joint.graph.find_nodes(op="placeholder")[-1],))
    joint.recompile()
    inputs = [node.meta["val"] for node in joint.graph.find_nodes(op="placeholder")]
    functional = torch.func.functionalize(joint)
    with torch.no_grad():
        traced = inductor.trace_graph(lambda *x: functional(*x), inputs, signature.mode, decompose)
    markers = traced.graph.find_nodes(op="call_function", target=_MARKER)
    return traced, markers[0] if markers else None


@torch.library.custom_op("shardwright::mark_backward", mutates_args=())
def _mark_backward(tangent: Tensor) -> Tensor:
    return tangent.new_empty(0)


_mark_backward.register_fake(lambda tangent: tangent.new_empty(0))
_MARKER = torch.ops.shardwright.mark_backward.default


def _rename_placeholders(joint: fx.GraphModule, tangent_count: int) -> None:
    """Gives the names by which the partitioner tells inputs from tangents."""
    placeholders = joint.graph.find_nodes(op="placeholder")
    primal_count = len(placeholders) - tangent_count
    for index, node in enumerate(placeholders):
        node.name = node.target = (
            f"primals_{index}" if index < primal_count else f"tangents_{index}_"
        )
    joint.graph.set_codegen(fx.graph.CodeGen())


def _connect_graphs(graphs: TracedGraphs, fixed_result_count: int) -> list[int]:
    """Finds backward's inputs in forward, which then need not return its own inputs."""
    forward, backward = graphs.forward, graphs.backward
    assert backward is not None
    inputs = forward.graph.find_nodes(op="placeholder")
    results: Any = forward.graph.output_node().args[0]
    saved = [node for node in results[fixed_result_count:] if node.op != "placeholder"]
    results = [*results[:fixed_result_count], *saved]
    _set_results(forward, results)
    indices = {node.name: len(inputs) + i for i, node in enumerate(results)}
    indices |= {node.name: index for index, node in enumerate(inputs)}
    placeholders = backward.graph.find_nodes(op="placeholder")
    return [indices[node.name] for node in placeholders[: -len(graphs.tangent_orders)]]


def _route_gradients(
    backward: fx.GraphModule, structure: Sequence[Hashable]
) -> list[tuple[slice, bool]]:
    old_results: Any = backward.graph.output_node().args[0]
    routes = [tensor[4] for tensor in list_tensor_structures(structure)]
    results: list[fx.Node] = []
    gradients = []
    for node, route in zip(old_results, routes, strict=False):
        is_shared = node is not None and old_results.count(node) > 1
        routed = None if node is None or is_shared else route_gradient(node, route)
        nodes = routed or ([] if node is None else [node])
        gradients.append((slice(len(results), len(results) + len(nodes)), routed is not None))
        results += nodes
    _set_results(backward, [*results, *old_results[len(routes) :]])
    return gradients

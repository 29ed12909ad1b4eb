"""A function of local tensors that runs as one forward graph and one backward graph.

A call that the graphs do not cover runs the function's own ops instead: one with an empty tensor,
a second derivative, or a gradient for other outputs than expected.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.compiler.arguments import FlatArguments, merge_spans, rebuild_arguments
from shardwright.compiler.executables import (
    Gradients,
    GraphExecutable,
    differentiate_eagerly,
    run_with_private_graph,
    split_gradient,
)
from shardwright.compiler.gradient_sinks import get_gradient_sink
from shardwright.compiler.partitioning import SavePolicy
from shardwright.compiler.signature import Signature
from shardwright.torch_private import inductor
from shardwright.utils.autograd import Ctx

if TYPE_CHECKING:
    from shardwright.compiler.compiler import Compiler

Function = Callable[..., Sequence[Tensor]]
MAX_GRAPH_COUNT = 32  # of one function
_SIZE_CACHE_SIZE = 1024


class FunctionOptions(NamedTuple):
    """How a function is compiled."""

    policy: SavePolicy = SavePolicy.FASTEST
    has_collectives: bool = False
    unused_outputs: frozenset[int] = frozenset()  # expected to get no gradient


class _Match(NamedTuple):
    executable: GraphExecutable | None  # None runs eagerly
    symbols: Sequence[int] = ()


class CompiledFunction:
    """Call it with the arguments that `FlatArguments` describes."""

    def __init__(
        self,
        compiler: "Compiler",
        name: str,
        function: Function,
        options: FunctionOptions,
        fallback: Function | None = None,
    ) -> None:
        """`fallback` computes the same as `function`, for calls that have no graph."""
        self.name, self.function, self.options = name, function, options
        self.unused_outputs = options.unused_outputs  # as the latest backward had them
        self._compiler, self._fallback = compiler, fallback or function
        self._graphs: dict[Hashable, list[tuple[Signature, GraphExecutable | None]]] = {}
        self._matches: dict[Hashable, _Match] = {}

    def __call__(
        self, arguments: Sequence[object], dynamic_sizes: Iterable[Iterable[int]] = ()
    ) -> Sequence[Tensor]:
        """Tensor dims whose size is among `dynamic_sizes` are compiled as symbols."""
        flat = FlatArguments(arguments)
        is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in flat.tensors)
        # A checkpoint's recomputation must select the graph that its first run did.
        is_hooked = torch_private.saved_tensors_are_hooked()
        unused_outputs = self.options.unused_outputs if is_hooked else self.unused_outputs
        executable, symbols = _Match(None)
        if _are_plain(flat.tensors) and self.name not in self._compiler.disabled_names:
            with torch.no_grad():
                inputs = merge_spans(flat.tensors, flat.spans)
            executable, symbols = self._find_match(
                flat, inputs, unused_outputs if is_tracked else None, dynamic_sizes
            )
        call = _Call(self, flat, unused_outputs, is_hooked)
        if executable is None:
            # Ranks with and without graphs must issue the same collectives in backward.
            is_direct = not self.options.has_collectives and not call.recomputes
            if is_direct or not is_tracked:
                return call.run_eagerly(flat.tensors, self._fallback)
            return _EagerNode.apply(call, self._fallback, *flat.tensors)
        call.scalars = [*symbols, *flat.integers]
        if is_tracked and any(executable.is_differentiable):
            return _GraphNode.apply(call, executable, inputs, *flat.tensors)
        with torch.no_grad():
            return executable.run_forward([*call.scalars, *inputs])[0]

    def _find_match(
        self,
        flat: FlatArguments,
        inputs: Sequence[Tensor],
        unused_outputs: frozenset[int] | None,
        dynamic_sizes: Iterable[Iterable[int]],
    ) -> _Match:
        settings = torch.are_deterministic_algorithms_enabled(), torch.get_default_dtype()
        structure = flat.structure, unused_outputs, settings
        key = structure, *flat.sizes, *[(x.shape, x.stride()) for x in inputs]
        if (match := self._matches.get(key)) is not None:
            return match
        if len(self._matches) >= _SIZE_CACHE_SIZE:
            self._matches.clear()
        graphs = self._graphs.get(structure, [])
        for signature, executable in graphs:
            if (symbols := signature.match_call(flat, inputs)) is not None:
                return self._matches.setdefault(key, _Match(executable, symbols))
        if not all(x.numel() for x in inputs):
            return _Match(None)
        if sum(map(len, self._graphs.values())) >= MAX_GRAPH_COUNT:
            self._compiler.warn_of_recompilation(self.name, MAX_GRAPH_COUNT)
            return _Match(None)
        hints = {size for sizes in dynamic_sizes for size in sizes}
        earlier = [signature for signature, _ in graphs]
        signature, executable = self._compiler.build_executable(
            self, lambda: Signature(flat, inputs, hints, earlier), flat.structure, unused_outputs
        )
        self._graphs[structure] = [*graphs, (signature, executable)]
        symbols = signature.match_call(flat, inputs)
        return self._matches.setdefault(
            key, _Match(None) if symbols is None else _Match(executable, symbols)
        )


def _are_plain(tensors: Iterable[Tensor | None]) -> bool:
    present = (x for x in tensors if x is not None)
    return all(map(torch_private.has_plain_memory, present)) and not torch_private.in_forward_mode()


class _Call:
    """What backward needs of one call, besides its tensors."""

    def __init__(
        self,
        function: CompiledFunction,
        flat: FlatArguments,
        unused_outputs: frozenset[int],
        is_hooked: bool,
    ) -> None:
        self.function, self.unused_outputs, self._is_hooked = function, unused_outputs, is_hooked
        self.recomputes = function.options.policy is SavePolicy.INPUTS
        self.spans, self.scalars = flat.spans, list[int]()
        self._structure, self._sizes, self._integers = flat.structure, flat.sizes, flat.integers

    def run_eagerly(
        self, tensors: Sequence[Tensor], function: Function | None = None
    ) -> Sequence[Tensor]:
        inputs = [
            torch.cat(list(tensors[span])) if span.stop - span.start > 1 else tensors[span.start]
            for span in self.spans
        ]
        arguments = rebuild_arguments(self._structure, inputs, self._sizes, self._integers)
        return (function or self.function.function)(*arguments)

    def is_expected(self, is_differentiable: Sequence[bool], gradients: Gradients) -> bool:
        """Whether this is the backward that forward prepared for. If not, later calls adapt."""
        unused_outputs = frozenset(
            index
            for index, gradient in enumerate(gradients)
            if gradient is None and is_differentiable[index]
        )
        expected = {index for index in self.unused_outputs if is_differentiable[index]}
        if unused_outputs != expected and not self._is_hooked:
            self.function.unused_outputs = unused_outputs
        return unused_outputs == expected and not torch.is_grad_enabled() and _are_plain(gradients)

    def recompute_gradients(self, tensors: Sequence[Tensor], gradients: Gradients) -> Gradients:
        """Runs forward again with eager ops, and differentiates that."""
        with torch_private.no_autocast():
            with torch.enable_grad():
                inputs = [x.view_as(x) for x in tensors]  # distinct, also for a repeated argument
                outputs = self.run_eagerly(inputs)
            return differentiate_eagerly(outputs, inputs, gradients, torch.is_grad_enabled())


def _prepare_outputs(
    ctx: Ctx, outputs: Sequence[Tensor], is_differentiable: Sequence[bool]
) -> tuple[Tensor, ...]:
    """Detaches them, since autograd forbids writes to a view that a custom function returns."""
    ctx.set_materialize_grads(False)
    detached = tuple(x.detach() for x in outputs)
    pairs = zip(detached, is_differentiable, strict=True)
    ctx.mark_non_differentiable(*(x for x, has_gradient in pairs if not has_gradient))
    return detached


class _GraphNode(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Ctx, call: _Call, executable: GraphExecutable, inputs: list[Tensor], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        outputs, saved = executable.run_forward([*call.scalars, *inputs])
        ctx.call, ctx.executable = call, executable
        ctx.sinks = list(map(get_gradient_sink, tensors))
        ctx.saved_integers = [None if isinstance(x, Tensor) else x for x in saved]
        activations = [x for x in saved if isinstance(x, Tensor)]
        # Inductor's views share no version counter, so a write to such an output would go unseen.
        storages = {id(x.untyped_storage()) for x in activations}
        aliases = (x for x in outputs if id(x.untyped_storage()) in storages)
        ctx.save_for_backward(*tensors, *aliases, *activations)
        return _prepare_outputs(ctx, outputs, executable.is_differentiable)

    @staticmethod
    def backward(ctx: Ctx, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        call, executable, sinks = ctx.call, ctx.executable, ctx.sinks
        if all(gradient is None for gradient in output_gradients):
            return (None,) * (3 + len(sinks))
        activations = list(ctx.saved_tensors)
        tensors = activations[: len(sinks)]
        if not call.is_expected(executable.is_differentiable, output_gradients):
            return None, None, None, *call.recompute_gradients(tensors, output_gradients)
        inductor.release_saved_tensors(ctx)
        saved: list[Any] = [
            x if x is not None else activations.pop() for x in ctx.saved_integers[::-1]
        ]
        saved.reverse()
        inputs = [*call.scalars, *merge_spans(tensors, call.spans)]
        gradients: list[Tensor | None] = [None, None, None]
        with torch_private.no_autocast():
            results = executable.run_backward(inputs, saved, output_gradients)
            for span, (result, is_routed) in zip(call.spans, results, strict=True):
                row_counts = (
                    [x.shape[0] for x in tensors[span]] if span.stop - span.start > 1 else ()
                )
                gradients += split_gradient(result, is_routed, row_counts, sinks[span])
        return tuple(gradients)


class _EagerNode(torch.autograd.Function):
    """Runs eager ops as `_GraphNode` runs graphs: one backward for all inputs."""

    @staticmethod
    def forward(ctx: Ctx, call: _Call, function: Function, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, leaves = run_with_private_graph(lambda x: call.run_eagerly(x, function), tensors)
        ctx.call, ctx.is_differentiable = call, [x.requires_grad for x in outputs]
        ctx.graph = None if call.recomputes else (outputs, leaves)
        ctx.save_for_backward(*tensors)
        return _prepare_outputs(ctx, outputs, ctx.is_differentiable)

    @staticmethod
    def backward(ctx: Ctx, *output_gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, graph, is_retained = ctx.saved_tensors, ctx.graph, inductor.is_graph_retained()
        ctx.graph = graph if is_retained else None
        if all(gradient is None for gradient in output_gradients):
            return (None,) * (2 + len(tensors))
        if ctx.call.is_expected(ctx.is_differentiable, output_gradients) and graph:
            outputs, leaves = graph
            return (
                None,
                None,
                *differentiate_eagerly(outputs, leaves, output_gradients, is_retained),
            )
        return None, None, *ctx.call.recompute_gradients(tensors, output_gradients)

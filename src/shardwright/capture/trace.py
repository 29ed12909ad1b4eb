"""Runs forward once under the recorder, and leaves the model as it was."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import CodeType
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from shardwright import torch_private
from shardwright.capture import experts, loops
from shardwright.capture.arguments import (
    Arguments,
    FlatArguments,
    WatchedArguments,
    input_names,
)
from shardwright.capture.assumptions import Assumptions
from shardwright.capture.checkpointed_writes import classify_state_writes
from shardwright.capture.dynamic_shapes import InputShapes, Symbols
from shardwright.capture.estimates import passing_over_failures
from shardwright.capture.external_access import collect_executed_code, observe_external_access
from shardwright.capture.failures import NEEDS_VALUES, Uncapturable, explain, is_refusal
from shardwright.capture.guards import Guards
from shardwright.capture.interceptor import Interceptor
from shardwright.capture.kv_cache import without_idle_cache
from shardwright.capture.leftovers import give_up_on_what_no_call_would_repeat, refuse_kept_tensors
from shardwright.capture.loop_analysis import summarise
from shardwright.capture.only_loss import without_all_but_loss
from shardwright.capture.op_limit import OpCountFinished
from shardwright.capture.passes import simplify, split_fused_linear
from shardwright.capture.passes.attention_masks import restore_attention
from shardwright.capture.passes.check_aliasing import refuse_shared_state
from shardwright.capture.passes.fuse_head import fuse_heads
from shardwright.capture.passes.hoist_nodes import hoist_nodes
from shardwright.capture.passes.repeated_blocks import mark_repeated_blocks
from shardwright.capture.passes.selective_checkpoint import mark_kept_results
from shardwright.capture.precision import cast, cast_outputs
from shardwright.capture.recorder import OpLimitError, Recorder
from shardwright.capture.side_effects import Effects, separate_results
from shardwright.capture.sources import add_input, add_module_tensors
from shardwright.capture.state_tracker import StateTracker
from shardwright.capture.symbolic_numbers import as_python_numbers
from shardwright.capture.value_guards import Step, ValueGuards
from shardwright.errors import ShardingError
from shardwright.ir.experts import Experts
from shardwright.ir.graph import Graph, Node
from shardwright.ir.ops import by_position_or_name
from shardwright.layout.sizes import depends_on_data
from shardwright.utils.frames import is_users
from shardwright.utils.trees import map_leaves


@dataclass
class Capture:
    """A graph of forward, the conditions under which it holds, and forward's side effects."""

    graph: Graph
    assumed: Assumptions  # with the outcomes of all branches on activations
    input_names: list[tuple[int | str, ...]]  # for each input, the position and name it goes by
    input_shapes: InputShapes
    guards: Guards
    value_guards: ValueGuards
    effects: Effects
    assertions: list[sympy.Basic]
    replica_digests: dict[str, int]
    recomputed_writes: set[bool]  # as from `classify_state_writes`

    @cached_property
    def checks_expert_indices(self) -> bool:
        return any(
            isinstance(node.op, Experts) and node.op.checks_index for node in self.graph.nodes
        )


class _ModuleImportedError(Exception):
    """Forward imported a module whose state only the next attempt can guard."""


@dataclass(frozen=True, kw_only=True)
class Tracer:
    """Captures calls of one module's `forward`."""

    model: nn.Module
    forward: Callable[..., object]
    device: torch.device
    has_rule: Callable[[Node], bool]
    precision: MixedPrecisionPolicy
    loss_only: bool = False
    extend: Callable[[Interceptor], AbstractContextManager[object]] = nullcontext

    @torch_private.one_capture_at_a_time()
    @torch_private.no_dispatch_modes()  # a profiler or a checkpoint policy may be watching
    def capture(self, arguments: Arguments, assumed: Assumptions) -> Capture:
        """Tries again where other assumptions may get further."""
        guessed = has_accessed_external_state = False
        executed: set[CodeType] | None = None
        while True:
            recorder = Recorder(self.device, self.has_rule, assumed)
            try:
                with nullcontext() if executed is None else collect_executed_code(executed):
                    return self._attempt(recorder, arguments)
            except loops.Unanalysed as loop:
                known = dict(assumed.loops.get(loop.function, {}))
                if loop.signature:
                    known[loop.signature] = self._summarise(loop.signature, loop.call)
                assumed = replace(assumed, loops={**assumed.loops, loop.function: known})
            except _ModuleImportedError:
                continue
            except OpCountFinished:
                assumed = replace(assumed, may_count_ops=False)
            except experts.Unfolded as mixture:
                assumed = replace(assumed, unfolded=mixture.added_to(assumed.unfolded))
            except Uncapturable as failure:
                if recorder.external_access and not has_accessed_external_state:
                    has_accessed_external_state = True  # it may have only filled a cache
                    continue
                # The walk also reaches code that never runs. A slow, profiled run tells which does.
                if recorder.has_unguardable_state and assumed.executed_code is None:
                    if executed is not None:
                        assumed, executed = replace(assumed, executed_code=executed), None
                        continue
                    if sys.getprofile() is None:
                        executed = set()
                        continue
                may_fix = assumed.may_fix_numbers and not assumed.fixes_numbers
                if failure.cause != NEEDS_VALUES or not may_fix:
                    raise
                assumed = replace(assumed, fixes_numbers=True)
            except ShardingError as error:
                outcomes, cause = recorder.values.outcomes, error.__cause__
                if not isinstance(cause, Exception) or is_refusal(cause):
                    raise
                if len(outcomes) > len(assumed.outcomes):  # as in `assert x.isfinite().all()`
                    assumed = replace(assumed, outcomes=(*outcomes[:-1], not outcomes[-1]))
                    guessed = True
                elif guessed:
                    raise Uncapturable("It branches on the values of an activation.") from error
                else:
                    raise

    @torch_private.preserve_settings()
    def _summarise(self, signature: loops.Signature, call: Any) -> loops.Summary | None:
        recorder = Recorder(
            self.device, self.has_rule, Assumptions(may_guess=False, may_count_ops=False)
        )
        recorder.inference.symbolic = True
        tracker = StateTracker(nn.Module(), signature.function, ())
        interceptor = Interceptor(recorder, nn.Module(), tracker.visited)
        tracing = partial(self._tracing, interceptor, tracker, is_loop=True)
        try:
            summary = summarise(signature, call, recorder, tracing)
        except Exception:  # it is unrolled instead, where any fault of its own will show
            return None
        return None if tracker.changes or tracker.unrepeatable else summary

    @torch_private.preserve_settings()
    def _attempt(self, recorder: Recorder, arguments: Arguments) -> Capture:
        flat, values = FlatArguments(arguments), recorder.values
        symbols = Symbols(recorder.inference.shapes, values.examples)
        observers = [*torch_private.global_module_hooks(), *torch_private.users_function_modes()]
        references = [*flat.spec.references, *observers]
        tracker = StateTracker(self.model, self.forward, references, values.assumed.executed_code)
        add_module_tensors(recorder, tracker, self.model, self.precision.param_dtype)
        names = input_names(self.forward, arguments, flat.tensors)
        shapes = [
            tuple(symbols.size(values.assumed.varying.get((i, d)), n) for d, n in enumerate(shape))
            for i, shape in enumerate(flat.shapes)
        ]
        inputs = list(map(partial(add_input, recorder), flat.tensors, shapes, names))
        counts = [count for (count,) in shapes[len(inputs) :]]

        interceptor = Interceptor(recorder, self.model, tracker.visited)
        try:
            with self._tracing(interceptor, tracker):
                traced = flat.rebuilt(_cast_inputs(inputs, self.precision), counts)
                watched = WatchedArguments(traced)
                result = _run(self.forward, traced, self.precision.output_dtype, interceptor)
                result = without_all_but_loss(result) if self.loss_only else result
        except Exception as error:
            raise explain(error, interceptor.refusing_module or recorder.module) from error
        if tracker.has_unwalked_import():
            raise _ModuleImportedError
        give_up_on_what_no_call_would_repeat(recorder, tracker, flat.spec.references)
        recomputed_writes = classify_state_writes(recorder)
        tracker.visited |= interceptor.written_by_hooks
        if values.assumed.is_estimate:
            tracker.changes.clear()
        validations, interceptor.validations = interceptor.validations, []
        outputs, effects = separate_results(result, watched, inputs, tracker, recorder, validations)
        del result, traced, watched, inputs, validations
        tracker.changes.clear()
        graph = _graph(recorder, outputs)
        experts.refuse_loose_ends(graph)
        refuse_kept_tensors(recorder)
        assertions = symbols.assertions()
        if recorder.inference.symbolic:
            _convert_symbols(symbols, graph, effects, values.guards)
        known = {symbol for node in graph.nodes for symbol, _, _ in node.reveals}
        assertions = [
            one for one in assertions if known.issuperset(filter(depends_on_data, one.free_symbols))
        ]
        _run_passes(graph, interceptor)
        values.guards.inputs = list(graph.inputs)
        return Capture(
            graph,
            replace(values.assumed, outcomes=values.outcomes),
            names,
            symbols.input_shapes(shapes),
            tracker.build_guards(),
            values.guards,
            effects,
            assertions,
            recorder.replica_digests,
            recomputed_writes,
        )

    @contextmanager
    def _tracing(
        self, interceptor: Interceptor, tracker: StateTracker, is_loop: bool = False
    ) -> Iterator[None]:
        """A function that loops is traced as it will run, with no flags that say otherwise."""
        recorder = interceptor.recorder
        with ExitStack() as stack:
            stack.callback(torch.clear_autocast_cache)
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            if recorder.values.assumed.is_estimate:
                stack.enter_context(passing_over_failures(interceptor, tracker))
            for context in (
                _seeming_inference_mode() if torch.is_inference_mode_enabled() else nullcontext(),
                tracker.track_forward(),
                observe_external_access(interceptor.record_external_access),
                nullcontext() if is_loop else torch_private.tracing_flags(),
                nullcontext()
                if is_loop
                else loops.capturing(recorder, recorder.values.assumed.loops),
                nullcontext() if is_loop else experts.capturing(recorder, tracker),
                torch_private.no_autograd_kernels(),
                as_python_numbers(),
                interceptor.installed(),
                self.extend(interceptor),
                recorder,
            ):
                stack.enter_context(context)
            yield


@contextmanager
def _seeming_inference_mode() -> Iterator[None]:
    """Traced tensors must count their writes, so the mode is off for all but the user's code."""

    def is_enabled(original: Callable[[], bool]) -> bool:
        return is_users(sys._getframe(2).f_code.co_filename) or original()

    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch_private.intercept(torch, "is_inference_mode_enabled", is_enabled),
    ):
        yield


def _run(
    forward: Callable[..., object],
    arguments: Arguments,
    dtype: torch.dtype | None,
    interceptor: Interceptor,
) -> object:
    recorder = interceptor.recorder
    is_estimate = recorder.values.assumed.is_estimate
    try:
        result = forward(*arguments.args, **arguments.kwargs)
    except Exception as error:
        if interceptor.op_counter.is_active and not isinstance(error, OpLimitError):
            raise OpCountFinished from None
        if is_refusal(error) or not is_estimate:
            raise
        return None
    if interceptor.op_counter.is_active:
        raise OpCountFinished
    recorder.refuse_seeding()
    if (refusal := interceptor.refusal) and (is_refusal(refusal) or not is_estimate):
        raise refusal  # an `except` in forward took it for a fault of its own
    return cast_outputs(without_idle_cache(result, by_position_or_name(*arguments)), dtype)


def _cast_inputs(inputs: list[Tensor], precision: MixedPrecisionPolicy) -> list[Tensor]:
    dtype = precision.param_dtype if precision.cast_forward_inputs else None
    return [cast(x, dtype) for x in inputs]


def _graph(recorder: Recorder, outputs: list[Any]) -> Graph:
    writes = [(node.results[0], memory.value) for node, memory in recorder.sources]
    return Graph(
        [*(node for node, _ in recorder.sources), *recorder.nodes],
        [node.results[0] for node, _ in recorder.sources if node.source.kind == "input"],
        outputs,
        [(source, last) for source, last in writes if source is not last],
        recorder.as_written,
    )


def _convert_symbols(symbols: Symbols, graph: Graph, effects: Effects, guards: ValueGuards) -> None:
    def converted(step: Step) -> Step:
        return step._replace(arguments=map_leaves(symbols.convert, step.arguments))

    symbols.convert_graph(graph)
    effects.numbers = {place: symbols.convert(number) for place, number in effects.numbers.items()}
    guards.sequence = [converted(x) if isinstance(x, Step) else x for x in guards.sequence]
    for view in effects.views:
        view.steps = [(converted(step), index) for step, index in view.steps]


def _run_passes(graph: Graph, interceptor: Interceptor) -> None:
    device = interceptor.recorder.device
    if interceptor.recorder.values.assumed.is_estimate:
        simplify.keep_loose_ends(graph)
    hoist_nodes(graph, interceptor.flash.mask_nodes)
    simplify.route_through_hooks(graph, interceptor.hooks)
    simplify.drop_idle_nodes(graph)
    restore_attention(graph, device)
    simplify.drop_unused_nodes(graph)
    refuse_shared_state(graph)
    split_fused_linear.separate_unequal_sections(graph)
    mark_repeated_blocks(graph)
    if not interceptor.recorder.values.assumed.is_estimate:
        fuse_heads(graph)
    mark_kept_results(graph, device)

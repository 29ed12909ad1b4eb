"""The programs of one module: finds the one for a call, or captures and plans another."""

import logging
import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from torch import nn

from shardwright import torch_private
from shardwright.capture import Capture, Tracer
from shardwright.capture.assumptions import Assumptions
from shardwright.capture.dynamic_shapes import varying_dims
from shardwright.capture.failures import (
    NEEDS_VALUES,
    Uncapturable,
    is_raised_by_user,
)
from shardwright.capture.passes.repeated_blocks import mark_as_one_block
from shardwright.comm.control import ControlGroup
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.ir.graph import Node
from shardwright.ir.ops import Attention, Opaque
from shardwright.lower.instructions import Symbols
from shardwright.model import churn
from shardwright.model.as_written import AsWritten, way_to_run
from shardwright.model.audit import Audit
from shardwright.model.call import Call, CallKind, Shapes
from shardwright.model.call_checks import Program, require_same
from shardwright.model.compiled_forward import CompiledForward
from shardwright.model.planning import search, tracer_for
from shardwright.planner.request import MemorySavings
from shardwright.plans.plan import Plan
from shardwright.runtime.caller import Caller
from shardwright.utils.garbage import paused_collection

if TYPE_CHECKING:
    from shardwright.model.sharded_model import ShardedModel

_PROGRAMS_KEPT = 32
_SHAPES_REMEMBERED = 64
_MOST_GUESSED = 4  # programs that differ in their branches on activations
_AS_RUN = ("decisions", "memory", "precision", "recomputed_blocks", "regathered_blocks", "schedule")
_logger = logging.getLogger(__name__)
Outcomes = tuple[bool, ...]


class Match(NamedTuple):
    """A program that serves a call, and the values of its symbols."""

    program: Program
    symbols: Symbols


class Programs:
    """With a global batch all ranks build them together. With local batches each builds its own."""

    def __init__(
        self,
        module: nn.Module,
        name: str,
        owner: "ShardedModel",
        forward: Callable[[], Callable[..., object]],
        pool_ctx: MeshContext | None = None,
        is_negotiable: bool = False,
    ) -> None:
        """`forward` gives the module's own, as it is at the time. `pool_ctx` has the ranks that
        run a call with a local batch."""
        self._mesh_ctx, self._is_negotiable = pool_ctx or owner.mesh_ctx, is_negotiable
        self._control = ControlGroup([0], None) if pool_ctx else owner.control
        self.minimum_savings = MemorySavings()
        self.warn_of_fallback: Callable[[Plan | None], None] | None = None  # for the latest one
        self._forward = forward
        self._module, self._name, self._owner = module, name, owner
        self.compiled: deque[CompiledForward] = deque(maxlen=_PROGRAMS_KEPT)
        self.churn = churn.Churn()
        self.failure: Uncapturable | None = None  # the latest
        # Each for one kind of call, or for all of one grad mode; and for one training mode.
        self._as_written: deque[tuple[object, bool, AsWritten]] = deque(maxlen=_PROGRAMS_KEPT)
        self._history: deque[tuple[CallKind, Shapes]] = deque(maxlen=_SHAPES_REMEMBERED)
        self._last_outcomes: Outcomes = ()

    def clear(self) -> None:
        """Forgets the programs, and the sizes from which the next capture would learn."""
        self.compiled.clear()
        self._history.clear()

    def remove_fallback(self, program: AsWritten) -> None:
        """For one that has raised: the call was at fault, so the next may well be captured."""
        for entry in [entry for entry in self._as_written if entry[2] is program]:
            self._as_written.remove(entry)

    def find(self, call: Call, outcomes: Outcomes) -> Match | None:
        """`outcomes` has those of the first branches on activations, as far as they are known."""
        for key, training, as_written in self._as_written:
            if training == self._module.training and key in (call.kind, call.kind.modes):
                return Match(as_written, {})
        # A checkpoint around the model repeats its call in backward, and needs the same program
        # then. The oldest that serves is the same whatever has been added since.
        known = list(self.compiled)
        if torch_private.saved_tensors_are_hooked():
            known = [one for one in reversed(known) if len(one.captured.recomputed_writes) < 2]
        if self._last_outcomes:
            known.sort(key=lambda one: one.captured.assumed.outcomes != self._last_outcomes)
        for compiled in known:
            guessed = compiled.captured.assumed.outcomes
            symbols = compiled.match(call) if guessed[: len(outcomes)] == outcomes else None
            if symbols is not None and compiled.budget.allows(symbols, self._owner.holds_gradients):
                self._last_outcomes = guessed or self._last_outcomes
                return Match(compiled, symbols)
        return None

    def build(self, call: Call, outcomes: Outcomes = ()) -> Match:
        start, control, cause = time.monotonic(), self._control, self._cause(call, outcomes)
        is_churn = control.broadcast_object(self.churn.is_too_often(cause))
        if is_churn and self._may_run_as_written(cause):
            gathers = any(isinstance(node.op, (Opaque, Attention)) for node in self._own_nodes())
            way = Caller.GATHERED if gathers else Caller.SPLIT
            if self.failure:
                way = way_to_run(self._module, self.failure)
            return self._mark(
                call, call.kind.modes, way, f"It depends on {cause}, which keeps changing."
            )
        compiled = control.raise_on_all(partial(self._compile, call, outcomes))
        way_and_text = (
            (way_to_run(self._module, self.failure), str(self.failure))
            if self.failure and not compiled
            else None
        )
        if failed := next(filter(None, control.gather(way_and_text)), None):
            return self._mark(call, call.kind, *failed)
        assert compiled is not None
        require_same(control, self._module, call, compiled)
        self._history.append((call.kind, call.shapes))
        self.compiled.appendleft(compiled)
        self._last_outcomes = compiled.captured.assumed.outcomes or self._last_outcomes
        if self._owner.control.is_first:
            seconds = time.monotonic() - start
            _logger.info("Captured and planned %s in %.2f s, for %s.", self._label, seconds, cause)
        return Match(compiled, compiled.captured.input_shapes.match(call.shapes) or {})

    @property
    def _label(self) -> str:
        return repr(self._name) if self._name else "the model"

    def _mark(self, call: Call, key: object, way: Caller, reason: str) -> Match:
        owner = self._owner
        self.warn_of_fallback = partial(
            owner.warnings.warn_of_fallback, self._label, way.value, reason
        )
        if self._control.is_first and not call.is_example:  # whose plan is still to be estimated
            self.warn_of_fallback(owner.plan)
        program = AsWritten(self._module, self._name, way, owner.mesh_ctx, owner.local)
        require_same(self._control, self._module, call, program)
        self._as_written.appendleft((key, self._module.training, program))
        return Match(program, {})

    def _own_nodes(self) -> list[Node]:
        """Of the latest graph, less those of submodules."""
        nodes = self.compiled[0].captured.graph.nodes if self.compiled else []
        return [node for node in nodes if not node.module]

    def _may_run_as_written(self, cause: str) -> bool:
        if not self._owner.from_parts and not any(node.placements for node in self._own_nodes()):
            return True
        warnings.warn(
            f"Forward depends on {cause}, which keeps changing, and each change makes the model "
            "plan again. Keep that value in a tensor to avoid the delay.",
            stacklevel=6,
        )
        return False

    def _cause(self, call: Call, outcomes: Outcomes) -> str:
        """Why no program serves the call."""
        if outcomes:
            return "a branch on an activation"
        kinds = [one.kind for one in self.compiled]
        kinds += [key for key, _, _ in self._as_written if isinstance(key, CallKind)]
        if not kinds:
            return "the first call"
        if (alike := next((one for one in self.compiled if one.kind == call.kind), None)) is None:
            if any(kind._replace(spec=call.kind.spec) == call.kind for kind in kinds):
                return "a non-tensor argument"
            if any(kind._replace(observers=call.kind.observers) == call.kind for kind in kinds):
                return "a global hook or mode"
            return f"a new kind of call, number {len(kinds) + 1}"
        if changed := alike.what_changed():
            return changed
        fits = alike.captured.input_shapes.match(call.shapes) is not None
        return (
            "the values in a tensor"
            if fits and alike.captured.value_guards.sequence
            else churn.SHAPES
        )

    def tracer(self, call: Call) -> Tracer:
        owner = self._owner
        options = owner.options_for(self._module, call.kind.caller)
        return tracer_for(
            self._module, self._forward(), owner.mesh_ctx.mesh, options, owner.mesh_ctx.device
        )

    def _assumptions(self, call: Call, outcomes: Outcomes) -> Assumptions:
        alike = [one.captured for one in self.compiled if one.kind == call.kind]
        # Numbers such as the shapes of images, once they have changed, will change again.
        numbers_vary = any(c.value_guards.fix_inputs and not c.guards.find_change() for c in alike)
        guessed = {captured.assumed.outcomes for captured in alike}
        is_hooked = torch_private.saved_tensors_are_hooked()
        history = [shapes for kind, shapes in self._history if kind == call.kind]
        return Assumptions(
            varying=varying_dims([*history, call.shapes]),
            outcomes=outcomes,
            loops=self.compiled[0].captured.assumed.loops if self.compiled else {},
            may_guess=len(guessed) < _MOST_GUESSED and not is_hooked,
            may_fix_numbers=not numbers_vary and call.kind.caller is Caller.USER,
            may_read_shards=self._owner.local is None,
        )

    def _compile(self, call: Call, outcomes: Outcomes) -> CompiledForward | None:
        """None where it must run as written."""
        try:
            return self._compile_open(call, self._assumptions(call, outcomes))
        except Uncapturable as failure:
            if self._owner.from_parts:
                raise
            self.failure = failure.without_frames()
            return None
        except ShardingError as error:
            if not call.is_example and is_raised_by_user(cause := error.__cause__):
                raise cause from None  # type: ignore[misc]  # the loop may be waiting to catch it
            raise

    def _compile_open(self, call: Call, assumed: Assumptions) -> CompiledForward:
        """Leaves open the sizes that have changed, unless the model needs them as numbers."""
        try:
            return self._compile_with(call, assumed)
        except ShardingError as error:
            if not assumed.varying or getattr(error, "cause", None) == NEEDS_VALUES:
                raise
        return self._compile_with(call, replace(assumed, varying={}))

    def _capture_call(self, call: Call, assumed: Assumptions) -> Capture:
        """With a local batch, eager code is right for whatever a capture rejects."""
        owner = self._owner
        try:
            captured = self.tracer(call).capture(call.arguments, assumed)
        except ShardingError as error:
            if not owner.has_local_batches or isinstance(error, Uncapturable):
                raise
            raise Uncapturable(
                str(error).removeprefix("Forward cannot be captured").strip()
            ) from error
        if owner.local and any(source.node.is_parameter for source, _ in captured.graph.writes):
            raise Uncapturable("It writes to a parameter.")
        return captured

    @paused_collection()
    def _compile_with(self, call: Call, assumed: Assumptions) -> CompiledForward:
        owner, is_example = self._owner, call.is_example
        captured = self._capture_call(call, assumed)
        audit = Audit(captured)
        options = replace(
            owner.options_for(self._module, call.kind.caller),
            minimum_savings=self.minimum_savings,
            is_negotiable=self._is_negotiable,
        )
        given = owner.given_plan if self._module is owner.root and not self._is_negotiable else None
        saved = given
        if not is_example and not options.accumulate and owner.holds_gradients():
            options, saved = replace(options, accumulate=True), None
        if options.is_nested:
            mark_as_one_block(captured.graph)
        planned = search(
            captured,
            call.kind.placements,
            owner.mesh_ctx.mesh,
            options,
            is_example=is_example,
            saved=saved,
        )
        plan = _as_given(planned.result.plan, given, is_example)
        return CompiledForward(call.kind, planned, plan, self._mesh_ctx, audit)

    def audit(self, call: Call, compiled: CompiledForward) -> None:
        recaptured = self.tracer(call).capture(call.arguments, compiled.captured.assumed)
        compiled.audit.compare_capture(recaptured)


def _as_given(plan: Plan, given: Plan | None, is_example: bool) -> Plan:
    """The user's plan, if it is the same, since that is priced for the cluster that it is for."""
    if given is None:
        return plan
    if is_example and given.precision != plan.precision:
        warnings.warn(
            f"The plan was made for {given.precision}, but this model has "
            f"{plan.precision}. Pass the mp_policy that it was made for, or plan again.",
            stacklevel=2,
        )
    return given if all(getattr(plan, key) == getattr(given, key) for key in _AS_RUN) else plan

"""The forward of each module of a sharded model: checks a call on all ranks, and runs it."""

import copy
import inspect
from collections.abc import Callable
from functools import cached_property, partial
from types import CodeType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.capture.arguments import Arguments
from shardwright.compiler.compiler import Compiler
from shardwright.errors import ShardingError
from shardwright.ir.graph import Value
from shardwright.lower.compute_steps import OtherBranch
from shardwright.model import call_checks
from shardwright.model.as_written import AsWritten
from shardwright.model.call import Call
from shardwright.model.compiled_forward import CompiledForward
from shardwright.model.local.forward import LocalForward
from shardwright.model.programs import Match, Outcomes, Programs
from shardwright.runtime.caller import RUNNING, Caller
from shardwright.runtime.experts.index_check import raise_index_error
from shardwright.runtime.rng import draw_seed
from shardwright.torch_private import Args, Kwargs
from shardwright.utils.trees import leaves

if TYPE_CHECKING:
    from shardwright.model.sharded_model import ShardedModel

_State = dict[Value, Tensor]


class ShardedForward:
    """Takes the place of a module's `forward`. Inside a capture it only passes the call on."""

    __slots__ = ("__dict__", "__weakref__", "_has_weights", "_module", "_name", "_own", "owner")

    def __init__(
        self, module: nn.Module, name: str, owner: "ShardedModel", own: Callable[..., object] | None
    ) -> None:
        """`own` is a forward that the module had in place of its class's."""
        self._module, self._name, self.owner, self._own = module, name, owner, own
        self._has_weights = module is owner.root or next(module.parameters(), None) is not None

    @cached_property
    def programs(self) -> Programs:
        if self.owner.local:
            return self.local_forward.programs
        return Programs(self._module, self._name, self.owner, lambda: self.unsharded)

    @cached_property
    def local_forward(self) -> LocalForward:
        return LocalForward(self._module, self._name, self.owner, lambda: self.unsharded)

    @property
    def unsharded(self) -> Callable[..., object]:
        return _get_unsharded_forward(self._module, self._own)

    @property
    def __signature__(self) -> inspect.Signature:
        """Trainers read it to pick columns."""
        return inspect.signature(self.unsharded)

    @property
    def __code__(self) -> CodeType:
        """Lightning reads it to tell whether a module has a forward."""
        return self.unsharded.__code__

    @torch_private.outside_compiler
    def __call__(self, dynamo_callback: object, args: Args, kwargs: Kwargs) -> object:
        caller = RUNNING.caller if RUNNING.owner is self.owner else Caller.USER
        if (
            caller is Caller.WHOLE
            or torch_private.is_tracing()
            or not (
                self._has_weights or any(isinstance(x, DTensor) for x in leaves((args, kwargs)))
            )
        ):
            return self.unsharded(*args, **kwargs)
        if torch_private.inside_transform() and not self.owner.local:
            whole = AsWritten(self._module, self._name, Caller.WHOLE, self.owner.mesh_ctx)
            return whole.run_in_transform(self.unsharded, Arguments(args, kwargs), self.owner)
        is_nested = caller is not Caller.USER
        compiler = (
            RUNNING.compiler if is_nested else self.owner.compilers.select_compiler(dynamo_callback)
        )
        if self.owner.local:
            return self.local_forward.run(Arguments(args, kwargs), caller, compiler)
        self.programs.churn.calls += 1
        outcomes: Outcomes = ()
        while True:
            try:
                return self._call(partial(self.read, args, kwargs, caller), outcomes, compiler)
            except OtherBranch as branch:
                outcomes = branch.outcomes

    def read(self, args: Args, kwargs: Kwargs, caller: Caller) -> Call:
        owner, arguments = self.owner, Arguments(args, kwargs)
        if owner.from_parts and self._module is owner.root:
            arguments = owner.from_parts(arguments)
        return Call(arguments, owner.mesh_ctx, owner.axes, caller)

    def _call(
        self, read: Callable[[], Call], outcomes: Outcomes, compiler: Compiler | None
    ) -> object:
        owner, control = self.owner, self.owner.control
        try:
            call = read()
            found = self.programs.find(call, outcomes)
            state = _checked_tensors(call, found) if found else {}
        except ShardingError:
            found = None  # raised again below, on every rank
        drawn, seed, on_gpu = None, None, None
        has_failures = compiler is not None and bool(compiler.unshared_failures)
        if found is None or owner.may_be_uninitialized or has_failures or _needs_audit(found):
            call_checks.ask_for_slow_path(control)
        else:
            drawn = draw_seed() if found.program.draws else None
            changed = owner.plain_state.changed(state.values())
            seed = call_checks.compare_digests(
                control, call, found.program, changed, drawn or 0, compiler
            )
        if found is None or seed is None:
            call, found, state = self._slow_path(read, outcomes)
            owner.compilers.share_failures(compiler)
            seed = control.broadcast_object(drawn or draw_seed()) if found.program.draws else 0
        elif not (owner.is_alone or found.program.sizes_depend_on_values):
            on_gpu = call.start_device_checksums()
        program, symbols = found
        if isinstance(program, AsWritten):
            options = owner.options_for(self._module, call.kind.caller)
            return program.run(self.unsharded, call, options, owner, compiler)
        for generator in program.generators:
            generator.set_state(control.broadcast_object(generator.get_state()))
        check = partial(call_checks.compare_gpu_inputs, control, call, program, on_gpu)
        outputs = program.run(call, state, symbols, seed, compiler, check)
        if program.captured.checks_expert_indices and owner.mesh_ctx.device.type == "cpu":
            control.raise_on_all(raise_index_error)
        if compiler and program.is_first_run_with(compiler):
            owner.compilers.share_failures(compiler)
        stored = outputs[len(program.captured.effects.names) :]
        owner.plain_state.accept([*owner.plain_state.changed(state.values()), *stored])
        gives_parts = owner.is_alone or bool(owner.from_parts and self._module is owner.root)
        return program.result(call, outputs, symbols, gives_parts)

    def _slow_path(
        self, read: Callable[[], Call], outcomes: Outcomes
    ) -> tuple[Call, Match, _State]:
        """For a call that some rank has no program for, that ranks differ in, or to audit."""
        owner, control, programs = self.owner, self.owner.control, self.programs
        call = control.raise_on_all(read)
        found = programs.find(call, outcomes)
        lacks, audits = control.largest([found is None, bool(found and _needs_audit(found))])
        if found is None or lacks:
            found = programs.build(call, outcomes)
        else:
            call_checks.require_same(control, self._module, call, found.program)
        if isinstance(found.program, CompiledForward):
            if audits and not lacks:
                control.raise_on_all(partial(programs.audit, call, found.program))
            if self._module is owner.root and owner.plan is None:
                owner.example, owner.plan = found.program, found.program.plan
        state = control.raise_on_all(partial(_checked_tensors, call, found))
        owner.settle_filling()
        owner.plain_state.settle(state)
        return call, found, state

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedForward":
        """The module's copy is still empty, so the rest is copied as it is."""
        owner = copy.deepcopy(self.owner, memo) if id(self.owner.root) in memo else self.owner
        new = memo[id(self)] = object.__new__(ShardedForward)
        new._module, new._own = copy.deepcopy((self._module, self._own), memo)
        new._name, new.owner, new._has_weights = self._name, owner, self._has_weights
        return new

    def __reduce__(self) -> tuple[Any, ...]:
        """On one device the weights are plain, so the model unpickles as the original."""
        if self.owner.is_alone:
            return _get_unsharded_forward, (self._module, self._own)
        raise ShardingError(
            "A sharded model cannot be pickled. Call shardwright.save_checkpoint or export."
        )


def _get_unsharded_forward(
    module: nn.Module, own: Callable[..., object] | None
) -> Callable[..., object]:
    """Looks the method up on each call, since the class's `forward` may be replaced."""
    if own is not None:
        return own
    cls = type(module)
    return inspect.getattr_static(cls, "forward").__get__(module, cls)


def _checked_tensors(call: Call, found: Match) -> _State:
    return {} if isinstance(found.program, AsWritten) else found.program.checked_tensors(call)


def _needs_audit(found: Match) -> bool:
    is_due = isinstance(found.program, CompiledForward) and found.program.audit.is_due
    return is_due and not torch_private.in_backward()

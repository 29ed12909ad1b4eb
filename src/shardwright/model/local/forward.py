"""One call of a module with local batches.

Each rank finds a program for its own call. If the programs of all ranks have one signature, their
collectives match and run as planned. Otherwise ranks negotiate each gather and reduction.
"""

import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial, reduce
from itertools import compress
from operator import or_
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.capture.arguments import Arguments
from shardwright.capture.kv_cache import is_cache, keep_cache
from shardwright.compiler.compiler import Compiler
from shardwright.errors import ShardingError
from shardwright.ir.graph import Value
from shardwright.lower.compute_steps import OtherBranch
from shardwright.lower.instructions import Symbols
from shardwright.model.as_written import AsWritten
from shardwright.model.call import Call
from shardwright.model.compiled_forward import CompiledForward
from shardwright.model.local.state import CallFlag, LocalState
from shardwright.model.local.storage import has_aliased_shards
from shardwright.model.program_signature import ProgramSignature
from shardwright.model.programs import Outcomes, Programs
from shardwright.planner.request import MemorySavings
from shardwright.runtime import deferred_grads
from shardwright.runtime.call_record import record_call
from shardwright.runtime.caller import Caller
from shardwright.runtime.experts.index_check import raise_index_error
from shardwright.runtime.local.negotiated_group import use_negotiated_groups
from shardwright.runtime.local.outputs import FinishedForward, select_own_outputs, track_outputs
from shardwright.runtime.local.parameter_table import ParameterTable
from shardwright.runtime.local.pool import exchange_arguments
from shardwright.runtime.rng import draw_seed, mix
from shardwright.utils.trees import flatten, map_tensors

if TYPE_CHECKING:
    from shardwright.model.sharded_model import ShardedModel

_NEGOTIATED_KEY, _STORAGE_KEY, _POOLING_KEY = 0, 1, 2
_MAX_REPLANNING_ROUNDS = 3


class _PreparedCall(NamedTuple):
    """A call with its program, and the model's tensors that this reads."""

    call: Call
    program: CompiledForward | AsWritten
    symbols: Symbols
    state: dict[Value, Tensor]


class LocalForward:
    """Takes the calls of one module."""

    def __init__(
        self,
        module: nn.Module,
        name: str,
        owner: "ShardedModel",
        get_forward: Callable[[], Callable[..., object]],
    ) -> None:
        assert owner.local is not None
        self._module, self._owner, self._get_forward = module, owner, get_forward
        self._state: LocalState = owner.local
        # A deep copy of a submodule stays part of the model, but has parameters of its own.
        is_copy = not any(part is module for part in nn.Module.modules(owner.root))
        self._copy_table = ParameterTable(module, owner.mesh_ctx) if is_copy else None
        self._name_digest = zlib.crc32(name.encode())
        self._has_cleared_programs = False
        self.programs = Programs(module, name, owner, get_forward, self._state.pool_ctx)
        self._negotiable_programs = Programs(
            module, name, owner, get_forward, self._state.own_ctx, is_negotiable=True
        )

    def read_call(self, arguments: Arguments, caller: Caller) -> Call:
        """A sharded argument, such as a parameter, is gathered."""
        call = Call(arguments, self._owner.mesh_ctx, self._owner.axes, caller)
        if not any(call.kind.placements):
            return call
        gathered = map_tensors(_gather_tensor, tuple(arguments), is_cache)
        return Call(Arguments(*gathered), self._owner.mesh_ctx, self._owner.axes, caller)

    def run(self, arguments: Arguments, caller: Caller, compiler: Compiler | None) -> object:
        state, coordinator = self._state, self._state.coordinator
        if torch_private.inside_transform():
            raise ShardingError('With batch="local", torch.func transforms are not supported.')
        if caller is not Caller.USER or coordinator.is_negotiating or not self._needs_other_ranks:
            return self._run_negotiated(self.read_call(arguments, caller), None, compiler)
        with coordinator.share_errors():
            call = self.read_call(arguments, caller)
        if state.searches_storage and torch.is_grad_enabled():
            self._search_storage(call)
        prepare = self._prepare_pooled_calls if state.is_pooled else self._prepare_own_call
        prepared, is_uniform = prepare(call, compiler)
        state.finish_announcements()
        if is_uniform:
            return self._run_uniform(prepared, compiler)
        with coordinator.negotiate():
            return self._run_negotiated(call, next(iter(prepared), None), compiler)

    @property
    def _needs_other_ranks(self) -> bool:
        return self._copy_table is not None or self._state.needs_other_ranks

    def _search_storage(self, call: Call) -> None:
        """Only a model's first training call may, since backward needs the layouts of forward."""
        state, owner = self._state, self._owner
        state.ensure_registered(())
        is_root = self._module is owner.root
        agreement = state.start_call(mix(_STORAGE_KEY, self._name_digest))
        state.searches_storage = False
        if agreement.has_same_key and is_root and not self._has_aliased_shards():
            owner.search_storage(self.programs, call)

    def _has_aliased_shards(self) -> bool:
        """A tensor from `state_dict()`, say, would keep the old shard if the weights moved."""
        return bool(self._owner.control.largest([has_aliased_shards(self._module)])[0])

    def _prepare_call(
        self, programs: Programs, call: Call, outcomes: Outcomes = ()
    ) -> _PreparedCall:
        programs.churn.calls += 1
        program, symbols = programs.find(call, outcomes) or programs.build(call, outcomes)
        if isinstance(program, AsWritten):
            return _PreparedCall(call, program, symbols, {})
        if program.audit.is_due and not torch_private.in_backward():
            programs.audit(call, program)
        if self._module is self._owner.root and self._owner.plan is None:
            self._owner.plan = program.plan if torch.is_grad_enabled() else None
        return _PreparedCall(call, program, symbols, program.checked_tensors(call))

    def _list_parameters(self, prepared: Sequence[_PreparedCall]) -> list[Tensor]:
        if not prepared or isinstance(prepared[0].program, AsWritten):
            return list(self._module.parameters())
        return [x for call in prepared for v, x in call.state.items() if v.node.is_parameter]

    def _prepare_own_call(
        self, call: Call, compiler: Compiler | None
    ) -> tuple[list[_PreparedCall], bool]:
        """Also returns whether all ranks' programs start the same collectives."""

        def prepare_calls() -> list[_PreparedCall]:
            with self._state.coordinator.share_errors():
                return [self._prepare_call(self.programs, call)]

        return self._compare_programs(prepare_calls, compiler)

    def _prepare_pooled_calls(
        self, call: Call, compiler: Compiler | None
    ) -> tuple[list[_PreparedCall], bool]:
        """As `_prepare_own_call`, for the calls of all members of this rank's pool."""
        state, pool_ctx = self._state, self._state.pool_ctx
        state.ensure_registered(())
        if not state.start_call(mix(_POOLING_KEY, self._name_digest)).has_same_key:
            state.ensure_registered(self._module.parameters(), self._copy_table)
            return [], False
        arguments = exchange_arguments(pool_ctx, tuple(call.arguments)) or []

        def prepare_calls() -> list[_PreparedCall]:
            try:
                calls = [self.read_call(Arguments(*x), Caller.USER) for x in arguments]
                prepared = [self._prepare_call(self.programs, x) for x in calls]
            except Exception:  # the rank whose call it is raises it again, without its pool
                prepared = []
            digest = self._compute_pool_digest(call, prepared)
            highest, negated_lowest = pool_ctx.control.largest([digest, -digest])
            if highest != -negated_lowest and negated_lowest and not self._has_cleared_programs:
                self._has_cleared_programs = True  # members may have captured at different calls
                self.programs.clear()
            return prepared if digest and highest == -negated_lowest else []

        prepared, is_uniform = self._compare_programs(prepare_calls, compiler)
        if not prepared:
            state.warn_of_negotiation("Ranks cannot run each other's calls, as the roles ask.")
        return prepared * is_uniform, is_uniform

    def _compute_pool_digest(self, call: Call, prepared: Sequence[_PreparedCall]) -> int:
        """Equal on members that would compute the same from these calls, and 0 if none may."""
        numbers = [zlib.crc32(repr(call.kind.modes).encode())]
        for _, program, _, tensors in prepared:
            if isinstance(program, AsWritten) or program.generators:
                return 0
            if not program.signature.is_poolable:
                return 0
            numbers += [program.digest, *self._state.list_checksums(_list_buffers(tensors))]
        return mix(*numbers) if prepared else 0

    def _compare_programs(
        self, prepare_calls: Callable[[], list[_PreparedCall]], compiler: Compiler | None
    ) -> tuple[list[_PreparedCall], bool]:
        state = self._state
        for _ in range(_MAX_REPLANNING_ROUNDS):
            prepared = prepare_calls()
            state.ensure_registered(self._list_parameters(prepared), self._copy_table)
            key, digest, flags = self._describe_calls(prepared, compiler)
            agreement = state.start_call(key, digest, flags)
            if agreement.is_on_all_ranks and not agreement.has_same_key:
                state.warn_of_negotiation(
                    "Ranks use different weights, or use them in different ops."
                )
            if not agreement.has_same_key or key == _NEGOTIATED_KEY:
                return prepared, False
            if agreement.has_same_digest:
                has_memory = not agreement.flags & CallFlag.LACKS_MEMORY_TO_DEFER
                deferred_grads.note_room(prepared[0].state.values(), has_memory)
                return prepared, True
            if not self._merge_savings(prepared):
                break
        state.warn_of_negotiation("The plans for the ranks' calls gather weights differently.")
        return prepared, False

    def _describe_calls(
        self, prepared: Sequence[_PreparedCall], compiler: Compiler | None
    ) -> tuple[int, int, int]:
        """Returns the key, the digest and the flags to announce."""
        keys, digests, flags = [self._name_digest, compiler is None], [], 0
        for _, program, symbols, _ in prepared:
            if isinstance(program, AsWritten):
                has_buffers = next(self._module.buffers(), None) is not None
                return _NEGOTIATED_KEY, 0, CallFlag.WRITES_BUFFERS * has_buffers
            signature = program.signature
            flags |= CallFlag.WRITES_BUFFERS * program.writes_state
            flags |= CallFlag.LACKS_MEMORY_TO_DEFER * (not program.can_defer_gradients(symbols))
            if not signature.has_fixed_collectives:
                return _NEGOTIATED_KEY, 0, flags
            keys.append(signature.graph_digest)
            digests.append(signature.plan_digest)
            if signature.depends_on_microbatch_count:
                digests.append(len(program.program.body.list_microbatch_sequences(symbols)))
        return mix(*keys) | 1 if prepared else _NEGOTIATED_KEY, mix(*digests), flags

    def _merge_savings(self, prepared: Sequence[_PreparedCall]) -> bool:
        """Makes later programs save the memory that any rank's do. Returns whether any differed."""
        programs = [x.program for x in prepared if isinstance(x.program, CompiledForward)]
        gathered = self._owner.control.gather([program.signature.savings for program in programs])
        savings = {saving for rank_savings in gathered for saving in rank_savings}
        if len(savings) == 1:
            return False
        merged = reduce(MemorySavings.merge, savings, self.programs.minimum_savings)
        self.programs.minimum_savings = merged
        for program in dict.fromkeys(programs):
            if program.signature.savings != merged:
                self.programs.compiled.remove(program)
        return True

    def _run_uniform(self, prepared: Sequence[_PreparedCall], compiler: Compiler | None) -> object:
        pool_ctx, control = self._state.pool_ctx, self._owner.control
        own_call, forwards = prepared[pool_ctx.control.index], []
        programs: list[CompiledForward] = [x.program for x in prepared]  # type: ignore[misc]
        seeds = [0] * len(prepared)
        if any(program.draws for program in programs):
            seeds[pool_ctx.control.index] = draw_seed()
            seeds = pool_ctx.control.largest(seeds)
        for (call, _, symbols, tensors), program, seed in zip(
            prepared, programs, seeds, strict=True
        ):
            control.begin_step()
            with record_call() as record:
                outputs = self._run_program(program, call, tensors, symbols, seed, compiler)
            control.end_step()
            is_tracked = [output.grad_fn is not None for output in outputs]
            find_unused = partial(_find_unused_weights, program.signature, tensors, is_tracked)
            forwards.append(FinishedForward(outputs, record, find_unused))
        if programs[0].captured.checks_expert_indices and pool_ctx.device.type == "cpu":
            control.raise_on_all(raise_index_error)
        coordinator, table = self._state.coordinator, self._copy_table or self._state.table
        if programs[0].signature.is_negotiable:
            selected = track_outputs(coordinator, table, pool_ctx, *forwards)
        else:
            selected = select_own_outputs(coordinator, table, pool_ctx, forwards)
        return programs[pool_ctx.control.index].result(
            own_call.call, selected, own_call.symbols, False
        )

    def _run_program(
        self,
        program: CompiledForward,
        call: Call,
        tensors: dict[Value, Tensor],
        symbols: Symbols,
        seed: int,
        compiler: Compiler | None,
    ) -> list[Tensor]:
        outputs = program.run(call, tensors, symbols, seed, compiler, lambda: None)
        if compiler and compiler.unshared_failures:  # eager ops start the same collectives
            rank = self._owner.control.members[self._owner.control.index]
            compiler.record_failures({rank: compiler.unshared_failures})
        return outputs

    def _run_negotiated(
        self, call: Call, prepared: _PreparedCall | None, compiler: Compiler | None
    ) -> object:
        """`prepared` is used if its program can request its weights."""
        programs, outcomes = self.programs, ()
        if prepared is None or not _is_negotiable(prepared.program):
            programs, prepared = self._negotiable_programs, None
        while True:
            prepared = prepared or self._prepare_call(programs, call, outcomes)
            if not _is_negotiable(prepared.program):  # for the other branch
                programs, prepared = self._negotiable_programs, None
                continue
            try:
                return self._run_prepared(prepared, compiler)
            except OtherBranch as branch:
                prepared, outcomes = None, branch.outcomes  # type: ignore[assignment]
            except Exception as error:
                if isinstance(prepared.program, AsWritten) and not torch_private.is_early_stop(
                    error
                ):
                    programs.remove_fallback(prepared.program)
                raise

    def _run_prepared(self, prepared: _PreparedCall, compiler: Compiler | None) -> object:
        (call, program, symbols, tensors), owner, state = prepared, self._owner, self._state
        if isinstance(program, AsWritten):
            options = owner.options_for(self._module, call.kind.caller)
            result = program.run(self._get_forward(), call, options, owner, compiler)
            self._watch_backward(flatten(result, keep_cache)[0] * torch.is_grad_enabled())
            return result
        is_alone = not (state.coordinator.is_negotiating or self._needs_other_ranks)
        with nullcontext() if is_alone else use_negotiated_groups(state.coordinator, state.table):
            seed = draw_seed() if program.draws else 0
            outputs = self._run_program(program, call, tensors, symbols, seed, compiler)
        if program.captured.checks_expert_indices and owner.mesh_ctx.device.type == "cpu":
            raise_index_error()
        self._watch_backward(outputs)
        return program.result(call, outputs, symbols, False)

    def _watch_backward(self, outputs: Sequence[object]) -> None:
        for output in outputs:
            if isinstance(output, Tensor) and output.grad_fn is not None:
                output.grad_fn.register_prehook(self._state.coordinator.enter_backward)


def _gather_tensor(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _find_unused_weights(
    signature: ProgramSignature,
    tensors: dict[Value, Tensor],
    is_tracked: Sequence[bool],
    is_used: Sequence[int],
) -> set[int]:
    """Returns the ids of the weights that only the unused differentiable outputs depend on."""
    masks = list(compress(signature.reached_weights, is_tracked))
    used_bits = reduce(or_, compress(masks, is_used), 0)
    if not reduce(or_, masks, 0) & ~used_bits:
        return set()
    ids = [id(tensors[x]) if x in tensors else 0 for x in signature.weights]
    return set(ids) - {weight_id for index, weight_id in enumerate(ids) if used_bits >> index & 1}


def _list_buffers(tensors: dict[Value, Tensor]) -> list[Tensor]:
    return [tensor for value, tensor in tensors.items() if not value.node.is_parameter]


def _is_negotiable(program: CompiledForward | AsWritten) -> bool:
    return isinstance(program, AsWritten) or program.signature.is_negotiable

"""A program together with the conditions under which it is the model's forward."""

import zlib
from collections.abc import Callable
from contextlib import nullcontext
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.capture.passes.check_aliasing import refuse_overlap
from shardwright.comm.mesh_context import MeshContext
from shardwright.compiler.compiler import Compiler
from shardwright.compiler.merged_weights import make_adjacent
from shardwright.errors import ShardingError
from shardwright.ir.graph import Value
from shardwright.layout.sizes import substitute
from shardwright.lower.compiled.matmuls import list_weights_merged_in_storage
from shardwright.lower.compute_steps import OtherBranch
from shardwright.lower.instructions import Symbols
from shardwright.lower.program import RankProgram
from shardwright.lower.program_body import DirectBody, ProgramBody
from shardwright.model import refusals
from shardwright.model.audit import Audit
from shardwright.model.call import Call, CallKind
from shardwright.model.live_rows import LiveRowFinder
from shardwright.model.planning import PlannedCall
from shardwright.model.program_signature import ProgramSignature, compute_signature
from shardwright.pipeline.staged_body import StagedBody
from shardwright.planner.cost.budget import BudgetCheck, unreduced_bytes
from shardwright.planner.spmd_program import Compute, SpmdProgram
from shardwright.planner.staged.result import StagedResult
from shardwright.plans.plan import Plan
from shardwright.runtime import deferred_grads
from shardwright.runtime.backward_check import check_backward
from shardwright.runtime.rng import mix
from shardwright.runtime.tensor.sharded import ShardedTensor, from_local, resharded
from shardwright.runtime.tensor.sharding import Sharding
from shardwright.utils.trees import leaves


class CompiledForward:
    """One capture of forward, lowered for this rank."""

    def __init__(
        self, kind: CallKind, planned: PlannedCall, plan: Plan, mesh_ctx: MeshContext, audit: Audit
    ) -> None:
        captured, result = planned.captured, planned.result
        graph, request, spmd = captured.graph, result.request, result.spmd()
        self.kind, self.captured, self.plan = kind, captured, plan
        is_staged = isinstance(result, StagedResult)
        body: ProgramBody = (
            StagedBody(graph, result, spmd, mesh_ctx)
            if isinstance(result, StagedResult)
            else DirectBody(spmd, mesh_ctx, request.reduce_dtype)
        )
        self.program = RankProgram(graph, body, mesh_ctx)
        self.stored, returned = body.stored, body.returned
        allowed = planned.dead_rows
        self._find_live_rows = allowed and LiveRowFinder(allowed, request, spmd, returned, mesh_ctx)
        layout = zlib.crc32(
            f"{sorted(self.stored.items())}{result.plan.microbatches}{result.plan.schedule}".encode()
        )
        self.audit, self.digest = audit, mix(audit.digest, _digest(spmd), layout)
        self.draws = any(node.random for node in graph.nodes)
        self.sizes_depend_on_values = any(node.reveals for node in graph.nodes)
        self.budget = BudgetCheck(graph, request, result.peak)
        self._unreduced = 0 if is_staged else unreduced_bytes(spmd, request)
        items = (x for node in graph.nodes for x in leaves((node.args, node.kwargs)))
        generators = (x for x in items if isinstance(x, torch.Generator))
        self.generators = list({torch_private.generator_id(x): x for x in generators}.values())
        self._mesh_ctx, self._id_limits = mesh_ctx, refusals.id_limits(graph)
        self._intermediates = refusals.intermediate_outputs(graph)
        self._dtensor_outputs = {i: returned[i] for i in planned.dtensor_outputs}
        self._is_replicated = [Sharding(mesh_ctx, dims).is_replicated for dims in returned]
        self._placed_outputs = {i for i in self._dtensor_outputs if request.outputs[i]}
        self._inputs = {value: index for index, value in enumerate(graph.inputs)}
        self._state = [value for value in self.program.sources if value not in self._inputs]
        self._readers = [value.node.source.tensor for value in self._state]
        self._expected = self._describe_state()
        self._written = {source for source, _ in graph.writes}
        self._written_inputs = [i for value, i in self._inputs.items() if value in self._written]
        self._spmd, self._is_local = spmd, mesh_ctx.storage.has_local_batches
        self.writes_state = len(self._written) > len(self._written_inputs)
        if self._is_local:
            self.signature: ProgramSignature = compute_signature(graph, result, spmd)
        self._compilers_used: set[Compiler] = set()
        # On one device weights stay plain tensors, which only a staged program cannot take.
        self._takes_plain_weights = (self._is_local or not mesh_ctx.groups) and not is_staged

    def can_defer_gradients(self, symbols: Symbols) -> bool:
        """Whether the budget holds the unreduced gradients that `no_sync` keeps."""
        return not self._unreduced or self._unreduced <= self.budget.spare(symbols)

    def is_first_run_with(self, compiler: Compiler) -> bool:
        is_first = compiler not in self._compilers_used
        self._compilers_used.add(compiler)
        return is_first

    @cached_property
    def _merged_in_storage(self) -> list[list[Value]]:
        values = {value.node.source: value for value in self._state}
        groups = list_weights_merged_in_storage(self._spmd)
        return [[values[source] for source in group] for group in groups]

    def _make_merged_weights_adjacent(self, state: dict[Value, Tensor]) -> None:
        for values in self._merged_in_storage:
            weights = [state[value] for value in values]
            if all(isinstance(weight, nn.Parameter) for weight in weights):
                make_adjacent(list(map(torch_private.piece_of, weights)))

    def accept_sharding(self) -> None:
        """For the example's program, which was made before that."""
        self._expected = self._describe_state()
        self.captured.guards.accept_changes()

    def _describe_state(self) -> list[object]:
        return [
            (x.shape, x.dtype, x.requires_grad, type(x) is ShardedTensor and x.sharding[:2])
            if isinstance(x := read(), Tensor)
            else None
            for read in self._readers
        ]

    def what_changed(self) -> str | None:
        """The name of a part of the model that is no longer as it was captured, if there is one."""
        if (now := self._describe_state()) != self._expected:
            return next(
                v.node.source.name
                for v, a, b in zip(self._state, now, self._expected, strict=True)
                if a != b
            )
        return self.captured.guards.find_change()

    def match(self, call: Call) -> Symbols | None:
        """The values of the program's symbols, or None if it cannot serve this call."""
        symbols = self.captured.input_shapes.match(call.shapes) if call.kind == self.kind else None
        if symbols is None or self.what_changed():
            return None
        if not all(call.tensors[index].is_contiguous() for index in self._written_inputs):
            return None
        # Under a checkpoint, a wrong guess would have saved tensors that recomputation does not.
        if self.captured.assumed.outcomes and torch_private.saved_tensors_are_hooked():
            return None
        return symbols if self.captured.value_guards.hold(call.tensors, symbols) else None

    def input_names(self, call: Call) -> list[int | str]:
        return [names[-1] for names in self.captured.input_names]

    def checked_tensors(self, call: Call) -> dict[Value, Tensor]:
        """The model's own tensors, once all that can be checked before the step has been."""
        names = [str(names[-1]) for names in self.captured.input_names]
        for index, rows in self._id_limits.items():
            refusals.check_ids(names[index], call.tensors[index], rows)
        if self._written_inputs:
            inputs = {
                f"{name} (tensor {i})": x
                for i, (name, x) in enumerate(zip(names, call.tensors, strict=True))
            }
            refuse_overlap(inputs, [[*inputs][index] for index in self._written_inputs], inputs)
        return self.held_tensors()

    def held_tensors(self) -> dict[Value, Tensor]:
        tensors = {value: read() for value, read in zip(self._state, self._readers, strict=True)}
        for value, tensor in tensors.items():
            source = value.node.source
            if tensor.is_meta:
                raise ShardingError(
                    f"'{source.name}' is on the meta device. Call shardwright.materialize, or "
                    "model.to_empty and then initialise or load the model. Both fill only "
                    "parameters and buffers."
                )
        return tensors

    def _as_source(self, value: Value, x: Tensor) -> Tensor:
        """Weights that were replaced by plain ones, and sharded buffers, are rare but right."""
        mesh_ctx = self._mesh_ctx.storage
        if value.node.is_parameter:
            if self._is_local and not isinstance(x, nn.Parameter):
                raise ShardingError(
                    f"With batch=\"local\", '{value.node.source.name}' must be an nn.Parameter."
                )
            dims = self.stored[value.node.source.name]
            if type(x) is ShardedTensor and x.sharding[:2] == (mesh_ctx, dims):
                return x
            if (
                self._takes_plain_weights
                and x.device == mesh_ctx.device
                and not isinstance(x, DTensor)
                and not (self._is_local and not Sharding(mesh_ctx, dims).is_replicated)
            ):
                return x
            new: Tensor = resharded(
                x if isinstance(x, DTensor) else x.to(mesh_ctx.device), Sharding(mesh_ctx, dims)
            )
        elif isinstance(x, DTensor):
            new = x.full_tensor()
        else:
            return x
        if value in self._written and not torch_private.shares_shard(x, new):
            raise ShardingError(
                f"Forward writes to '{value.node.source.name}', which was replaced after sharding. "
                "Copy new values into it instead."
            )
        return new

    def run(
        self,
        call: Call,
        state: dict[Value, Tensor],
        symbols: Symbols,
        seed: int,
        compiler: Compiler | None,
        check_inputs: Callable[[], None],
    ) -> list[Tensor]:
        """The graph's outputs, on this rank."""
        if compiler:
            self._make_merged_weights_adjacent(state)
        inputs = call.local_tensors(self._mesh_ctx.device)
        for index in self._written_inputs if torch.is_grad_enabled() else ():
            if isinstance(call.tensors[index], DTensor):  # a write to its shard would lack history
                inputs[index] = inputs[index].clone()
        sources = [
            inputs[self._inputs[v]] if v in self._inputs else self._as_source(v, state[v])
            for v in self.program.sources
        ]
        if self._unreduced and not self._is_local:
            deferred_grads.note_room(state.values(), self.can_defer_gradients(symbols))
        self.audit.call_count += 1
        control = self._mesh_ctx.control
        control.begin_step()
        try:
            with torch_private.no_function_modes() if call.kind.observers else nullcontext():
                outputs = self._run_program(sources, symbols, seed, compiler, check_inputs)
        except OtherBranch:
            control.end_step()
            raise
        control.end_step()
        if not self._is_local:
            check_backward(outputs, self._is_replicated, self._mesh_ctx)
        for index in self._written_inputs:
            given, written, dims = call.tensors[index], inputs[index], call.kind.placements[index]
            if dims and torch.is_grad_enabled():
                given.copy_(from_local(written, given.shape, dims, self._mesh_ctx))
            elif given.device != written.device:
                given.copy_(written)
        for assertion in self.captured.assertions:
            if not substitute(assertion, symbols):
                raise ShardingError(
                    f"A check in forward on the values of a tensor failed: {assertion}."
                )
        if True in self.captured.recomputed_writes and torch_private.saved_tensors_are_hooked():
            _save_empty_tensor()
        return outputs

    def _run_program(
        self,
        sources: list[Tensor],
        symbols: Symbols,
        seed: int,
        compiler: Compiler | None,
        check_inputs: Callable[[], None],
    ) -> list[Tensor]:
        program = self.program
        if self._find_live_rows is None:
            return program.run(sources, symbols, seed, compiler, check_inputs)
        check_inputs()  # ranks with different batches would send messages of different sizes
        tensors = {v.node.source: x for v, x in zip(program.sources, sources, strict=True)}
        parts = program.body.list_microbatch_sequences(symbols)
        live, order = self._find_live_rows(tensors, symbols, parts)
        outputs = program.run([*tensors.values()], symbols, seed, compiler, live=live)
        return outputs if order is None else self._find_live_rows.in_given_order(outputs, order)

    def result(
        self, call: Call, outputs: list[Tensor], symbols: Symbols, gives_parts: bool
    ) -> object:
        """What forward returns, once its changes to Python objects have been made."""
        effects = self.captured.effects
        for index, dims in () if gives_parts else self._dtensor_outputs.items():
            shape = [substitute(size, symbols) for size in self.captured.graph.outputs[index].shape]
            outputs[index] = from_local(
                outputs[index], shape, dims, self._mesh_ctx, f"output {index}"
            )
        for index in self._intermediates:
            refusals.refuse_gradient_hooks(outputs[index])
        for view in () if gives_parts and self._mesh_ctx.groups else effects.views:
            if view.index not in self._placed_outputs:
                view.restore(outputs, call.tensors, symbols)
        return effects.apply(outputs, symbols, call.arguments, call.tensors)


def _save_empty_tensor() -> None:
    """Makes a checkpoint's recomputation, which stops at the last saved tensor, get this far."""
    with torch_private.hidden_from_policies():
        torch.empty(0, device="cpu", requires_grad=True).exp()


def _digest(spmd: SpmdProgram) -> int:
    """Equal on ranks that give one graph the same shapes and layouts."""
    computes = (step for step in spmd.steps if isinstance(step, Compute))
    distinct = dict.fromkeys((step.node.representative, step.strategy) for step in computes)
    steps = [([value.shape for value in node.results], strategy) for node, strategy in distinct]
    return zlib.crc32(f"{len(spmd.steps)}{steps}".encode())

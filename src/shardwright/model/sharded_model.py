"""What the modules of a sharded model have in common. It is kept in an attribute of the root."""

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from shardwright import torch_private
from shardwright.capture.arguments import Arguments
from shardwright.capture.failures import Uncapturable
from shardwright.comm.mesh_context import MeshContext
from shardwright.comm.meshes import describe_mesh
from shardwright.errors import ShardingError
from shardwright.ir.graph import Graph
from shardwright.layout.placements import REPLICATE, DTensorDims
from shardwright.model import generation, refusals
from shardwright.model.as_written import AsWritten
from shardwright.model.call import Call
from shardwright.model.compiled_forward import CompiledForward
from shardwright.model.compilers import Compilers
from shardwright.model.local.state import LocalState
from shardwright.model.local.storage import (
    count_resident_bytes,
    reshard_parameters,
    shard_first_dims,
)
from shardwright.model.options import Options
from shardwright.model.other_wrappers import refuse_other_wrappers
from shardwright.model.plain_state import PlainState
from shardwright.model.planning import estimate, search, stored_dims
from shardwright.model.programs import Programs
from shardwright.model.sharded_forward import ShardedForward
from shardwright.model.slow_path_warnings import SlowPathWarnings
from shardwright.model.to_request import get_memory_budget
from shardwright.params import uninitialized
from shardwright.params.ordering import follow_first_rank
from shardwright.params.shard import (
    named_parameters,
    shard_parameters,
    shard_replaced,
    share_constants,
)
from shardwright.plans.plan import Plan
from shardwright.runtime.caller import Caller
from shardwright.runtime.tensor.sharded import ShardedTensor

ATTRIBUTE = "_shardwright"
# What higher packages do to each newly sharded model.
ADAPTERS: list[Callable[[nn.Module], None]] = []


class ShardedModel:
    """The mesh, the options and the plan of one model."""

    def __init__(
        self,
        root: nn.Module,
        mesh_ctx: MeshContext,
        options: Options,
        plan: Plan | None = None,
        from_parts: Callable[[Arguments], Arguments] | None = None,
    ) -> None:
        """`plan` is followed in place of a search. `from_parts` is for callers who pass and get
        each rank's own part, and makes `DTensor`s of their arguments."""
        self.root, self.mesh_ctx, self.control = root, mesh_ctx, mesh_ctx.control
        # All ranks must price alike, or they would choose different plans.
        self._options = replace(options, cluster=self.control.broadcast_object(options.cluster))
        self.given_plan, self.from_parts = plan, from_parts
        self.axes = list(describe_mesh(mesh_ctx.mesh))
        self.is_alone = not mesh_ctx.groups  # and its weights stay plain
        self.plan: Plan | None = None
        self.example: CompiledForward | None = None  # None where that runs as written
        self.plain_state = PlainState(mesh_ctx)
        self.compilers = Compilers(options.compile, mesh_ctx)
        self.may_be_uninitialized = self._is_installed = False
        self._pins, self.warnings = options.stored, SlowPathWarnings()
        self.other_models: Collection[nn.Module] = ()  # whose memory is part of the same budget
        self.local: LocalState | None = None
        self.has_local_batches = options.batch == "local"
        if self.has_local_batches and not self.is_alone:
            self.local = LocalState(self, [options.roles.get(axis, "auto") for axis in self.axes])
        elif self.is_alone:
            self._options = replace(self._options, batch=None)

    def install(self, example: Arguments | None) -> None:
        """Shards the model as the example's plan says, or else as the options pin it."""
        root = self.root
        follow_first_rank(root, self.control)
        forward = ShardedForward(root, "", self, vars(root).get("forward"))
        graph = None
        if example is not None:
            call = self.control.raise_on_all(partial(forward.read, *example, Caller.USER))
            graph = self._plan_example(forward.programs, call)
        elif self.local:
            self.local.searches_storage, self.plan = self.given_plan is None, self.given_plan
            self._options = replace(self._options, stored=self._get_default_storage())
        if not self.is_alone:
            shard_parameters(root, self._options.stored, self.mesh_ctx)
            refusals.refuse_resizing(root)
            refuse_other_wrappers(root)
            for adapt in ADAPTERS:
                adapt(root)
            uninitialized.mark_after_to_empty(root, self.note_uninitialized)
            root.register_load_state_dict_post_hook(self._after_loading)
            generation.wrap_generate(self)
            if graph and not self.local:
                share_constants(graph, self.mesh_ctx)
        for name, module in nn.Module.named_modules(root):
            own = vars(module).get("forward")
            has_code = own or type(module).forward is not nn.Module.forward
            if name and has_code and not isinstance(module, torch.jit.ScriptModule):
                vars(module)["forward"] = ShardedForward(module, name, self, own)
        vars(root).update({"forward": forward, ATTRIBUTE: self})
        self._is_installed = True
        if self.example:
            self.example.accept_sharding()
        if self.local:
            self.local.coordinator.register_table(self.local.table)

    def _get_default_storage(self) -> dict[str, DTensorDims]:
        return {**shard_first_dims(self.root, self._options.roles, self.axes), **self._pins}

    def search_storage(self, programs: Programs, call: Call) -> None:
        """Every rank calls this. It plans a first call, and reshards the weights for rank 0's."""
        assert self.local is not None
        previous, self._is_installed = self._options, False
        added = {
            n: self._dims(x) for n, x in named_parameters(self.root) if type(x) is nn.Parameter
        }
        self._options = replace(previous, stored={**self._pins, **added})
        try:
            programs.clear()
            self._plan_example(programs, call)
        except BaseException:
            self._options, self.local.searches_storage = previous, True
            raise
        finally:
            self._is_installed = True
        reshard_parameters(self.root, self._options.stored)
        self.local.table.refresh()
        if self.example:
            self.example.accept_sharding()

    @torch.enable_grad()
    def _plan_example(self, programs: Programs, call: Call) -> Graph | None:
        control, call.is_example = self.control, True
        if self.local:
            program = control.raise_on_all(partial(programs.build, call)).program
        else:
            program = programs.build(call).program
        graph, self.example = None, program if isinstance(program, CompiledForward) else None
        if self.example:
            graph, plan, stored = (
                self.example.captured.graph,
                self.example.plan,
                self.example.stored,
            )
        if self.local or not self.example:
            estimated = control.raise_on_all(
                lambda: None if self.example else self._estimate_plan(programs, call)
            )
            graph, plan, stored = estimated or (graph, plan, stored)
            plan, stored = control.broadcast_object((plan, stored))
        # The members of a pool must capture the same calls, in the same order.
        if self.local and self.example and (self.local.is_pooled or self.example.stored != stored):
            programs.clear()
            self.example = None
        self.plan, call.is_example = plan, False
        if isinstance(program, AsWritten) and programs.warn_of_fallback and control.is_first:
            programs.warn_of_fallback(plan)
        if plan and control.is_first and not self.is_alone:
            self.warnings.warn_of_replicated_work(plan)
        self._options = replace(self._options, stored=stored, parameter_share=None)
        return graph

    def _estimate_plan(self, programs: Programs, call: Call) -> tuple[Graph | None, Any, Any]:
        failure = programs.failure or Uncapturable("It cannot be captured on another rank.")
        try:
            captured = estimate(programs.tracer(call), call.arguments, failure, not self.local)
        except ShardingError:
            if not self.has_local_batches:
                raise
            return None, None, self._get_default_storage()
        mesh, saved = self.mesh_ctx.mesh, self.given_plan
        options = self.options_for(self.root, Caller.USER)
        result = search(captured, call.kind.placements, mesh, options, saved=saved).result
        return captured.graph, result.plan, stored_dims(result)

    def options_for(self, module: nn.Module, caller: Caller) -> Options:
        """For a call of the root or a submodule, whose weights stay where they now lie."""
        options = self._options
        if self.other_models:
            options = replace(options, reserved_memory=self._count_other_models_bytes())
        if not self._is_installed:
            return options
        options = replace(options, stored={n: self._dims(p) for n, p in named_parameters(module)})
        if module is self.root and caller is Caller.USER:
            return options
        options = replace(
            options,
            dims={},
            out_placements=None,
            output_constraints=None,
            outputs=None,
            is_root=False,
        )
        if caller is Caller.USER:
            return options
        policy, recomputes = options.mp_policy, self.plan and self.plan.recomputes
        return replace(
            options,
            is_nested=True,
            keeps_outputs_split=caller is Caller.SPLIT,
            recompute="full" if recomputes else options.recompute,
            mp_policy=policy and replace(policy, output_dtype=None, cast_forward_inputs=False),
        )

    def _count_other_models_bytes(self) -> int:
        owners = (vars(model).get(ATTRIBUTE) for model in self.other_models)
        return sum(x.count_resident_bytes() for x in owners if x is not None and x is not self)

    def count_resident_bytes(self) -> int:
        is_trained = self.local.is_trained if self.local else self.holds_gradients()
        optimizer = self._options.optimizer or "adamw"
        return count_resident_bytes(self.root, optimizer if is_trained else None)

    def count_free_bytes(self) -> int:
        """Returns what the budget leaves beside the models' own tensors."""
        used = self.count_resident_bytes() + self._count_other_models_bytes()
        return max(get_memory_budget(self._options) - used, 0)

    def _dims(self, weight: torch.Tensor) -> DTensorDims:
        is_ours = type(weight) is ShardedTensor and weight.device_mesh == self.mesh_ctx.mesh
        return weight.sharding.reduced().dims if is_ours else (REPLICATE,) * len(self.axes)  # type: ignore[attr-defined]

    def holds_gradients(self) -> bool:
        """Or will, by the time that a checkpoint around the model repeats the call."""
        return torch_private.saved_tensors_are_hooked() or any(
            parameter.grad is not None for parameter in self.root.parameters()
        )

    def _after_loading(self, *_: object) -> None:
        shard_replaced(self.root, self._options.stored, self.mesh_ctx)

    def note_uninitialized(self) -> None:
        self.may_be_uninitialized = True

    def settle_filling(self) -> None:
        """After `to_empty`, refuses what has no values, and broadcasts the buffers."""
        if any(self.control.gather(self.may_be_uninitialized)):
            self.control.raise_on_all(partial(uninitialized.refuse_uninitialized, self.root))
            for buffer in (buffer for buffer in self.root.buffers() if not buffer.is_meta):
                buffer.detach().copy_(self.mesh_ctx.broadcast_tensor(buffer))
        self.may_be_uninitialized = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedModel":
        """A copy of a submodule alone stays a part of this model."""
        if id(self.root) not in memo:
            return self
        new = memo[id(self)] = object.__new__(ShardedModel)
        vars(new).update(vars(self), root=memo[id(self.root)], example=None)
        new.local = self.local and self.local.copy_for(new)
        return new

    def __reduce__(self) -> tuple[Any, ...]:
        """Unpickles as None. `ShardedForward` rejects pickling on more than one device."""
        return type(None), ()

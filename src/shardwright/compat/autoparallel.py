"""The interface of Meta's AutoParallel, over this engine."""

import copy
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, fx, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Replicate, Shard

from shardwright import torch_private
from shardwright.capture.arguments import Arguments
from shardwright.comm.mesh_context import MeshContext
from shardwright.comm.meshes import describe_mesh
from shardwright.compat.local_inputs import part_shape, parts_of_known_shapes
from shardwright.errors import ShardingError
from shardwright.ir.graph import Value
from shardwright.layout.dtensor import read_placements
from shardwright.layout.placements import DTensorDims
from shardwright.lower.program_body import DirectBody
from shardwright.model.options import Options, resolve_pins
from shardwright.model.parallelize import parse_for_sharding
from shardwright.model.planning import plan_call
from shardwright.model.saved_plan import follow_plan
from shardwright.model.sharded_model import ShardedModel
from shardwright.plans.plan import Plan
from shardwright.utils.trees import flatten


def autoparallel_backend() -> str:
    """A backend for `torch.compile`. Collectives are placed before compiling, so it is Inductor."""
    return "inductor"


class AutoParallel:
    """Collects constraints, searches under them, and builds a sharded copy of `model`.

    `input_fn` returns the global inputs; it runs on tensors without data. The copy takes and
    returns each rank's own part. Unconstrained, those are split along dim 0 on the first axis.
    """

    def __init__(
        self,
        model: nn.Module,
        input_fn: Callable[[], object],
        mesh: DeviceMesh,
        mp_policy: MixedPrecisionPolicy | None = None,
        **options: object,
    ) -> None:
        self.model, self.mesh = model, mesh
        self.parallel_gm: fx.GraphModule | None = None
        self._mesh_ctx, self._axes = MeshContext.of(mesh), describe_mesh(mesh)
        self._mesh_ctx.settle_device()
        parsed = parse_for_sharding(model, self._mesh_ctx, options | {"mp_policy": mp_policy})
        # Every rank searches, so all must price alike.
        cluster = self._mesh_ctx.control.broadcast_object(parsed.cluster)
        self._options = replace(parsed, cluster=cluster)
        pins = options.get("pin")
        self._pins: dict[str, object] = dict(pins) if isinstance(pins, Mapping) else {}
        with torch_private.fake_mode():
            given = input_fn()
        args = tuple(given) if isinstance(given, (tuple, list)) else (given,)
        tensors, self._spec = flatten(Arguments(args, {}))
        self._inputs = [
            torch.empty(x.shape, dtype=x.dtype, device="meta", requires_grad=x.requires_grad)
            for x in tensors
        ]
        self._constraints: dict[str, list[object]] = {}
        self._plan: Plan | None = None

    def __enter__(self) -> "AutoParallel":
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def add_input_constraints(self, placements: Sequence[object]) -> None:
        """For each input tensor its placements, or None for the default."""
        self._constrain("input", placements)
        self._input_placements()

    def add_output_constraints(self, placements: Sequence[object]) -> None:
        """For each output tensor its placements, or None for the default."""
        self._constrain("output", placements)

    def add_parameter_constraint(self, pattern: str, placements: object) -> None:
        """Stores the parameters whose names match the glob in these placements."""
        pins = dict(self._pins)
        if pins.setdefault(pattern, placements) != placements:
            raise ShardingError(
                f"The constraints {pins[pattern]} and {placements} on {pattern!r} conflict."
            )
        stored = resolve_pins(pins, self.model, list(self._axes))
        self._options, self._pins = replace(self._options, stored=stored), pins

    def add_parameter_memory_constraint(
        self, low: float | None = None, high: float | None = None
    ) -> None:
        """Bounds the share of the parameters that a rank holds; by default to an even share."""
        earlier = self._options.parameter_share or (0.0, 1.0)
        for bound in (low, high):
            if bound is not None and not (isinstance(bound, (int, float)) and 0 <= bound <= 1):
                raise ShardingError(
                    f"A share of the parameters lies between 0 and 1, not {bound!r}."
                )
        bounds = (
            max(earlier[0], low or 0.0),
            min(earlier[1], 1 / self.mesh.size() if high is None else high),
        )
        if bounds[0] > bounds[1]:
            raise ShardingError(
                f"The parameter memory bounds low={bounds[0]:g} and high={bounds[1]:g} conflict."
            )
        self._options = replace(self._options, parameter_share=bounds)

    def optimize_placement(self, verbose: bool = False) -> Plan:
        self._plan = self._mesh_ctx.control.raise_on_all(self._search)
        if verbose and self._mesh_ctx.control.is_first:
            print(self._plan)
        return self._plan

    def apply_placement(self, plan: Plan | None = None) -> nn.Module:
        """A sharded copy of the model, with its parameters stored as `plan` says."""
        plan = plan or self._plan or self.optimize_placement()
        if not isinstance(plan, Plan):
            raise ShardingError(f"apply_placement needs a Plan, not {plan!r}.")
        mesh_ctx, model = self._mesh_ctx, copy.deepcopy(self.model)
        options = follow_plan(self._with_output_constraints(), plan, model, self._axes)
        shapes, placements = [tuple(x.shape) for x in self._inputs], self._input_placements()
        example = [
            x.new_empty(part_shape(shape, dims, mesh_ctx)).requires_grad_(x.requires_grad)
            for x, shape, dims in zip(self._inputs, shapes, placements, strict=True)
        ]
        from_parts = partial(parts_of_known_shapes, shapes, placements, mesh_ctx)
        sharded = ShardedModel(model, mesh_ctx, options, plan, from_parts)
        sharded.install(self._spec.unflatten(example))
        assert sharded.example is not None
        assert isinstance(sharded.example.program.body, DirectBody)
        self.parallel_gm = sharded.example.program.body.lowered.module
        return model

    def _constrain(self, kind: str, placements: Sequence[object]) -> None:
        new = list(map(_normalised, placements))
        earlier = self._constraints.setdefault(kind, new)
        if len(earlier) != len(new):
            raise ShardingError(f"The {kind} constraints {earlier} and {new} differ in length.")
        for index, (old, one) in enumerate(zip(earlier, new, strict=True)):
            if old and one and old != one:
                raise ShardingError(f"The constraints {old} and {one} on {kind} {index} conflict.")
            earlier[index] = old or one

    def _input_placements(self) -> list[DTensorDims]:
        stated = _with_defaults("input", self._constraints.get("input"), self._axes, self._inputs)
        return [
            read_placements(p, list(self._axes), x.ndim, f"The constraint on input {index}")
            for index, (p, x) in enumerate(zip(stated, self._inputs, strict=True))
        ]

    def _with_output_constraints(self) -> Options:
        given = copy.copy(self._constraints.get("output"))
        constraints = partial(_with_defaults, "output", given, self._axes)
        return replace(self._options, output_constraints=constraints)

    def _search(self) -> Plan:
        return plan_call(
            self.model,
            self._spec.unflatten(self._inputs),
            self.mesh,
            self._with_output_constraints(),
            device=self._mesh_ctx.device,
            input_placements=self._input_placements(),
        ).result.plan


def _normalised(placements: object) -> object:
    if placements is None or isinstance(placements, dict):
        return placements
    return tuple(placements) if isinstance(placements, (list, tuple)) else (placements,)


def _with_defaults(
    kind: str, given: list[object] | None, axes: Collection[str], tensors: Sequence[Tensor | Value]
) -> list[object]:
    given = [None] * len(tensors) if given is None else given
    if len(given) != len(tensors):
        raise ShardingError(
            f"There are {len(given)} {kind} constraints for {len(tensors)} {kind} tensors."
        )
    rest = (Replicate(),) * (len(axes) - 1)
    return [
        p or (Shard(0) if x.shape else Replicate(), *rest)
        for p, x in zip(given, tensors, strict=True)
    ]

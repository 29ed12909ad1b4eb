"""`verify`: one step on local ranks, beside the same step in one process."""

import copy
import math
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.capture.kv_cache import drop_cache
from shardwright.capture.only_loss import without_all_but_loss
from shardwright.comm.launch import launch_on_cpu
from shardwright.comm.mesh_context import MeshContext
from shardwright.comm.meshes import describe_mesh
from shardwright.errors import ShardingError
from shardwright.ir.graph import Value
from shardwright.lower.program_body import DirectBody
from shardwright.model import planning
from shardwright.model.compiled_forward import CompiledForward
from shardwright.model.options import Options
from shardwright.model.parallelize import parallelize, plan_of, sharded_model
from shardwright.model.planning import example_call
from shardwright.model.saved_plan import follow_plan, load_plan
from shardwright.params.shard import refuse_unless_shardable
from shardwright.plans.plan import Plan
from shardwright.utils.trees import TreeSpec, flatten
from shardwright.verification.differences import relative_error, tolerance_for
from shardwright.verification.first_mismatch import MismatchFinder
from shardwright.verification.modes import Float64, NoDropout

MOST_RANKS = 16
_UNLIMITED = 1 << 60  # bytes; the plan was checked against its budget in its own precision
_ROUNDING = 1e-2  # of the largest gradient: smaller ones may be nothing but its rounding


@dataclass(frozen=True, repr=False)
class Report:
    """What `verify` found. It is true if every error is within the tolerance."""

    plan: Plan
    errors: dict[str, float]  # of each output, gradient and buffer, relative, on the worst rank
    tolerance: float
    culprit: str | None  # where the difference first arises
    rounding: float | None = None  # the worst error in float32, where it took float64 to decide

    @property
    def ok(self) -> bool:
        return all(error <= self.tolerance for error in self.errors.values())

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        worst = max(self.errors.values(), default=0.0)
        if self.ok:
            compared = f"{len(self.errors)} tensors, off by at most {worst:.1e}"
            if self.rounding:
                compared += f" in float64; float32 rounds them up to {self.rounding:.1e} apart"
            return f"Equal to one process on {self.plan.mesh}: {compared}."
        wrong = [
            f"  {name}: off by {error:.1e}"
            for name, error in self.errors.items()
            if error > self.tolerance
        ]
        more = [f"  and {len(wrong) - 8} more"] * (len(wrong) > 8)
        return "\n".join(
            [
                f"NOT equal to one process on {self.plan.mesh}. First in {self.culprit}.",
                *wrong[:8],
                *more,
            ]
        )


def verify(
    model: nn.Module,
    args: Sequence[object] | Tensor = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    mesh: Mapping[str, int] | int | None = None,
    plan: Plan | str | os.PathLike[str] | None = None,
    **options: Any,
) -> Report:
    """Runs one step on local CPU ranks and in one process, with dropout off, and compares the
    outputs, every gradient and the buffers. The options are those of `parallelize`."""
    model, (args, kwargs) = torch_private.uncompiled(model), example_call(args, kwargs)
    if (planned := load_plan(plan)) is not None:
        axes = describe_mesh(mesh) if isinstance(mesh, Mapping) else planned.mesh
        follow_plan(Options.parse(options, list(axes), model), planned, model, axes)
    elif mesh is None:
        raise ShardingError("verify needs a mesh or a plan.")
    else:
        with NoDropout():  # bad input fails here, at once
            planned = planning.plan(model, args, kwargs, mesh=mesh, **options)
    refuse_unless_shardable(model)
    ranks = math.prod(planned.mesh.values())
    if not 2 <= ranks <= MOST_RANKS:
        raise ShardingError(
            f"verify starts 2 to {MOST_RANKS} local ranks, not {ranks}. Scale the mesh to that."
        )
    tensors, spec = flatten((args, kwargs))
    if any(x.is_meta for x in (*model.parameters(), *tensors)):
        raise ShardingError(
            "verify needs real weights and inputs. Try a smaller version of the model."
        )
    on_cpu = _copy(model).cpu() if any(not p.is_cpu for p in model.parameters()) else model
    inputs = [x.detach().cpu().requires_grad_(x.requires_grad) for x in tensors]

    def run(compare: Callable[..., tuple[Report, bool]]) -> tuple[Report, bool]:
        found = launch_on_cpu(compare, ranks, (on_cpu, spec, inputs, planned, options))
        first, may_be_rounding = found[0]
        errors = {name: max(report.errors[name] for report, _ in found) for name in first.errors}
        return replace(first, errors=errors), may_be_rounding

    report, may_be_rounding = run(_compare)
    # A deep model can magnify float32's rounding past any tolerance that still shows faults.
    # Rounding shrinks with the precision, and a fault does not.
    if may_be_rounding and report.tolerance == tolerance_for({torch.float32}):
        with suppress(ShardingError):  # not every model runs in float64
            exact, _ = run(_compare_in_float64)
            if exact.ok and exact.plan.decisions == report.plan.decisions:
                return replace(exact, plan=report.plan, rounding=max(report.errors.values()))
    return report


def _copy(model: nn.Module) -> nn.Module:
    """`deepcopy` alone refuses a tensor that a hook made from a weight, as `weight_norm` does."""
    attributes = (x for module in model.modules() for x in vars(module).values())
    made = {id(x): x.detach() for x in attributes if isinstance(x, Tensor) and not x.is_leaf}
    return copy.deepcopy(model, made)


def _step(model: nn.Module, spec: TreeSpec, inputs: list[Tensor]) -> dict[str, Tensor | None]:
    given = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    args, kwargs = spec.unflatten([x.clone() for x in given])
    with NoDropout():
        outputs = flatten(model(*args, **kwargs), drop_cache)[0]
        tracked = [x for x in outputs if x.requires_grad]
        generator = torch.Generator().manual_seed(0)
        # Each output counts alike, so that logits do not drown the loss beside them.
        draws = [torch.randn(x.shape, generator=generator) for x in tracked]
        weights = [(w / w.norm()).to(x.dtype) for w, x in zip(draws, tracked, strict=True)]
        if tracked:
            torch.autograd.backward(
                [x.full_tensor() if isinstance(x, DTensor) else x for x in tracked], weights
            )
    found = {f"output {index}": x for index, x in enumerate(outputs)}
    found |= {
        f"gradient of '{name}'": p.grad for name, p in reversed(list(model.named_parameters()))
    }
    found |= {
        f"gradient of input {index}": x.grad for index, x in enumerate(given) if x.requires_grad
    }
    found |= {f"buffer '{name}'": buffer for name, buffer in model.named_buffers()}
    return {k: x.full_tensor().detach() if isinstance(x, DTensor) else x for k, x in found.items()}


def _compare_in_float64(
    model: nn.Module, spec: TreeSpec, inputs: list[Tensor], planned: Plan, options: dict[str, Any]
) -> tuple[Report, bool]:
    torch.set_default_dtype(torch.float64)
    inputs = [x.double() if x.is_floating_point() else x for x in inputs]
    for module in model.modules():
        floats = (pair for pair in vars(module).items() if isinstance(pair[1], Tensor))
        vars(module).update({name: x.double() for name, x in floats if x.is_floating_point()})
    with Float64():
        return _compare(model.double(), spec, inputs, planned, options | {"memory": _UNLIMITED})


@torch.enable_grad()
def _compare(
    model: nn.Module, spec: TreeSpec, inputs: list[Tensor], planned: Plan, options: dict[str, Any]
) -> tuple[Report, bool]:
    """Also returns whether results differ though each op, given the same inputs, is right."""
    model.zero_grad()
    reference = _copy(model)
    with NoDropout():
        parallelize(model, *spec.unflatten(inputs), plan=planned, **options)
    sharded = sharded_model(model)
    assert sharded is not None
    example, policy = sharded.example, options.get("mp_policy")
    values = [v for node in example.captured.graph.nodes for v in node.results] if example else []
    dtypes = {v.dtype for v in values} or {x.dtype for x in (*model.parameters(), *inputs)}
    tolerance = tolerance_for(
        dtypes | {policy.param_dtype} if policy and policy.param_dtype else dtypes
    )
    if policy:
        for parameter in reference.parameters() if policy.param_dtype else ():
            parameter.data = parameter.data.to(policy.param_dtype)
    cast = policy and policy.cast_forward_inputs and policy.param_dtype
    try:
        if (options.get("outputs") or planned.outputs) == "loss":
            reference.register_forward_hook(lambda *call: without_all_but_loss(call[-1]))
        wanted = _step(
            reference, spec, [x.to(cast) if cast and x.is_floating_point() else x for x in inputs]
        )
    except Exception as error:
        raise ShardingError(f"The model fails in one process too: {error!r}") from error
    del reference
    for name, x in wanted.items():
        if x is not None and x.numel() and x.isnan().all() and not name.startswith("buffer"):
            raise ShardingError(f"In one process the {name} is NaN, so nothing can be compared.")
    state = {
        value: x.detach().clone() if x.numel() and not isinstance(x, DTensor) else x
        for value, x in (example.held_tensors() if example else {}).items()
    }
    got = _step(model, spec, inputs)

    gradients = [
        x.norm().item()
        for name, x in wanted.items()
        if name.startswith("gradient") and x is not None
    ]
    scale = _ROUNDING * max(gradients, default=0.0)
    errors = {
        k: relative_error(got.get(k), x, scale * k.startswith("gradient"))
        for k, x in wanted.items()
    }
    wrong = [name for name, error in errors.items() if error > tolerance]
    mismatch, may_be_rounding = None, False
    if sharded.control.largest([int(bool(wrong))])[0]:
        is_traceable = example and isinstance(example.program.body, DirectBody)
        if example and is_traceable and not example.captured.assumed.outcomes:
            state |= dict(zip(example.captured.graph.inputs, inputs, strict=True))
            mismatch = _first_mismatch(example, state, sharded.mesh_ctx, tolerance)
        may_be_rounding = not mismatch
        first = next(filter(None, sharded.control.gather(wrong)))[0]
        mismatch = (
            mismatch or f"the {first}{', though each op is right on its own' * bool(is_traceable)}"
        )
    return Report(plan_of(model), errors, tolerance, mismatch), may_be_rounding


def _first_mismatch(
    example: CompiledForward, state: dict[Value, Tensor], mesh_ctx: MeshContext, tolerance: float
) -> str | None:
    sources = [state[value] for value in example.program.sources]
    mismatch = MismatchFinder(example, sources, mesh_ctx, tolerance).first_mismatch()
    random_node = next((node for node in example.captured.graph.nodes if node.random), None)
    if random_node and not mismatch:
        return f"the random numbers drawn in '{random_node.module or 'the model'}'"
    return mismatch

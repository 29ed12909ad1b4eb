"""In a world of one, the model is only moved to its device, unless options ask for more."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture.arguments import Arguments
from shardwright.comm.host_copies import to_device
from shardwright.comm.mesh_context import MeshContext
from shardwright.compiler.backends import select_backend
from shardwright.model.options import Options
from shardwright.model.planning import plan
from shardwright.model.sharded_model import ShardedModel
from shardwright.planner.cluster import Cluster
from shardwright.plans.plan import Plan
from shardwright.runtime.tensor.sharded import ShardedTensor
from shardwright.torch_private.distributed import mesh_without_groups
from shardwright.utils.trees import flatten, map_argument

_UNLIMITED_MEMORY = 1 << 60
LAZY_PLANS: WeakKeyDictionary[nn.Module, Callable[[], Plan]] = WeakKeyDictionary()


def keep_unsharded(
    model: nn.Module,
    example: Arguments | None,
    axes: Mapping[str, int],
    device: torch.device,
    options: dict[str, object],
) -> nn.Module:
    # One device needs no prices, nor a warning that its GPU has none.
    cluster = options.get("cluster") or Cluster.detect(1, warn=False)
    parsed = Options.parse(options | {"cluster": cluster}, list(axes), model)
    if example is not None:
        tensors, spec = flatten(example)
        on_meta = spec.unflatten([x.to("meta") for x in tensors])
        LAZY_PLANS[model] = cache(partial(_plan_later, ref(model), on_meta, axes, options))
    if not any(parameter.is_meta for parameter in model.parameters()):
        model.to(device)
    needs_plan = (
        parsed.mp_policy
        or parsed.recompute == "full"
        or parsed.memory
        or parsed.microbatches
        or parsed.outputs == "loss"
    )
    if needs_plan or select_backend(parsed.compile, device):
        # Compilation alone must not reject, or recompute, a model that would run eagerly.
        parsed = parsed if needs_plan else replace(parsed, memory=_UNLIMITED_MEMORY)
        torch_private.register_subclass(ShardedTensor)
        mesh_ctx = MeshContext(mesh_without_groups(device.type, list(axes)), alone=True)
        mesh_ctx.device = device
        ShardedModel(model, mesh_ctx, parsed).install(example)
    elif device.type != "cpu":
        model.register_forward_pre_hook(partial(_move_inputs, device), with_kwargs=True)
    return model


def _plan_later(
    weak: ref[nn.Module], example: Arguments, axes: Mapping[str, int], options: dict[str, object]
) -> Plan:
    model = weak()
    assert model is not None
    return plan(model, example.args, example.kwargs, mesh=axes, **options)


def _move_inputs(device: torch.device, model: nn.Module, *call: object) -> Any:
    def move(item: object) -> object:
        return to_device(item, device) if isinstance(item, Tensor) else item

    return map_argument(move, call)

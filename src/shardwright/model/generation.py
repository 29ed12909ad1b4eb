"""Runs the `generate` of `transformers` as written, on every rank alike."""

from collections.abc import Callable, Mapping
from functools import partial, update_wrapper
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.comm.host_copies import to_device
from shardwright.runtime.param_buckets import keeping_gathered
from shardwright.runtime.rng import first_ranks_generators
from shardwright.utils.trees import map_tensors

if TYPE_CHECKING:
    from shardwright.model.sharded_model import ShardedModel


def wrap_generate(owner: "ShardedModel") -> None:
    for module in nn.Module.modules(owner.root):
        if "generate" in vars(module) or hasattr(type(module), "generate"):
            own: Any = module.generate
            vars(module)["generate"] = update_wrapper(
                partial(_generate, owner, own), own, updated=()
            )


def _generate(
    owner: "ShardedModel", generate: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    """Its bookkeeping needs whole prompts, and its sampling the same draws on all ranks."""

    def whole(x: Tensor) -> Tensor:
        return x.full_tensor() if isinstance(x, DTensor) else to_device(x, owner.mesh_ctx.device)

    if torch_private.is_tracing():
        return generate(*args, **kwargs)
    given: Any = map_tensors(whole, (args, kwargs), lambda x: not isinstance(x, (Tensor, Mapping)))
    shared = (
        owner.local.negotiate_calls() if owner.local else first_ranks_generators(owner.mesh_ctx)
    )
    with shared, keeping_gathered(_spare_bytes(owner)):
        return generate(*given[0], **given[1])


def _spare_bytes(owner: "ShardedModel") -> int:
    """What the budget leaves beside a training step, whose activations make room for the cache."""
    if owner.plan:
        return owner.plan.memory_budget - owner.plan.peak_memory
    return owner.count_free_bytes() // 2 if owner.local else 0

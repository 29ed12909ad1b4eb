"""Points optimizers at the sharded parameters that replaced the old ones, and shards their state.

Both are for speed, memory and checkpoints: a step on old parameters or whole state is right too.
"""

from functools import cache
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from shardwright.capture.replaced_params import REPLACEMENTS
from shardwright.params.fused_adam import speed_up_adam
from shardwright.runtime.optimizer_check import check_optimizer_step
from shardwright.runtime.tensor.sharded import ShardedTensor, distribute, resharded
from shardwright.utils.garbage import find_instances


def repoint_all_optimizers() -> None:
    """Those that exist now, and through a step hook those that are built or loaded later."""
    _install_step_hooks()
    for optimizer in find_instances(Optimizer):
        if hasattr(optimizer, "param_groups"):  # absent while it is being constructed
            repoint(optimizer)


@cache
def _install_step_hooks() -> None:
    register_optimizer_step_pre_hook(lambda optimizer, *_: repoint(optimizer))
    register_optimizer_step_pre_hook(check_optimizer_step)
    speed_up_adam()


def repoint(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for index, parameter in enumerate(group["params"]):
            if type(parameter) is not ShardedTensor:
                if (new := REPLACEMENTS.get(parameter)) is None:
                    continue
                if parameter in optimizer.state:
                    optimizer.state[new] = optimizer.state.pop(parameter)
                group["params"][index] = parameter = new
            _shard_state(optimizer.state.get(parameter), parameter)


def shard_loaded_state(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Returns `state_dict` with this rank's shards, so that no full tensor reaches the device."""
    repoint(optimizer)
    keys = (key for group in state_dict["param_groups"] for key in group["params"])
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    states = {key: dict(state) for key, state in state_dict["state"].items()}
    for key, parameter in zip(keys, parameters, strict=False):
        if type(parameter) is ShardedTensor:
            _shard_state(states.get(key), parameter)
    return state_dict | {"state": states}


def _shard_state(state: object, parameter: ShardedTensor) -> None:
    for key, item in state.items() if isinstance(state, dict) else ():
        if type(item) is Tensor:
            if item.ndim and item.shape == parameter.shape:
                state[key] = distribute(item, parameter.sharding).to(parameter.device)  # type: ignore[index]
        elif _has_stale_placements(item, parameter):
            state[key] = resharded(item, parameter.sharding).clone()  # type: ignore[index]


def _has_stale_placements(item: object, parameter: ShardedTensor) -> bool:
    """Whether `item` is state that was loaded before the first call resharded `parameter`."""
    return (
        type(item) is ShardedTensor
        and item.sharding.dims != parameter.sharding.dims
        and item.shape == parameter.shape
        and item.sharding.mesh_ctx.has_local_batches
    )

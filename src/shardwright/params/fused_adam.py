"""Steps torch's Adam and AdamW on the local shards of parameters, in one fused call.

Left alone they dispatch about ten ops for each parameter. State keeps its usual form.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer
from torch.optim.adam import adam
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardwright import torch_private
from shardwright.runtime.tensor.sharded import ShardedTensor

_HIDDEN_GROUPS: dict[int, list[dict[str, Any]]] = {}  # while the optimizer's own step runs


def speed_up_adam() -> None:
    register_optimizer_step_pre_hook(_fused_step)
    register_optimizer_step_post_hook(_restore_groups)


def _applies(optimizer: Optimizer, args: tuple, kwargs: dict) -> bool:
    """Only where nothing else takes part in the step, and the user has chosen no implementation."""
    has_closure = any(item is not None for item in (*args[1:], *kwargs.values()))
    if type(optimizer) not in (Adam, AdamW) or has_closure or torch.compiler.is_compiling():
        return False
    if not any(group["params"] for group in optimizer.param_groups):
        return False
    if not torch_private.is_last_step_hook(optimizer, _fused_step, _restore_groups):
        return False
    return all(
        group["foreach"] is None
        and group["fused"] is None
        and not (group["capturable"] or group["differentiable"] or group["amsgrad"])
        and all(type(number) is float for number in (group["lr"], *group["betas"]))
        and len(set(map(id, group["params"]))) == len(group["params"])
        and all(_shards_line_up(p, optimizer.state.get(p, {})) for p in group["params"])
        for group in optimizer.param_groups
    )


def _shards_line_up(parameter: Tensor, state: dict[str, Tensor]) -> bool:
    """Whether the shards of the parameter, its gradient and its state line up in memory."""
    if (
        type(parameter) is not ShardedTensor
        or parameter.is_meta
        or not parameter.is_floating_point()
    ):
        return False
    return all(
        type(x) is ShardedTensor
        and x.sharding.dims == parameter.sharding.dims
        and x.dtype == parameter.dtype
        and torch_private.local_tensor(x).is_contiguous()
        for x in (parameter, parameter.grad, state.get("exp_avg"), state.get("exp_avg_sq"))
        if x is not None
    )


@torch.no_grad()
def _fused_step(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    if not _applies(optimizer, args, kwargs):
        return
    for group in optimizer.param_groups:
        parameters = [p for p in group["params"] if p.grad is not None]
        states = [_state_of(optimizer, p) for p in parameters]
        for parameter in parameters:
            parameter.grad.settle()
        tensors = (
            parameters,
            [p.grad for p in parameters],
            *([s[k] for s in states] for k in ("exp_avg", "exp_avg_sq")),
        )
        weights, grads, averages, squares = (
            [torch_private.local_tensor(x) for x in xs] for xs in tensors
        )
        adam(
            weights,
            grads,
            averages,
            squares,
            [],
            [state["step"] for state in states],
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            **{
                key: group[key]
                for key in ("lr", "weight_decay", "eps", "maximize", "decoupled_weight_decay")
            },
        )
        torch.autograd.graph.increment_version(parameters)
    _HIDDEN_GROUPS[id(optimizer)], optimizer.param_groups = optimizer.param_groups, []


def _state_of(optimizer: Optimizer, parameter: Tensor) -> dict[str, Tensor]:
    state = optimizer.state[parameter]
    if not state:
        state["step"] = torch.zeros((), dtype=torch.float32, device=parameter.device)
        state["exp_avg"] = torch.zeros_like(parameter)
        state["exp_avg_sq"] = torch.zeros_like(parameter)
    state["step"] = state["step"].to(parameter.device, torch.float32)
    return state


def _restore_groups(optimizer: Optimizer, args: tuple, kwargs: dict) -> None:
    if id(optimizer) in _HIDDEN_GROUPS:
        optimizer.param_groups = _HIDDEN_GROUPS.pop(id(optimizer))

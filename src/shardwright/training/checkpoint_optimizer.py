"""An optimizer's part of a checkpoint, by parameter name so that it loads on any mesh."""

from collections.abc import Sequence
from typing import Any, TypedDict

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwright.errors import ShardingError
from shardwright.params.optimizers import repoint
from shardwright.runtime.tensor.sharded import ShardedTensor, distribute
from shardwright.runtime.tensor.sharding import Sharding
from shardwright.training.checkpoint_extra import Stored


class OptimizerState(TypedDict):
    """An optimizer's `state_dict`, by parameter name and key, less its large tensors."""

    groups: list[dict[str, Any]]
    large: list[tuple[str, str]]  # shaped like their parameter, and so stored as weights are
    small: dict[tuple[str, str], object]


def name_all_parameters(models: Sequence[nn.Module], optimizer: Optimizer) -> dict[str, Tensor]:
    """Also names the parameters of `optimizer` that belong to none of `models`."""
    repoint(optimizer)
    named: dict[str, Tensor] = {}
    for index, model in enumerate(models):
        named.update(model.named_parameters(f"#{index}" if index else ""))
    named_ids = set(map(id, named.values()))
    parameters = enumerate(p for group in optimizer.param_groups for p in group["params"])
    return named | {f"#parameter{i}": p for i, p in parameters if id(p) not in named_ids}


def _parameter_names(parameters: dict[str, Tensor], optimizer: Optimizer) -> list[list[str]]:
    repoint(optimizer)
    names = {id(parameter): name for name, parameter in parameters.items()}
    if any(id(p) not in names for group in optimizer.param_groups for p in group["params"]):
        raise ShardingError("The optimizer has a parameter that the model does not have.")
    return [[names[id(p)] for p in group["params"]] for group in optimizer.param_groups]


def split(
    parameters: dict[str, Tensor], optimizer: Optimizer, tensors: dict[str, Tensor]
) -> OptimizerState:
    """Adds the state that is shaped like its parameter to `tensors`, and returns the rest."""
    groups, small = [], {}
    for group, names in zip(
        optimizer.param_groups, _parameter_names(parameters, optimizer), strict=True
    ):
        groups.append(group | {"params": names})
        for name, parameter in zip(names, group["params"], strict=True):
            for key, item in optimizer.state.get(parameter, {}).items():
                if key != "step" and isinstance(item, Tensor) and item.shape == parameter.shape:
                    tensors[f"optimizer.{name}.{key}"], item = item, Ellipsis
                small[name, key] = item.full_tensor() if isinstance(item, DTensor) else item
    large = [key for key, item in small.items() if item is Ellipsis]
    return {
        "groups": groups,
        "large": large,
        "small": {k: x for k, x in small.items() if x is not Ellipsis},
    }


def assemble(
    parameters: dict[str, Tensor],
    optimizer: Optimizer,
    saved: OptimizerState | None,
    stored: Stored,
    tensors: dict[str, Tensor],
) -> dict[str, object]:
    """A `state_dict` for the optimizer, whose large tensors are added to `tensors` to be filled."""
    if saved is None:
        raise ShardingError("The checkpoint was saved without an optimizer.")
    names = _parameter_names(parameters, optimizer)
    if [sorted(group) for group in names] != [sorted(group["params"]) for group in saved["groups"]]:
        raise ShardingError("The optimizer's parameter groups differ from those in the checkpoint.")
    state: dict[str, dict[str, object]] = {}
    for (name, key), item in saved["small"].items():
        if (
            isinstance(item, Tensor)
            and item.ndim
            and isinstance(like := parameters[name], ShardedTensor)
        ):
            replicated = Sharding.replicated(like.sharding.mesh_ctx)
            item = distribute(item.to(like.device), replicated)
        state.setdefault(name, {})[key] = item
    for name, key in saved["large"]:
        dtype = stored[f"optimizer.{name}.{key}"].properties.dtype
        empty = torch.empty_like(parameters[name].detach(), dtype=dtype)
        tensors[f"optimizer.{name}.{key}"] = state.setdefault(name, {})[key] = empty
    return {
        "state": state,
        "param_groups": [g | {"params": n} for g, n in zip(saved["groups"], names, strict=True)],
    }

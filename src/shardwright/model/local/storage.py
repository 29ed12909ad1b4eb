"""Chooses how a model with local batches stores its weights, and changes that in place."""

from collections.abc import Mapping
from math import prod

import torch
from torch import nn

from shardwright import torch_private
from shardwright.layout.placements import REPLICATE, DTensorDims
from shardwright.params.shard import named_parameters
from shardwright.planner.request import OPTIMIZER_STATES
from shardwright.runtime.tensor.gradient_forms import remove_conform_hooks
from shardwright.runtime.tensor.sharded import ShardedTensor, shard_in, wrap


def shard_first_dims(
    model: nn.Module, roles: Mapping[str, str], axes: list[str]
) -> dict[str, DTensorDims]:
    """Returns placements that shard dim 0 of each weight, except on axes with the role `data`."""
    is_sharded = [roles.get(axis) != "data" for axis in axes]
    return {
        name: tuple(0 if flag and weight.ndim else REPLICATE for flag in is_sharded)
        for name, weight in named_parameters(model)
    }


def has_aliased_shards(model: nn.Module) -> bool:
    """Whether a tensor other than the parameters refers to the memory of one of their shards."""
    for parameter in (x for x in model.parameters() if isinstance(x, ShardedTensor)):
        shard = torch_private.local_tensor(parameter)
        expected_users = {id(shard), id(parameter.owner)}
        if shard.numel() and torch_private.count_storage_users(shard) > len(expected_users):
            return True
    return False


@torch.no_grad()
def reshard_parameters(model: nn.Module, stored: Mapping[str, DTensorDims]) -> None:
    """Every rank calls this. The parameter objects stay, so optimizers keep working."""
    for name, parameter in named_parameters(model):
        if not isinstance(parameter, ShardedTensor) or parameter.sharding.dims == stored[name]:
            continue
        target = parameter.sharding._replace(label=repr(name)).with_dims(stored[name])
        shard = shard_in(parameter, target).clone(memory_format=torch.contiguous_format)
        gradient, parameter.grad = parameter.grad, None
        parameter.become(wrap(shard, parameter.shape, target), target.label)
        parameter.grad = gradient
        remove_conform_hooks(parameter)


def count_resident_bytes(model: nn.Module, optimizer: str | None) -> int:
    """Returns what a rank holds between calls. `optimizer` is None for a model that is frozen."""
    total = 0
    for parameter in model.parameters():
        shard_count = 1
        if isinstance(parameter, ShardedTensor):
            sizes = zip(parameter.sharding.mesh_ctx.shape, parameter.sharding.dims, strict=True)
            shard_count = prod(size for size, dim in sizes if dim is not REPLICATE)
        copies = 2 + OPTIMIZER_STATES[optimizer] if optimizer and parameter.requires_grad else 1
        total += copies * parameter.numel() * parameter.element_size() // shard_count
    return total

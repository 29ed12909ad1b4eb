"""Dropout in a compiled graph. Its mask depends on a seed alone, whatever runs the graph."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from shardwright.compiler.arguments import RuntimeInteger
from shardwright.runtime.local_op import LocalOp
from shardwright.runtime.rng import mix

_LIBRARY = torch.library.Library("shardwright", "FRAGMENT")
_LIBRARY.define(
    "sample_mask(SymInt[] shape, float probability, SymInt seed, Device device) -> Tensor"
)
_SAMPLE_MASK = torch.ops.shardwright.sample_mask.default


def compute_shard_seed(local_op: LocalOp, seed: int) -> RuntimeInteger:
    """Returns a seed that is equal on replicas and differs between shards."""
    coordinate = local_op.mesh_ctx.coordinate
    return RuntimeInteger(mix(seed, *(coordinate[axis] for axis in local_op.split_axes)))


def apply_dropout(seed: int, x: Tensor, probability: float) -> Tensor:
    """`probability` is below 1."""
    return x * _SAMPLE_MASK(x.shape, 1 - probability, seed, x.device) * (1 / (1 - probability))


@cache
def _get_generator(device: torch.device) -> torch.Generator:
    return torch.Generator(device)


def _sample_mask(
    shape: Sequence[int], probability: float, seed: int, device: torch.device
) -> Tensor:
    mask = torch.empty(shape, dtype=torch.bool, device=device)
    return mask.bernoulli_(probability, generator=_get_generator(device).manual_seed(seed))


_LIBRARY.impl(_SAMPLE_MASK, _sample_mask, "CompositeExplicitAutograd")


@torch.library.register_fake(_SAMPLE_MASK, lib=_LIBRARY)
def _sample_mask_fake(
    shape: Sequence[int], probability: float, seed: int, device: torch.device
) -> Tensor:
    return torch.empty(shape, dtype=torch.bool, device=device)

"""Weights that one matmul reads as a single matrix, without a copy where they are adjacent."""

import weakref
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from shardwright import torch_private

# The allocations that `make_adjacent` made, by address. The weights' storages keep them alive.
_ALLOCATIONS: "weakref.WeakValueDictionary[int, torch.UntypedStorage]" = (
    weakref.WeakValueDictionary()
)


class MergedWeights(tuple[Tensor, ...]):
    """An argument that a compiled function receives as one tensor, concatenated along dim 0."""


def merge_weights(*weights: Tensor) -> MergedWeights:
    return MergedWeights(weights)


def are_adjacent(weights: Sequence[Tensor]) -> bool:
    return weights[-1].is_contiguous() and all(
        first.data_ptr() + first.nbytes == second.data_ptr() and first.is_contiguous()
        for first, second in pairwise(weights)
    )


def concatenate_weights(weights: Sequence[Tensor]) -> Tensor:
    """Concatenates vectors or matrices along dim 0. Adjacent weights give a view."""
    first = weights[0]
    if len(weights) == 1:
        return first
    if are_adjacent(weights):
        shape = (sum([weight.shape[0] for weight in weights]), *first.shape[1:])
        if weights[-1].untyped_storage() is first.untyped_storage():
            return first.as_strided(shape, (*shape[1:], 1))
        storage = _ALLOCATIONS.get(first.data_ptr())
        if storage is not None and sum(weight.nbytes for weight in weights) <= storage.nbytes():
            return first.new_empty(0).set_(storage, 0, shape)  # type: ignore[call-overload]
    return torch.cat(list(weights))


@torch.no_grad()
def make_adjacent(weights: Sequence[Tensor]) -> None:
    """Moves stored weights into one allocation, unless another tensor aliases one of them.

    Each weight keeps a storage object of its own, since serializers take tensors that share one
    for tied weights and drop all but the first.
    """
    if are_adjacent(weights) or not all(map(torch_private.owns_storage, weights)):
        return
    with torch.inference_mode(False):
        allocation = torch.cat([weight.detach() for weight in weights]).contiguous()
        storage, start = allocation.untyped_storage(), 0
        _ALLOCATIONS[allocation.data_ptr()] = storage
        for weight in weights:
            section = storage[start : start + weight.nbytes]
            weight.data = allocation.new_empty(0).set_(section, 0, weight.shape)  # type: ignore[call-overload]
            start += weight.nbytes

"""Checks that a router has chosen only experts that exist."""

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.ir.experts import describe_index_error

_ERRORS: list[str] = []  # of the running forward, on this rank


def check_expert_indices(index: Tensor, expert_count: int) -> None:
    """On a GPU it fails as `stack[index]` does. On a CPU, `raise_index_error` reports it."""
    with torch_private.no_modes():
        if not index.is_cpu:
            message = describe_index_error("is", expert_count)
            torch_private.assert_async(torch.all(index < expert_count), message)
        elif index.numel() and (largest := int(index.max())) >= expert_count:
            _ERRORS.append(describe_index_error(f"{largest} is", expert_count))


def raise_index_error() -> None:
    """Call it after forward, when no rank is inside a collective."""
    errors, _ERRORS[:] = list(_ERRORS), []
    if errors:
        raise IndexError(errors[0])

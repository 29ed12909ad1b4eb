"""Summarizes a gradient that must be the same on all ranks, up to rounding, in two numbers."""

from functools import lru_cache

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.control import ControlGroup

# Relative. Kernels that add in any order, and different CPUs, round differently on each rank.
_TOLERANCES = {torch.float64: 1e-6, torch.float32: 1e-3}
_HALF_PRECISION_TOLERANCE = 3e-2


@lru_cache(maxsize=8)
def _get_direction(length: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a pseudo-random vector that is the same on every rank, and uses no generator."""
    with torch.inference_mode(False):
        indices = torch.arange(1, length + 1, dtype=torch.float64, device=device)
        return indices.square().sin().to(dtype)


@lru_cache(maxsize=8)
def _get_scalar_factors(tolerance: float, device: torch.device) -> Tensor:
    """Returns `[1, tolerance]` without a copy from the host, which would be a host-device sync."""
    with torch.inference_mode(False):
        return torch.linspace(1, tolerance, 2, dtype=torch.float64, device=device)


def compute_fingerprint(gradient: Tensor) -> Tensor:
    """Returns a projection of `gradient`, and a number whose magnitude is its tolerance."""
    with torch_private.no_modes(), torch_private.no_autocast():
        values = gradient.detach().resolve_conj()
        values = torch.view_as_real(values) if values.is_complex() else values
        tolerance = _TOLERANCES.get(values.dtype, _HALF_PRECISION_TOLERANCE)
        if values.numel() == 1:
            return values.reshape(1) * _get_scalar_factors(tolerance, values.device)
        if values.ndim > 1:
            values = values @ _get_direction(values.shape[-1], values.dtype, values.device)
        values = values.reshape(-1).double()
        projection = values @ _get_direction(len(values), values.dtype, values.device)
        return torch.stack([projection, values.norm() * tolerance])


def can_fingerprint(gradient: Tensor | None) -> bool:
    return (
        type(gradient) is Tensor
        and gradient.layout == torch.strided
        and (gradient.is_floating_point() or gradient.is_complex())
        and not (gradient.is_meta or torch_private.is_batched(gradient))
    )


def log_gradient(control: ControlGroup, gradient: Tensor | None) -> None:
    """Has the next exchange between ranks compare a full gradient from the user's code."""
    if control.size > 1 and gradient is not None and can_fingerprint(gradient):
        control.replica_log.add_fingerprint(compute_fingerprint(gradient))

"""Copies inputs to this rank's device."""

import torch
from torch import Tensor


def to_device(x: Tensor, device: torch.device) -> Tensor:
    """Does not wait for a GPU. The caller may overwrite `x` at once, so a pinned copy is sent."""
    if not x.is_cpu or device.type != "cuda" or x.layout != torch.strided:
        return x.to(device)
    return torch.empty_like(x, pin_memory=True).copy_(x).to(device, non_blocking=True)

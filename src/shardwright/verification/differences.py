"""How far one tensor is from another."""

import math

import torch
from torch import Tensor

_TOLERANCES = {torch.float64: 1e-7, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def tolerance_for(dtypes: set[torch.dtype]) -> float:
    """Relative to the norm of the right value, and set by the coarsest type in use."""
    return max(_TOLERANCES.get(dtype, 0.0) for dtype in {torch.float64, *dtypes})


def relative_error(got: Tensor | None, want: Tensor | None, scale: float = 0.0) -> float:
    """`scale` is the size below which a value is only the rounding of larger ones."""
    if got is None or want is None or got.shape != want.shape:
        return 0.0 if got is want else math.inf
    wide = torch.promote_types(want.dtype, torch.float64)
    got, want = got.detach().to(wide), want.detach().to(wide)
    apart = ~((got == want) | (got.isnan() & want.isnan()))
    size = max(want[want.isfinite()].norm().item(), scale, math.ulp(0))
    error = (got - want)[apart].norm().item() / size
    return math.inf if math.isnan(error) else error

"""Makes a recomputed router choose as it did in forward.

A GPU may round differently the second time, and a near tie would then send a token elsewhere.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private


def new_memo() -> list[Any]:
    return []


def chosen_once(
    memo: list[Tensor], choose: Callable[..., Any], /, *args: object, **kwargs: object
) -> Tensor:
    """The indices that an op such as `topk` returned the first time."""
    if not memo:
        with torch.no_grad(), torch_private.hidden_from_policies():
            found = choose(*args, **kwargs)
        memo.append(found if isinstance(found, Tensor) else found[1])
    return memo[0]


def values_at(scores: Tensor, dim: int, indices: Tensor) -> Tensor:
    if indices.ndim == scores.ndim:
        return scores.gather(dim, indices)
    return scores.gather(dim, indices.unsqueeze(dim)).squeeze(dim)

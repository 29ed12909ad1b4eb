"""The option `outputs="loss"`."""

import torch
from torch import Tensor

from shardwright.capture.kv_cache import is_cache, keep_cache
from shardwright.utils.trees import flatten, map_tensors


def without_all_but_loss(result: object) -> object:
    """Replaces each tensor with None but the scalars that have a gradient, if there is one.

    All of those are kept, since the training loop may add an auxiliary loss unless it is None.
    """
    if not torch.is_grad_enabled() or not any(map(_is_loss, flatten(result, keep_cache)[0])):
        return result
    return map_tensors(lambda x: x if _is_loss(x) else None, result, is_cache)


def _is_loss(x: object) -> bool:
    return isinstance(x, Tensor) and not x.ndim and x.requires_grad

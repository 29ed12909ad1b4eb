"""The casts that a `MixedPrecisionPolicy` asks for around forward."""

from typing import Any

import torch
from torch import Tensor

from shardwright.capture.kv_cache import keep_cache
from shardwright.utils.trees import flatten


def cast(item: Any, dtype: torch.dtype | None) -> Any:
    is_float = isinstance(item, Tensor) and item.is_floating_point()
    return item.to(dtype) if dtype and is_float else item


def cast_outputs(result: object, dtype: torch.dtype | None) -> object:
    if dtype is None:
        return result
    items, spec = flatten(result, keep_cache)
    return spec.unflatten([cast(x, dtype) for x in items])

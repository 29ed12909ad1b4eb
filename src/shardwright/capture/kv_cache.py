"""The key-value caches of `transformers`, as arguments and results."""

import sys
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from shardwright.utils.trees import Hole, flatten


def _is_instance(obj: object, name: str) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(obj, getattr(caches, name))


def is_cache(obj: object) -> bool:
    return _is_instance(obj, "Cache")


def with_open_counts(obj: object) -> Any:
    """For `flatten`: a layer's count of tokens changes with each, so it is treated as a size."""
    if not _is_instance(obj, "CacheLayerMixin"):
        return NotImplemented
    state = {key: Hole(x) if type(x) is int else x for key, x in vars(obj).items()}
    return object.__new__, (type(obj),), state


def keep_cache(obj: object) -> object:
    """For `flatten`: a cache is not looked into."""
    return obj if is_cache(obj) else NotImplemented


def drop_cache(obj: object) -> object:
    return None if is_cache(obj) else NotImplemented


def caches_in(obj: object) -> list[object]:
    return list(filter(is_cache, flatten(obj, keep_cache)[1].references))


def cached_tensors(obj: object) -> list[Tensor]:
    return [x for x in flatten(caches_in(obj))[0] if isinstance(x, Tensor)]


def without_idle_cache(result: object, arguments: Mapping[Any, object]) -> object:
    """Models build a cache by default, also in training, where it would only cost time."""
    items, spec = flatten(result, drop_cache)
    trains = any(isinstance(x, Tensor) and x.requires_grad and not x.ndim for x in items)
    if not trains or arguments.get("use_cache") or caches_in(arguments) or not caches_in(result):
        return result
    return spec.unflatten(items)

"""State that lasts as long as the default process group."""

from collections.abc import Callable
from typing import Generic, TypeVar
from weakref import WeakKeyDictionary

import torch.distributed as dist

T = TypeVar("T")
_EVICTIONS: list[Callable[[dist.ProcessGroup], None]] = []


def world_group() -> dist.ProcessGroup:
    assert dist.group.WORLD is not None
    return dist.group.WORLD


class PerWorld(Generic[T]):
    """One value for the running world, made on first use."""

    def __init__(self, make: Callable[[], T]) -> None:
        self._make = make
        self._values: WeakKeyDictionary[dist.ProcessGroup, T] = WeakKeyDictionary()
        _EVICTIONS.append(self._keep_only)

    def get(self) -> T:
        world = world_group()
        if world not in self._values:
            # A value that refers to its own world keeps it alive, so weak keys are not enough.
            for evict in _EVICTIONS:
                evict(world)
            self._values[world] = self._make()
        return self._values[world]

    def _keep_only(self, world: dist.ProcessGroup) -> None:
        for destroyed in [other for other in self._values if other is not world]:
            del self._values[destroyed]

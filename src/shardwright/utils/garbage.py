"""Uses of the garbage collector: pausing it, and searching the objects that it tracks."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import TypeVar

T = TypeVar("T")


def find_instances(cls: type[T]) -> list[T]:
    """Returns the live instances of `cls`, without running any object's `__class__` property."""
    objects = gc.get_objects()
    return list(compress(objects, map(partial(type.__subclasscheck__, cls), map(type, objects))))


@contextmanager
def paused_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()

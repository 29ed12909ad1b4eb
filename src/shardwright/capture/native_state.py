"""Objects whose state is in C fields and not in attributes, such as arrays and iterators."""

import array
import copy
import io
import pickle
import random
import struct
import types
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from shardwright import torch_private

_POINTER_BYTES = struct.calcsize("P")
_MAX_BUFFER_BYTES = 1 << 24  # a guard copies and compares the buffer in each call


class NativeState(NamedTuple):
    """How to read the state of one object, and how to restore its current state."""

    read: Callable[[Any], object]
    restore: Callable[[], object] | None
    is_guarded: bool  # False if forward can use the state only by changing it


def list_slots(cls: type) -> list[Any]:
    """Returns the descriptors of all `__slots__` of `cls` and its bases."""
    members = (x for base in cls.__mro__ if "__slots__" in vars(base) for x in vars(base).values())
    return [x for x in members if isinstance(x, types.MemberDescriptorType)]


@cache
def has_native_fields(cls: type) -> bool:
    """Returns whether instances are larger than their slots, `__dict__` and weak reference list."""
    pointer_count = len(list_slots(cls)) + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    python_bytes = object.__basicsize__ + pointer_count * _POINTER_BYTES
    return cls.__itemsize__ > 0 or cls.__basicsize__ > python_bytes


def get_generator_state(generator: torch.Generator) -> bytes:
    with torch_private.no_modes():
        return generator.get_state().numpy().tobytes()


def find_native_state(obj: Any) -> NativeState | None:
    """Returns None if no state of `obj` can be read."""
    if isinstance(obj, torch.Generator):
        return NativeState(get_generator_state, None, False)
    if isinstance(obj, np.random.Generator):
        obj = obj.bit_generator
        restore = partial(setattr, obj, "state", obj.state)
        return NativeState(lambda x: pickle.dumps(x.bit_generator.state), restore, False)
    if type(obj) is random.Random or isinstance(obj, np.random.RandomState):
        restore = partial(obj.__setstate__, obj.__getstate__())  # type: ignore[union-attr, arg-type]
        return NativeState(lambda x: pickle.dumps(x.__getstate__()), restore, False)
    if isinstance(obj, io.IOBase):
        return None
    if isinstance(obj, Iterator):
        return NativeState(_describe_iterator, None, False)
    try:
        with memoryview(obj) as view:
            if view.nbytes > _MAX_BUFFER_BYTES or view.format == "O":
                return None
    except (TypeError, ValueError):
        return None
    if isinstance(obj, np.ndarray):
        return NativeState(_read_buffer, partial(np.copyto, obj, obj.copy()), True)
    if isinstance(obj, (array.array, bytearray)):
        restore = partial(obj.__setitem__, slice(None), copy.copy(obj))
        return NativeState(_read_buffer, restore, True)
    return NativeState(_read_buffer, None, True)


def _read_buffer(obj: Any) -> object:
    with memoryview(obj) as view:
        return view.shape, view.tobytes()


def _describe_iterator(iterator: Any) -> object:
    if isinstance(iterator, types.GeneratorType):
        return repr(iterator.gi_frame and (iterator.gi_frame.f_lasti, iterator.gi_frame.f_locals))
    return repr(iterator), getattr(iterator, "__length_hint__", int)()

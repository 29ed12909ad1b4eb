"""Replaces attributes and functions for a while.

Patches come and go under one lock, which is never held while user code runs: a `context_parallel`
block lasts long, and autograd's threads patch again to recompute it. So patches may overlap and
end in any order. A patched function acts only on the thread that patched it. Flags, which torch
keeps for the whole process, are seen by all threads.
"""

import inspect
import threading
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache, wraps
from typing import Any
from weakref import WeakSet

UserFunction = Callable[..., object]
_INHERITED = object()


@dataclass(eq=False)
class _Patch:
    """What one patch has covered, which may be an earlier patch."""

    owner: object
    name: str
    stored: object = None  # as the owner held it, or `_INHERITED`
    original: Any = None  # as callers got it


_LOCK = threading.RLock()  # reentrant, as a finalizer may end a patch
_patches: list[_Patch] = []  # oldest first
_interceptors: WeakSet[UserFunction] = WeakSet()


@contextmanager
def _applied(patch: _Patch, value: object) -> Iterator[None]:
    owner, name = patch.owner, patch.name
    try:
        with _LOCK:
            patch.stored = patch.original = getattr(owner, name)
            if isinstance(owner, type):
                patch.stored = vars(owner).get(name, _INHERITED)
            _patches.append(patch)
            setattr(owner, name, value)
        yield
    finally:
        with _LOCK:
            if patch in _patches:
                _remove(patch)


def _remove(patch: _Patch) -> None:
    later = _patches[_patches.index(patch) + 1 :]
    _patches.remove(patch)
    for other in later:
        if other.owner is patch.owner and other.name == patch.name:
            other.stored, other.original = patch.stored, patch.original
            return
    if patch.stored is not _INHERITED:
        setattr(patch.owner, patch.name, patch.stored)
    elif patch.name in vars(patch.owner):
        delattr(patch.owner, patch.name)


def set_temporarily(owner: object, name: str, value: object) -> AbstractContextManager[None]:
    return _applied(_Patch(owner, name), value)


def intercept(owner: object, name: str, handler: UserFunction) -> AbstractContextManager[None]:
    """On this thread, a call of the attribute becomes `handler(original, *args, **kwargs)`."""
    patch, thread = _Patch(owner, name), threading.get_ident()

    @wraps(getattr(owner, name), updated=())
    def call(*args: object, **kwargs: object) -> object:
        if threading.get_ident() != thread:
            return patch.original(*args, **kwargs)
        return handler(patch.original, *args, **kwargs)

    _interceptors.add(call)
    is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
    return _applied(patch, staticmethod(call) if is_static else call)


def is_interceptor(value: object) -> bool:
    """Returns whether `intercept` installed `value`, which must not outlive its patch."""
    function = value.__func__ if type(value) is staticmethod else value
    return type(function) is types.FunctionType and function in _interceptors


class _Unpatched:
    """Holds, in `call`, a copy of a function as it was made."""

    def __init__(self, function: Any) -> None:
        # With code of its own, since a capture finds a running function by its code.
        code, defaults = function.__code__.replace(), function.__defaults__
        self.call = types.FunctionType(code, function.__globals__, None, defaults)
        self.call.__kwdefaults__ = function.__kwdefaults__


unpatched = cache(_Unpatched)


def _call_through(*args: object, **kwargs: object) -> object:
    return "the holder".call(*args, **kwargs)  # type: ignore[attr-defined]


def get_unpatched_code(function: Any) -> types.CodeType:
    """Returns the code of `function`, also while `intercept_function` has replaced it."""
    if function.__code__.co_name != _call_through.__name__:
        return function.__code__
    return inspect.unwrap(unpatched(function).call).__code__


@contextmanager
def intercept_function(function: Any, handler: UserFunction) -> Iterator[None]:
    """As `intercept`, also for callers who hold the function itself, since it swaps its code."""
    holder, code = unpatched(function), _call_through.__code__
    constants = tuple(holder if c == "the holder" else c for c in code.co_consts)
    with (
        intercept(holder, "call", handler),
        set_temporarily(function, "__code__", code.replace(co_consts=constants)),
    ):
        yield

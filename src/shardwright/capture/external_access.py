"""Observes a run of forward: its accesses to files and sockets, and the code that it executes."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import CodeType, FrameType

from shardwright.utils.frames import is_users

# Events of these modules stay inside the interpreter. Any other event is an external access.
_INTERNAL_EVENT_SOURCES = frozenset(
    {"_thread", "array", "builtins", "code", "compile", "cpython", "exec", "function", "gc"}
    | {"import", "marshal", "object", "pickle", "sys"}
)
# What these modules read does not reach forward's result, or is constant in a process.
_IGNORED_CALLERS = frozenset(
    {"importlib", "_frozen_importlib", "linecache", "logging", "shardwright", "warnings"}
)
_LISTENERS: dict[int, Callable[[str], None]] = {}  # by thread


@contextmanager
def observe_external_access(listener: Callable[[str], None]) -> Iterator[None]:
    """Calls `listener` with the name of each event that the model's code raises on this thread."""
    _install_audit_hook()
    outer = dict(_LISTENERS)
    _LISTENERS[threading.get_ident()] = listener
    try:
        yield
    finally:
        _LISTENERS.clear()
        _LISTENERS.update(outer)


@contextmanager
def collect_executed_code(codes: set[CodeType]) -> Iterator[None]:
    """Adds the code of each function that this thread calls to `codes`. No profiler may be set."""
    sys.setprofile(lambda frame, *_: codes.add(frame.f_code))
    try:
        yield
    finally:
        sys.setprofile(None)


@cache
def _install_audit_hook() -> None:
    """Python cannot remove an audit hook, so it returns at once outside a capture."""
    sys.addaudithook(_handle_event)


def _handle_event(event: str, _: object) -> None:
    if _LISTENERS and _is_external(event):
        listener = _LISTENERS.get(threading.get_ident())
        if listener and _is_called_by_model(sys._getframe(1)):
            listener(event)


@cache
def _is_external(event: str) -> bool:
    return event == "builtins.input" or event.partition(".")[0] not in _INTERNAL_EVENT_SOURCES


def _is_called_by_model(frame: FrameType | None) -> bool:
    """Returns whether the model's code is on the stack, and is not being imported."""
    has_model_frame = False
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package in _IGNORED_CALLERS:
            return has_model_frame and package == "shardwright"
        has_model_frame = has_model_frame or is_users(frame.f_code.co_filename)
        frame = frame.f_back
    return False

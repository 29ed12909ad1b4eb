"""Sets exit status 1 from an exit handler, where Python ignores `sys.exit` and exceptions."""

import ctypes
import os
import sys
from contextlib import suppress
from typing import NoReturn


def schedule_failure_exit() -> None:
    """Sets status 1, but lets Python first run its other exit handlers and flush open files.

    It registers `_exit(1)` with the C runtime, whose handlers run after Python has shut down.
    Where that is unavailable, it exits immediately.
    """
    with suppress(OSError, AttributeError, TypeError):
        libc = ctypes.CDLL(None)
        if libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None) == 0:
            return
    exit_with_failure()


def exit_with_failure() -> NoReturn:
    """Flushes the standard streams, and exits immediately with status 1."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError, AttributeError):
            stream.flush()
    os._exit(1)

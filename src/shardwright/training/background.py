"""Runs a save in a thread, and reports its failure at the next save or load, or at process exit."""

import atexit
import logging
import multiprocessing
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import cache

from shardwright.training import exit_status

_logger = logging.getLogger(__name__)
_PENDING_SAVES: list[Future[None]] = []  # running, or finished and not yet waited for


def start_save(write: Callable[[], None], cleanup: ExitStack) -> Future[None]:
    """Calls `write` and then closes `cleanup`, in a thread that Python joins at exit."""
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()  # other ranks depend on this one, so `cancel` must fail

    def run_save() -> None:
        try:
            with cleanup:
                write()
        except BaseException as error:
            _logger.error("A checkpoint was not saved: %s", error)
            future.set_exception(error)
        else:
            future.set_result(None)

    _register_child_exit_check(os.getpid())
    try:
        threading.Thread(target=run_save, name="shardwright-save", daemon=False).start()
    except RuntimeError:  # the thread limit is reached, or the interpreter is shutting down
        run_save()
    _PENDING_SAVES.append(future)
    return future


def wait_for_saves() -> None:
    """Waits for the pending saves, and raises the error of one that failed."""
    while _PENDING_SAVES:
        future = _PENDING_SAVES[0]
        error = future.exception()  # if this wait is interrupted, the save stays pending
        with suppress(ValueError):  # another thread has waited for it too
            _PENDING_SAVES.remove(future)
        if error is not None:
            raise error


def _check_saves_at_exit(set_failure_status: Callable[[], None]) -> None:
    try:
        wait_for_saves()
    except BaseException as error:
        try:
            _logger.error("Exiting with status 1: the last background save failed: %r", error)
        finally:
            set_failure_status()


@cache
def _register_child_exit_check(process_id: int) -> None:
    """Registers the check once per `process_id`: `multiprocessing` children can skip `atexit`."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(
            None, _check_saves_at_exit, (exit_status.exit_with_failure,), exitpriority=-sys.maxsize
        )


atexit.register(_check_saves_at_exit, exit_status.schedule_failure_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_PENDING_SAVES.clear)  # the threads stay in the parent

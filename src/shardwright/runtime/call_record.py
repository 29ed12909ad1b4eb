"""Lets the backward of a call be adjusted after its forward has finished."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet


class CallRecord:
    def __init__(self) -> None:
        self.buckets: WeakSet[Any] = WeakSet()  # each `ParamBucket` that forward created
        self.unused_parameter_ids: Collection[int] = ()  # whose gradients backward discards


class _Current(threading.local):
    record: CallRecord | None = None


_CURRENT = _Current()


def get_call_record() -> CallRecord | None:
    return _CURRENT.record


@contextmanager
def record_call() -> Iterator[CallRecord]:
    previous, _CURRENT.record = _CURRENT.record, CallRecord()
    try:
        yield _CURRENT.record
    finally:
        _CURRENT.record = previous

"""Names the waits for collectives in a profile, and times them when asked."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from shardwright import torch_private

_TIMED: list[list[Callable[[], float]]] = []


def watched(name: str, wait: Callable[[], object], on_gpu: bool) -> Callable[[], None]:
    def run() -> None:
        if not (_TIMED or torch_private.is_profiling()):
            wait()
            return
        with torch.profiler.record_function(f"shardwright: wait for {name}"):
            seconds = _timed(wait, on_gpu)
        for found in _TIMED:
            found.append(seconds)

    return run


def _timed(wait: Callable[[], object], on_gpu: bool) -> Callable[[], float]:
    """With NCCL it is the stream that waits, and not the host."""
    if on_gpu and _TIMED:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        events[0].record()
        wait()
        events[1].record()
        return lambda: events[0].elapsed_time(events[1]) / 1e3
    start = time.perf_counter()
    wait()
    seconds = time.perf_counter() - start
    return lambda: seconds


@contextmanager
def timing_waits() -> Iterator[list[Callable[[], float]]]:
    """Each entry gives the seconds of one wait, once the device has finished."""
    _TIMED.append([])
    try:
        yield _TIMED[-1]
    finally:
        _TIMED.pop()

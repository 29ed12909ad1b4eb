"""The profiler's state and events."""

import gc
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile


def is_profiling() -> bool:
    return torch.autograd.profiler._is_profiler_enabled


def peak_cpu_bytes(work: Callable[[], object]) -> int:
    """The most that `work` has allocated for CPU tensors at once, beyond what it started with."""
    gc.collect()  # or freeing what an earlier profile saw allocated would lower this peak
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    results: Any = profiler.profiler
    events = (e for e in results.kineto_results.events() if e.name() == "[memory]")
    sizes = (e.nbytes() for e in sorted(events, key=lambda e: e.start_ns()))
    return max(accumulate(sizes, initial=0))

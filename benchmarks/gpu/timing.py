"""Wall-clock timing and kernel profiles of training steps."""

import statistics
import time
from collections import Counter
from collections.abc import Callable

import torch

_KERNEL_CLASSES = {
    "other": ("triton",),  # fused kernels are named after ops, which include attention
    "attention": ("flash", "fmha", "sdpa", "cudnn"),
    "matmul": ("gemm", "nvjet", "cutlass", "xmma"),
    "optimizer": ("adam", "Adam"),
}


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def time_steps(run_steps: Callable[[], None], step_count: int, duration_seconds: float) -> dict:
    """Repeats `run_steps`, which runs `step_count` steps, for at least `duration_seconds`."""
    synchronize()
    samples, deadline = [], time.perf_counter() + duration_seconds
    while len(samples) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        run_steps()
        synchronize()
        samples.append(1e3 * (time.perf_counter() - start) / step_count)
    return {
        "step_ms": round(statistics.median(samples), 2),
        "range_ms": [round(min(samples), 2), round(max(samples), 2)],
    }


def profile_kernels(run_steps: Callable[[], None], step_count: int) -> dict:
    """Returns the launch count and the kernel time per step, by class and by name."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run_steps()
        synchronize()
    by_class, by_name, launch_count = Counter(), Counter(), 0
    for event in profile.profiler.kineto_results.events():
        if event.device_type() != torch.autograd.DeviceType.CUDA or event.is_user_annotation():
            continue
        name, milliseconds = event.name(), event.duration_ns() / 1e6 / step_count
        classes = (c for c, words in _KERNEL_CLASSES.items() if any(w in name for w in words))
        by_class[next(classes, "other")] += milliseconds
        name = name.replace("at::native::", "").replace("(anonymous namespace)::", "")
        by_name[name[:150]] += milliseconds
        launch_count += 1
    return {
        "kernel_ms": {name: round(ms, 1) for name, ms in by_class.items()},
        "launches": launch_count // step_count,
        "top_kernels_ms": {name: round(ms, 2) for name, ms in by_name.most_common(32)},
    }

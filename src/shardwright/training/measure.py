"""Sets a measured step beside the plan's figures."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwright import torch_private
from shardwright.comm.control import SyncPoint
from shardwright.comm.waits import timing_waits
from shardwright.model.parallelize import owner_of, plan_of, sync_ranks
from shardwright.plans.plan import Plan
from shardwright.plans.text import table
from shardwright.utils.trees import leaves
from shardwright.utils.units import format_bytes, format_seconds

_ROUNDS = 3


@dataclass(frozen=True)
class Measurement:
    """The times of the rank that computes longest, and the peak of the fullest."""

    plan: Plan
    compute_time: float
    waiting_time: float  # for collectives, and so for slower ranks too
    peak_memory: int

    @property
    def step_time(self) -> float:
        return self.compute_time + self.waiting_time

    def __repr__(self) -> str:
        plan = self.plan
        times = {
            "step": (self.step_time, plan.step_time),
            "compute": (self.compute_time, plan.compute_time),
            "waiting": (self.waiting_time, plan.step_time - plan.compute_time),
        }
        rows = [(name, *map(format_seconds, pair)) for name, pair in times.items()]
        rows.append(("peak memory", *map(format_bytes, (self.peak_memory, plan.peak_memory))))
        return "\n".join(table([("", "measured", "modelled"), *rows]))


def measure(model: nn.Module, optimizer: Optimizer, step: Callable[[], object]) -> Measurement:
    """Every rank calls this. It calls `step`, which takes a whole training step, five times."""
    control = sync_ranks(model, SyncPoint.MEASURE)
    step()  # which may plan, and makes the optimizer's state
    owner = owner_of(model)
    plan = plan_of(owner.root if owner else model)
    on_gpu = any(weight.is_cuda for weight in model.parameters())

    def timed() -> tuple[float, float]:
        if on_gpu:
            torch.cuda.synchronize()
        control.sync(SyncPoint.MEASURE)
        with timing_waits() as waits:
            start = time.perf_counter()
            step()
            if on_gpu:
                torch.cuda.synchronize()
            seconds = time.perf_counter() - start
        waited = sum(one() for one in waits)
        return seconds - waited, waited

    compute, waiting = map(statistics.median, zip(*(timed() for _ in range(_ROUNDS)), strict=True))
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
        step()
        peak = torch.cuda.max_memory_allocated()
    else:
        held = leaves([[*model.parameters(), *model.buffers()], [*optimizer.state.values()]])
        peak = sum(torch_private.piece_of(x).nbytes for x in held if isinstance(x, Tensor))
        peak += torch_private.peak_cpu_bytes(step)
    return Measurement(plan, *max(control.gather((compute, waiting))), *control.largest([peak]))

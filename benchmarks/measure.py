"""Measurements that the benchmarks share."""

import statistics
import time

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor


def stored_bytes(model, optimizer):
    """What this rank holds between steps: its weights and its optimizer's state."""
    state = [x for entries in optimizer.state.values() for x in entries.values()]
    return sum(
        (x.to_local() if isinstance(x, DTensor) else x).nbytes
        for x in (*model.parameters(), *state)
    )


def stepper(model, batch):
    """A function that takes one AdamW step, and the bytes that stay between steps."""
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        out = model(**batch)
        out.loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    step()
    return step, stored_bytes(model, optimizer)


def in_turns(steps, rounds):
    """The median milliseconds of each. Only rank 0 takes the step of "one process"."""
    times = {label: [] for label in steps}
    for label in [*steps] * rounds:
        dist.barrier()
        start = time.perf_counter()
        if label != "one process" or not dist.get_rank():
            steps[label]()
        dist.barrier()
        times[label].append(time.perf_counter() - start)
    return {label: statistics.median(seconds) * 1e3 for label, seconds in times.items()}

"""Host time of a step as the world grows, as rank 0 under torch's fake process group.

The model is tiny and the group moves no data, so what is left is the work of the host. It includes
no messages: `tests/test_scaling.py` counts those. The fake group imitates a gather or a scatter by
handling one chunk for each rank, which NCCL does not do on the host, so that time is shown apart.
"""

import argparse
import multiprocessing
import statistics
import time
from itertools import pairwise
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwright as sw
from shardwright.comm.groups import Group

PARTS = ("join_batch", "call", "backward", "clipping", "optimizer")
ROWS, TP = 2, 8
WIDTH, HIDDEN = 512, 64  # weights divide over 512 x 8 ranks, so padding adds no arithmetic


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, HIDDEN), nn.GELU(), nn.Linear(HIDDEN, WIDTH))
            for _ in range(4)
        )

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x.square().mean()


class Clock:
    """This thread's seconds: outside the fake group's collectives, and inside them."""

    def __init__(self):
        self.inside = 0.0

    def outside(self):
        return time.thread_time() - self.inside

    def watching_collectives(self):
        start_collective = Group._native

        def timed(group, out, collective, *tensors):
            def run(*args, **kwargs):
                start = time.thread_time()
                work = collective(*args, **kwargs)
                self.inside += time.thread_time() - start
                return work

            return start_collective(group, out, run, *tensors)

        return mock.patch.object(Group, "_native", timed)


def milliseconds(clock, world, role, steps):
    """The median of each part of a step, and last of the time in the fake group."""
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    model = sw.parallelize(
        Model(),
        torch.ones(ROWS * world // TP, WIDTH),
        mesh={"dp": world // TP, "tp": TP},
        roles={"dp": role, "tp": "tensor"},
        cluster="h100",
    )
    optimizer, part, times = torch.optim.AdamW(model.parameters()), torch.ones(ROWS, WIDTH), []
    for _ in range(steps):
        marks, inside = [clock.outside()], clock.inside
        batch = sw.join_batch(model, part)
        marks.append(clock.outside())
        loss = model(batch)
        marks.append(clock.outside())
        loss.backward()
        marks.append(clock.outside())
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        marks.append(clock.outside())
        optimizer.step()
        optimizer.zero_grad()
        marks.append(clock.outside())
        times.append([*(end - start for start, end in pairwise(marks)), clock.inside - inside])
    dist.destroy_process_group()
    return [1e3 * statistics.median(column) for column in zip(*times, strict=True)]


def measure(world, role, steps):
    torch.set_num_threads(1)
    with (clock := Clock()).watching_collectives():
        return milliseconds(clock, world, role, steps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[64, 1024, 4096])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=5, help="the quickest counts")
    options = parser.parse_args()
    # A process for each world: torch's caches would go on comparing its mesh with earlier ones.
    multiprocessing.set_forkserver_preload(["shardwright", "torch._dynamo"])
    pool = multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1)
    columns = "dp role", "Ranks", *PARTS, "Step (ms)", "Ratio", "Fake group", "Ratio with it"
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for role in ("data", "fsdp"):
        rounds = [
            [pool.apply(measure, (world, role, options.steps)) for world in options.ranks]
            for _ in range(options.rounds)
        ]
        rows = [min(tries, key=sum) for tries in zip(*rounds, strict=True)]
        for world, (*parts, fake) in zip(options.ranks, rows, strict=True):
            step, first = sum(parts), rows[0]
            figures = *parts, step, step / sum(first[:-1]), fake, (step + fake) / sum(first)
            print(f"| {role} | {world:,} | {' | '.join(f'{x:.2f}' for x in figures)} |")


if __name__ == "__main__":
    main()

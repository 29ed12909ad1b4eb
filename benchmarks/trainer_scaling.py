"""Host time of a `sharded(Trainer)` step, with its loader, as rank 0 of torch's fake process group.

The model is tiny and the group moves no data. As in `scaling.py`, the time that the fake group
takes to imitate our collectives is shown apart. That of the trainer's own collectives is included.
"""

import argparse
import multiprocessing
import os
import statistics
import tempfile
from itertools import pairwise

import torch
import torch.distributed as dist
import transformers
from scaling import Clock
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardwright.integrations.transformers import sharded

BATCH_SIZE, TOKEN_COUNT, VOCAB_SIZE = 4, 16, 1024


class RandomTokens(torch.utils.data.Dataset):
    def __len__(self):
        return 1 << 19

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        ids = torch.randint(VOCAB_SIZE, (TOKEN_COUNT,), generator=generator)
        return {"input_ids": ids, "labels": ids}


class StepTimer(transformers.TrainerCallback):
    def __init__(self, clock):
        self.clock, self.marks = clock, []

    def on_step_end(self, *args, **kwargs):
        self.marks.append((self.clock.outside(), self.clock.inside))


def measure_step(world_size, role, step_count):
    """Returns the median milliseconds outside, and inside, the fake group."""
    torch.set_num_threads(1)
    os.environ.update(RANK="0", LOCAL_RANK="0", LOCAL_WORLD_SIZE="8", WORLD_SIZE=str(world_size))
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    # A weight is padded to a row for each rank. Narrow rows keep that copy, which on GPUs is the
    # device's work, out of the figure.
    sizes = {"hidden_size": 4, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=VOCAB_SIZE)
    timer = StepTimer(clock := Clock())
    with tempfile.TemporaryDirectory() as directory, clock.watching_collectives():
        settings = {"use_cpu": True, "save_strategy": "no", "report_to": "none"}
        arguments = transformers.TrainingArguments(
            directory,
            per_device_train_batch_size=BATCH_SIZE,
            max_steps=step_count,
            disable_tqdm=True,
            **settings,
        )
        trainer = sharded(transformers.Trainer, roles={"ranks": role})(
            transformers.LlamaForCausalLM(config),
            arguments,
            None,
            RandomTokens(),
            callbacks=[timer],
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    columns = zip(*timer.marks, strict=True)
    return [1e3 * statistics.median(b - a for a, b in pairwise(marks)) for marks in columns]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 1024])
    parser.add_argument("--steps", type=int, default=50)
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(["shardwright.integrations.transformers"])
    pool = multiprocessing.get_context("forkserver").Pool(1, maxtasksperchild=1)
    print("| Role | Ranks | Step (ms) | Ratio | Fake group | Ratio with it |\n" + "|---" * 6 + "|")
    for role in ("data", "fsdp"):
        rows = [pool.apply(measure_step, (x, role, options.steps)) for x in options.ranks]
        for world_size, (step, fake) in zip(options.ranks, rows, strict=True):
            figures = step, step / rows[0][0], fake, (step + fake) / sum(rows[0])
            print(f"| {role} | {world_size:,} | {' | '.join(f'{x:.2f}' for x in figures)} |")


if __name__ == "__main__":
    main()

"""What one rank asks of its GPU in a Llama's step, beside FSDP2 and DTensor's tensor parallelism.

Run it under `tools/simulated_gpu/run`. Counts do not depend on the speed of the machine.
"""

import argparse

import models
import torch
from simulated_gpu import counting
from step import configure, stepper

import shardwright as sw

PAIRS = (("FSDP2", "fsdp"), ("DTensor TP", "tensor"))
# width, MLP width, layers, heads, KV heads and vocabulary; whether the batch is padded
CASES = {
    "small": ((256, 704, 4, 8, 4, 2048), False),
    "padded": ((256, 704, 4, 8, 4, 2048), True),
    "small, loss": ((256, 704, 4, 8, 4, 2048), False),
    "padded, loss": ((256, 704, 4, 8, 4, 2048), True),
    "deep": ((128, 352, 32, 8, 4, 2048), False),
    "vocabulary": ((256, 704, 4, 8, 4, 128256), False),
}
COLUMNS = "launches", "collectives", "collective_bytes", "syncs"


def batch_of(padded, rows=4, tokens=256):
    batch = models.text(rows, tokens)
    if padded:
        real = torch.arange(tokens) < torch.linspace(tokens, tokens // 4, rows)[:, None]
        batch |= {"attention_mask": real.long(), "labels": batch["labels"].where(real, -100)}
    return {key: x.cuda() for key, x in batch.items()}


def count_steps(labels, names):
    found = {}
    for label in labels:
        for name in names:
            sizes, padded = CASES[name]
            torch.manual_seed(0)
            model = models.llama(*sizes, torch.bfloat16).cuda()
            options = {"outputs": "loss"} if name.endswith("loss") else {}
            step, _ = stepper(*configure(label, model, batch_of(padded), sw.init_mesh(), **options))
            with counting() as counts:
                step()
            found[label, name] = counts
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--by-op", action="store_true", help="break each count down")
    options, found = parser.parse_args(), {}
    for labels in zip(*PAIRS, strict=True):  # the peers have processes of their own
        found |= sw.launch(count_steps, options.ranks, [labels, options.cases])[0]
    print(f"{'':26}{'launches':>12}{'collectives':>12}{'bytes':>14}{'host waits':>12}")
    for name in options.cases:
        for label in (label for pair in PAIRS for label in pair):
            counters = [getattr(found[label, name], column) for column in COLUMNS]
            totals = (one.total() for one in counters)
            print(f"{name:14}{label:12}" + "{:12,}{:12,}{:14,}{:12,}".format(*totals))
            for one in counters if options.by_op else ():
                print("   ", dict(one.most_common()))


if __name__ == "__main__":
    main()

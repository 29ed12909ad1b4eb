"""What changing shapes cost: 200 steps of random shapes on two ranks."""

import argparse
import random
import time

import models
import psutil
import torch

import shardwright as sw
from shardwright.lower.instructions import Table
from shardwright.model.programs import Programs

CASES = {
    "llama": (
        lambda: models.small_llama(384, 6),
        lambda draw: models.text(4, draw.randint(16, 160)),
    ),
    "linear attention": (
        lambda: models.linear_attention(384, 4),
        lambda draw: models.text(4, draw.randint(16, 400)),
    ),
    "vision-language": (lambda: models.vision_language(384, 4), models.pictures),
}


def run(name):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    (make, batch), draw = CASES[name], random.Random(0)
    model = sw.parallelize(make(), kwargs=batch(draw))
    optimizer, planning, resident = torch.optim.AdamW(model.parameters()), [], []

    def timed(method):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = method(*args, **kwargs)
            planning.append(time.perf_counter() - start)
            return result

        return call

    for owner, method in (
        (Programs, "build"),
        (Programs, "find"),
        (Programs, "audit"),
        (Table, "build"),
    ):
        setattr(owner, method, timed(getattr(owner, method)))
    start = time.perf_counter()
    for _ in range(200):
        model(**batch(draw)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        resident.append(psutil.Process().memory_info().rss / 2**20)
    total = time.perf_counter() - start
    return (
        f"{name}: {total:.1f} s, of which {sum(planning) / total:.1%} to find or make programs; "
        f"resident {max(resident[:100]):.0f} MiB by step 100 and {max(resident):.0f} MiB by 200"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    for name in parser.parse_args().cases:
        print(sw.launch(run, 2, [name])[0], flush=True)

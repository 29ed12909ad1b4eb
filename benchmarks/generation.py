"""Cached greedy generation for 8 prompts, beside one process and the tensor parallelism of
`transformers`. Each side has one thread a process, and the sides take turns."""

import argparse
import statistics
import tempfile
import time
from functools import partial

import models
import torch
import torch.distributed as dist
import transformers as hf

import shardwright as sw

CASES = {"small": (256, 8), "medium": (768, 8), "large": (2048, 4)}  # width and layers
PROMPTS, PROMPT_TOKENS, NEW_TOKENS, ROUNDS = 8, 32, 64, 3


def run(folder):
    torch.set_num_threads(1)
    hf.logging.disable_progress_bar()
    torch.manual_seed(0)
    mesh, ids = sw.init_mesh(tp=2), models.text(PROMPTS, PROMPT_TOKENS)["input_ids"]
    load = partial(hf.AutoModelForCausalLM.from_pretrained, folder)
    theirs = load(distributed_config=hf.distributed.DistributedConfig(tp_size=2))
    sides = {"one process": load(), "transformers TP": theirs}
    for role in ("tensor", "fsdp"):
        sides[role] = sw.parallelize(load(), ids, mesh=mesh, roles={"tp": role})
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "use_cache": True}
    times, tokens = {label: [] for label in sides}, {}
    for label in [*sides] * (1 + ROUNDS):
        dist.barrier()
        if label != "one process" or dist.get_rank() == 0:
            start = time.perf_counter()
            tokens[label] = sides[label].generate(
                ids, attention_mask=torch.ones_like(ids), **options
            )
            times[label].append(time.perf_counter() - start)
    dist.barrier()
    assert all(torch.equal(found, tokens["tensor"]) for found in tokens.values())
    return {label: (each[0], statistics.median(each[1:])) for label, each in times.items() if each}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    for name in parser.parse_args().cases:
        with tempfile.TemporaryDirectory() as folder:
            torch.manual_seed(0)
            models.small_llama(*CASES[name]).save_pretrained(folder)
            seconds = sw.launch(run, 2, [folder])[0]
        print(f"{name}: " + ", ".join(f"{side} {s:.2f} s" for side, (_, s) in seconds.items()))
        for ours in ("tensor", "fsdp"):
            first, later = seconds[ours]
            gains = (f"{seconds[peer][1] / later:.2f}x {peer}" for peer in list(seconds)[:2])
            print(f"  {ours:7}{', '.join(gains)}; the first call takes {first:.1f} s", flush=True)

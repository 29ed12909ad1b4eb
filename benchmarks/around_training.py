"""What a run does besides its steps, under `fsdp` beside FSDP2 and torch's own checkpoints.

Two ranks with one thread each. Files go to the temporary folder, and are read from the page cache.
"""

import argparse
import statistics
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import models
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from step import configure
from torch.distributed.checkpoint import state_dict as states

import shardwright as sw

# width, MLP width, layers, heads, KV heads and vocabulary
CASES = {"small": (256, 704, 4, 8, 4, 2048), "large": (768, 2048, 12, 12, 4, 16384)}
load_pretrained = transformers.AutoModelForCausalLM.from_pretrained


def first_step(model, batch):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return optimizer


def evaluate(model, batch, timed):
    model.eval()
    with torch.no_grad():
        for label in "first evaluation", "evaluation":
            with timed(label):
                model(**batch).loss.item()


def theirs(folder, batch, mesh, timed):
    with timed("open and shard"):
        model, own = configure("FSDP2", load_pretrained(folder / "start").train(), batch, mesh)
    with timed("first step"):
        optimizer = first_step(model, own)

    def state():
        return dict(
            zip(("model", "optimizer"), states.get_state_dict(model, optimizer), strict=True)
        )

    with timed("save"):
        dcp.save(state(), checkpoint_id=folder / "theirs")
    with timed("load"):
        dcp.load(loaded := state(), checkpoint_id=folder / "theirs")
        states.set_state_dict(
            model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"]
        )
    with timed("export"):
        options = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
        whole = states.get_model_state_dict(model, options=options)
        if not dist.get_rank():
            model.save_pretrained(folder / "their export", state_dict=whole)
    evaluate(model, own, timed)


def ours(folder, batch, mesh, timed):
    with timed("open and shard"):
        with timed("  of which planning"):
            with torch.device("meta"):
                config = transformers.AutoConfig.from_pretrained(folder / "start")
                model = transformers.AutoModelForCausalLM.from_config(config)
            sw.parallelize(model, kwargs=batch, mesh=mesh, roles={"ranks": "fsdp"})
        sw.materialize(model, folder / "start")
    with timed("first step"):
        optimizer = first_step(model, batch)
    with timed("save"):
        sw.save_checkpoint(folder / "ours", model, optimizer)
    with timed("load"):
        sw.load_checkpoint(folder / "ours", model, optimizer)
    with timed("export"):
        sw.export(model, folder / "our export")
    evaluate(model, batch, timed)


def run(side, folder):
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    seconds = {}

    @contextmanager
    def timed(label):
        dist.barrier()
        start = time.perf_counter()
        yield
        dist.barrier()
        seconds[label] = time.perf_counter() - start

    _ = transformers.LlamaForCausalLM  # neither side is timed importing it
    side(folder, models.text(4, 128), sw.init_mesh(), timed)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3, help="each in new processes")
    options = parser.parse_args()
    for name in options.cases:
        times = defaultdict(lambda: defaultdict(list))
        with tempfile.TemporaryDirectory() as folder:
            models.llama(*CASES[name]).save_pretrained(Path(folder, "start"))
            for side in (theirs, ours) * options.rounds:
                for label, seconds in sw.launch(run, 2, [side, Path(folder)])[0].items():
                    times[label][side.__name__].append(seconds)
        print(name)
        for label, sides in times.items():
            medians = (f"{side} {statistics.median(x) * 1e3:.0f} ms" for side, x in sides.items())
            print(f"  {label:22}", ", ".join(medians), flush=True)


if __name__ == "__main__":
    main()

"""Fine-tunes a causal language model on the Python language reference, split over ranks.

python examples/finetune.py --ranks 2 --compile --compare
torchrun --nproc-per-node 8 examples/finetune.py --model NAME --checkpoint run --resume
"""

import argparse
import itertools
import sys
from contextlib import nullcontext
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
import transformers
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

import shardwright as sw

TOLERANCE = 1e-4


def load_text(tokenizer, options):
    ids = tokenizer("\n".join(topics[name] for name in sorted(topics)), verbose=False).input_ids
    rows = torch.tensor(ids[: len(ids) // options.tokens * options.tokens]).view(-1, options.tokens)
    count = max(min(options.samples, len(rows)) // options.batch, 1) * options.batch
    return rows[torch.linspace(0, len(rows) - 1, count).long()]


def batches(model, rows, options):
    """Each rank loads only its part, and the parts make the same batches on any mesh."""
    index, count = sw.data_shard(model)
    if options.batch % count:
        sys.exit(f"--batch {options.batch} does not divide among {count} loaders.")
    sampler = DistributedSampler(rows, num_replicas=count, rank=index)
    loader = DataLoader(rows, options.batch // count, sampler=sampler, generator=torch.Generator())
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        for ids in loader:
            yield sw.join_batch(model, {"input_ids": ids, "labels": ids})


def train(model, optimizer, rows, options, first_step=0):
    stream = itertools.islice(batches(model, rows, options), first_step * options.accumulate, None)
    for step in range(first_step, options.steps):
        total = 0.0
        for left in reversed(range(options.accumulate)):
            with sw.no_sync(model) if left else nullcontext():
                loss = model(**next(stream)).loss / options.accumulate
                loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield step, total


def run_alone(rows, options, device):
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=options.lr)
    steps = train(model.eval(), optimizer, rows.to(device), options)
    return dict(tqdm(steps, "one process", options.steps, leave=False))


def run(options):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    mesh, is_first = sw.init_mesh(), dist.get_rank() == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rows = load_text(tokenizer, options)
    wanted = run_alone(rows, options, mesh.device_type) if options.compare and is_first else {}

    config = transformers.AutoConfig.from_pretrained(options.model)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.train(options.dropout)
    ids = rows[: options.batch]
    settings = {"roles": {"ranks": options.role}, "compile": options.compile or "auto"}
    sw.parallelize(model, kwargs={"input_ids": ids, "labels": ids}, mesh=mesh, **settings)
    sw.materialize(model, options.model)
    if is_first:
        print(sw.plan_of(model), end="\n\n")

    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    resumes = options.resume and Path(options.checkpoint, "latest.json").exists()
    start = sw.load_checkpoint(options.checkpoint, model, optimizer)["step"] if resumes else 0
    steps, agrees = train(model, optimizer, rows, options, start), True
    for step, loss in tqdm(
        steps, "sharded", options.steps, False, initial=start, disable=not is_first
    ):
        line = f"step {step + 1:3}  loss {loss:.6f}"
        if step in wanted:
            difference = abs(loss - wanted[step]) / wanted[step]
            line += f"  one process {wanted[step]:.6f}  relative difference {difference:.0e}"
            agrees &= difference <= TOLERANCE
        if is_first:
            tqdm.write(line)
            sys.stdout.flush()
        if options.checkpoint and (step + 1) % options.save_every == 0:
            sw.save_checkpoint(options.checkpoint, model, optimizer, {"step": step + 1})
    if options.export:
        sw.export(model, options.export)
        if is_first:
            tokenizer.save_pretrained(options.export)
    return agrees


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    add("--ranks", type=int, default=2, help="to start, unless under a launcher")
    add("--role", default="auto", choices=["auto", "data", "fsdp", "tensor", "context"])
    add("--steps", type=int, default=10)
    add("--batch", type=int, default=4, help="sequences in a forward pass, over all ranks")
    add("--accumulate", type=int, default=2, help="forward passes in a step")
    add("--tokens", type=int, default=48)
    add("--samples", type=int, default=16, help="sequences to train on")
    add("--lr", type=float, default=5e-5)
    add("--dropout", action="store_true", help="runs then differ between meshes")
    add("--compile", action="store_true", help="with Inductor, also on CPUs")
    add("--compare", action="store_true", help="set each loss beside that of one process")
    add("--checkpoint", metavar="FOLDER")
    add("--save-every", type=int, default=5, metavar="STEPS")
    add("--resume", action="store_true", help="from the checkpoint folder, if it has a save")
    add("--export", metavar="FOLDER", help="for from_pretrained")
    options = parser.parse_args(arguments)
    if options.resume and not options.checkpoint:
        parser.error("--resume needs --checkpoint")
    if options.compare and options.dropout:
        parser.error("--compare needs dropout off")
    return options


if __name__ == "__main__":
    options = parse()
    results = [run(options)] if sw.is_launched() else sw.launch(run, options.ranks, [options])
    if not all(results):
        sys.exit(f"The losses differ from one process's by more than {TOLERANCE}.")

"""Steps on which less work is possible, beside hand-configured PyTorch, with fused AdamW.

Two ranks with one thread each. The peers have two processes of their own.
"""

import argparse
import copy
import itertools
import statistics
import time
from functools import partial

import models
import peers
import torch
import torch.distributed as dist
from measure import stored_bytes
from step import blocks_of, configure

import shardwright as sw
from shardwright.torch_private import peak_cpu_bytes


def chats(sizes, rows, median, count=8):
    batches = [models.chat(seed, rows, median, sizes[-1]) for seed in range(count)]
    return partial(models.llama, *sizes), batches, ["DDP", "DDP, packed by hand", "auto", "data"]


def dense(sizes, rows, tokens, labels):
    return partial(models.llama, *sizes), [models.text(rows, tokens)] * 5, labels


def other(name):
    make, batch = models.OTHERS[name]()
    return make, [batch] * 7, ["DDP", "FSDP2", "auto"]


SPLITTING = ["DDP", "auto", "data", "tensor"]
RECOMPUTING = ["DDP, checkpoints", "data, half"]
CASES = {
    "chat": partial(chats, (512, 1408, 4, 8, 4, 8192), 12, 128),
    "chat-deep": partial(chats, (320, 896, 10, 5, 1, 2048), 16, 64),
    "chat-long": partial(chats, (384, 1024, 3, 6, 2, 32000), 8, 300, 5),
    "vocabulary": partial(dense, (384, 1056, 2, 6, 2, 64000), 4, 512, SPLITTING),
    "vocabulary-2": partial(dense, (256, 704, 3, 4, 2, 100000), 6, 256, SPLITTING),
    "all-live": partial(dense, (512, 1408, 4, 8, 4, 2048), 8, 128, ["data, all outputs", "data"]),
    "recompute": partial(dense, (512, 1408, 8, 8, 4, 2048), 8, 256, RECOMPUTING),
    "recompute-2": partial(dense, (384, 1344, 12, 6, 2, 2048), 4, 384, RECOMPUTING),
} | {name: partial(other, name) for name in models.OTHERS}


def is_peer(label):
    return label.startswith(("DDP", "FSDP2"))


def ours(label, model, batch, mesh, is_compiled):
    role, _, variant = label.partition(", ")
    options = {"roles": {"ranks": role}, "outputs": "all" if variant == "all outputs" else "loss"}
    options["compile"] = is_compiled
    if variant == "half":
        plan = sw.plan(model, kwargs=batch, mesh=mesh, **options)
        half = plan.memory["activations"] // 2
        options |= {"memory": int(1.05 * (plan.peak_memory - half)), "microbatches": 1}
    return sw.parallelize(model, kwargs=batch, mesh=mesh, **options), lambda batch: batch


def theirs(label, model, batch, mesh, is_compiled):
    def own(batch):
        return {key: x.chunk(mesh.size())[mesh.get_local_rank()] for key, x in batch.items()}

    peers.synchronize_batch_norms(model, mesh.get_group())
    if is_compiled:
        peers.compile_blocks(model)
    if label == "DDP, packed by hand":
        wrapped = configure("DDP", peers.PackedLlama(model), batch, mesh)[0]
        return wrapped, partial(peers.packed, mesh=mesh)
    return configure(label.partition(",")[0], model, batch, mesh)[0], own


def stepper(model, prepare, batches):
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, fused=True)
    inputs = itertools.cycle(list(map(prepare, batches)))

    def step():
        model(**next(inputs)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    return step, stored_bytes(model, optimizer)


def checkpoint_down_to(most, model, step, mesh):
    """As few whole blocks as bring the peak to that of ours."""
    for block in blocks_of(model):
        peak = torch.tensor(peak_cpu_bytes(step))
        dist.all_reduce(peak, dist.ReduceOp.MAX, mesh.get_group())
        if peak <= most:
            break
        peers.checkpoint_block(block)


def run(name, is_compiled):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    make, batches, labels = CASES[name]()
    sides, original = sw.init_mesh(side=2, ranks=2), make()
    mesh, for_peers = sides["ranks"], sides.get_local_rank("side") == 0
    steps, made = {}, {}
    for label in labels:
        dist.barrier()
        if is_peer(label) == for_peers:
            wrap = theirs if for_peers else ours
            made[label], prepare = wrap(
                label, copy.deepcopy(original), batches[0], mesh, is_compiled
            )
            steps[label] = stepper(made[label], prepare, batches)[0]
    if labels == RECOMPUTING:
        most = torch.tensor(0 if for_peers else peak_cpu_bytes(steps[labels[1]]))
        dist.all_reduce(most, dist.ReduceOp.MAX)
        if for_peers:
            checkpoint_down_to(most, made[labels[0]], steps[labels[0]], mesh)
    times = {label: [] for label in steps}
    for label in labels * len(batches):
        dist.barrier()
        if label in steps:
            start = time.perf_counter()
            steps[label]()
            dist.barrier(mesh.get_group())
            times[label].append(time.perf_counter() - start)
    dist.barrier()
    average = statistics.median if batches[0] is batches[-1] else statistics.mean
    return {label: (average(times[label]), peak_cpu_bytes(steps[label])) for label in steps}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--compile", action="store_true", help="compile each side's blocks")
    options = parser.parse_args()
    for name in options.cases:
        first, _, second, _ = sw.launch(run, 4, [name, options.compile])
        print(name)
        for label, (seconds, peak) in (first | second).items():
            ratios = (
                f"{peer[0] / seconds:.2f}x {other} in {peer[1] / peak:.2f}x less"
                for other, peer in first.items()
                if label in second
            )
            row = f"  {label:22}{seconds * 1e3:7.0f} ms{peak / 2**20:7.0f} MiB  "
            print(row + "; ".join(ratios), flush=True)


if __name__ == "__main__":
    main()

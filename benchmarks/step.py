"""A whole fused AdamW step beside hand-configured PyTorch, on two ranks with one thread each.

The peers have two processes of their own, so that nothing of ours is loaded into their steps. One
pair sleeps while the other steps.
"""

import argparse
import copy
import statistics
import time

import models
import torch
import torch.distributed as dist
from measure import stored_bytes
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from shardwright.torch_private import peak_cpu_bytes

CASES = {
    "small": (lambda: models.small_llama(256, 8), (4, 32), 31),
    "wide": (lambda: models.small_llama(1024, 4), (2, 128), 11),
    "long": (lambda: models.small_llama(512, 4), (8, 512), 5),
    "medium": (lambda: models.small_llama(640, 6), (4, 96), 7),
    "gpt2": (lambda: models.gpt2(384, 6), (6, 64), 9),
    "bert": (lambda: models.bert(512, 3), (4, 128), 9),
    "mixtral": (lambda: models.mixtral(384, 4), (4, 128), 9),
}
PEERS = ("DDP", "FSDP2", "DTensor TP")


def blocks_of(model):
    return next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))


def megatron(columns, rows):
    by_columns = (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    )
    styles = {name: columns() for name in by_columns} | {
        name: rows() for name in ("self_attn.o_proj", "mlp.down_proj")
    }
    return {f"model.layers.*.{name}": style for name, style in styles.items()}


class LossOf(torch.nn.Module):
    """`AutoParallel` takes its inputs by position."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(input_ids=ids, labels=ids).loss


def configure(label, model, batch, mesh, **options):
    """The model to call, and its inputs."""
    own = {key: x.chunk(mesh.size())[mesh.get_local_rank()] for key, x in batch.items()}
    if label == "DDP":
        return DistributedDataParallel(model, device_mesh=mesh, gradient_as_bucket_view=True), own
    if label == "FSDP2":
        for module in (*blocks_of(model), model):
            fully_shard(module, mesh=mesh)
        return model, own
    if label == "DTensor TP":
        return parallelize_module(model, mesh, megatron(ColwiseParallel, RowwiseParallel)), batch
    if label == "styles":
        return sw.parallelize_module(
            model, mesh, megatron(sw.ColwiseParallel, sw.RowwiseParallel)
        ), batch
    if label == "AutoParallel":
        ids = batch["input_ids"]
        with sw.AutoParallel(LossOf(model), lambda: ids, mesh) as automatic:
            automatic.add_parameter_memory_constraint(low=None, high=None)
            return automatic.apply_placement(automatic.optimize_placement()), own
    return sw.parallelize(model, kwargs=batch, mesh=mesh, roles={"ranks": label}, **options), batch


def stepper(model, batch):
    # DTensor's tensor parallelism leaves some parameters plain, and one fused call cannot mix them.
    kinds = {type(p) for p in model.parameters()}
    groups = [{"params": [p for p in model.parameters() if type(p) is kind]} for kind in kinds]
    optimizer = torch.optim.AdamW(groups, fused=True)

    def step():
        (model(batch["labels"]) if isinstance(model, LossOf) else model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()

    step(), step()
    return step, stored_bytes(model, optimizer)


def run(name, options):
    torch.set_num_threads(1)
    make, shape, rounds = CASES[name]
    torch.manual_seed(0)
    sides, batch, original = sw.init_mesh(side=2, ranks=2), models.text(*shape), make()
    mesh, for_peers = sides["ranks"], sides.get_local_rank("side") == 0
    is_llama = original.config.model_type == "llama"
    labels = ["DDP", "FSDP2", *["DTensor TP", "styles"] * is_llama, "fsdp", "tensor", "auto"]
    labels += ["AutoParallel"]
    labels = [label for label in labels if label in ("FSDP2", "fsdp", *(options.only or labels))]
    steps = {}
    for label in (label for label in labels if (label in PEERS) == for_peers):
        model, inputs = configure(label, copy.deepcopy(original), batch, mesh)
        for module in (blocks_of(model) if label in PEERS else [model]) if options.compile else ():
            module.compile()
        steps[label] = stepper(model, inputs)
    times = {label: [] for label in steps}
    for label in labels * rounds:
        dist.barrier()
        if label in steps:
            start = time.perf_counter()
            steps[label][0]()
            times[label].append(time.perf_counter() - start)
    dist.barrier()
    step, stored = steps[split := "FSDP2" if for_peers else "fsdp"]
    peaks = {split: stored + peak_cpu_bytes(step)}
    return {label: statistics.median(seconds) * 1e3 for label, seconds in times.items()}, peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--compile", action="store_true", help="compile each side's blocks")
    parser.add_argument("--only", nargs="*", help="the variants to run besides FSDP2 and fsdp")
    options = parser.parse_args()
    for name in options.cases:
        theirs, _, ours, _ = sw.launch(run, 4, [name, options])
        ms, peaks = theirs[0] | ours[0], theirs[1] | ours[1]
        best = min((peer for peer in PEERS if peer in ms), key=ms.get)
        print(f"{name}: " + ", ".join(f"{label} {time:.0f}" for label, time in ms.items()) + " ms")
        for ours, peer in (
            ("fsdp", "FSDP2"),
            ("tensor", "DTensor TP"),
            ("styles", "DTensor TP"),
            ("auto", best),
            ("AutoParallel", best),
        ):
            memory = (
                f", at {peaks[ours] / peaks[peer]:.2f} of its peak memory" if ours in peaks else ""
            )
            if peer in ms and ours in ms:
                print(f"  {ours:13}{ms[peer] / ms[ours]:.2f}x {peer}{memory}", flush=True)


if __name__ == "__main__":
    main()

"""A Llama's whole step beside DDP and `torch.distributed.pipelining`, cut by hand.

Start it as two ranks: with `torchrun --nproc-per-node 2`, or with `benchmarks/two_hosts`. It
calibrates first. Every side uses fused AdamW, and all take turns.
"""

import argparse
import tempfile
from pathlib import Path

import models
import torch
import torch.nn.functional as F
from measure import in_turns
from step import configure, stepper
from torch import nn
from torch.distributed import pipelining

import shardwright as sw
from shardwright.torch_private import peak_cpu_bytes
from shardwright_cli.calibrate import measure_cluster

# width, MLP width, layers, heads, KV heads, vocabulary; rows and tokens
CASES = {
    "llama": ((512, 1408, 8, 8, 8, 2048), (8, 128)),
    "deep": ((256, 704, 12, 8, 4, 2048), (16, 96)),
    "large head": ((384, 1024, 4, 6, 2, 16384), (12, 64)),
}
# the schedule, and the rank of each stage
SCHEDULES = {
    "1F1B": (pipelining.Schedule1F1B, (0, 1)),
    "interleaved": (pipelining.ScheduleInterleaved1F1B, (0, 1, 0, 1)),
    "ZBV": (pipelining.ScheduleZBVZeroBubble, (0, 1, 1, 0)),
}
PEERS = ["DDP", *(f"{name}/{count}" for name in SCHEDULES for count in (4, 8))]


class Part(nn.Module):
    """An equal share of the layers. The first has the embedding too, and the last the head."""

    def __init__(self, whole, index, parts):
        super().__init__()
        inner, each = whole.model, len(whole.model.layers) // parts
        self.embed = inner.embed_tokens if index == 0 else nn.Identity()
        self.layers, self.rotary = inner.layers[index * each : (index + 1) * each], inner.rotary_emb
        self.head = nn.Sequential(*[inner.norm, whole.lm_head] * (index == parts - 1))

    def forward(self, x):
        x = self.embed(x)
        angles = self.rotary(x, torch.arange(x.shape[1])[None])
        for layer in self.layers:
            x = layer(x, position_embeddings=angles)
        return self.head(x)


def by_hand(label, model, batch, mesh):
    name, count = label.split("/")
    (kind, ranks), rank, ids = SCHEDULES[name], mesh.get_local_rank(), batch["input_ids"]
    parts = {i: Part(model, i, len(ranks)) for i, owner in enumerate(ranks) if owner == rank}
    stages = [pipelining.PipelineStage(p, i, len(ranks), ids.device) for i, p in parts.items()]
    schedule = kind(
        stages if len(stages) > 1 else stages[0],
        int(count),
        loss_fn=lambda logits, labels: F.cross_entropy(logits.flatten(0, 1), labels.flatten()),
    )
    optimizer = torch.optim.AdamW(nn.ModuleList(parts.values()).parameters(), fused=True)
    labels = F.pad(ids[:, 1:], (0, 1), value=-100) if rank == ranks[-1] else None

    def step():
        schedule.step(*[ids] * (rank == 0), target=labels, return_outputs=False)
        optimizer.step()
        optimizer.zero_grad()

    step(), step()
    return step


def run(name, options, mesh, cluster):
    (sizes, shape), steps, ours = CASES[name], {}, {}
    for label in options.sides:
        torch.manual_seed(0)
        model, batch = models.llama(*sizes), models.text(*shape)
        role, _, count = label.partition("/")
        if role in SCHEDULES:
            if not shape[0] % int(count):
                steps[label] = by_hand(label, model, batch, mesh)
            continue
        if label == "DDP":
            model, batch = configure(label, model, batch, mesh)
        elif label != "one process":
            given = {"mesh": mesh, "roles": {"ranks": role}, "cluster": cluster, "outputs": "loss"}
            sw.parallelize(model, kwargs=batch, microbatches=int(count or 0) or "auto", **given)
        steps[label], stored = stepper(model, batch)
        if label not in ("DDP", "one process"):
            peak = torch.tensor(stored + peak_cpu_bytes(steps[label]))
            torch.distributed.all_reduce(peak, torch.distributed.ReduceOp.MAX)
            ours[label] = sw.plan_of(model), peak.item()
    ms = in_turns(steps, options.rounds)
    if mesh.get_local_rank():
        return
    print(f"{name}: " + ", ".join(f"{label} {t:.0f}" for label, t in ms.items()) + " ms")
    best = min((label for label in ms if label in PEERS), key=ms.get, default=None)
    for label, (plan, peak) in ours.items():
        print(
            f"  {label:12}{f'{ms[best] / ms[label]:.2f}x {best}; ' if best else ''}"
            f"modelled time {plan.step_time * 1e3 / ms[label] - 1:+.0%}, "
            f"peak {plan.peak_memory / peak - 1:+.0%} of {peak / 2**20:.0f} MiB"
        )
        print(*[plan] * options.plans, end="\n" * options.plans, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    sides = "after a slash comes the number of microbatches"
    parser.add_argument("--sides", nargs="*", default=["one process", *PEERS, "auto"], help=sides)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--plans", action="store_true", help="print our plans")
    options = parser.parse_args()
    torch.set_num_threads(1)
    mesh = sw.init_mesh()
    with tempfile.TemporaryDirectory() as folder:
        (cluster := Path(folder, "cluster.toml")).write_text(measure_cluster())
        for name in options.cases:
            run(name, options, mesh, cluster)


if __name__ == "__main__":
    main()

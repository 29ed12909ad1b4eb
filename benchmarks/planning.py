"""How long planning takes beside a bare `torch.export.export`, and what it gains in the model."""

import argparse
import resource
import time
from dataclasses import replace
from functools import partial

import models
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwright as sw

# model, sequences of 8k tokens, mesh, and the target as a multiple of export's time
CASES = [
    ("8B", 64, {"dp": 64}, 2),
    ("8B", 16, {"dp": 8, "tp": 8}, 2),
    ("8B", 16, {"a": 4, "b": 8, "c": 2}, 3),
    ("70B", 512, 512, 5),
    ("405B", 2048, 16384, 5),
]


# model, devices, sequences, tokens, and the seconds of the best published run
JOBS = [
    ("Mixtral-8x7B", 64, 256, 4096, 3.1),
    ("Mixtral-8x22B", 128, 256, 4096, 4.5),
    ("Qwen3-235B", 256, 2048, 4096, 17.6),
    ("DeepSeek-V3", 256, 512, 4096, 8.2),
    ("405B", 8192, 2048, 8192, 12.5),
    ("70B", 64, 512, 8192, None),
]
ETHERNET = replace(sw.Cluster.load("h100"), network_bandwidth=1.4e9)


def on_meta(name):
    with torch.device("meta"):
        return models.llama(*models.LLAMA_3[name], dtype=torch.bfloat16)


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def speed():
    """`parallelize` as rank 0 under the fake group: capture, search and lowering."""
    warm_up, batch = models.small_llama(64, 1), models.text(2, 8)
    sw.plan(warm_up, kwargs=batch, mesh=2)
    torch.export.export(warm_up, (), batch, strict=False)
    for name, rows, mesh, target in CASES:
        model, batch = on_meta(name), models.text(rows, 8192, "meta")
        world = mesh if isinstance(mesh, int) else torch.Size(mesh.values()).numel()
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
        ours, _ = timed(lambda: sw.parallelize(model, kwargs=batch, mesh=mesh, cluster="h100"))  # noqa: B023
        dist.destroy_process_group()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        twin = on_meta(name)
        export, _ = timed(lambda: torch.export.export(twin, (), batch, strict=False))  # noqa: B023
        shape = " x ".join(map(str, sw.plan_of(model).mesh.values()))
        print(
            f"Llama-3 {name:5} {shape:15} {ours:5.1f} s  export {export:4.1f} s  "
            f"{ours / export:.2f}x (target {target}x)  process peak {peak:.2f} GiB",
            flush=True,
        )


def wide_graph():
    for devices in (2, 8):
        with torch.device("meta"):
            model, images = models.densenet_121(), torch.empty(64, 3, 224, 224)
        ours, _ = timed(lambda: sw.plan(model, images, mesh=devices, cluster="h100"))  # noqa: B023
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        export, _ = timed(lambda: torch.export.export(model, (images,), strict=False))  # noqa: B023
        print(
            f"DenseNet-121  {devices:<15} {ours:5.1f} s  export {export:4.1f} s  "
            f"{ours / export:.2f}x (target 5x)  process peak {peak:.2f} GiB",
            flush=True,
        )


def large_jobs():
    """With `outputs="loss"`, so that the search may choose microbatches and a pipeline."""
    jobs = [(*job, "h100") for job in JOBS] + [(*JOBS[-1], ETHERNET)]
    for name, devices, rows, tokens, published, cluster in jobs:
        model = on_meta(name) if name in models.LLAMA_3 else models.published_mixture(name)
        options = {"mesh": devices, "cluster": cluster, "outputs": "loss"}
        seconds, plan = timed(
            partial(sw.plan, model, kwargs=models.text(rows, tokens, "meta"), **options)
        )
        print(
            f"{name:14}{devices:5} devices{' on Ethernet' * (cluster is ETHERNET)}, "
            f"planned in {seconds:4.1f} s: {plan.step_time:.1f} s modelled "
            f"(published: {published}) on {plan.mesh} in {plan.microbatches} microbatches",
            flush=True,
        )


def quality():
    for name, devices in ("8B", 8), ("8B", 64), ("70B", 128), ("70B", 1024):
        model = on_meta(name)
        for tokens in (2048, 32768, 524288):
            rows = max(devices * 8192 // tokens, 1)
            label = f"Llama-3 {name:4}{devices:5} devices {rows:5} x {tokens:6}:"
            try:
                plan = sw.plan(
                    model, kwargs=models.text(rows, tokens, "meta"), mesh=devices, cluster="h100"
                )
            except sw.ShardingError:
                print(label, "nothing fits", flush=True)
                continue
            best = min(
                (a for a in plan.alternatives if a.fits), key=lambda a: a.step_time, default=None
            )
            gain = (
                f"{best.step_time / plan.step_time:.2f}x {best.name}" if best else "no recipe fits"
            )
            print(label, f"{plan.step_time:6.2f} s modelled, {gain}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quality", action="store_true", help="compare with the usual recipes")
    parser.add_argument("--large", action="store_true", help="plan jobs with published times")
    options = parser.parse_args()
    quality() if options.quality else large_jobs() if options.large else (speed(), wide_graph())

"""The model's peak memory and step time beside measured ones, on two calibrated CPU ranks."""

import statistics
import tempfile
import time
from pathlib import Path

import models
import torch
import torch.distributed as dist
from measure import stepper

import shardwright as sw
from shardwright.torch_private import peak_cpu_bytes
from shardwright_cli.calibrate import measure_cluster

MODELS = {
    "Llama 384 x 6, 4 x 256": (lambda: models.small_llama(384, 6), (4, 256)),
    "GPT-2 512 x 4, 2 x 96": (lambda: models.gpt2(512, 4), (2, 96)),
    "BERT 256 x 4, 8 x 256": (lambda: models.bert(256, 4), (8, 256)),
}
PLANS = {
    "auto": {},
    **{role: {"roles": {"ranks": role}} for role in ("data", "fsdp", "tensor", "context")},
    "fsdp, recomputed": {"roles": {"ranks": "fsdp"}, "recompute": "full"},
}


def compare(folder):
    torch.set_num_threads(1)
    profile = Path(folder, f"{dist.get_rank()}.toml")
    profile.write_text(measure_cluster())
    lines = []
    for name, (make, shape) in MODELS.items():
        batch, runs = models.text(*shape), {}
        for label, options in PLANS.items():
            model = sw.parallelize(make(), kwargs=batch, cluster=profile, **options)
            runs[label] = sw.plan_of(model), *stepper(model, batch), []
        for _ in range(15):
            for _, step, _, times in runs.values():
                dist.barrier()
                start = time.perf_counter()
                step()
                times.append(time.perf_counter() - start)
        fastest = min(statistics.median(run[-1]) for label, run in runs.items() if label != "auto")
        behind = statistics.median(runs["auto"][-1]) / fastest - 1
        lines.append(f"{name}: the chosen plan takes {behind:+.1%} against the fastest recipe")
        for label, (plan, step, stored, times) in runs.items():
            peak, seconds = stored + peak_cpu_bytes(step), statistics.median(times)
            lines.append(
                f"  {label:17} peak {peak / 2**20:6.1f} MiB, "
                f"modelled {plan.peak_memory / peak - 1:+6.1%}"
                f"   step {seconds * 1e3:5.0f} ms, modelled {plan.step_time / seconds - 1:+6.1%}"
            )
    return "\n".join([profile.read_text(), *lines])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(sw.launch(compare, 2, [folder])[0])

"""Runs one job of the GPU benchmark, and prints its result as a line of JSON."""

import argparse
import faulthandler
import json
import logging
import os
import statistics
import time
from collections.abc import Callable
from importlib import import_module

import torch
import transformers
import variants
import workloads
from gpu_lock import reserve_gpu
from jobs import Job, parse_jobs
from timing import profile_kernels, time_steps
from torch.distributed.tensor import DTensor

PADDED_BATCH_COUNT = 6
DENSE_STEPS_PER_SAMPLE = 3


class CompilerLog(logging.Handler):
    """Collects Shardwright's messages about compilations and about fallbacks to eager ops."""

    def __init__(self) -> None:
        super().__init__()
        self.messages: list[str] = []
        logger = logging.getLogger("shardwright.compiler")
        logger.setLevel(logging.DEBUG)
        logger.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.messages.append(self.format(record))

    def summarize_records(self) -> dict:
        fallbacks = [x for x in self.messages if x.startswith(("Running", "Compiling"))]
        return {
            "compilations": sum(x.startswith("Compiled") for x in self.messages),
            "eager_fallbacks": len(fallbacks),
            "compiler_log": self.messages,
        }


def create_training_step(model: torch.nn.Module, job: Job, has_optimizer: bool) -> Callable:
    parameters = [p for p in model.parameters() if p.requires_grad]
    groups = [[p for p in parameters if isinstance(p, DTensor) == kind] for kind in (True, False)]
    options = {"lr": 1e-6, "fused": True, "capturable": "graphs" in job.features}
    optimizers = [torch.optim.AdamW(group, **options) for group in groups if group]

    def run_step(batch):
        loss = model(**batch)["loss"]
        loss.backward()
        for optimizer in optimizers:
            if has_optimizer:
                optimizer.step()
            optimizer.zero_grad()
        return loss.detach()

    return run_step


def capture_cuda_graph(run_step: Callable, batch: workloads.Batch) -> Callable:
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step(batch)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        run_step(batch)
    return lambda _: graph.replay()


def get_peak_memory() -> dict:
    if not torch.cuda.is_available():
        return {}
    return {
        "peak_gib": round(torch.cuda.max_memory_allocated() / 2**30, 1),
        "reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 1),
    }


def describe_plan(plan) -> dict:
    if plan is None:
        return {}
    return {
        "modelled_compute_ms": round(plan.compute_time * 1e3, 1),
        "modelled_peak_gib": round(plan.peak_memory / 2**30, 1),
        "plan": str(plan),
    }


def run_job(job: Job, options: argparse.Namespace) -> dict:
    is_timed, has_gpu = options.mode == "timed", torch.cuda.is_available()
    workload = workloads.WORKLOADS[job.workload]
    workload = workload.shrink_to_toy_size() if options.toy else workload
    workload = workload if is_timed else workload.truncate_layers()
    batches = workloads.make_batches(workload, PADDED_BATCH_COUNT if workload.is_padded else 1)
    result = {
        "device": torch.cuda.get_device_name() if has_gpu else "CPU",
        "torch": torch.__version__,
        "tokens": round(statistics.mean(int((b["input_ids"] > 0).sum()) for b in batches)),
    }
    if job.compiles_kernels:
        import_module("torch._inductor.compile_fx")
    compiler_log, start = CompilerLog(), time.perf_counter()
    build = variants.build_ours if "ours" in job.features else variants.build_peer
    variant = build(workload, job.features, batches, "cuda" if has_gpu else "cpu")
    result["setup_s"] = round(time.perf_counter() - start, 1)

    faulthandler.cancel_dump_traceback_later()
    reserve_gpu(options.lock, None if is_timed else workload.cache_pass_gib * options.attempt)
    faulthandler.dump_traceback_later(options.timeout, exit=True)
    lock_time = time.perf_counter()
    batches = variant.materialize()
    run_step = create_training_step(variant.model, job, has_optimizer=is_timed)
    start = time.perf_counter()
    result["first_loss"] = round(run_step(batches[0]).item() * variant.loss_scale, 4)
    result["first_step_s"] = round(time.perf_counter() - start, 1)
    for batch in (*batches[1:], batches[0]):
        result["last_loss"] = round(run_step(batch).item() * variant.loss_scale, 4)
    result["warmup_s"] = round(time.perf_counter() - start, 1)
    if job.variant == "ours":
        result |= compiler_log.summarize_records()
    if not is_timed:
        return result | get_peak_memory()

    if has_gpu:
        torch.cuda.reset_peak_memory_stats()
    if "graphs" in job.features:
        run_step = capture_cuda_graph(run_step, batches[0])

    def run_steps(repeat_count: int = 1) -> None:
        for batch in batches * repeat_count:
            run_step(batch)

    repeat_count = 1 if workload.is_padded else DENSE_STEPS_PER_SAMPLE
    step_count = repeat_count * len(batches)
    result |= time_steps(lambda: run_steps(repeat_count), step_count, options.duration)
    result |= get_peak_memory() | describe_plan(variant.plan)
    if has_gpu and not options.no_profile:
        print(json.dumps(result), flush=True)  # stands if the profiler fails
        result |= profile_kernels(run_steps, len(batches))
    return result | {"lock_s": round(time.perf_counter() - lock_time, 1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job")
    parser.add_argument("mode", choices=["cache", "timed"])
    parser.add_argument("--lock", required=True)
    parser.add_argument("--timeout", type=float, required=True)
    parser.add_argument("--duration", type=float, required=True)
    parser.add_argument("--attempt", type=int, default=1)
    parser.add_argument("--toy", action="store_true")
    parser.add_argument("--no-profile", action="store_true")
    options = parser.parse_args()
    faulthandler.dump_traceback_later(options.timeout, exit=True)
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    print(json.dumps(run_job(parse_jobs(options.job)[0], options)), flush=True)
    os._exit(0)  # the interpreter's shutdown would hold the lock for seconds


if __name__ == "__main__":
    main()

"""Counts the kernel launches and memory traffic of one block's forward and backward on an H100.

It needs no GPU: run it with `make bench-kernels`, which adds Triton to the GPU simulator. Both
Shardwright and its peer, `torch.compile` of each stock `transformers` block under FSDP2, run
unmodified as rank 0 of 8, with bf16 compute and float32 parameters and reduction. A block's count
is that of a step with four blocks less that of a step with three, so it includes every cast and
copy around the block, and nothing of the embedding, the loss or the optimizer.

Launches are counted as the code runs. The bytes of Triton kernels are counted from Inductor's
loads and stores, and those of ATen ops are modelled from their operands. Nothing is timed.
"""

import argparse
import gc
import warnings
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from gpu.workloads import LLAMA_8B, QWEN3_30B_A3B_4_LAYERS, Workload, build_meta_model
from kernel_counts_inductor import compile_offline
from kernel_counts_recorder import Launch, LaunchRecorder
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

import shardwright as sw

WORLD_SIZE, TOKEN_COUNT = 8, 8192
VOCAB_SIZE = 1024  # does not affect a block
POLICY = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
LLAMA = Workload("llama", LLAMA_8B, 1, TOKEN_COUNT, 0, parallelism="fsdp", world_size=WORLD_SIZE)
BLOCKS = {
    "llama": LLAMA,
    "lora": replace(LLAMA, lora_rank=16),
    "moe": replace(LLAMA, model_type="qwen3_moe", config=QWEN3_30B_A3B_4_LAYERS),
}
ROWS = {
    "Triton kernels": ("triton",),
    "ATen casts, copies and others": ("aten",),
    "subtotal": ("triton", "aten"),
    "matmuls": ("matmul",),
    "attention": ("attention",),
    "collectives": ("collective",),
    "total": ("triton", "aten", "matmul", "attention", "collective"),
}


def make_batch(sequence_count: int, device: str) -> dict[str, torch.Tensor]:
    input_ids = (torch.arange(TOKEN_COUNT) % VOCAB_SIZE).repeat(sequence_count, 1).to(device)
    return {"input_ids": input_ids, "labels": input_ids}


def shard_with_shardwright(model: torch.nn.Module, mesh: DeviceMesh) -> dict:
    batch = make_batch(WORLD_SIZE, "cpu")
    options = {"roles": {"ranks": "fsdp"}, "mp_policy": POLICY, "outputs": "loss"}
    sw.parallelize(model, kwargs=batch, mesh=mesh, **options)
    sw.materialize(model)
    return batch


def shard_with_fsdp2(model: torch.nn.Module, mesh: DeviceMesh) -> dict:
    if hasattr(model.config, "num_experts"):  # what "auto" selects, without a device query
        model.set_experts_implementation("grouped_mm")
    for block in model.model.layers:
        block.forward = torch.compile(block.forward, fullgraph=True)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=POLICY)
    model.to_empty(device="cuda")
    return make_batch(1, "cuda")


SIDES = {"ours": shard_with_shardwright, "peer": shard_with_fsdp2}


def record_step(
    workload: Workload, block_count: int, side: str, mesh: DeviceMesh, recorder: LaunchRecorder
) -> Counter[Launch]:
    """Returns the launches of the second training step, which compiles nothing."""
    config = workload.config | {"num_hidden_layers": block_count, "vocab_size": VOCAB_SIZE}
    model = build_meta_model(replace(workload, config=config))
    batch = SIDES[side](model, mesh)
    for _ in range(2):
        recorder.launches.clear()
        with recorder:
            model(**batch).loss.backward()
        model.zero_grad()
    return Counter(recorder.launches)


def count_block(name: str, side: str, mesh: DeviceMesh, code_directory: Path | None) -> Counter:
    recorder, steps = LaunchRecorder(), []
    with compile_offline(recorder.launches.append) as sources:
        for block_count in (4, 3):
            steps.append(record_step(BLOCKS[name], block_count, side, mesh, recorder))
            gc.collect()
            if code_directory and len(steps) == 1:
                code_directory.mkdir(parents=True, exist_ok=True)
                for index, source in enumerate(sources):
                    (code_directory / f"{name}_{side}_{index}.py").write_text(source)
    if unmatched := steps[1] - steps[0]:
        raise RuntimeError(f"{name}, {side}: only the step with fewer blocks launches {unmatched}")
    return steps[0] - steps[1]


def format_totals(launches: Counter[Launch], categories: tuple[str, ...]) -> str:
    selected = [launch for launch in launches.elements() if launch.category in categories]
    return f"{len(selected):15}{sum(launch.byte_count for launch in selected) / 1e6:10,.0f}"


def print_counts(name: str, counts: dict[str, Counter[Launch]], by_kernel: bool) -> None:
    print(f"\n{name:30}" + "".join(f"{side + ' launches':>15}{'MB':>10}" for side in counts))
    for label, categories in ROWS.items():
        print(f"{label:30}" + "".join(format_totals(x, categories) for x in counts.values()))
    for side, launches in counts.items() if by_kernel else ():
        for launch, count in launches.items():
            print(f"  {side} {count:2} x {launch.byte_count / 1e6:8.1f} MB  {launch.name[:100]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", nargs="+", choices=list(BLOCKS), default=list(BLOCKS))
    parser.add_argument("--sides", nargs="+", choices=list(SIDES), default=list(SIDES))
    parser.add_argument("--by-kernel", action="store_true", help="list every launch")
    parser.add_argument("--code-directory", type=Path, help="where to save the generated code")
    options = parser.parse_args()
    warnings.filterwarnings("error", "Compiling .* failed")  # the counts would be of eager ops
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=WORLD_SIZE)
    mesh = init_device_mesh("cuda", (WORLD_SIZE,), mesh_dim_names=("ranks",))
    print(f"torch {torch.__version__}, compiled for an H100 and not run on one")
    for name in options.blocks:
        counts = {x: count_block(name, x, mesh, options.code_directory) for x in options.sides}
        print_counts(name, counts, options.by_kernel)


if __name__ == "__main__":
    main()

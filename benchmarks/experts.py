"""A mixture's whole step beside DDP, FSDP2 and `transformers`' own expert parallelism.

Start it as two ranks: with `torchrun --nproc-per-node 2`, or with `benchmarks/two_hosts`. It
calibrates first. Every side uses fused AdamW, and all take turns.
"""

import argparse
import tempfile
from pathlib import Path

import models
import torch
import torch.distributed as dist
import transformers as hf
from measure import in_turns
from safetensors.torch import save_file
from step import configure, stepper
from transformers.distributed import DistributedConfig

import shardwright as sw
from shardwright_cli.calibrate import measure_cluster

# width, layers, experts, their width, top-k; rows and tokens
CASES = {
    "qwen": ((256, 4, 32, 512, 4), (8, 128)),
    "fine": ((384, 3, 64, 128, 8), (4, 192)),
    "coarse": ((320, 3, 8, 1280, 2), (6, 256)),
    "small": ((256, 4, 8, 128, 2), (8, 128)),
}
PEERS = ("DDP", "FSDP2", "EP+FSDP", "EP+TP")


def mixture(width, layers, experts, inner, top_k):
    torch.manual_seed(0)
    config = hf.Qwen3MoeConfig(
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=width // 8,
        num_experts=experts,
        moe_intermediate_size=inner,
        num_experts_per_tok=top_k,
        vocab_size=2048,
        use_cache=False,
    )
    return hf.Qwen3MoeForCausalLM(config)


def with_transformers(model, batch, folder, splits_batch):
    """It has two layouts: beside FSDP2, or with the whole batch on both ranks."""
    model.config.save_pretrained(folder)
    save_file(model.state_dict(), folder / "model.safetensors")
    beside = {"fsdp_size": 2} if splits_batch else {"tp_size": 2}
    settings = DistributedConfig(ep_size=2, **beside)
    model = type(model).from_pretrained(folder, distributed_config=settings).train()
    own = {key: x.chunk(2)[dist.get_rank()] for key, x in batch.items()}
    return model, own if splits_batch else batch


def time_case(name, labels, rounds, mesh, folder):
    sizes, shape = CASES[name]
    steps, plans = {}, {}
    for label in labels:
        model = mixture(*sizes)
        batch = models.text(*shape)
        if label.startswith("EP"):
            model, batch = with_transformers(model, batch, folder / label / name, "FSDP" in label)
        elif label in PEERS:
            model, batch = configure(label, model, batch, mesh)
        elif label != "one process":
            options = {"mesh": mesh, "roles": {"ranks": label}, "cluster": folder / "cluster.toml"}
            plans[label] = sw.plan_of(sw.parallelize(model, kwargs=batch, **options))
        steps[label] = stepper(model, batch)[0]
    return in_turns(steps, rounds), plans


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--sides", nargs="*", default=["one process", *PEERS, "expert", "auto"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--plans", action="store_true", help="print our plans")
    options = parser.parse_args()
    torch.set_num_threads(1)
    hf.logging.disable_progress_bar()
    mesh = sw.init_mesh()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cluster.toml").write_text(measure_cluster())
        if options.plans and not dist.get_rank():
            print(Path(folder, "cluster.toml").read_text())
        for name in options.cases:
            ms, plans = time_case(name, options.sides, options.rounds, mesh, Path(folder))
            if dist.get_rank():
                continue
            print(f"{name}: " + ", ".join(f"{label} {t:.0f}" for label, t in ms.items()) + " ms")
            for ours, plan in plans.items():
                ratios = (f"{ms[peer] / ms[ours]:.2f}x {peer}" for peer in PEERS if peer in ms)
                print(f"  {ours:8}{', '.join(ratios)}; modelled {plan.step_time * 1e3:.0f} ms")
                print(*[plan] * options.plans, end="\n" * options.plans, flush=True)


if __name__ == "__main__":
    main()

"""The model's step time beside published training runs, read from a JSON file of them.

The file has a list `training_runs`; see `predict` for the fields of each.
"""

import argparse
import json
import statistics
from dataclasses import replace
from pathlib import Path

import models
import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardwright as sw

# These runs did not use cuDNN's attention. Their rate is fitted to the longest of them.
H100 = replace(sw.Cluster.load("h100"), attention_efficiency=0.38)
# Capped at 500 W, with slower memory; its rate is fitted to the 70B run on such GPUs.
CAPPED_H100 = replace(H100, half_flops=560e12, memory_bandwidth=2.0e12)
FITTED = {
    "titan-70b-h100x256-tp8",
    "mpt-70b-h100x64-s2048",
    "mpt-7b-h100x8-s65536",
    "mpt-70b-a100x64-s2048",
}


def can_be_expressed(run):
    if run["dtype"] not in ("bf16", "amp_bf16", "fp16") or run.get("async_tp"):
        return False
    if is_staged(run):
        return True
    return run["fsdp"] and run["activation_checkpointing"] in ("none", "full")


def is_staged(run):
    """These runs used vendors' kernels, and are planned with their microbatches."""
    return "ep" in run


def mixture(sizes):
    given = {
        "hidden_size": sizes["d_model"],
        "num_hidden_layers": sizes["layers"],
        "num_attention_heads": sizes["heads"],
        "num_key_value_heads": sizes["kv_heads"],
        "num_experts_per_tok": sizes["top_k"],
        "moe_intermediate_size": sizes["expert_ffn"],
        "vocab_size": sizes["vocab"],
        "use_cache": False,
    }
    if sizes.get("attention") == "mla":
        config = transformers.DeepseekV3Config(**given, n_routed_experts=sizes["experts"])
    else:
        config = transformers.Qwen3MoeConfig(
            **given, num_experts=sizes["experts"], head_dim=sizes["head_dim"]
        )
    return transformers.AutoModelForCausalLM.from_config(config)


def build(sizes, tokens):
    if sizes.get("experts"):
        return mixture(sizes)
    if sizes["mlp"] == "swiglu":
        return models.llama(
            *(sizes[key] for key in ("d_model", "ffn", "layers", "heads", "kv_heads", "vocab"))
        )
    named = {
        "n_embd": "d_model",
        "n_inner": "ffn",
        "n_layer": "layers",
        "n_head": "heads",
        "vocab_size": "vocab",
    }
    config = transformers.GPT2Config(
        **{ours: sizes[theirs] for ours, theirs in named.items()},
        n_positions=tokens,
        activation_function="gelu",
        use_cache=False,
    )
    return transformers.GPT2LMHeadModel(config).eval()


def predict_staged(run):
    """Cuts and the schedule are the search's. Tensor parallelism splits each expert's width too."""
    rows = run["dp_replicate"] * run["fsdp"]
    experts = min(max(run["ep"] * (run.get("etp") or 1) // run["tp"], 1), rows)
    is_sharded = run["fsdp"] > 1 or run.get("optimizer_sharded")
    axes = {"pipeline": run["pp"], "fsdp" if is_sharded else "data": rows // experts}
    # DeepEP sends a token once to each node, as two axes of experts do.
    nodes = max(experts * run["tp"] // 8, 1) if run["dispatcher"] == "deepep" else 1
    axes |= {
        "expert nodes": nodes,
        "expert": experts // nodes,
        "context": run["cp"],
        "tensor": run["tp"],
    }
    mesh = {role: size for role, size in axes.items() if size > 1}
    with torch.device("meta"):
        model = build(run["model"], run["seq_len"]).bfloat16()
    count = run["global_batch"] // rows // (run["local_batch"] or 1)
    calls = count if run["fsdp"] > 1 and run["pp"] == 1 else 1  # each gathers the weights again
    plan = sw.plan(
        model,
        kwargs=models.text(run["global_batch"] // calls, run["seq_len"], "meta"),
        mesh=mesh,
        roles={axis: axis.split()[0] for axis in mesh},
        cluster=replace(
            sw.Cluster.load("a100-80gb" if "A100" in run["gpu"] else "h100"), memory=1e15
        ),
        recompute="full" if run["activation_checkpointing"] == "full" else "none",
        microbatches=count // calls,
        outputs="loss",
        imbalance=2 if run["routing"] == "dropless" else 1,
    )
    return plan.step_time * calls


def predict(run):
    if is_staged(run):
        return predict_staged(run)
    axes = {
        "data": run["dp_replicate"],
        "fsdp": run["fsdp"],
        "context": run["cp"],
        "tensor": run["tp"],
    }
    mesh = {role: size for role, size in axes.items() if size > 1}
    cluster = (
        sw.Cluster.load("a100-80gb")
        if "A100" in run["gpu"]
        else CAPPED_H100
        if "HBM2e" in run["gpu"]
        else H100
    )
    with torch.device("meta"):
        model = build(run["model"], run["seq_len"])
    plan = sw.plan(
        model,
        kwargs=models.text(run["global_batch"] // run["grad_accum"], run["seq_len"], "meta"),
        mesh=mesh,
        roles={role: role for role in mesh},
        cluster=replace(cluster, memory=1e15),
        recompute=run["activation_checkpointing"],
        mp_policy=MixedPrecisionPolicy(
            torch.bfloat16, torch.float32 if run.get("grad_reduce_dtype") == "fp32" else None
        ),
    )
    return plan.step_time * run["grad_accum"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    runs = [
        run | run["inferred"]
        for run in json.loads(parser.parse_args().file.read_bytes())["training_runs"]
    ]
    errors = []
    for run in filter(can_be_expressed, runs):
        error, fitted = predict(run) / run["step_time_s"] - 1, run["id"] in FITTED
        errors += [abs(error)] * (not fitted)
        note = " (fitted)" * fitted
        print(f"{run['id']:46} {run['step_time_s']:7.2f} s, modelled {error:+6.1%}{note}")
    median, worst = statistics.median(errors), max(errors)
    print(f"On the {len(errors)} not fitted to: median {median:.1%}, worst {worst:.1%}")


if __name__ == "__main__":
    main()

"""A Llama's whole step under `tensor` beside DTensor's tensor parallelism, with fused AdamW.

Run it under `two_hosts`, or `torchrun --nproc-per-node 2`.
"""

import argparse
import tempfile
from pathlib import Path

import models
import torch
from measure import in_turns
from step import configure, stepper

import shardwright as sw
from shardwright_cli.calibrate import measure_cluster

# width, MLP width, layers, heads, KV heads and vocabulary; rows and tokens
CASES = {
    "medium": ((512, 1408, 8, 8, 4, 2048), (8, 128)),
    "wide": ((768, 2048, 3, 12, 4, 8192), (3, 256)),
    "narrow": ((256, 896, 10, 4, 2, 4096), (12, 96)),
}


def run(name, options, mesh, cluster):
    sizes, shape = CASES[name]
    peer, model, batch = models.llama(*sizes), models.llama(*sizes), models.text(*shape)
    given = {"mesh": mesh, "roles": {"ranks": "tensor"}, "cluster": cluster, "outputs": "loss"}
    steps = {
        "DTensor TP": stepper(*configure("DTensor TP", peer, batch, mesh))[0],
        "tensor": stepper(sw.parallelize(model, kwargs=batch, **given), batch)[0],
    }
    theirs, ours = in_turns(steps, options.rounds).values()
    if not mesh.get_local_rank():
        error = sw.plan_of(model).step_time * 1e3 / ours - 1
        print(f"{name}: DTensor TP {theirs:.0f}, tensor {ours:.0f} ms; {theirs / ours:.2f}x")
        print(f"  modelled time {error:+.0%}", *[sw.plan_of(model)] * options.plans, sep="\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--plans", action="store_true", help="print our plans")
    options = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    mesh = sw.init_mesh()
    with tempfile.TemporaryDirectory() as folder:
        (cluster := Path(folder, "cluster.toml")).write_text(measure_cluster())
        for name in options.cases:
            run(name, options, mesh, cluster)


if __name__ == "__main__":
    main()

"""A searched plan around hand-written regions, as rank 0 of 256 under torch's fake process group.

    python examples/regions.py --full

The fake group moves no data, so this shows the plan and that it runs, and proves no numbers.
"""

import argparse
import functools
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.experimental import local_map
from torch.fx.traceback import annotate
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import shardwright as sw

BY_ROWS = (Shard(0), Shard(0), Replicate())
WHOLE = (Replicate(), Replicate(), Replicate())
BY_BATCH_HEADS_TOKENS = (Shard(0), Shard(1), Shard(2))
BY_BATCH = (Shard(0), Replicate(), Replicate())


@local_map(out_placements=(BY_ROWS,), in_placements=(BY_ROWS, None), redistribute_inputs=True)
def shift(weight, amount):
    with annotate({"inside_local_map": 0}):
        return weight + amount


@local_map(out_placements=(WHOLE,), in_placements=(WHOLE, WHOLE), redistribute_inputs=True)
def project(weight, x):
    with annotate({"inside_local_map": 1}):
        return x @ weight.T


@sw.local_map(out_placements=(BY_BATCH_HEADS_TOKENS,), in_placements=(BY_BATCH_HEADS_TOKENS,) * 3)
def attend_to_own_tokens(query, key, value):
    with annotate({"inside_local_map": 2}):
        return F.scaled_dot_product_attention(query, key, value)


def save_attention(ctx, op, *args, **kwargs):
    is_attention = "scaled_dot_product" in str(op)
    return CheckpointPolicy.PREFER_SAVE if is_attention else CheckpointPolicy.PREFER_RECOMPUTE


class Block(nn.Module):
    def __init__(self, width, heads, attend=attend_to_own_tokens):
        super().__init__()
        self.heads, self.attend = heads, attend
        self.wq, self.wk, self.wv, self.wo = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up, self.down = nn.Linear(width, 4 * width, False), nn.Linear(4 * width, width, False)

    def init_weights(self):
        for layer in self.children():
            nn.init.normal_(layer.weight, std=0.02)

    def attention(self, x):
        with annotate({"inside_checkpoint": 0}):
            qkv = project(shift(self.wq.weight, 10), x), self.wk(x), self.wv(x)
            out = self.attend(*(t.unflatten(-1, (self.heads, -1)).transpose(1, 2) for t in qkv))
            return self.wo(out.transpose(1, 2).flatten(-2))

    def forward(self, x):
        with annotate({"outside_checkpoint": 0}):
            policy = functools.partial(create_selective_checkpoint_contexts, save_attention)
            x = x + checkpoint(self.attention, x, use_reentrant=False, context_fn=policy)
            return x + self.down(self.up(x).relu())


def shard(model, shape, mesh, mp_policy=None, verbose=False):
    def input_fn():
        return torch.rand(shape, device=mesh.device_type)

    with sw.AutoParallel(model, input_fn, mesh, mp_policy, cluster="h100") as autop:
        autop.add_parameter_memory_constraint(low=None, high=None)
        autop.add_input_constraints([BY_BATCH])
        autop.add_output_constraints([BY_BATCH])
        sharded = autop.apply_placement(autop.optimize_placement(verbose=verbose))
    return sharded, autop.parallel_gm


def run(options):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=256)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    mesh = init_device_mesh(device, (8, 8, 4), mesh_dim_names=("dp", "tp", "cp"))
    width, heads, tokens = (6144, 48, 256) if options.full else (256, 8, 16)
    with torch.device("meta"):
        model = Block(width, heads)

    sw.plan(nn.Linear(1, 1), torch.ones(1), mesh=1)  # so that torch's lazy imports are not timed
    start = time.perf_counter()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16)
    sharded, graph = shard(model, (64, tokens, width), mesh, policy, verbose=True)
    print(f"Planned in {time.perf_counter() - start:.2f} s")
    print(
        "Tags:", sorted({tag for node in graph.graph.nodes for tag in node.meta.get("custom", ())})
    )

    sharded.to_empty(device=device)
    sharded.init_weights()
    if not options.eager:
        sharded = torch.compile(sharded, backend=sw.autoparallel_backend())
    out = sharded(torch.rand(8, tokens, width, device=device))
    out.backward(torch.randn_like(out))
    print(f"Ran forward and backward; this rank's output is {tuple(out.shape)}")
    dist.destroy_process_group()


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true", help="width 6144, 256 tokens")
    parser.add_argument("--eager", action="store_true", help="skip torch.compile")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    run(parse())

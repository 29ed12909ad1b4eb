"""Tensor-parallel styles on four ranks, each checked against an unsharded twin.

python examples/tensor_parallel_suite.py
"""

import argparse
import copy

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.testing import assert_close

import shardwright as sw


class StockAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 8, add_bias_kv=True)

    def forward(self, query, key, value):
        return self.attention(query, key, value)


def mlp():
    return nn.Sequential(nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 12))


def check(mesh, model, style, shape, inputs=1, recompute=False):
    own_rows = isinstance(style, sw.SequenceParallel)
    twin = copy.deepcopy(model.to(mesh.device_type))
    sharded = model = sw.parallelize_module(model, mesh, style)
    pairs = list(zip(model.parameters(), twin.parameters(), strict=True))
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.25) for m in (model, twin)]
    if recompute:
        model = sw.input_reshard(checkpoint_wrapper(model), mesh, None if own_rows else 0)

    for step in range(2):
        for ours, theirs in pairs:
            assert_close(ours.full_tensor(), theirs)
        torch.manual_seed(100 * step + dist.get_rank() * own_rows)
        x = torch.rand(shape).to(mesh.device_type)
        outputs = [m(*[x] * inputs) for m in (model, twin)]
        assert_close(*outputs)
        for output in outputs:
            (output[0] if isinstance(output, tuple) else output).square().mean().backward()
        for ours, theirs in pairs:
            if own_rows:
                dist.all_reduce(theirs.grad)
            assert_close(ours.grad.full_tensor(), theirs.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return sw.plan_of(sharded)


def run(options):
    mesh = sw.init_mesh(tp=-1)

    def built(make):
        torch.manual_seed(0)
        return make()

    plans = {}
    for style in (sw.PairwiseParallel(), sw.SequenceParallel()):
        for recompute in (False, True):
            name = type(style).__name__ + ", recomputed" * recompute
            plans[name] = check(mesh, built(mlp), style, (8, 10), recompute=recompute)
    fused = built(lambda: sw.TensorParallelMultiheadAttention(16, 8, tp_size=4, add_bias_kv=True))
    for name, module in ("fused attention", fused), ("stock attention", built(StockAttention)):
        plans[name] = check(mesh, module, sw.PairwiseParallel(), (8, 12, 16), inputs=3)
    if dist.get_rank() == 0:
        print("\n".join(f"{name}: equal to its twin" for name in plans))
    return plans


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true", help="the default is already full size")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    sw.launch(run, 4, [parse()])

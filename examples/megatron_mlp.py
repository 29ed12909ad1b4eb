"""An MLP split by columns and then by rows, which costs one all-reduce in forward.

python examples/megatron_mlp.py --world_size 2 --iter_nums 10
"""

import argparse
import copy

import torch
import torch.distributed as dist
from torch import nn

import shardwright as sw


def train(model, optimizer, steps, device):
    generator, losses = torch.Generator().manual_seed(1), []
    for _ in range(steps):
        x = torch.rand(20, 10, generator=generator).to(device)
        loss = (model(x) - x[:, :5]).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def run(options):
    mesh = sw.init_mesh(tp=-1)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 5)).to(mesh.device_type)
    twin = copy.deepcopy(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.25)  # built before sharding
    model = sw.parallelize_module(model, mesh, sw.PairwiseParallel())
    losses = train(model, optimizer, options.iter_nums, mesh.device_type)
    wanted = train(
        twin, torch.optim.SGD(twin.parameters(), lr=0.25), options.iter_nums, mesh.device_type
    )
    if dist.get_rank() == 0:
        print(sw.plan_of(model))
        print(f"loss {losses[0]:.6f} to {losses[-1]:.6f}; on one device {wanted[-1]:.6f}")
    return losses, wanted, sw.plan_of(model)


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--world_size", type=int, default=2)
    parser.add_argument("--iter_nums", type=int, default=10)
    parser.add_argument("--full", action="store_true", help="the default is already full size")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    options = parse()
    sw.launch(run, options.world_size, [options])

"""Writes what users store, with the installed release: `python write.py FOLDER`."""

import sys
from pathlib import Path

import torch
from torch import nn

import shardwright as sw

MESH, ROLES = {"dp": 2, "tp": 2}, {"dp": "fsdp", "tp": "tensor"}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.out = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x):
        q, k = (layer(x).unflatten(2, (2, 4)).transpose(1, 2) for layer in (self.q, self.k))
        attended = nn.functional.scaled_dot_product_attention(q, k, k, is_causal=True)
        return x + self.out(attended.transpose(1, 2).flatten(2))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.calls = nn.Linear(8, 8), nn.Buffer(torch.zeros(()))
        self.blocks = nn.Sequential(Block(), Block())
        for number, parameter in enumerate(self.parameters()):  # the same on any torch
            parameter.data = (
                torch.arange(parameter.numel()).add(number).sin().view_as(parameter) / 3
            )

    def forward(self, x):
        self.calls += 1
        return self.blocks(self.first(x)).square().mean()


def batch():
    return torch.arange(4 * 6 * 8).cos().view(4, 6, 8)


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def step(model, optimizer):
    model(batch()).backward()
    optimizer.step()
    optimizer.zero_grad()


def train_and_save(folder):
    model = sw.parallelize(Model(), batch(), plan=folder / "plan.json")
    step(model, optimizer := optimizer_of(model))
    extra = {"step": 1, "average": model.blocks[0].q.weight.detach() * 2}
    sw.save_checkpoint(folder / "checkpoint", model, optimizer, extra)


if __name__ == "__main__":
    from shardwright_cli import main

    folder = Path(sys.argv[1])
    options = {"mesh": MESH, "roles": ROLES, "recompute": "full", "cluster": "cpu"}
    sw.plan(Model(), batch(), **options).save(folder / "plan.json")
    sw.launch(train_and_save, 4, [folder])
    main(["calibrate", "--out", str(folder / "cluster.toml")])

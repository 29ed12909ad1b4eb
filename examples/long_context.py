"""One attention layer on a long sequence, with its tokens split over ranks by hand.

python examples/long_context.py --ranks 2 --plot losses.png
torchrun --nproc-per-node 4 examples/long_context.py --full
"""

import argparse
import csv
from contextlib import nullcontext

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from tqdm import trange

import shardwright as sw

WIDTH = 64


class AttentionLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        for parameter in self.parameters():
            nn.init.uniform_(parameter)

    def forward(self, x):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return self.out(F.scaled_dot_product_attention(self.q(x), self.k(x), self.v(x)))


def train(options, device, mesh=None):
    """The loss at each step; on one device if there is no mesh."""
    torch.manual_seed(0)
    shape = (2, 12, 100_000, WIDTH) if options.full else (2, 4, 250, WIDTH)
    dtype = getattr(torch, options.dtype or ("bfloat16" if options.full else "float64"))
    layer = AttentionLayer().to(device, dtype)
    x, target = (torch.rand(shape).to(device, dtype) for _ in range(2))
    if mesh:
        x = sw.collectives.split(x, 2, mesh)
    if options.optimizer == "adam":
        optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)
    else:
        optimizer = torch.optim.SGD(layer.parameters(), lr=1e-5)

    losses = []
    label = "split" if mesh else "one device"
    for _ in trange(
        options.steps or (100 if options.full else 20), desc=label, disable=dist.get_rank() > 0
    ):
        with sw.context_parallel(mesh) if mesh else nullcontext():
            out = layer(x)
        loss = F.mse_loss(sw.collectives.gather(out, 2, mesh) if mesh else out, target)
        optimizer.zero_grad()
        loss.backward()
        for parameter in layer.parameters() if mesh else ():
            parameter.grad = sw.collectives.reduce(parameter.grad, mesh)
        optimizer.step()
        losses.append(loss.item())
    return losses


def plot(curves, path):
    from matplotlib.figure import Figure

    axes = Figure().subplots()
    for (label, losses), style in zip(curves.items(), ("-", "--"), strict=True):
        axes.semilogy(losses, style, label=label)
    axes.set(xlabel="step", ylabel="loss")
    axes.legend()
    axes.figure.savefig(path)


def run(options):
    mesh = sw.init_mesh(cp=-1)
    curves = {"split": train(options, mesh.device_type, mesh)}
    if dist.get_rank() > 0:
        return
    if options.compare or options.plot:
        curves["one device"] = train(options, mesh.device_type)
    with open(options.csv, "w", newline="") as file:
        csv.writer(file).writerows([list(curves), *zip(*curves.values(), strict=True)])
    if options.plot:
        plot(curves, options.plot)
    for label, losses in curves.items():
        print(f"{label}: loss {losses[0]:.6g} to {losses[-1]:.6g}")


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true", help="100,000 tokens in bfloat16")
    parser.add_argument("--ranks", type=int, default=2, help="to start, unless under torchrun")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--dtype", choices=["bfloat16", "float32", "float64"])
    parser.add_argument("--optimizer", choices=["adam", "sgd"], default="adam")
    parser.add_argument("--csv", default="losses.csv")
    parser.add_argument("--compare", action="store_true", help="also train on one device")
    parser.add_argument("--plot", metavar="FILE", help="compare, and draw both curves")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    options = parse()
    run(options) if sw.is_launched() else sw.launch(run, options.ranks, [options])

"""A video transformer block on a data x context mesh, split by hand and checked against one device.

Each frame's patches are split over the context axis. Attention within a frame needs whole frames
and attention over time whole timelines, so the block moves the split between the two.

    python examples/video.py --ranks 4 --cp 2
"""

import argparse
import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import shardwright as sw
from shardwright.collectives import all_to_all, broadcast_object, gather, reduce, replicate, split

FRAMES, PATCHES = 1, 2  # dims of (batch, frames, patches, channels)
GROUPS = 4


class Attention(nn.Module):
    """Over the last dim but one."""

    def __init__(self, channels, heads):
        super().__init__()
        self.qkv, self.out, self.heads = (
            nn.Linear(channels, 3 * channels),
            nn.Linear(channels, channels),
            heads,
        )

    def forward(self, x):
        q, k, v = (
            self.qkv(x).flatten(0, 1).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        )
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(x.shape))


class Block(nn.Module):
    def __init__(self, channels, heads, frames):
        super().__init__()
        self.embed, self.head = nn.Linear(channels, channels), nn.Linear(channels, channels)
        self.space, self.time = Attention(channels, heads), Attention(channels, heads)
        self.norm = nn.GroupNorm(GROUPS, channels)
        self.frames = frames

    def forward(self, x, cp=None):
        """`x` is (batch, frames * patches, channels). Without `cp` this is the one-device model."""
        x = self.embed(x).unflatten(1, (self.frames, -1))
        count = x[0].numel() // GROUPS
        if cp:
            x = split(x, PATCHES, cp, average=True)
            x = self.normalise(x, count, cp)
            x = all_to_all(x, FRAMES, PATCHES, cp)
        else:
            x = self.norm(x.movedim(-1, 1)).movedim(1, -1)
        x = x + self.space(x)
        if cp:
            x = all_to_all(x, PATCHES, FRAMES, cp)
        x = x + self.time(x.transpose(FRAMES, PATCHES)).transpose(FRAMES, PATCHES)
        x = x.flatten(1, 2)
        return self.head(gather(x, 1, cp, frames=self.frames, average=True) if cp else x)

    def normalise(self, x, count, cp):
        def mean(values):
            return replicate(reduce(values.sum((1, 2, 4), keepdim=True), cp), cp) / count

        centred = x.unflatten(-1, (GROUPS, -1))
        centred = centred - mean(centred)
        normal = centred * (mean(centred.square()) + self.norm.eps).rsqrt()
        return normal.flatten(-2) * self.norm.weight + self.norm.bias


def run(options):
    """The largest relative difference of any gradient from one device's."""
    mesh = sw.init_mesh(dp=-1, cp=options.cp)
    frames, patches, channels, heads = (16, 1024, 1152, 16) if options.full else (5, 7, 16, 2)
    torch.manual_seed(broadcast_object(options.seed, dist.group.WORLD))
    alone = Block(channels, heads, frames).to(mesh.device_type)
    videos = torch.randn(mesh["dp"].size(), frames * patches, channels).to(mesh.device_type)

    model = DistributedDataParallel(copy.deepcopy(alone))
    model(split(videos, 0, mesh["dp"]), mesh["cp"]).square().mean().backward()
    alone(videos).square().mean().backward()
    pairs = zip(model.parameters(), alone.parameters(), strict=True)
    difference = max(((a.grad - b.grad).norm() / b.grad.norm()).item() for a, b in pairs)
    if dist.get_rank() == 0:
        print(f"Gradients differ from one device's by at most {difference:.1e}.")
    return difference


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--full", action="store_true", help="16 frames of 1,024 patches")
    parser.add_argument("--ranks", type=int, default=4, help="to start, unless under torchrun")
    parser.add_argument("--cp", type=int, default=2, help="ranks that share a video")
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    options = parse()
    run(options) if sw.is_launched() else sw.launch(run, options.ranks, [options])

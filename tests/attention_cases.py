"""Attention problems for the CPU's tests and the GPU's."""

import random
from functools import partial

import torch
import torch.distributed as dist
from parity import assert_same
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.functional import scaled_dot_product_attention as sdpa

import shardwright as sw

MASKS = ["none", "causal", "window", "padding", "padded causal", "documents", "heads", "bias"]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(16, 64), nn.Linear(32, 16)

    def forward(self, x, mask):
        q, k, v = self.qkv(x).unflatten(2, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        mask = mask() if callable(mask) else mask
        return self.out(sdpa(q, k, v, mask, scale=0.7, enable_gqa=True).transpose(1, 2).flatten(2))


class Masked(nn.Module):
    """Two layers of attention, each under `make(self, x, given)`."""

    def __init__(self, make=None):
        super().__init__()
        self.layers, self.make = nn.ModuleList([Layer(), Layer()]), make

    def forward(self, x, given):
        for layer in self.layers:
            x = x + layer(x, partial(self.make, self, x, given) if self.make else given)
        return x


def make_mask(kind, batch, heads, queries, keys):
    rows, columns = torch.arange(queries)[:, None], torch.arange(keys)
    ends = torch.randint(0, keys + 1, (2, batch, 1, 1, 1))
    kept = (columns >= ends.amin(0)) & (columns <= ends.amax(0))
    owner = (torch.rand(max(queries, keys)) < 0.3).cumsum(0)
    return {
        "window": (rows - columns).abs() < 3,
        "padding": kept,
        "padded causal": kept & (rows >= columns),
        "documents": (owner[rows] == owner[columns]) & (rows >= columns),
        "heads": torch.rand(heads, queries, keys) < 0.6,
        "bias": torch.randn(heads, queries, keys),
    }.get(kind)


def draw_case(seed):
    draw = random.Random(seed)
    kv_heads, queries = draw.randint(1, 4), draw.choice([2, 3, 5, 8, 13, 24])
    return {
        "method": draw.choice(["ring", "ulysses", "ulysses", "gather", "auto"]),
        "batch": draw.randint(1, 2),
        "heads": kv_heads * draw.randint(1, 3),
        "kv_heads": kv_heads,
        "queries": queries,
        "keys": draw.choice([queries, queries, draw.randint(2, 17)]),
        "masking": draw.choice(MASKS),
    }


def check_case(mesh, method, batch, heads, kv_heads, queries, keys, masking):
    device, rank = mesh.device_type, dist.get_rank()

    def own(x):
        return x[:, :, -(-x.shape[2] // mesh.size()) * rank :][
            :, :, : -(-x.shape[2] // mesh.size())
        ]

    shapes = (heads, queries), (kv_heads, keys), (kv_heads, keys), (heads, queries)
    *qkv, grad = (torch.randn(batch, *shape, 8) for shape in shapes)
    mask = make_mask(masking, batch, heads, queries, keys)
    options = {"is_causal": masking == "causal", "enable_gqa": True}
    wholes = [x.clone().requires_grad_() for x in qkv]
    parts = [own(x).to(device, copy=True).requires_grad_() for x in qkv]
    given = None if mask is None else mask.to(device, copy=True)
    if masking == "bias":
        wholes.append(mask.requires_grad_())
        parts.append(given.requires_grad_())
    want = sdpa(*wholes[:3], mask, **options)
    with sw.context_parallel(mesh, method=method):
        got = sdpa(*parts[:3], given, **options)
    wanted = torch.autograd.grad(want, wholes, grad)
    found = torch.autograd.grad(got, parts, own(grad).to(device))
    if masking == "bias":
        dist.all_reduce(total := found[3].contiguous())
        assert_same(total, wanted[3], "grad of the bias", floor=2e-5)
    assert_same(got, own(want), "output")
    for name, one, other in zip("qkv", found, wanted, strict=False):
        assert_same(one, own(other), f"grad of {name}", floor=2e-5)


def check_drawn_cases(device, shape, count):
    mesh = init_device_mesh(device, shape, mesh_dim_names=("outer", "inner")[-len(shape) :])
    without_a_head = {"method": "ulysses", "heads": 4, "kv_heads": 2}
    cases = [draw_case(f"{shape} {seed}") for seed in range(count)]
    for case in (cases[0] | without_a_head, *cases):
        try:
            check_case(mesh, **case)
        except Exception as error:
            raise AssertionError(case) from error

"""Fused ops must mean what the ops that they replace mean, and near misses must stay apart."""

import pytest
import torch
from parity import Around, assert_same_state, small_batch, split_as, step_both, twins
from pool import on_ranks
from torch import nn
from torch.distributed.tensor import Replicate
from torch.profiler import profile


def norm(h, power=2, dim=-1, eps=1e-6, of=None):
    return (h if of is None else of) * torch.rsqrt(h.pow(power).mean(dim, keepdim=True) + eps)


def reusing_the_variance(h):
    variance = h.pow(2).mean(-1, keepdim=True)
    return h * torch.rsqrt(variance + 1e-6) + variance


STEPS = {
    "norm": (norm, "rms_norm"),
    "norm in half precision": (lambda h: norm(h.half().float()).half().float(), "rms_norm"),
    "halves": (lambda h: torch.cat([-h[..., 4:], h[..., :4]], -1) + h, "split_with_sizes"),
    "unequal parts": (lambda h: torch.cat([h[..., -3:], h[..., :-3]], -1), "split_with_sizes"),
    "another power": (lambda h: norm(h, power=4), None),
    "another dim": (lambda h: norm(h, dim=1), None),
    "another tensor": (lambda h: norm(h, of=h.cos()), None),
    "a learned eps": (lambda h: norm(h, eps=h.exp().mean()), None),
    "a variance used twice": (reusing_the_variance, None),
    "overlapping slices": (lambda h: torch.cat([h[..., 3:7], h[..., :4]], -1), None),
    "strided slices": (lambda h: torch.cat([h[..., 1::2], h[..., ::2]], -1), None),
}


def fused_ops(name, role):
    def make_model():
        return Around(lambda _, h: STEPS[name][0](h.tanh()))

    model, twin = twins(make_model, small_batch(), **split_as(a=(3, role)))
    tolerance = 2e-3 if "half precision" in name else 2e-5
    for shape in (5, 7, 6), (2, 4, 6), (3, 9, 6):  # the second leaves a rank without rows
        step_both(model, twin, {"x": torch.randn(shape)}, tolerance)
    with profile() as profiler:
        model(**small_batch())
    called = {
        event.name.removeprefix("aten::") for event in profiler.events() if not event.cpu_parent
    }
    return called & {"rms_norm", "split_with_sizes"}


@pytest.mark.parametrize("name", STEPS)
def test_only_exact_matches_are_fused(name):
    assert on_ranks(3, fused_ops, name, "data")[0] == {STEPS[name][1]} - {None}


@pytest.mark.parametrize("name", ["norm", "halves"])
@pytest.mark.parametrize("role", ["tensor", "context"])
def test_fusions_under_other_roles(name, role):
    assert on_ranks(3, fused_ops, name, role)[0] <= {STEPS[name][1]}


class Halves(nn.Linear):
    def forward(self, x):
        h = super().forward(x) + 1
        return h[..., :4], h[..., 4:]


def write_to_returned_halves():
    batch = small_batch()
    options = {"mesh": {"a": 2}, "pin": {"*": [Replicate()]}}
    model, twin = twins(lambda: Halves(6, 8), batch, **options)
    for one in model, twin:
        first, second = one(**batch)
        (first.mul_(3) + second).sum().backward()
    assert_same_state(model, twin)


def test_returned_slices_may_be_written_to():
    on_ranks(2, write_to_returned_halves)

"""Compares a sharded model with its twin in one process."""

import copy
import math
from collections.abc import Mapping

import torch
from pool import on_ranks
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

import shardwright as sw
from shardwright.capture import Tracer
from shardwright.capture.arguments import Arguments
from shardwright.capture.assumptions import Assumptions
from shardwright.rules import has_rule

TOLERANCE = 2e-5  # float32, relative to the norm of the right value


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same(got, want, what="", tolerance=TOLERANCE, floor=1e-6):
    assert (got is None) == (want is None), f"{what}: only one side has it"
    if want is None:
        return
    got, want = whole(got).detach().cpu(), want.detach().cpu()
    assert (got.shape, got.dtype) == (want.shape, want.dtype), f"{what}: {got.shape} {got.dtype}"
    got, want = (torch.view_as_real(x) if x.is_complex() else x.double() for x in (got, want))
    finite = want.isfinite()
    torch.testing.assert_close(got[~finite], want[~finite], equal_nan=True)
    error, size = (got - want)[finite].norm(), want[finite].norm()
    assert error <= tolerance * size + floor, f"{what}: off by {error:.3g} of {size:.3g}"


def tensors_in(out):
    if isinstance(out, torch.Tensor):
        return [out]
    items = (
        out.values() if isinstance(out, Mapping) else out if isinstance(out, tuple | list) else ()
    )
    return [tensor for item in items for tensor in tensors_in(item)]


def loss_of(out):
    """The model's own loss, or else a weighting of all its outputs that sees their order."""
    outputs = [x for x in tensors_in(out) if x.requires_grad]
    if outputs[0].ndim == 0:
        return outputs[0]
    generator = torch.Generator().manual_seed(7)
    weights = [torch.randn(x.shape, generator=generator).to(x.device) for x in outputs]
    return sum(
        (whole(x) * w).sum() / math.sqrt(x.numel()) for x, w in zip(outputs, weights, strict=True)
    )


def assert_same_state(model, twin, tolerance=TOLERANCE):
    got, want = dict(model.named_parameters()), dict(twin.named_parameters())
    assert list(got) == list(want)
    largest = max((p.grad.norm().item() for p in want.values() if p.grad is not None), default=0)
    for name, parameter in want.items():
        assert_same(got[name], parameter, name, tolerance)
        assert_same(got[name].grad, parameter.grad, f"grad of {name}", tolerance, 1e-6 * largest)
    for name, buffer in twin.named_buffers():
        assert_same(model.get_buffer(name), buffer, name, tolerance)


def step_both(model, twin, batch, tolerance=TOLERANCE):
    """One SGD step on each. Adam and clipping would hide a gradient that is off by a factor."""
    outs = [m(**copy.deepcopy(batch)) for m in (model, twin)]
    assert type(outs[0]) is type(outs[1])
    for got, want in zip(*map(tensors_in, outs), strict=True):
        assert_same(got, want, "an output", tolerance)
    for out in outs:
        loss_of(out).backward()
    assert_same_state(model, twin, tolerance)
    for m in (model, twin):
        torch.optim.SGD(m.parameters(), lr=0.02).step()
        m.zero_grad()


def split_as(**axes):
    """Options from `dp=(2, "fsdp"), tp=(2, "tensor")`."""
    return {
        "mesh": {name: size for name, (size, _) in axes.items()},
        "roles": {name: role for name, (_, role) in axes.items()},
    }


def world_of(options):
    return math.prod(options["mesh"].values())


def twins(make_model, batch, **options):
    torch.manual_seed(0)
    twin = make_model()
    return sw.parallelize(copy.deepcopy(twin), kwargs=batch, **options), twin


def train_both(make_model, make_batch, options, tolerance=TOLERANCE):
    model, twin = twins(make_model, make_batch(), **options)
    for _ in range(2):
        step_both(model, twin, make_batch(), tolerance)
    return sw.plan_of(model)


def check_parity(make_model, make_batch, options, **more):
    return on_ranks(world_of(options), train_both, make_model, make_batch, options, **more)[0]


class Around(nn.Module):
    """Two linear layers with `step(self, hidden, **inputs)` between them."""

    def __init__(self, step, **parts):
        super().__init__()
        self.first, self.last, self.step = nn.Linear(6, 8), nn.Linear(8, 4), step
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x, **inputs):
        return self.last(self.step(self, self.first(x), **inputs))


def small_batch():
    return {"x": torch.randn(5, 7, 6)}


def capture(model, forward, args=(), kwargs=None, **more):
    settings = {"device": torch.device("cpu"), "precision": MixedPrecisionPolicy(), **more}
    tracer = Tracer(model=model, forward=forward, has_rule=has_rule, **settings)
    return tracer.capture(Arguments(tuple(args), kwargs or {}), Assumptions())


def programs_of(module):
    return module.forward.programs.compiled

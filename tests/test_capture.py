"""Whatever forward does is kept, or refused with its cause."""

import copy
import dataclasses
import functools
import itertools
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from parity import (
    Around,
    assert_same,
    check_parity,
    programs_of,
    small_batch,
    split_as,
    step_both,
    twins,
)
from pool import on_ranks
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import shardwright as sw

SPLIT = split_as(dp=(2, "fsdp"), tp=(2, "tensor"))


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale):
        ctx.scale = scale
        return x.view_as(x), "ignored"

    @staticmethod
    def backward(ctx, grad, _):
        return -ctx.scale * grad.roll(1, 0), None


class InNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(np.sin(x.detach().numpy()))

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, grad):
        return 5 * grad


reverse = Reverse.apply


def dirtied(m, h):
    return DoubleInPlace.apply(h) + h


def hooked_late(m, h):
    early, scale = h.sin(), h.new_full(h.shape, 3.0)
    h.register_hook(lambda grad: grad.clamp(-0.01, 0.01) * scale)
    h.register_hook(lambda grad: grad + grad.mean())
    return early + h


def writes_through_views(m, h):
    h = h * 1
    row, flat = h[1], h.view(35, 8)
    h[:, ::2, 1:3] *= 2
    h.transpose(0, 1)[2].add_(1)
    h.diagonal(dim1=1, dim2=2).mul_(3)
    h[h > 1.5] = 0
    flat.relu_()
    return h + row


def fills_a_blank(m, h):
    out = torch.empty_like(h)
    for i in range(len(h)):
        out[i] = h[i] * i
    return out.unsqueeze_(0)[0]


def straight_through(m, h):
    with torch.no_grad():
        scale = m.first(h[..., :6]).abs()
    h = h + 0
    h.data.round_()
    return h * scale


def running_average(m, h):
    m.count += 1
    m.average.mul_(0.9).add_(h.detach().mean((0, 1)), alpha=0.1)
    m.latest = h.detach().amax()
    return h - m.average / m.count


def clips_its_weight(m, h):
    with torch.no_grad():
        m.last.weight.clamp_(-0.2, 0.2)
    return h


def picks_by_value(m, h):
    picked = h[h[..., 0] > 0]
    return h * picked.mean(0) / picked.shape[0] + h.detach().amax().item()


def saves_matmuls(ctx, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if "mm" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE


def recomputes(m, h):
    policy = functools.partial(create_selective_checkpoint_contexts, saves_matmuls)

    def inner(x):
        return checkpoint(lambda y: m.middle(y).tanh(), x.sin(), use_reentrant=False)

    return checkpoint(
        m.middle, checkpoint(inner, h, use_reentrant=False), use_reentrant=False, context_fn=policy
    )


def middle():
    return {"middle": nn.Linear(8, 8)}


def buffers():
    shapes = {"count": (), "average": (8,), "latest": ()}
    return {name: nn.Buffer(torch.zeros(shape)) for name, shape in shapes.items()}


KEPT = {
    "custom backward": (lambda m, h: reverse(h, 3)[0], dict),
    "custom forward in numpy": (lambda m, h: InNumpy.apply(h), dict),
    "custom forward in place": (dirtied, dict),
    "hooks": (hooked_late, dict),
    "writes through views": (writes_through_views, dict),
    "fills a blank": (fills_a_blank, dict),
    "no_grad": (straight_through, dict),
    "buffers": (running_average, buffers),
    "writes to a weight": (clips_its_weight, dict),
    "sizes from data": (picks_by_value, dict),
    "numbers from literals": (lambda m, h: h * (2 if torch.tensor(9.0).sqrt() > 2 else 1), dict),
    "checkpoints": (recomputes, middle),
    "tied": (lambda m, h: h + F.linear(h[..., :4], m.last.weight.T), dict),
    "unused and frozen": (
        lambda m, h: m.frozen(h),
        lambda: middle() | {"frozen": nn.Linear(8, 8).requires_grad_(False)},
    ),
    "weights that get one gradient": (
        lambda m, h: h * (m.a + m.b),
        lambda: {name: nn.Parameter(torch.randn(8)) for name in "ab"},
    ),
    "no rule": (lambda m, h: torch.fft.fft(h, dim=1).real, dict),
    "recurrent": (lambda m, h: m.gru(h)[0], lambda: {"gru": nn.GRU(8, 8, batch_first=True)}),
    "spectral norm": (
        lambda m, h: m.middle(h),
        lambda: {"middle": nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8))},
    ),
    "batch norm": (lambda m, h: m.norm(h), lambda: {"norm": nn.BatchNorm1d(7)}),
}


@pytest.mark.parametrize("name", KEPT)
def test_kept(name):
    step, parts = KEPT[name]
    check_parity(lambda: Around(step, **parts()), small_batch, SPLIT)


def test_autocast_inside_and_outside():
    def inside(m, h):
        with torch.autocast("cpu", torch.bfloat16):
            h = torch.einsum("bti,oi->bto", m.middle(h), m.middle.weight)
            assert h.dtype == torch.bfloat16
        return h.float()

    def run():
        batch = small_batch()
        model, twin = twins(lambda: Around(inside, **middle()), batch, **split_as(dp=(2, "data")))
        assert_same(model(**batch), twin(**batch))  # rows are independent, so rounding is alike
        with torch.autocast("cpu", torch.bfloat16):
            assert_same(model(**batch), twin(**batch))

    on_ranks(2, run)


def test_hooks_on_modules_and_parameters():
    def make():
        model = Around(lambda m, h: h.tanh())
        model.last.register_full_backward_hook(lambda m, inputs, outputs: (inputs[0].flip(0),))
        model.first.register_full_backward_pre_hook(lambda m, outputs: (outputs[0] * 2,))
        model.first.weight.register_hook(lambda grad: grad * torch.arange(6))
        return model

    def run():
        twin = make()
        torch.manual_seed(0)
        model = sw.parallelize(make(), kwargs=small_batch(), **SPLIT)
        step_both(model, twin, small_batch())
        for m in (model, twin):
            m.first.register_forward_hook(lambda module, args, out: out + 1)
        step_both(model, twin, small_batch())

    on_ranks(4, run)


def test_python_state_is_kept():
    def step(m, h):
        m.calls += 1
        m.settings.scale *= 2
        m.history.append(h.detach().mean())
        m.penalty = h.square().mean()
        return h * m.calls * m.settings.scale

    def make():
        return Around(step, calls=0, history=[], settings=types.SimpleNamespace(scale=1.0))

    def run():
        model, twin = twins(make, small_batch(), **SPLIT)
        assert (model.calls, model.history, model.settings.scale) == (0, [], 1.0)
        assert not hasattr(model, "penalty")
        for _ in range(3):
            step_both(model, twin, small_batch())
        assert (model.calls, model.settings.scale) == (3, 8.0)
        assert_same(torch.stack(model.history), torch.stack(twin.history))
        batch = small_batch()
        for m in (model, twin):
            m(**batch)
            m.penalty.backward()
        assert_same(model.first.weight.grad, twin.first.weight.grad)

    on_ranks(4, run)


GLOBAL_SCALE = 1.0


def scaled_by_everything(m, h, power=1):
    return h**power * m.scale * GLOBAL_SCALE * m.table["scale"]


def change_what_forward_reads():
    global GLOBAL_SCALE

    def make():
        return Around(scaled_by_everything, scale=1.0, table={"scale": 1.0})

    model, twin = twins(make, small_batch(), **SPLIT)
    for change in (lambda m: setattr(m, "scale", 2.0), lambda m: m.table.update(scale=3.0)):
        for m in (model, twin):
            change(m)
        step_both(model, twin, small_batch())
    GLOBAL_SCALE += 1
    step_both(model, twin, small_batch())
    step_both(model, twin, small_batch() | {"power": 2})
    captures = len(programs_of(model))
    model.never_read = 5
    step_both(model, twin, small_batch() | {"power": 2})
    assert len(programs_of(model)) == captures


class Global(nn.Linear):
    def forward(self, x):
        return super().forward(x) * GLOBAL_SCALE


def change_a_global_of_the_outermost_forward():
    global GLOBAL_SCALE
    model, twin = twins(lambda: Global(6, 2), small_batch(), **SPLIT)
    step_both(model, twin, small_batch())
    assert len(programs_of(model)) == 1  # the example's program served
    GLOBAL_SCALE += 1
    step_both(model, twin, small_batch())


def test_changes_from_outside_are_seen():
    on_ranks(4, change_a_global_of_the_outermost_forward)
    on_ranks(4, change_what_forward_reads)


@dataclasses.dataclass
class Result:
    distribution: torch.distributions.Normal
    rows: int


class OwnTypes(nn.Linear):
    def forward(self, batch):
        x = batch.pop("x").mul_(2)
        return Result(torch.distributions.Normal(super().forward(x), 1.0, False), len(x))


def test_own_types_and_changed_arguments():
    def run():
        twin, x = OwnTypes(6, 4), torch.randn(5, 6)
        model = sw.parallelize(copy.deepcopy(twin), ({"x": x},), **split_as(dp=(2, "data")))
        batch = {"x": (given := x.clone())}
        got, want = model(batch), twin({"x": x})
        assert batch == {} and torch.equal(given, x) and got.rows == 5
        assert_same(got.distribution.loc, want.distribution.loc)

    on_ranks(2, run)


@functools.cache
def cached_steps(length):
    return torch.arange(length)


REFUSED = {
    "iterator": (lambda m, h: h * next(m.counter), "changes counter"),
    "cache": (
        lambda m, h: h + cached_steps(8),
        r"test_capture.py:\d+\n +return torch.arange\(length\)\nThis tensor is kept outside",
    ),
    "own error": (lambda m, h: h.view(11), r"h.view\(11\)"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused(name):
    step, message = REFUSED[name]
    model = Around(step, counter=itertools.count())
    with pytest.raises(sw.ShardingError, match=message):
        sw.plan(model, kwargs=small_batch(), mesh=2)
    assert type(model.first(torch.ones(6))) is torch.Tensor  # nothing of the capture is left


@torch.library.custom_op("test::scaled_rows", mutates_args=())
def scaled_rows(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return x * scale / x.norm(dim=-1, keepdim=True)


scaled_rows.register_fake(lambda x, scale: torch.empty_like(x))


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return 2 * grad @ weight, grad.flatten(0, -2).T @ x.flatten(0, -2)


def with_own_ops():
    def step(m, h):
        return Product.apply(h, m.middle.weight) + scaled_rows(h.detach(), torch.arange(8.0))

    def run():
        model, twin = twins(lambda: Around(step, **middle()), small_batch(), **SPLIT)
        step_both(model, twin, small_batch())
        return sw.plan_of(model)

    before = run()
    sw.register_rule(scaled_rows, "... d, d -> ... d", whole="d")
    sw.register_rule(Product, "... i, o i -> ... o")
    return before, run()


def test_an_op_runs_whole_until_it_is_given_a_rule():
    before, after = on_ranks(4, with_own_ops)[0]
    assert {one.op for one in before.whole_ops} == {"Product", "scaled_rows"}
    assert "Replicated (no rule)" in str(before)
    assert not after.whole_ops

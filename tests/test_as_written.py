"""Branches on values, code that cannot be captured, and calls of submodules."""

import copy
import functools
import logging
import random
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import zoo
from parity import (
    Around,
    assert_same,
    assert_same_state,
    programs_of,
    small_batch,
    split_as,
    step_both,
    twins,
)
from pool import on_ranks
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import shardwright as sw

FSDP = split_as(dp=(2, "fsdp"))
each_split = pytest.mark.parametrize(
    ("world", "options"),
    [(3, split_as(dp=(3, "fsdp"))), (4, split_as(dp=(2, "fsdp"), tp=(2, "tensor")))],
    ids=["fsdp3", "fsdp2-tensor2"],
)


def as_written(model):
    return [one.module for one in sw.plan_of(model).whole_ops if one.op.startswith("as written")]


def on_an_input(m, h, mask):
    return h if mask.all() else h * mask[..., None]


def on_a_buffer(m, h, mask):
    m.steps += 1
    return h.tanh() if m.steps > 2 else h


def on_an_activation(m, h, mask):
    assert h.isfinite().all()
    if (h * mask[..., None]).abs().amin() > 0:
        m.steps += 1
        return h.sin()
    return h


@pytest.mark.parametrize("step", [on_an_input, on_a_buffer, on_an_activation])
def test_a_branch_on_values_has_a_program_for_each_side(step):
    def run():
        batches = [small_batch() | {"mask": torch.rand(5, 7) > p} for p in (-1, 0.5) * 3]
        model, twin = twins(
            lambda: Around(step, steps=nn.Buffer(torch.zeros(()))), batches[0], **FSDP
        )
        for batch in batches:
            step_both(model, twin, batch)
        assert len(programs_of(model)) == 2 and not as_written(model)
        index, count = sw.data_shard(model)
        for batch in batches[:2]:
            part = {key: x.chunk(count)[index] for key, x in batch.items()}
            assert_same(model(**sw.join_batch(model, part)), twin(**batch))

    on_ranks(2, run)


def test_numbers_from_an_input_are_guards_until_they_change():
    def step(m, h, lengths):
        return torch.cat(
            [
                part - part.mean(1, keepdim=True)
                for part in h.split(lengths.tolist(), 1)
                if part.shape[1] > 1
            ],
            1,
        )

    def run():
        batches = [small_batch() | {"lengths": torch.tensor([n, 7 - n])} for n in (2, 2, 1, 4, 5)]
        model, twin = twins(lambda: Around(step), batches[0], **FSDP)
        for batch in batches:
            step_both(model, twin, batch)
        assert len(programs_of(model)) == len(programs_of(model.first)) == 1

    on_ranks(2, run)


def test_a_size_that_depends_on_data_is_priced_from_the_example():
    def seconds(share):
        model = Around(lambda m, h, keep: m.wide(h[keep])[:, :8], wide=nn.Linear(8, 4096))
        batch = {"x": torch.ones(64, 64, 6), "keep": torch.rand(64, 64) < share}
        return sw.plan(model, kwargs=batch, mesh=2).step_time

    assert seconds(0.9) > 3 * seconds(0.1)


@pytest.mark.parametrize("role", ["fsdp", "tensor", "context"])
def test_a_product_whose_rows_depend_on_data_is_split(role):
    def step(m, h, keep):
        return h + m.wide(h[keep]).view(-1, 32, 8).sum((0, 1))

    def run():
        batches = [small_batch() | {"keep": torch.arange(35).view(5, 7) < n} for n in (30, 0, 1, 4)]
        make = lambda: Around(step, wide=nn.Linear(8, 256))  # noqa: E731
        model, twin = twins(make, batches[0], **split_as(axis=(3, role)))
        for batch in batches:
            step_both(model, twin, batch)
        return {one.name: one.by_axis[0] for one in sw.plan_of(model).modules}

    assert "replicated" not in on_ranks(3, run)[0]["wide"]


class Odd(nn.Linear):
    def __init__(self, body):
        super().__init__(8, 8)
        self.body, self.hooks = body, []

    def forward(self, h):
        return self.body(self, F.linear(h, self.weight, self.bias))


def seeds(m, h):
    with torch.random.fork_rng():
        torch.manual_seed(3)
        return h + torch.randn_like(h)


def falls_back(m, h):
    try:
        return h * float(h.detach().numpy().max())
    except Exception:
        return h


def aligns(m, h):
    scores = h.log_softmax(-1).transpose(0, 1)
    return h + F.ctc_loss(
        scores, torch.ones(5, 2, dtype=torch.long), torch.full((5,), 7), torch.full((5,), 2)
    )


def loops_over_experts(m, h):
    rows, out = h.flatten(0, 1), torch.zeros_like(h).flatten(0, 1)
    for expert in rows.argmax(-1).unique():
        (chosen,) = torch.where(rows.argmax(-1) == expert)
        out.index_add_(0, chosen, rows[chosen] * m.weight[int(expert)] * len(chosen))
    return out.view_as(h)


def needs_memory(m, h):
    assert m.weight.data_ptr() and h.data_ptr()
    m.weight.data.mul_(1)
    m.bias.data.clamp_(-0.1, 0.1)
    return h


def packs(m, h):
    packed = nn.utils.rnn.pack_padded_sequence(h, torch.tensor([7, 6, 4, 4, 1]), batch_first=True)
    return nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)[0]


UNCAPTURABLE = {
    "numpy": lambda m, h: h * torch.from_numpy(np.sort(h.detach().numpy(), 0)),
    "python random": lambda m, h: h * random.random(),
    "numpy random": lambda m, h: h * np.random.rand(),
    "seed": seeds,
    "generator": lambda m, h: h + torch.rand(8, generator=torch.Generator()),
    "except": falls_back,
    "ctc": aligns,
    "experts": loops_over_experts,
    "memory": needs_memory,
    "packed": packs,
    "strides": lambda m, h: h[1:].as_strided((5, 7, 8), (8, 4, 1)),
    "grad": lambda m, h: torch.autograd.grad(h.sin().sum(), h, create_graph=True)[0],
    "jvp": lambda m, h: torch.func.jvp(torch.sin, (h,), (h,))[1],
    "reads .grad": lambda m, h: h * (1 + (m.weight.grad is None)),
}


def seeded_step(model, twin, batch):
    """Only the first rank's generators are the twin's."""
    state = int(torch.randint(1 << 30, ()))
    losses = []
    for one, seed in (model, state + dist.get_rank()), (twin, state):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        losses.append(one(**batch).square().mean())
        losses[-1].backward()
    assert_same(*losses)
    assert_same_state(model, twin)


@each_split
@pytest.mark.parametrize("name", UNCAPTURABLE)
def test_what_cannot_be_captured_runs_as_written(name, world, options):
    def run():
        make = lambda: Around(lambda m, h: m.odd(h), odd=Odd(UNCAPTURABLE[name]))  # noqa: E731
        model, twin = twins(make, small_batch(), **options)
        for _ in range(2):
            seeded_step(model, twin, small_batch())
        assert model.odd.weight.to_local().numel() < 64 and programs_of(model.first)
        assert as_written(model) in (["odd"], [""]) and "Run as written" in str(sw.plan_of(model))

    on_ranks(world, run)


class Adds(nn.Linear):
    def forward(self, h):
        h += super().forward(h.clone()) * random.random()
        return h


def writes_through_submodules(m, h):
    m.adds(h).mul_(2)
    m.relu(h)
    return h


def converges(m, h):
    while h.norm().item() > 1:
        h = m.inner(h) / 4
    return h


def clamps_data(m, h):
    m.inner.bias.data = m.inner.bias.data.clamp(-0.1, 0.1)
    return m.inner(h)


def swaps_weights(m, h):
    return torch.func.functional_call(m.inner, {"weight": 2 * m.inner.weight}, h)


def counts_in_numpy(m, h):
    m.counts[0] += 1
    return h * int(m.counts[0]) * float(h.mean().detach().numpy())


AROUND_LAYERS = {
    "writes": writes_through_submodules,
    "converges": converges,
    ".data": clamps_data,
    "functional_call": swaps_weights,
    "array": counts_in_numpy,
    "vmap": lambda m, h: torch.vmap(m.inner)(h),
    "to_local": lambda m, h: h @ getattr(m.inner.weight, "to_local", m.inner.weight.clone)(),
}


@pytest.mark.parametrize("draws", [False, True], ids=["alone", "as written"])
@pytest.mark.parametrize("name", AROUND_LAYERS)
def test_code_around_layers(name, draws):
    def make():
        def step(m, h):
            return AROUND_LAYERS[name](m, h * random.random() if draws else h)

        inner = {"inner": nn.Linear(8, 8), "relu": nn.ReLU(inplace=True), "adds": Adds(8, 8)}
        return Around(step, **inner, counts=np.zeros(1), deep=nn.Sequential(nn.Linear(1, 1)))

    def run():
        model, twin = twins(make, small_batch(), **FSDP)
        for rows in (5, 4):
            seeded_step(model, twin, {"x": torch.randn(rows, 7, 6)})

    on_ranks(2, run)


def test_a_gathered_weight_keeps_its_hooks_and_may_not_change_before_backward():
    def body(m, h):
        if not m.hooks:
            m.hooks.append(bool(m.weight.register_hook(lambda grad: 2 * grad)))
        return h * random.random()

    def run():
        model, twin = twins(
            lambda: Around(lambda m, h: m.odd(h), odd=Odd(body)), small_batch(), **FSDP
        )
        for _ in range(2):
            seeded_step(model, twin, small_batch())
        loss = model(**small_batch()).sum()
        model.odd.weight.detach().mul_(2)
        with pytest.raises(sw.ShardingError, match="Weights changed"):
            loss.backward()

    on_ranks(2, run)


def rejects_large(m, h):
    if h.abs().max() > 100:
        raise ValueError("too large")
    return h


def test_the_models_own_exception_reaches_the_loop():
    def run():
        model, twin = twins(lambda: Around(rejects_large), batch := small_batch(), **FSDP)
        with pytest.raises(ValueError, match="too large"):
            model(1e4 * batch["x"])
        step_both(model, twin, batch)

    on_ranks(2, run)


def overlapping_windows(m, h):
    turned = h.mul_(2).transpose(1, 2)
    return turned.as_strided((5, 7, 8), (56, 4, 1))


@pytest.mark.parametrize(
    "body",
    [lambda m, h: torch.vmap(lambda row: row.T @ row @ m.weight)(h)[:, :7], overlapping_windows],
    ids=["vmap", "as_strided"],
)
def test_is_captured(body):
    def run():
        model, twin = twins(
            lambda: Around(lambda m, h: m.odd(h), odd=Odd(body)), small_batch(), **FSDP
        )
        step_both(model, twin, small_batch())
        assert not as_written(model)

    on_ranks(2, run)


class DropsLayers(nn.Module):
    def __init__(self, checkpoints=False):
        super().__init__()
        layer = lambda: nn.Sequential(nn.Linear(6, 32), nn.GELU(), nn.Linear(32, 6))  # noqa: E731
        self.layers, self.checkpoints = nn.ModuleList(layer() for _ in range(5)), checkpoints

    def forward(self, x):
        x = self.layers[0](x)
        for layer in self.layers[1:]:
            if torch.rand([]) >= 0.4:
                x = x + (
                    checkpoint(layer, x, use_reentrant=False) if self.checkpoints else layer(x)
                )
        return x


@each_split
@pytest.mark.parametrize("way", ["plain", "checkpoints", "recompute"])
def test_layer_drop_needs_one_program_a_layer_and_divides_the_work(way, world, options):
    def run():
        batch, more = {"x": torch.randn(12, 6)}, {"recompute": "full"} if way == "recompute" else {}
        model, twin = twins(lambda: DropsLayers(way == "checkpoints"), batch, **options, **more)
        for _ in range(6):
            seeded_step(model, twin, batch)
        assert all(len(programs_of(layer)) <= 2 for layer in model.layers)
        flops = []
        for one in model, twin:
            torch.manual_seed(1)
            with FlopCounterMode(display=False) as counter:
                one(**batch)
            flops.append(counter.get_total_flops())
        assert flops[0] * world == flops[1]

    on_ranks(world, run)


def test_changes_to_arguments_reach_the_caller_from_code_that_runs_as_written():
    class Takes(nn.Linear):
        def forward(self, batch):
            batch["y"] = super().forward(batch.pop("x").mul_(1 + random.random()))

    def run():
        model, x = Takes(6, 6), torch.ones(4, 6)
        sw.parallelize(model, ({"x": x},), **FSDP)
        joined = (batch := sw.join_batch(model, {"x": x}))["x"]
        model(batch)
        assert list(batch) == ["y"] and sw.gather(joined).min() > 1

    on_ranks(2, run)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_options_hold_for_a_forward_that_runs_as_written(checkpoints):
    def run():
        policy = MixedPrecisionPolicy(torch.float64, output_dtype=torch.float32)
        batch = {"x": torch.randn(6, 6)}
        model, twin = twins(
            lambda: DropsLayers(checkpoints),
            batch,
            **FSDP,
            mp_policy=policy,
            out_placements=[Shard(1)],
        )
        outs = []
        for one, x in (model, batch["x"]), (twin.double(), batch["x"].double()):
            torch.manual_seed(1)
            outs.append(one(x))
            outs[-1].sum().backward()
        assert outs[0].placements == (Shard(1),) and torch.equal(
            sw.gather(outs[0]), outs[1].float()
        )
        assert_same_state(model, twin.float())

    on_ranks(2, run)


def test_verify_takes_a_model_that_runs_as_written():
    model = Around(lambda m, h: m.odd(h), odd=Odd(UNCAPTURABLE["numpy"]))
    assert sw.verify(model, kwargs=small_batch(), **FSDP).ok


def test_a_region_in_code_that_runs_as_written_is_refused():
    def run():
        region = sw.local_map(lambda h: h, [Replicate()], ([Replicate()],))
        model = Around(lambda m, h: region(h * random.random()))
        sw.parallelize(model, kwargs=(batch := small_batch()), **FSDP)
        with pytest.raises(sw.ShardingError, match="Move the region into a submodule"):
            model(**batch)

    on_ranks(2, run)


def test_a_value_that_keeps_changing_stops_being_captured_and_each_capture_is_logged():
    def run():
        logger = logging.getLogger("shardwright.model.programs")
        with mock.patch.object(logger, "info") as info, mock.patch("warnings.warn") as warn:
            model, twin = twins(
                lambda: Around(lambda m, h: h * m.rate, rate=1), small_batch(), **FSDP
            )
            for rate in range(12):
                model.rate = twin.rate = 2 + rate / 10
                step_both(model, twin, small_batch())
        assert len(programs_of(model)) == 8
        lines = [call.args[0] % call.args[1:] for call in info.call_args_list]
        return lines, [call.args[0] for call in warn.call_args_list]

    lines, (warning,) = on_ranks(2, run)[0]
    assert lines[1].startswith("Captured and planned the model in") and lines[1].endswith(
        "for rate."
    )
    assert "as written" in warning and "rate, which keeps changing" in warning


@each_split
def test_submodules_can_be_called_in_any_mix_with_the_whole(world, options):
    def run():
        batch = zoo.text()
        model, twin = twins(lambda: zoo.llama(tie_word_embeddings=True), batch, **options)
        for one in model, twin:
            logits = one.lm_head(one.model(batch["input_ids"]).last_hidden_state)
            assert type(logits) is torch.Tensor
            (logits.sin().mean() + one(**batch).loss).backward()
        assert_same_state(model, twin)

    on_ranks(world, run)


@pytest.mark.parametrize("after", [False, True], ids=["before", "after"])
def test_forward_can_be_wrapped_or_replaced(after):
    def change(model):
        inner, first = model.forward, model.first.forward
        model.forward = functools.wraps(inner)(lambda x: 2 * inner(x))
        model.first.forward = lambda x: first(x).tanh()
        model.last.forward = lambda h: F.linear(h, model.last.weight)

    def run():
        twin, batch = Around(lambda m, h: h), small_batch()
        model = copy.deepcopy(twin)
        for action in [change, lambda m: sw.parallelize(m, kwargs=batch, **FSDP)][
            :: -1 if after else 1
        ]:
            action(model)
        change(twin)
        step_both(model, twin, batch)
        assert sw.data_shard(model).num_replicas == 2

    on_ranks(2, run)

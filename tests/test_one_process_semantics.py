"""Corner cases in which a sharded model must give one process's value, or raise."""

import copy
from unittest import mock

import mixtures
import peft
import pytest
import torch
import torch.nn.functional as F
import zoo
from parity import (
    Around,
    assert_same,
    capture,
    programs_of,
    small_batch,
    split_as,
    step_both,
    twins,
)
from pool import on_ranks
from torch import nn
from torch.distributions import Bernoulli, Normal
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from shardwright.capture import op_limit, recorder
from shardwright.capture.recorder import Recorder

DATA, FSDP, EXPERT = (split_as(ranks=(2, role)) for role in ("data", "fsdp", "expert"))


class CountingNorm(nn.BatchNorm1d):
    """Writes to buffers before and after the last op that saves a tensor."""

    def __init__(self, features):
        super().__init__(features)
        self.call_count = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        output = super().forward(x)
        self.call_count += 1
        return output


@pytest.mark.parametrize(
    ("norm_class", "use_reentrant"),
    [(nn.BatchNorm1d, False), (nn.BatchNorm1d, True), (CountingNorm, False)],
)
def test_checkpoint_repeats_buffer_writes(norm_class, use_reentrant):
    def step(model, hidden):
        return checkpoint(model.block, hidden, use_reentrant=use_reentrant)

    def run():
        build = lambda: Around(step, block=nn.Sequential(nn.Linear(8, 8), norm_class(7)))  # noqa: E731
        model, reference = twins(build, small_batch(), **FSDP)
        step_both(model, reference, small_batch())
        assert model.block[1].num_batches_tracked == 2

    on_ranks(2, run)


def test_distribution_validates_arguments_in_a_captured_forward():
    def step(_, hidden, targets, scale):
        return Bernoulli(logits=hidden).log_prob(targets) + Normal(hidden, scale).entropy()

    def run():
        batch = small_batch() | {"targets": torch.ones(5, 7, 8), "scale": torch.ones(8)}
        model, reference = twins(lambda: Around(step), batch, **FSDP)
        step_both(model, reference, batch)
        with pytest.raises(ValueError, match="parameter scale of the distribution Normal"):
            model(**batch | {"scale": -batch["scale"]})
        batch["targets"][4, 0, 0] = 255  # in the shard of rank 1
        with pytest.raises(ValueError, match="value argument of the distribution Bernoulli"):
            model(**batch)
        assert len(programs_of(model)) == 1

    on_ranks(2, run)


def test_loss_outputs_keep_every_differentiable_scalar():
    class Model(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return {"loss": hidden.square().mean(), "aux_loss": hidden.abs().mean(), "h": hidden}

    def run():
        batch = small_batch()
        model, reference = twins(lambda: Model(6, 4), batch, outputs="loss", **FSDP)
        outputs = [module(**batch) for module in (model, reference)]
        for output in outputs:
            (output["loss"] + output["aux_loss"]).backward()
        assert outputs[0]["h"] is None
        assert_same(model.weight.grad, reference.weight.grad)

    on_ranks(2, run)


def test_write_through_data_before_backward_is_seen_or_raises():
    def scale_in_place(weight):
        weight.data.mul_(2)

    def replace_data(weight):
        weight.data = weight.data * 2

    def run():
        batch, build = small_batch(), lambda: Around(lambda _, hidden: hidden.tanh())
        model, reference = twins(build, batch, **DATA)
        for module in model, reference:
            loss = module(**batch).square().sum()
            scale_in_place(module.last.weight)
            loss.backward()
        assert_same(model.first.weight.grad, reference.first.weight.grad)
        for options, write in (FSDP, scale_in_place), (DATA, replace_data):
            model = sw.parallelize(build(), kwargs=batch, **options)
            loss = model(**batch).sum()
            write(model.last.weight)
            with pytest.raises(sw.ShardingError, match="Weights changed"):
                loss.backward()

    on_ranks(2, run)


def test_fully_masked_float64_query_keeps_padded_keys():
    class Model(nn.Sequential):
        def forward(self, x, is_visible, is_counted):
            heads = self[0](x)[:, None]
            bias = torch.where(is_visible, x.new_zeros(()), torch.finfo(x.dtype).min)
            bias = bias[:, None, None] + x.new_full((8, 8), -torch.inf).triu(1)
            attended = F.scaled_dot_product_attention(heads, heads, heads, bias)[:, 0]
            return (self[1](attended).square() * is_counted[..., None]).sum()

    def run():
        offsets = torch.arange(8) - torch.tensor([[5], [3]])
        batch = {"x": torch.randn(2, 8, 6).double(), "is_visible": offsets >= 0}
        batch["is_counted"] = offsets == -1
        build = lambda: Model(nn.Linear(6, 6), nn.Linear(6, 6)).double()  # noqa: E731
        step_both(*twins(build, batch, outputs="loss", **DATA), batch, 1e-10)

    on_ranks(2, run)


class Mixture(nn.Module):
    def __init__(self, expert):
        super().__init__()
        self.expert, self.stack = expert, nn.Parameter(torch.randn(4, 6, 6))

    def forward(self, x, index):
        return sw.mix_experts(self.expert, x, index, torch.ones_like(index).float(), self.stack)


def build_routed_batch():
    return {"x": torch.randn(8, 6), "index": torch.arange(8)[:, None] % 5 - 1}


def test_expert_index_past_the_last_raises_on_every_rank():
    def run():
        batch = build_routed_batch()
        model, reference = twins(lambda: Mixture(F.linear), batch, **EXPERT)
        invalid_batch = copy.deepcopy(batch)
        invalid_batch["index"][7] = 4
        for module in model, reference:
            with pytest.raises((IndexError, sw.ShardingError), match="4 is out of range for 4"):
                module(**invalid_batch)
        step_both(model, reference, batch)

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("transform", "is_dispatched"),
    [
        (lambda rows: rows * (2 if rows.shape[0] < 50 else 1), False),
        (lambda rows: rows * (2 if len(rows) == 7 else 1), False),
        (lambda rows: rows * (2 if rows.size(0) > 1 else 1), False),
        (lambda rows: rows * (2 if 0.001 * rows.numel() > 5 else 1), False),
        (lambda rows: rows.reshape(rows.shape[0], 2, rows.shape[1] // 2).flatten(1), True),
        (lambda rows: rows if rows.shape[0] == 0 else rows.tanh(), True),
    ],
)
def test_expert_that_uses_its_row_count_is_not_dispatched(transform, is_dispatched):
    model = Mixture(lambda rows, weight: F.linear(transform(rows), weight))
    plan = sw.plan(model, kwargs=build_routed_batch(), **EXPERT)
    assert ("dispatched)" in str(plan)) == is_dispatched


def test_planning_formats_no_parameter():
    with mock.patch.object(nn.Parameter, "__repr__", return_value="") as format_parameter:
        sw.plan(nn.Linear(4, 4), torch.ones(4, 4), **FSDP)
    assert not format_parameter.called


def test_lora_on_expert_weights_is_captured_and_dispatched():
    def build():
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=2, target_parameters=targets, init_lora_weights=False)
        return peft.get_peft_model(mixtures.qwen(), config)

    def run():
        model, reference = twins(build, zoo.text(), **EXPERT)
        for _ in range(2):
            step_both(model, reference, zoo.text())
        assert len(programs_of(model)) == 1 and "dispatched)" in str(sw.plan_of(model))

    on_ranks(2, run)


def test_token_counts_in_blocks_are_summed_over_microbatches():
    class Block(nn.Linear):
        def __init__(self):
            super().__init__(6, 6)
            self.token_counts = nn.Buffer(torch.zeros(6))

        def forward(self, x):
            scores = super().forward(x)
            self.token_counts += F.one_hot(scores.argmax(-1), 6).sum((0, 1))
            return scores.tanh()

    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x).square().mean()

    def run():
        options = split_as(ranks=(2, "pipeline")) | {"microbatches": 2}
        model, reference = twins(lambda: Model(Block(), Block()), small_batch(), **options)
        for _ in range(2):
            step_both(model, reference, small_batch())

    on_ranks(2, run)


class Recurrence(nn.Linear):
    def forward(self, x, step_count):
        state = super().forward(x[0])
        for step in range(step_count):
            state = (state + x[step % len(x)]).tanh()
        return state


def test_long_loop_is_counted_before_it_is_recorded(monkeypatch):
    monkeypatch.setattr(op_limit, "_MIN_NODE_COUNT", 100)
    monkeypatch.setattr(recorder, "MOST_NODES", 5000)
    model, x = Recurrence(4, 4), torch.ones(50, 4)
    nodes = capture(model, model.forward, (x, 100)).graph.nodes
    assert sum(node.op is torch.ops.aten.tanh.default for node in nodes) == 100
    record = mock.patch.object(Recorder, "record", autospec=True, side_effect=Recorder.record)
    with record as recorded, pytest.raises(sw.ShardingError, match="limit of 5,000 ops"):
        capture(model, model.forward, (x, 10**6))
    assert recorded.call_count < 200

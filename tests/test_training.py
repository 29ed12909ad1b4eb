"""The loop around the step: data, accumulation, clipping, optimizers, adapters."""

import copy
import gc
import random
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import zoo
from parity import (
    Around,
    assert_same,
    assert_same_state,
    check_parity,
    loss_of,
    programs_of,
    small_batch,
    split_as,
    step_both,
    twins,
)
from pool import on_ranks
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import shardwright as sw
from shardwright.comm.groups import Group
from shardwright.runtime import deferred_grads

MIXED = split_as(dp=(2, "fsdp"), tp=(2, "tensor"))
PAD = {"input_ids": 0, "attention_mask": 0, "labels": -100}


@pytest.mark.parametrize("rows", [(2, 2), (1, 3)], ids=["even", "uneven"])
def test_ranks_load_and_pad_their_own_parts(rows):
    def run():
        model, twin = twins(zoo.llama, zoo.padded_text(4), **MIXED)
        index, count = sw.data_shard(model)
        assert (index, count) == (dist.get_rank() // 2, 2)
        parts = [zoo.padded_text(rows[0], 5), zoo.padded_text(rows[1], 9)]
        with pytest.raises(sw.ShardingError, match=r"'input_ids' with the lengths \[5, 9\]"):
            sw.join_batch(model, parts[index])
        with pytest.raises(sw.ShardingError, match="loaded different data"):
            sw.join_batch(model, parts[dist.get_rank() % 2], pad=PAD)
        model(**sw.join_batch(model, parts[index], pad=PAD)).loss.backward()
        extended = {
            key: nn.functional.pad(x, (0, 4), value=PAD[key]) for key, x in parts[0].items()
        }
        twin(**{key: torch.cat([x, parts[1][key]]) for key, x in extended.items()}).loss.backward()
        assert_same_state(model, twin)

    on_ranks(4, run)


def test_no_sync_skips_reductions_and_loses_nothing():
    def step(m, h, detour=False):
        return m.sometimes(h) if detour else h

    def run():
        model, twin = twins(
            lambda: Around(step, sometimes=nn.Linear(8, 8)),
            small_batch(),
            **split_as(dp=(2, "data")),
        )
        for number, batch in enumerate(
            [small_batch() | {"detour": True}, small_batch(), small_batch()]
        ):
            loss_of(twin(**batch)).backward()
            with sw.no_sync(model) if number < 2 else nullcontext():
                loss = loss_of(model(**batch))
                with mock.patch.object(
                    Group, "exchange", autospec=True, side_effect=Group.exchange
                ) as sent:
                    loss.backward()
            of_data = [c for c in sent.call_args_list if c.args[2][0][1].is_floating_point()]
            assert bool(of_data) == (number == 2)
        assert_same_state(model, twin)

    on_ranks(2, run)


@pytest.mark.parametrize("share", [1.06, 3], ids=["tight", "ample"])
def test_no_sync_holds_gradients_only_within_the_budget(share):
    def run():
        options, batch = split_as(dp=(2, "fsdp")) | {"accumulate": True}, zoo.text()
        peak = sw.plan(zoo.llama(), kwargs=batch, **options).peak_memory
        model, twin = twins(zoo.llama, batch, memory=int(peak * share), **options)
        twin(**batch).loss.backward()
        with sw.no_sync(model):
            model(**batch).loss.backward()
        assert bool(deferred_grads._DEFERRED) == (share == 3)
        assert_same_state(model, twin)

    on_ranks(2, run)


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.split, self.whole = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(1))

    def forward(self, x):
        return (self.split * x[:2]).sum() + (self.whole * x[2:]).sum()


@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_gives_the_whole_norm_on_every_rank(foreach):
    def run():
        x = torch.tensor([3.0, 4.0, 12.0])
        model = sw.parallelize(
            Two(), x, mesh={"dp": 3}, pin={"split": [Shard(0)], "whole": [Replicate()]}
        )
        model(x).backward()
        largest = nn.utils.get_total_norm([model.split.grad], torch.inf, foreach=foreach).item()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 6.5, foreach=foreach).item()
        return norm, largest, *model.split.grad.full_tensor().tolist()

    assert on_ranks(3, run) == [pytest.approx((13, 4, 1.5, 2))] * 3


OPTIMIZERS = [
    *(("AdamW", how) for how in ({"foreach": False}, {"foreach": True}, {"fused": True})),
    ("SGD", {"momentum": 0.9, "fused": True}),
    ("Adagrad", {"fused": True}),
    *((name, {"foreach": True}) for name in ("ASGD", "Rprop", "RMSprop", "NAdam", "Adafactor")),
    ("Adafactor", {}),
]


@pytest.mark.parametrize(("name", "how"), OPTIMIZERS, ids=str)
def test_optimizers_step_and_resume(name, how, tmp_path):
    def run():
        models = twins(lambda: Around(lambda m, h: h.tanh()), small_batch(), **MIXED)
        make = getattr(torch.optim, name)
        optimizers = [make(m.parameters(), lr=np.float64(0.01), **how) for m in models]
        for batch in (small_batch(), small_batch()):
            for m, optimizer in zip(models, optimizers, strict=True):
                optimizer.zero_grad()
                loss_of(m(**batch)).backward()
                optimizer.step()
            assert_same_state(*models)
            sw.save_checkpoint(tmp_path, models[0], optimizers[0])
            optimizers[0] = make(models[0].parameters(), **how)
            sw.load_checkpoint(tmp_path, models[0], optimizers[0])
        if name == "AdamW":
            states = (o.state[m.first.weight] for m, o in zip(models, optimizers, strict=True))
            assert_same(*(state["exp_avg"] for state in states))

    on_ranks(4, run)


def test_lora():
    pytest.importorskip("peft")

    def make():
        import peft

        config = peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = zoo.llama()
        model.gradient_checkpointing_enable()
        return peft.get_peft_model(model, config)

    check_parity(make, zoo.text, split_as(tp=(2, "tensor")))


def test_random_lengths_plan_twice_and_hold_no_more_memory():
    def run():
        model = sw.parallelize(zoo.llama(), kwargs=zoo.padded_text(), **split_as(cp=(2, "context")))
        lengths, objects = random.Random(0).sample(range(2, 200), 120), []
        for step, length in enumerate(lengths):
            model(**zoo.padded_text(3, length)).loss.backward()
            if step in (59, 119):
                gc.collect()
                objects.append(len(gc.get_objects()))
        return len(programs_of(model)), objects[1] - objects[0]

    for programs, growth in on_ranks(2, run):
        assert programs == 2 and growth < 20_000


@pytest.mark.parametrize("call", ["save_checkpoint", "export", "reading a sharded"])
def test_a_rank_that_is_out_of_step_is_named(call, tmp_path):
    def run():
        model, twin = twins(zoo.gpt2, batch := zoo.text(4), **split_as(dp=(2, "fsdp")))
        alone = getattr(sw, call, lambda *_: sw.gather(model.lm_head.weight))
        arguments = (model, tmp_path) if call == "export" else (tmp_path, model)
        for others in (lambda: model(**batch), lambda: sw.join_batch(model, batch)):
            with pytest.raises(sw.ShardingError, match=f"out of step.*rank 0 is (in )?{call}"):
                others() if dist.get_rank() else alone(*arguments)
        step_both(model.eval(), twin.eval(), batch)

    on_ranks(2, run)


def test_a_loss_outside_the_model_on_a_nested_padded_batch():
    def run():
        model, twin = twins(
            lambda: nn.Embedding(9, 4),
            {"input": torch.ones(4, 3).long()},
            **split_as(a=(2, "fsdp")),
        )
        ids, y, rank = torch.arange(12).view(4, 3) % 9, torch.randn(4, 1, 4), dist.get_rank()
        ids[:2, 2] = 0
        part = {"ids": ids.chunk(2)[rank][:, : 2 + rank]}, y.chunk(2)[rank]
        for m, (x, target) in (
            (model, sw.join_batch(model, part, pad={"ids": 0})),
            (
                twin,
                ({"ids": ids}, y),
            ),
        ):
            penalty = sw.gather(m.weight.square().sum())
            ((m(x["ids"]) - sw.gather(target)).square().mean() + 0.1 * penalty).backward()
        assert_same_state(model, twin)

    on_ranks(2, run)


def test_a_rank_in_another_mode_is_named():
    def run():
        model = sw.parallelize(
            copy.deepcopy(zoo.gpt2()), kwargs=zoo.text(), **split_as(dp=(2, "data"))
        )
        with pytest.raises(sw.ShardingError, match="training mode: rank 0 has True"):
            model.train(dist.get_rank() == 0)(**zoo.text())

    on_ranks(2, run)


def test_held_gradients_follow_what_happens_to_grad():
    def run():
        model, twin = twins(
            lambda: Around(lambda m, h: h.tanh()),
            batch := small_batch(),
            **split_as(dp=(2, "fsdp")),
        )
        optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, twin)]
        with sw.no_sync(model):
            loss_of(model(**small_batch())).backward()
            optimizers[0].zero_grad()
            loss_of(model(**batch)).backward()
        torch.autograd.grad(loss_of(model(**small_batch())), model.first.weight)
        with sw.no_sync(model):
            loss_of(model(**batch)).backward()
            optimizers[0].step()
        (2 * loss_of(twin(**batch))).backward()
        optimizers[1].step()
        assert_same_state(model, twin)
        with sw.no_sync(model):
            loss_of(model(**batch)).backward()
        taken = model.first.weight.grad
        model.zero_grad()
        with pytest.raises(sw.ShardingError, match="while no_sync held"):
            taken.norm()

    on_ranks(2, run)


def test_writes_through_views_that_cross_shards_and_a_weight_in_another_memory_format():
    def run():
        model, twin = twins(
            lambda: nn.Conv2d(3, 8, 2),
            batch := {"input": torch.randn(2, 3, 4, 4)},
            pin={"*": [Shard(0)]},
        )
        for m in (model, twin):
            with torch.no_grad():
                top, bottom = m.weight[:3], m.weight[3:]
                top.fill_(0.1), bottom.mul_(2), nn.init.constant_(m.bias.chunk(4)[1], 3)
                del top, bottom
            optimizer = torch.optim.AdamW(m.to(memory_format=torch.channels_last).parameters())
            loss_of(m(**batch)).backward()
            m.weight.grad[:5] = 0
            optimizer.step()
        assert_same_state(model, twin)

    on_ranks(2, run)

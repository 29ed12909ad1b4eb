"""The plan's figures against what really runs, and the memory budget."""

import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import zoo
from parity import Around, assert_same_state, small_batch, split_as, step_both, twins
from pool import on_ranks
from test_search import llama_8b, plan_for  # noqa: F401
from torch import nn
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import shardwright as sw
from shardwright.comm.groups import Group
from shardwright.torch_private import peak_cpu_bytes

MEASURE = Path(__file__).parents[1] / "benchmarks/measure.py"


def even_llama(layers=3):
    return zoo.llama(vocab_size=64, num_attention_heads=4, num_hidden_layers=layers)


@pytest.mark.parametrize(
    "options",
    [
        split_as(dp=(2, "data"), tp=(2, "tensor")),
        split_as(dp=(2, "fsdp"), cp=(2, "context")),
        split_as(dp=(2, "fsdp"), tp=(2, "tensor")) | {"recompute": "full"},
        split_as(cp=(2, "context"), also=(2, "context")),
    ],
    ids=["data-tensor", "fsdp-context", "recomputed", "ring"],
)
def test_comm_bytes_is_what_the_program_sends(options):
    def run():
        batch = zoo.text(4, 16)
        model = sw.parallelize(even_llama(), kwargs=batch, **options)
        model(**batch)
        with mock.patch.object(
            Group, "exchange", autospec=True, side_effect=Group.exchange
        ) as exchange:
            model(**batch).loss.backward()
        sent = [x for call in exchange.call_args_list for _, x in call.args[1]]
        return sum(x.nbytes for x in sent if x.is_floating_point()), sw.plan_of(model).comm_bytes

    for sent, planned in on_ranks(4, run):
        assert sent == planned


def measured_and_planned(make, **options):
    measure, batch = runpy.run_path(str(MEASURE)), zoo.text(8, 32)
    model = sw.parallelize(make(), kwargs=batch, **options)
    step, stored = measure["stepper"](model, batch)
    return stored + peak_cpu_bytes(step), sw.plan_of(model)


def wide_llama():
    return zoo.llama(hidden_size=192, intermediate_size=512, num_hidden_layers=6)


@pytest.mark.parametrize("role", ["data", "fsdp", "tensor", "context"])
def test_predicted_peak_is_within_a_tenth(role):
    for measured, plan in on_ranks(2, measured_and_planned, wide_llama, **split_as(axis=(2, role))):
        assert plan.peak_memory == pytest.approx(measured, rel=0.1)


def test_a_budget_is_kept_and_costs_only_the_recomputation_that_it_must():
    with pytest.raises(sw.ShardingError, match=r"No plan fits in 1\.0 MiB.*optimizer") as refused:
        sw.plan(wide_llama(), kwargs=zoo.text(8, 32), mesh=2, memory="1 MiB")
    least = float(re.search(r"would is ([\d.]+) MiB", str(refused.value))[1]) * 2**20
    recomputed = []
    for budget in (least, 1.25 * least, 4 * least):
        measured, plan = on_ranks(2, measured_and_planned, wide_llama, memory=int(budget))[0]
        assert measured <= budget
        recomputed.append((plan.recomputed_blocks, plan.partly_recomputed_blocks))
    assert recomputed[0] > recomputed[1] >= recomputed[2] == (0, 0)


@pytest.mark.parametrize(("role", "lengths"), [("data", (32, 32)), ("fsdp", (48,))], ids=str)
def test_accumulation_and_longer_batches_keep_the_budget(role, lengths):
    options = split_as(dp=(2, role))
    roomy = sw.plan(wide_llama(), kwargs=zoo.text(32, 32), **options)
    budget = int(roomy.peak_memory * 1.06)

    def run():
        measure = runpy.run_path(str(MEASURE))
        model, twin = twins(wide_llama, zoo.text(32, 32), memory=budget, **options)
        assert not sw.plan_of(model).recomputed_blocks
        step_both(model, twin, zoo.text(32, 31))  # a program for any length, planned for this one

        def backward(module):
            for length in lengths:
                torch.manual_seed(length)
                module(**zoo.text(32, length)).loss.backward()

        backward(twin), backward(model)
        assert_same_state(model, twin)
        optimizer = torch.optim.AdamW(model.parameters())
        optimizer.step()
        optimizer.zero_grad()
        stored = measure["stored_bytes"](model, optimizer)
        return stored + peak_cpu_bytes(lambda: backward(model))

    assert 0.8 * budget < max(on_ranks(2, run)) <= budget


def test_a_checkpoint_around_the_model_keeps_its_program_when_others_are_added():
    def run():
        models = twins(
            lambda: Around(lambda m, h: h.tanh()), small_batch(), **split_as(a=(2, "fsdp"))
        )
        xs = [torch.randn(rows, 7, 6, requires_grad=True) for rows in (5, 4, 3)]
        for m in models:
            sum(checkpoint(m, x, use_reentrant=False).square().sum() for x in xs).backward()
        assert_same_state(*models)

    on_ranks(2, run)


def test_accumulation_is_predicted():
    def run():
        measure, batch = runpy.run_path(str(MEASURE)), zoo.text(16, 32)
        options = split_as(dp=(2, "fsdp")) | {"accumulate": True}
        model = sw.parallelize(wide_llama(), kwargs=batch, **options)
        _, stored = measure["stepper"](model, batch)
        peak = peak_cpu_bytes(lambda: [model(**batch).loss.backward() for _ in range(2)])
        return stored + peak, sw.plan_of(model).peak_memory

    for measured, planned in on_ranks(2, run):
        assert planned == pytest.approx(measured, rel=0.05)


def test_weights_gathered_again_give_the_same_numbers_twice_over():
    def run():
        model, twin = twins(lambda: even_llama(4), zoo.text(), **split_as(dp=(2, "fsdp")))
        assert sw.plan_of(model).regathered_blocks
        step_both(model, twin, zoo.text())
        batch = zoo.text()
        loss = model(**batch).loss
        first, second = (
            torch.autograd.grad(loss, model.model.embed_tokens.weight, retain_graph=True)[0]
            for _ in range(2)
        )
        assert torch.equal(first.to_local(), second.to_local())

    on_ranks(2, run)


def test_more_memory_is_never_slower_and_the_least_that_is_named_fits():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4096, 16384), nn.GELU(), nn.Linear(16384, 4096))
        x = torch.empty(512, 4096)

    def plan(memory):
        return sw.plan(model, x, mesh={"a": 2, "b": 8}, cluster="h100", memory=memory)

    named = set()
    for memory in ("1MiB", "100MiB"):
        with pytest.raises(sw.ShardingError, match="No plan fits") as refused:
            plan(memory)
        named.add(re.search(r"would is ([\d.]+ MiB)", str(refused.value))[1])
    (least,) = named
    times = [plan(memory).step_time for memory in (least, "156MiB", "200MiB", "300MiB", "9GiB")]
    assert times == sorted(times, reverse=True)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        return x @ weight


@pytest.mark.parametrize("grouped", [False, True])
def test_matrix_products_without_a_rule_are_priced(grouped):
    def step(m, h):
        if not grouped:
            return Product.apply(h, m.experts[0])
        return nn.functional.grouped_mm(h.view(2, -1, 4096), m.experts)

    with torch.device("meta"):
        model = Around(step, experts=nn.Parameter(torch.empty(2, 4096, 4096)))
        model.first, model.last = nn.Linear(6, 4096), nn.Identity()
    x = torch.empty(4096, 6, dtype=torch.bfloat16, device="meta")
    plan = sw.plan(model.bfloat16(), x, mesh=2, cluster="h100")
    (op,) = plan.whole_ops
    assert op.seconds == pytest.approx(6 * 4096**3 / sw.Cluster.load("h100").half_flops, rel=0.05)


def test_a_selective_policy_is_counted():
    def keeps_matmuls(context, op, *args, **kwargs):
        return CheckpointPolicy.MUST_SAVE if "mm" in str(op) else CheckpointPolicy.PREFER_RECOMPUTE

    plans = []
    for context in (
        {},
        {"context_fn": lambda: create_selective_checkpoint_contexts(keeps_matmuls)},
    ):
        model = wide_llama()
        model.gradient_checkpointing_enable({"use_reentrant": False, **context})
        plans.append(sw.plan(model, kwargs=zoo.text(32, 32), **split_as(dp=(2, "data"))))
    full, selective = plans
    assert (
        selective.step_time < 0.9 * full.step_time
        and selective.peak_memory > 1.2 * full.peak_memory
    )


def test_the_shape_is_searched_and_no_recipe_that_fits_is_faster(llama_8b):  # noqa: F811
    plan = plan_for(llama_8b, 2, 131072, mesh=16)
    assert torch.Size(plan.mesh.values()).numel() == 16 and plan.peak_memory <= plan.memory_budget
    recipes = {one.name: one for one in plan.alternatives}
    assert not recipes["DDP"].fits and "does not fit" in str(plan)
    assert plan.step_time <= min(one.step_time for one in recipes.values() if one.fits)


def test_frozen_weights_are_stored_whole_if_the_given_budget_has_room():
    model, batch = wide_llama().requires_grad_(False), zoo.text(8, 32)
    model.model.layers[0].input_layernorm.requires_grad_()

    def gathered(**budget):
        plan = sw.plan(model, kwargs=batch, **split_as(dp=(4, "fsdp")), **budget)
        return sum(one.bytes for one in plan.collectives if one.of == "weights"), plan.peak_memory

    usual, peak = gathered()
    assert gathered(memory="1 GiB")[0] < usual / 1000
    assert gathered(memory=int(1.06 * peak))[0] > usual / 4

"""Blocks that recompute only their norms, activations and gates."""

from unittest import mock

import mixtures
import pytest
import torch
import zoo
from parity import assert_same_state, split_as, step_both, twins, world_of
from pool import on_ranks
from staging import step_on_loss
from torch.utils.flop_counter import FlopCounterMode

import shardwright as sw
from shardwright.planner.solve import proposals
from shardwright.planner.spmd_program import BlockPolicy
from shardwright.torch_private import peak_cpu_bytes


def in_every_block():
    def choose(estimate, _):
        return {b: BlockPolicy.RECOMPUTE_CHEAP_AND_RESHARD for _, b in estimate.sequence if b}

    return mock.patch.object(proposals, "choose_policies", choose)


def train(name, options):
    make, batch = zoo.MODELS[name]
    with in_every_block():
        model, twin = twins(make, batch(), **options)
        for _ in range(2):
            step_both(model, twin, batch())
    return sw.plan_of(model).partly_recomputed_blocks


@pytest.mark.parametrize("role", ["fsdp", "tensor", "context"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "phi3", "t5", "mixtral"])
def test_parity(name, role):
    assert min(on_ranks(3, train, name, split_as(a=(3, role)))) >= 2


def train_on_chats(make, options):
    with in_every_block():
        model, twin = twins(make, zoo.chat(), outputs="loss", **options)
        for batch in zoo.chat(), zoo.chat((4, 9, 20), left=True):
            step_on_loss(model, twin, batch)


@pytest.mark.parametrize("make", [zoo.llama, mixtures.qwen])
def test_with_dead_rows(make):
    options = split_as(a=(2, "fsdp"), b=(2, "tensor"))
    on_ranks(world_of(options), train_on_chats, make, options)


def deep():
    return zoo.llama(num_hidden_layers=8, intermediate_size=168)


def under_a_budget(share, dtype, microbatches):
    batch, options = zoo.text(8, 128), split_as(a=(2, "data")) | {"optimizer": "sgd"}
    options |= {"outputs": "loss", "microbatches": microbatches}
    roomy = sw.plan(deep().to(dtype), kwargs=batch, **options)
    found = []
    for memory in None, int(share * roomy.peak_memory):
        model, _ = twins(lambda: deep().to(dtype), batch, memory=memory, **options)
        with FlopCounterMode(display=False) as counter:
            model(**batch).loss.backward()
        model.zero_grad()
        peak = peak_cpu_bytes(lambda model=model: model(**batch).loss.backward())
        found.append((counter.get_total_flops(), peak, sw.plan_of(model)))
    return found


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_budget_is_met_with_no_more_arithmetic(dtype, microbatches):
    (flops, peak, _), (lean_flops, lean_peak, plan) = on_ranks(
        2, under_a_budget, 0.8, dtype, microbatches
    )[0]
    assert plan.partly_recomputed_blocks and not plan.recomputed_blocks
    assert "recompute only their norms" in str(plan)
    assert lean_flops == flops or microbatches > 1  # the counter misses products in place
    assert lean_peak < 0.9 * peak and lean_peak <= plan.memory_budget


def backward_in_other_ways():
    def make():
        return zoo.llama(attn_implementation="eager")

    with in_every_block():
        model, twin = twins(make, batch := zoo.text(), **split_as(a=(2, "data")))
    for one in model, twin:
        loss = one(**batch).loss
        loss.backward(retain_graph=True)
        (grad,) = torch.autograd.grad(loss, one.model.embed_tokens.weight, create_graph=True)
        grad.square().sum().backward()
        with torch.autograd.graph.save_on_cpu():
            one(**batch).loss.backward()
    assert_same_state(model, twin)


def test_a_repeated_and_a_second_backward():
    on_ranks(2, backward_in_other_ways)


class Correlation(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, x):
        one = torch.complex(self.first(x), self.second(x)).exp()
        return (one * (one * 2j).conj()).imag + (one.sin() * (one + 1).conj()).real


def with_conjugates():
    def make():
        return torch.nn.Sequential(Correlation(), Correlation())

    with in_every_block():
        batch = {"input": torch.randn(4, 8) / 4}
        step_both(*twins(make, batch, **split_as(a=(2, "data"))), batch)


def test_a_conjugate_view_keeps_its_sign():
    on_ranks(2, with_conjugates)

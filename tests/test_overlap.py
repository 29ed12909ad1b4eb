"""Collectives on activations that travel in chunks, beside the products that they belong to."""

from dataclasses import replace
from unittest import mock

import peft
import pytest
import torch
import zoo
from parity import split_as, twins, world_of
from pool import on_ranks
from staging import step_on_loss
from torch.utils.flop_counter import FlopCounterMode

import shardwright as sw
from shardwright.comm.mesh_context import MeshContext
from shardwright.layout.placements import FactorShard, Unsharded, local_shape
from shardwright.runtime import overlapped
from shardwright.runtime.async_redistribute import _Message
from shardwright.runtime.redistribute import plan_redistribution, redistribute

# Products take about as long as the collectives, and latencies are short.
LATENCIES = dict.fromkeys(("node_latency", "network_latency"), 1e-4) | {"op_latency": 0}
SLOW = replace(
    sw.Cluster.load("cpu"),
    **LATENCIES,
    overlap=0.9,
    single_flops=1e7,
    node_bandwidth=1e6,
    network_bandwidth=1e6,
)
TENSOR = split_as(a=(2, "tensor"))


def llama(**changes):
    return zoo.llama(num_hidden_layers=5, **changes)


def with_bias():
    return llama(attention_bias=True, mlp_bias=True)


def with_lora():
    config = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    return peft.get_peft_model(llama(), config)


def train(make, options, batch=lambda: zoo.text(4)):
    """The kinds of collective that travelled in chunks."""
    with mock.patch.object(overlapped, "start_steps", wraps=overlapped.start_steps) as start:
        model, twin = twins(make, batch(), cluster=SLOW, **options)
        for _ in range(2):
            step_on_loss(model, twin, batch())
    calls = (call.args for call in start.call_args_list)
    return {step.move.value for steps, _, chunks in calls if chunks > 1 for step in steps}


@pytest.mark.parametrize("make", [llama, with_bias, with_lora, zoo.bart])
def test_parity(make):
    assert all(on_ranks(2, train, make, TENSOR))


@pytest.mark.parametrize(
    "options",
    [
        TENSOR | {"recompute": "full"},
        split_as(a=(2, "fsdp"), b=(2, "tensor")),
        split_as(a=(2, "pipeline"), b=(2, "tensor")) | {"microbatches": 2},
    ],
)
@pytest.mark.parametrize("batch", [lambda: zoo.text(4), zoo.chat])
def test_beside_other_choices(options, batch):
    on_ranks(world_of(options), train, with_bias, options | {"outputs": "loss"}, batch)


def both_routines(source, target):
    """Against the same move and products, one after the other, and with second derivatives."""
    mesh_ctx, shape = MeshContext(sw.init_mesh(a=3)), (2, 5, 8)
    layouts = [(FactorShard(p) if isinstance(p, int) else Unsharded(p),) for p in (source, target)]
    plan = plan_redistribution(*layouts, shape, mesh_ctx)
    torch.manual_seed(torch.distributed.get_rank())
    x = torch.randn(local_shape(shape, layouts[0], (3,), mesh_ctx.coordinate), dtype=torch.double)
    held = [torch.randn(size, dtype=torch.double) for size in [(8, 8), (8,), (8, 8)]]
    x, *held = (one.requires_grad_() for one in (x, *held))
    linear = torch.nn.functional.linear

    def apart():
        moved = redistribute(plan, x)
        return (
            linear(moved, *held[:2]),
            linear(moved, held[2]),
            redistribute(plan, linear(x, *held[:2])),
        )

    def together():
        outs = overlapped.move_then_linears(plan, 4, x, *held, None)
        return *outs, overlapped.linear_then_move(plan, 2, x, *held[:2])

    def derivatives(run):
        outs = run()
        loss = sum(out.sin().sum() for out in outs)
        plain = torch.autograd.grad(loss, [x, *held], retain_graph=True)
        first = torch.autograd.grad(loss, [x, *held], create_graph=True)
        return outs, plain, torch.autograd.grad(sum(g.square().sum() for g in first), [x, *held])

    torch.testing.assert_close(derivatives(together), derivatives(apart))


@pytest.mark.parametrize(
    "move", [("whole", "shared"), ("partial", "whole"), (1, "shared"), ("partial", 0), (0, 1)]
)
def test_each_move_with_uneven_shards(move):
    on_ranks(3, both_routines, *move)


def test_the_estimate_counts_what_hides():
    waits = [
        sw.plan(llama(), kwargs=zoo.text(4), cluster=replace(SLOW, overlap=overlap), **TENSOR)
        for overlap in (0.0, 0.9)
    ]
    exposed, hidden = (plan.step_time - plan.compute_time for plan in waits)
    assert hidden < 0.8 * exposed


def order_of_hops():
    """In backward, whether a block's product lies between each collective's start and its wait."""
    options = split_as(a=(2, "data"), b=(2, "fsdp"))
    model, twin = twins(llama, zoo.text(4), **options)
    step_on_loss(model, twin, zoo.text(4))
    loss, hidden = model(**zoo.text(4)).loss, []
    start = _Message.start

    def watched(message, *args):
        pending, before = start(message, *args), counter.get_total_flops()
        move = message._move.value
        note = lambda: hidden.append((move, counter.get_total_flops() > before))  # noqa: E731
        return pending._replace(wait=lambda: (note(), pending.wait()))

    with FlopCounterMode(display=False) as counter, mock.patch.object(_Message, "start", watched):
        loss.backward()
    return hidden


def test_both_hops_of_a_bucket_run_beside_a_block():
    hidden = on_ranks(4, order_of_hops)[0]
    assert hidden.count(("reduce-scatter", True)) >= 4
    assert hidden.count(("all-reduce", True)) >= 3

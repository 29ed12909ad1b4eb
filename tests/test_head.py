"""The head and its loss as one op."""

import copy

import pytest
import torch
import transformers
import zoo
from heads import (
    CLASSES,
    FUSED,
    Tiny,
    batch,
    capped_and_smoothed,
    over_tokens,
    shifted,
    transposed,
    with_class_weights,
    with_z_loss,
)
from parity import assert_same, assert_same_state, capture, split_as, step_both, twins, world_of
from pool import on_ranks
from staging import step_on_loss

from shardwright.ir.head import HeadLoss
from shardwright.runtime.kernels.head import Way, way_for
from shardwright.torch_private import peak_cpu_bytes


def heads_in(model, inputs):
    nodes = capture(model, model.forward, kwargs=inputs, loss_only=True).graph.nodes
    return [node.op for node in nodes if isinstance(node.op, HeadLoss)]


def train(loss, options, shape=(4, 600, CLASSES), **more):
    model, twin = twins(lambda: Tiny(loss, shape[2], **more), batch(*shape), **options)
    assert len(heads_in(twin, batch(*shape))) == (loss in (*FUSED, transposed))
    step_both(model, twin, batch(*shape))
    with torch.no_grad():
        inputs = batch(*shape)
        assert_same(model(**inputs), twin(**inputs))


def test_the_sizes_here_take_each_way():
    summed = HeadLoss(torch.float32, is_summed=True)
    assert way_for(summed, torch.float32, 1200, CLASSES, 8) is Way.EARLY
    assert way_for(summed, torch.float16, 1200, CLASSES, 8) is Way.AGAIN
    assert way_for(HeadLoss(torch.float32), torch.float32, 1200, CLASSES, 8) is Way.AGAIN
    assert way_for(summed, torch.float32, 15, 13, 8) is Way.KEPT


@pytest.mark.parametrize("role", ["data", "tensor"])
@pytest.mark.parametrize("loss", FUSED)
def test_in_chunks(loss, role):
    on_ranks(2, train, loss, split_as(a=(2, role)))


@pytest.mark.parametrize("loss", [*FUSED, transposed, with_z_loss, with_class_weights, over_tokens])
def test_small_and_uneven(loss):
    for role in "fsdp", "tensor", "context":
        on_ranks(3, train, loss, split_as(a=(3, role)), (2, 5, 13))


@pytest.mark.parametrize(
    "options",
    [
        split_as(a=(2, "fsdp"), b=(2, "tensor")),
        split_as(a=(3, "context")),
        split_as(a=(2, "pipeline")) | {"microbatches": 2, "outputs": "loss"},
    ],
)
def test_tied(options):
    on_ranks(world_of(options), train, shifted, options, tied=True)


def backward_in_other_ways(role):
    inputs = batch()
    model, twin = twins(lambda: Tiny(shifted), inputs, **split_as(a=(2, role)))
    for one in model, twin:
        loss = one(**inputs)
        (loss * 3).backward(retain_graph=True)
        loss.backward()
        (grad,) = torch.autograd.grad(one(**inputs), one.table.weight, create_graph=True)
        (grad.square().sum() * 1e3).backward()
    assert_same_state(model, twin)


@pytest.mark.parametrize("role", ["data", "tensor"])
def test_a_scaled_a_repeated_and_a_second_backward(role):
    on_ranks(2, backward_in_other_ways, role)


def in_half_precision(dtype, role):
    inputs = batch()
    model, twin = twins(
        lambda: Tiny(capped_and_smoothed).to(dtype), inputs, **split_as(a=(2, role))
    )
    exact = copy.deepcopy(twin).float()
    for one in model, twin, exact:
        (one(**inputs) * 1024).backward()
    for name, wanted in exact.named_parameters():
        ours = model.get_parameter(name).grad.full_tensor() - wanted.grad
        assert ours.norm() < 2 * (twin.get_parameter(name).grad - wanted.grad).norm(), name


@pytest.mark.parametrize("role", ["data", "tensor"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_halves_round_about_as_on_one_device(dtype, role):
    on_ranks(2, in_half_precision, dtype, role)


def peak_over_logits():
    inputs = batch(8, 1024)
    model, _ = twins(lambda: Tiny(shifted), inputs, **split_as(a=(2, "data")))
    return peak_cpu_bytes(lambda: model(**inputs).backward()) / (4 * 1024 * CLASSES * 4)


def test_no_rank_holds_its_logits():
    assert max(on_ranks(2, peak_over_logits)) < 0.2


def soft_capped():
    return zoo.causal(transformers.Gemma2Config, head_dim=8, final_logit_softcapping=2.0)


def train_stock(make):
    model, twin = twins(make, zoo.text(), **split_as(a=(2, "tensor")), outputs="loss")
    assert len(heads_in(twin, zoo.text())) == 1
    step_on_loss(model, twin, zoo.padded_text())


@pytest.mark.parametrize("make", [zoo.llama, zoo.gpt2, soft_capped, zoo.t5])
def test_stock_models(make):
    on_ranks(2, train_stock, make)


def without_labels(role):
    inputs = batch() | {"labels": torch.full((4, 600), -100)}
    step_both(*twins(lambda: Tiny(shifted), inputs, **split_as(a=(2, role))), inputs)


@pytest.mark.parametrize("role", ["data", "tensor"])
def test_a_batch_without_labels_gives_gradients_of_zero(role):
    on_ranks(2, without_labels, role)

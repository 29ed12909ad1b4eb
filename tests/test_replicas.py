"""Ranks that would update their replicas differently get an error before the weights diverge."""

import pytest
import torch
import torch.distributed as dist
from parity import split_as
from pool import on_ranks
from torch import nn

import shardwright as sw


class TwoOutputs(nn.Sequential):
    def __init__(self, has_loss=False):
        super().__init__(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 4))
        self.has_loss = has_loss

    def forward(self, x):
        output = super().forward(x)
        return output.square().mean() if self.has_loss else output.tanh(), output


def build_model(role, has_loss=False):
    x = torch.randn(4, 6)
    model = sw.parallelize(TwoOutputs(has_loss), x, **split_as(ranks=(2, role)))
    return model, x, torch.optim.SGD(model.parameters(), 0.1)


def train_step(model, x, optimizer, compute_loss=lambda first, _: first.sum()):
    optimizer.zero_grad()
    compute_loss(*model(x)).backward()
    optimizer.step()


def assert_replicas_equal(model):
    states = [None, None]
    dist.all_gather_object(states, sw.gather(model.state_dict()))
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(("role", "has_loss"), [("tensor", False), ("data", True)])
def test_loss_that_differs_by_rank_raises_before_the_step(role, has_loss):
    def run():
        model, x, optimizer = build_model(role, has_loss)
        rewards = torch.arange(4.0).roll(dist.get_rank())[:, None]
        train_step(model, x, optimizer)
        for compute_loss in (
            lambda first, _: first.sum() * (1 + dist.get_rank()),
            lambda first, second: first.sum() + (sw.gather(second) * rewards).sum(),
            lambda first, second: (first * rewards[0]).sum() + second.sum(),
            lambda _, second: (second * torch.ones(4, 4) * rewards).sum(),
        ):
            with pytest.raises(sw.ShardingError, match=r"different gradients|plain tensors"):
                train_step(model, x, optimizer, compute_loss)
            assert_replicas_equal(model)
        train_step(model, x, optimizer, lambda x, _: x.sum() * (1 + 1e-6 * dist.get_rank()))

    on_ranks(2, run)


def test_hyperparameters_that_differ_by_rank_raise_before_the_step():
    def run():
        model, x, optimizer = build_model("data")
        momentum = 0.5 + dist.get_rank() / 4
        with pytest.raises(sw.ShardingError, match=r"momentum=0\.5 and rank 1 has momentum=0\.75"):
            train_step(model, x, torch.optim.SGD(model.parameters(), 0.1, momentum))
        train_step(model, x, optimizer)
        control = model[0].weight.sharding.mesh_ctx.control
        sync_count = control.syncs
        train_step(model, x, optimizer)
        assert control.syncs - sync_count == 2  # forward's and backward's
        optimizer.param_groups[0]["lr"] /= 1 + dist.get_rank()
        with pytest.raises(sw.ShardingError, match=r"lr=0\.1 and rank 1 has lr=0\.05"):
            train_step(model, x, optimizer)
        assert_replicas_equal(model)

    on_ranks(2, run)


def test_scalars_that_differ_by_rank_raise_in_the_next_exchange():
    def run():
        model, x, _ = build_model("data", has_loss=True)
        scale = 2.0 + dist.get_rank()
        with pytest.raises(sw.ShardingError, match=r"mul\S* with 2\.0 and rank 1 has \S+ with 3"):
            (model(x)[1] * scale).sum().backward()
        model(x)[0].backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        if dist.get_rank() == 0:
            assert (norm / 2).item() > 0  # as for a log line
            assert (torch.stack([norm, norm]) * 2).mean().item() > 0
        model(x)
        nn.utils.clip_grad_norm_(model.parameters(), scale)
        with pytest.raises(sw.ShardingError, match="same Python scalars"):
            model(x)

    on_ranks(2, run)


@pytest.mark.parametrize("role", ["data", "fsdp"])
def test_backward_through_view_that_differs_by_rank_raises(role):
    def run():
        model, x, optimizer = build_model(role)
        weight, rank = model[0].weight, dist.get_rank()
        train_step(model, x, optimizer)
        for get_view in (
            lambda: weight[rank],
            lambda: weight[:, rank : rank + 2],
            lambda: weight.unbind(1)[rank],
        ):
            with pytest.raises(sw.ShardingError, match="Ranks"):
                train_step(model, x, optimizer, lambda y, _, f=get_view: y.sum() + f().sum())
            assert_replicas_equal(model)

    on_ranks(2, run)

"""Dropout, noise and initialisation."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parity import split_as, whole
from pool import on_ranks
from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.utils.checkpoint import checkpoint

import shardwright as sw


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.eye(64))

    def forward(self, x):
        h = x @ self.weight
        return F.dropout(h, 0.5), F.dropout(h, 0.5), h * 0 + torch.randn_like(h)


def draw_twice(seed_of_rank):
    x = torch.ones(7, 64)
    model = sw.parallelize(
        Noisy(),
        x,
        **split_as(dp=(2, "data"), spare=(2, "data")),
        out_placements=[Shard(0), Replicate()],
    )
    torch.manual_seed(seed_of_rank(dist.get_rank()))
    return [[out.to_local().detach() for out in model(x)] for _ in range(2)], torch.rand(())


def test_replicas_draw_alike_and_shards_ops_and_steps_do_not():
    def run():
        x = torch.ones(1, 64)  # nothing to split, so every rank is a replica
        model = sw.parallelize(Noisy(), x, **split_as(dp=(4, "data")))
        torch.manual_seed(dist.get_rank())
        return torch.stack(model(x)).detach()

    first, *others = on_ranks(4, run)
    assert all(torch.equal(first, other) for other in others)
    (step, later), _ = on_ranks(4, draw_twice, lambda rank: rank)[0]
    assert not torch.equal(step[0][:2], step[0][2:]) and not torch.equal(step[2][:2], step[2][2:])
    assert not torch.equal(step[0], step[1]) and not torch.equal(step[0], later[0])
    assert step[0].mean() == pytest.approx(1, abs=0.25) and step[2].std() == pytest.approx(
        1, abs=0.2
    )


def test_a_seed_repeats_a_run_and_generators_stay_together():
    runs = [on_ranks(4, draw_twice, lambda rank, seed=seed: seed) for seed in (5, 5, 6)]
    masks = [run[0][0][1][0] for run in runs]
    assert torch.equal(masks[0], masks[1]) and not torch.equal(masks[0], masks[2])
    assert len({after.item() for _, after in runs[0]}) == 1  # although their shards differ in size


class Recomputed(nn.Linear):
    def forward(self, x):
        return checkpoint(
            lambda h: F.dropout(h, 0.5).square(), super().forward(x), use_reentrant=False
        )


@pytest.mark.parametrize("outside", [False, True])
def test_recomputation_repeats_the_draw(outside):
    def run():
        model, x = Recomputed(1, 32), torch.zeros(6, 1)
        nn.init.ones_(model.bias)
        sw.parallelize(model, x, **split_as(dp=(2, "data")))
        torch.manual_seed(dist.get_rank())
        out = checkpoint(model, x, use_reentrant=False) if outside else model(x)
        out.sum().backward()
        torch.testing.assert_close(whole(model.bias.grad), 2 * out.sum(0))

    on_ranks(2, run)


def initialise(model):
    torch.manual_seed(3 + (dist.get_rank() if dist.is_initialized() else 0))
    embedding, first, second, third, fourth = model
    for layer, fill in ((third, nn.init.orthogonal_), (fourth, nn.init.eye_)):
        fill(layer.weight)
        nn.init.constant_(layer.bias, 0.5)
        with torch.no_grad():
            layer.bias[1:4].normal_()
            layer.weight[3, 1] = 7
    nn.init.normal_(embedding.weight, std=0.02)
    embedding.weight.data[2].zero_()
    first.reset_parameters()
    nn.init.trunc_normal_(second.weight, a=-1, b=1)
    second.bias.data.uniform_(-1, 1)
    return [whole(parameter).detach() for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("world", "options"),
    [(3, split_as(dp=(3, "fsdp"))), (4, split_as(dp=(2, "fsdp"), tp=(2, "tensor")))],
)
def test_a_meta_model_initialises_to_the_same_bits_on_any_mesh(world, options):
    with torch.device("meta"):
        blank = nn.Sequential(
            nn.Embedding(11, 7), *(nn.Linear(*n) for n in ((7, 10), (10, 5), (5, 6), (6, 6)))
        )

    def run():
        ids = torch.zeros(4, 3, dtype=torch.long)
        model = sw.parallelize(copy.deepcopy(blank), ids, **options)
        with pytest.raises(sw.ShardingError, match="to_empty"):
            model(ids)
        values = initialise(model.to_empty(device="cpu"))
        assert model(ids).isfinite().all()
        return values

    wanted = initialise(copy.deepcopy(blank).to_empty(device="cpu"))
    for got in on_ranks(world, run):
        assert all(map(torch.equal, got, wanted))

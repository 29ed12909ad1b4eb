"""On GPUs, gradients that differ between ranks raise before the optimizer steps."""

import pytest
import torch
import torch.distributed as dist
from on_gpu import gpu_mesh
from pool import on_gpus
from torch import nn

import shardwright as sw


def train_with_rank_dependent_loss():
    model, x = nn.Linear(6, 4).cuda(), torch.randn(4, 6).cuda()
    sw.parallelize(model, x, mesh=gpu_mesh(ranks=2), roles={"ranks": "data"}, compile=False)
    optimizer, control = (
        torch.optim.SGD(model.parameters(), 0.1),
        model.weight.sharding.mesh_ctx.control,
    )
    for _ in range(2):
        model(x).square().sum().backward()
        sync_count = control.syncs
        optimizer.step()
    assert control.syncs == sync_count
    expected = model.weight.to_local().clone()
    (model(x).sum() * (1 + dist.get_rank())).backward()
    with pytest.raises(sw.ShardingError, match="different gradients"):
        optimizer.step()
    assert torch.equal(model.weight.to_local(), expected)


def test_rank_dependent_loss_raises_before_the_step():
    on_gpus(2, train_with_rank_dependent_loss)

"""Code that was written for unsharded weights and gradients, run on sharded ones."""

import math
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from parity import Around, assert_same, assert_same_state, loss_of, small_batch, split_as, twins
from pool import on_ranks
from torch import nn

import shardwright as sw

MESHES = [split_as(dp=(3, "fsdp")), split_as(dp=(2, "data"), tp=(2, "tensor"))]


def swap_data(m, w):
    kept = w.data
    w.data = torch.zeros_like(w)
    total = w.sum().item()
    w.data = kept
    return total


def assign(owner, name, value):
    setattr(owner, name, value)


def read_on_one_rank(m, w):
    total = w.grad.sum()
    return total.item() if dist.get_rank() == 0 else None


def extremes(m, w):
    few = m.last.weight.grad  # some of its pieces are empty
    finite = (few.max() - few.amin() + (few > 0).max()).item()
    spoilt = torch.ones(w.shape)
    spoilt[-1, -1] = torch.nan
    return finite + math.isnan(torch.empty_like(w).copy_(spoilt).abs().max().item())


def share_memory(m, w):
    master = torch.full(w.shape, 0.1)
    w.data = master
    master[:3] *= 2


def copy_to_bfloat16(m, w):
    low = torch.empty_like(w, dtype=torch.bfloat16)
    torch._foreach_copy_([low], [w])
    return low.float().sum().item()


def with_a_plain_parameter(m, w):
    unsharded = nn.Parameter(torch.ones(3))
    unsharded.grad = torch.full((3,), 2.0)
    norm = nn.utils.clip_grad_norm_([unsharded, *m.parameters()], 0.5, foreach=True)
    torch.optim.AdamW([unsharded, *m.parameters()], foreach=True).step()
    return norm.item() + unsharded.grad.sum().item()


def listed_twice(m, w):
    optimizer = torch.optim.Adam([w], 0.1)
    optimizer.param_groups[0]["params"].append(w)
    optimizer.step()


USES = {
    "sum": lambda m, w: w.grad.square().sum().item(),
    "mean": lambda m, w: float(w.grad.mean()),
    "max": lambda m, w: w.grad.abs().max().item(),
    "count": lambda m, w: int((w.grad > 0).sum()) + w.grad.count_nonzero().item(),
    "along dims": lambda m, w: w.grad.sum((0, 1), keepdim=True).item(),
    "norms": lambda m, w: w.grad.norm(0).item() + w.grad.norm(dim=0).square_().sum().item(),
    "read on one rank": read_on_one_rank,
    "data": lambda m, w: assign(w, "data", w.data - 0.5 * w.grad),
    "data of grad": lambda m, w: assign(w.grad, "data", w.grad.data * 0.1),
    "new grad": lambda m, w: assign(w, "grad", w.grad / 2),
    "grad in place": lambda m, w: w.grad.data.div_(2).norm().item(),
    "swap": swap_data,
    "extremes": extremes,
    "low copy": copy_to_bfloat16,
    "shape on one rank": lambda m, w: dist.get_rank() or w.grad.shape[0],
    "vector": lambda m, w: nn.utils.vector_to_parameters(
        2 * nn.utils.parameters_to_vector(m.parameters()), m.parameters()
    ),
    "clip": with_a_plain_parameter,
    "noise": lambda m, w: w.add_(torch.randn_like(w)).bernoulli_(0.5).sum().item(),
    "draws": lambda m, w: w.log_normal_().sum().item(),
    "orthogonal": lambda m, w: nn.init.orthogonal_(m.last.weight).sum().item(),
    "shared memory": share_memory,
    "diagonal": lambda m, w: w.diagonal().zero_().sum().item(),
    "listed twice": listed_twice,
}


@pytest.mark.parametrize("deferred", [False, True], ids=["reduced", "deferred"])
@pytest.mark.parametrize("options", MESHES, ids=["fsdp", "data-tensor"])
def test_each_use_does_what_it_does_in_one_process(options, deferred):
    def run():
        model, twin = twins(lambda: Around(lambda m, h: h.tanh()), small_batch(), **options)
        for name, use in USES.items():
            torch.manual_seed(len(name))
            batch, results = small_batch(), []
            for m in (model, twin):
                m.zero_grad()
                with sw.no_sync(m) if deferred else nullcontext():
                    loss_of(m(**batch)).backward()
                torch.manual_seed(1 + (m is model) * dist.get_rank())  # the first rank's decides
                with torch.no_grad():
                    results.append(use(m, m.first.weight) or 0)
            assert results[0] == pytest.approx(results[1], rel=1e-4, abs=1e-6), name
            assert_same_state(model, twin)
            assert_same(model(**batch), twin(**batch), name)

    on_ranks(torch.Size(options["mesh"].values()).numel(), run)


def test_hooks_and_penalties_see_each_backward_under_no_sync():
    def run():
        models = twins(lambda: Around(lambda m, h: h.tanh()), batch := small_batch(), **MESHES[0])
        for m in models:
            m.first.weight.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
            for _ in range(2):
                with sw.no_sync(m):
                    loss_of(m(**batch)).backward()
            m.last.weight.square().sum().backward(create_graph=True)
            loss_of(m(**batch)).backward()
        assert_same_state(*models)

    on_ranks(3, run)


def test_data_of_another_shape_is_refused():
    def run():
        model = sw.parallelize(nn.Linear(4, 4), torch.ones(3, 4), **MESHES[0])
        with pytest.raises(sw.ShardingError, match=r"cannot take data of shape \[5, 4\]"):
            model.weight.data = torch.ones(5, 4)

    on_ranks(3, run)


def test_a_fused_step_on_weights_in_another_memory_format():
    def run():
        batch = {"input": torch.randn(2, 3, 4, 4)}
        models = twins(lambda: nn.Conv2d(3, 8, 2), batch, **MESHES[0])
        for m in models:
            m.to(memory_format=torch.channels_last)
            loss_of(m(**batch)).backward()
            torch.optim.SGD(m.parameters(), 0.1, fused=True).step()
        assert_same_state(*models)

    on_ranks(3, run)

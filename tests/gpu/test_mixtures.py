"""Mixtures of experts on GPUs, beside one process."""

from dataclasses import replace
from functools import partial
from unittest import mock

import mixtures
import pytest
import torch
import zoo
from mixtures import Stack, rows
from on_gpu import gpu_mesh, to_gpu
from parity import step_both, twins
from pool import on_gpus

import shardwright as sw
from shardwright.planner.cost import experts as costs
from shardwright.runtime.experts.routes import Peers


def sharded(make, batch, roles, **options):
    axes = dict(zip("ab", roles.split(), strict=False))
    mesh = gpu_mesh(**dict.fromkeys(axes, 2))
    return twins(lambda: make().cuda(), to_gpu(batch), mesh=mesh, roles=axes, **options)


def train(name, roles, recompute):
    model, twin = sharded(getattr(mixtures, name), zoo.padded_text(), roles, recompute=recompute)
    for _ in range(2):
        step_both(model, twin, to_gpu(zoo.padded_text()) | {"output_router_logits": True})


@pytest.mark.parametrize(
    ("name", "roles", "recompute"),
    [
        ("qwen", "expert", "none"),
        ("gpt_oss", "expert", "full"),
        ("deepseek", "fsdp expert", "full"),
        ("with_shared_experts", "expert expert", "none"),
        ("qwen", "expert tensor", "none"),
    ],
)
def test_parity(name, roles, recompute):
    on_gpus(2 ** len(roles.split()), train, name, roles, recompute)


def all_to_one_rank(imbalance):
    cluster = replace(sw.Cluster.load("h100"), overlap=0.9)
    make, batch = partial(Stack, experts=8, favoured=2), rows(4, 200)
    with mock.patch.object(costs, "_CHUNKS", [2]):
        model, twin = sharded(make, batch, "expert", imbalance=imbalance, cluster=cluster)
    step_both(model, twin, to_gpu(batch))


@pytest.mark.parametrize("imbalance", [1, 2], ids=["in rounds", "in chunks"])
def test_a_rank_with_all_tokens_and_one_with_none(imbalance):
    on_gpus(2, all_to_one_rank, imbalance)


def waits_in_bfloat16(role):
    """Every expert is chosen, so that rounding cannot change the choice."""
    batch = {"x": rows(width=16)["x"].bfloat16()}
    make = partial(Stack, width=16, top_k=4)
    model, twin = sharded(lambda: make().bfloat16(), batch, role, recompute="full")
    with mock.patch.object(Peers, "routes", autospec=True, side_effect=Peers.routes) as routes:
        step_both(model, twin, to_gpu(batch), tolerance=5e-2)
    return routes.call_count, torch.cuda.get_device_capability()[0] in (9, 10)


@pytest.mark.parametrize("role", ["expert", "fsdp"])
def test_a_layer_waits_once_and_not_at_all_where_tokens_stay(role):
    waits, has_grouped_kernel = on_gpus(2, waits_in_bfloat16, role)[0]
    assert waits == (0 if role == "fsdp" and has_grouped_kernel else 2)

"""Ranks mean the same tensor by the same name, or get an error."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from parity import assert_same, assert_same_state, small_batch, split_as, step_both
from pool import on_ranks
from torch import nn

import shardwright as sw
from shardwright.comm.checksums import checksum

FSDP = split_as(dp=(2, "fsdp"))


class InAnyOrder(nn.Module):
    def __init__(self, order):
        super().__init__()
        torch.manual_seed(0)
        parts = {}
        for name in "ab":
            parts[f"{name}_layer"] = nn.Linear(6, 6)
            parts[f"{name}_weight"] = nn.Parameter(torch.randn(6))
            parts[f"{name}_buffer"] = nn.Buffer(torch.randn(6))
            parts[f"{name}_plain"] = torch.randn(6)
        for name in list(parts)[::order]:
            setattr(self, name, parts[name])

    def forward(self, x):
        x = self.a_layer(x * self.a_weight + self.a_buffer) * self.a_plain
        return self.b_layer(x * self.b_weight + self.b_buffer) * self.b_plain


def test_parts_registered_in_another_order_keep_their_own_values():
    def run():
        batch, twin = small_batch(), InAnyOrder(1)
        model = sw.parallelize(InAnyOrder(-1 if dist.get_rank() else 1), kwargs=batch, **FSDP)
        step_both(model, twin, batch)

    on_ranks(2, run)


def test_a_tensor_that_only_one_rank_has_is_named():
    def run():
        model = InAnyOrder(1)
        if dist.get_rank():
            model.a_layer.scale = torch.ones(2)
        with pytest.raises(sw.ShardingError, match=r"rank 1 has a_layer\.scale"):
            sw.parallelize(model, kwargs=small_batch(), **FSDP)

    on_ranks(2, run)


def test_clipping_takes_parameters_in_any_order():
    def run():
        batch, twin = small_batch(), InAnyOrder(1)
        model = sw.parallelize(InAnyOrder(1), kwargs=batch, **FSDP)
        norms = []
        for one in model, twin:
            one(**batch).square().sum().backward()
            weights = list(one.parameters())[:: -1 if dist.get_rank() else 1]
            norms.append(nn.utils.clip_grad_norm_(weights, 0.1, foreach=True))
        assert_same(*norms)
        assert_same_state(model, twin)
        derived = [2 * model.a_layer.weight.detach(), 2 * model.a_weight.detach()]
        total = nn.utils.get_total_norm(derived[:: -1 if dist.get_rank() else 1], foreach=True)
        assert_same(total, nn.utils.get_total_norm(sw.gather(derived)))

    on_ranks(2, run)


class Heads(nn.ModuleDict):
    def forward(self, x, task):
        return self[task](x)


def test_ranks_that_read_different_weights_of_one_shape_are_refused():
    def run():
        torch.manual_seed(0)
        x, model = torch.randn(4, 6), Heads({name: nn.Linear(6, 6) for name in "ab"})
        twin = copy.deepcopy(model)
        sw.parallelize(model, (x, "a"), **FSDP)
        for task in "ab":  # before both have a program, and after
            with pytest.raises(sw.ShardingError, match="the tensors that those read"):
                model(x, "ab"[dist.get_rank()])
            assert_same(model(x, task), twin(x, task))

    on_ranks(2, run)


@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float64, torch.complex64])
@pytest.mark.parametrize("length", [1, 1000, (1 << 20) + 3])
def test_a_checksum_sees_every_element_and_no_layout(dtype, length):
    draw = random.Random(0)
    x = (torch.arange(length + 1) % 3).to(dtype)[1:]
    assert checksum(x) == checksum(x.clone()) == checksum(torch.stack([x, x], 1)[:, 0])
    for at in (0, length - 1, *(draw.randrange(length) for _ in range(5))):
        changed = x.clone()
        changed[at] = not x[at]
        assert checksum(changed) != checksum(x)
    assert length == 1 or checksum(x.roll(1)) != checksum(x)

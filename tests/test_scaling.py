"""A step's messages and host work, counted as the world grows."""

import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fresh_ranks import on_fresh_ranks, torchrun
from torch import nn

import shardwright as sw
from shardwright.comm.control import ControlGroup
from shardwright.comm.groups import Group


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))

    def forward(self, x):
        return self.layers(x).square().mean()


def warm_step(world, role):
    mesh = sw.init_mesh(dp=-1, tp=2)
    model = sw.parallelize(
        Model(), torch.ones(world, 16), mesh=mesh, roles={"dp": role, "tp": "tensor"}
    )
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(sw.join_batch(model, torch.ones(2, 16))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(3):
        step()
    return model, step


def under_the_fake_group(world, role):
    """The lines of Python that a steady step runs, and the control messages that it sends."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world)
    model, step = warm_step(world, role)
    lines, sent = 0, []

    def trace(frame, event, arg):
        nonlocal lines
        # Newer torch has its fake group in Python, where it fills in each rank's part.
        lines += frame.f_globals.get("__name__") != "torch.distributed._backends.fake"
        return trace

    def echo(sends, receives):  # as if every rank had the same numbers
        for (_, own), (_, theirs) in zip(sends, receives, strict=True):
            sent.append(own.nbytes)
            theirs.copy_(own)
        return lambda: None

    sys.settrace(trace)
    step()
    sys.settrace(None)
    model.forward.owner.control._group = SimpleNamespace(size=world, index=0, exchange=echo)
    step()  # an optimizer's first step among ranks makes one more exchange
    sent.clear()
    step()
    dist.destroy_process_group()
    return lines, sent


@pytest.mark.parametrize("role", ["data", "fsdp"])
def test_a_step_runs_no_more_python_and_log_n_messages_in_a_larger_world(role):
    def run():
        return [under_the_fake_group(world, role) for world in (64, 4096)]

    [[(few_lines, few), (lines, many)]] = on_fresh_ranks(run, [{"CUDA_VISIBLE_DEVICES": ""}])
    assert lines <= 1.02 * few_lines
    assert len(many) == 2 * len(few) <= 5 * 12  # two in join_batch, the call, backward, clipping
    assert max(many) == max(few) == 8 * (7 + 7)  # a check's numbers, and the replica log's


def reduce_among_the_first(size):
    rank = dist.get_rank()
    if rank >= size:
        return
    group = ControlGroup.among(range(size))
    with mock.patch.object(
        Group, "exchange", autospec=True, side_effect=Group.exchange
    ) as exchange:
        assert group.largest([rank, -rank, 1 << 62]) == [size - 1, 0, 1 << 62]
    assert sum(len(call.args[1]) for call in exchange.call_args_list) <= size.bit_length()
    assert group.largest_and_sums([rank], [rank, 1]) == ([size - 1], [sum(range(size)), size])
    assert group.compare(lambda: ({}, [rank, 7]), 2) == [[r, 7] for r in range(size)]
    assert group.compare(lambda: ({}, [7]), 1) == [[7]] * size
    with pytest.raises(sw.ShardingError, match=f"rank {size - 1} has True"):
        group.compare(lambda: ({"being last": rank == size - 1}, []), 0)


def join_uneven_parts():
    mesh = sw.init_mesh(dp=3, tp=2)
    roles = {"dp": "data", "tp": "tensor"}
    model = sw.parallelize(Model(), torch.ones(6, 16), mesh=mesh, roles=roles)
    part = sw.data_shard(model).rank
    for rows in ([2, 2, 2], [3, 3, 1], [1, 1, 0], [1, 4, 2]):
        parts = [torch.full((n, 2 + i), i + 1.0) for i, n in enumerate(rows)]
        joined = sw.join_batch(model, parts[part], pad=0)
        full = torch.cat([nn.functional.pad(x, (0, 4 - x.shape[1])) for x in parts])
        assert torch.equal(sw.gather(joined), full)
        assert hasattr(joined, "placements") == (rows != [1, 4, 2])
    with pytest.raises(sw.ShardingError, match=r"lengths \[2, 3, 4\] in dim 1"):
        sw.join_batch(model, parts[part])
    with pytest.raises(sw.ShardingError, match="share part 2 of the batch"):
        sw.join_batch(model, torch.full((2, 2), dist.get_rank() == 5))
    with pytest.raises(sw.ShardingError, match="Ranks differ in the tensors that pad covers"):
        sw.join_batch(model, parts[part], pad=0 if part else None)


def test_recursive_doubling_on_real_ranks():
    def run():
        sw.init_mesh()
        for size in range(2, 7):
            reduce_among_the_first(size)
        join_uneven_parts()

    on_fresh_ranks(run, [torchrun(r, 6) | {"CUDA_VISIBLE_DEVICES": ""} for r in range(6)])

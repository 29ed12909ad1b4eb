"""A whole run on GPUs: fill from `meta`, load in parts, accumulate, clip, save, resume, export."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
import zoo
from on_gpu import gpu_mesh
from parity import assert_same
from pool import on_gpus

import shardwright as sw
from shardwright.comm.groups import Group
from shardwright.comm.mesh_context import MeshContext

STEPS = 4


def train(model, optimizer, steps):
    index, count = sw.data_shard(model)
    for step in steps:
        for last in (False, True):
            torch.manual_seed(2 * step + last)
            part = {key: x.chunk(count)[index].cuda() for key, x in zoo.padded_text(4).items()}
            with nullcontext() if last else sw.no_sync(model):
                loss = model(**sw.join_batch(model, part)).loss
                loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield loss


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def run_and_resume(folder, *roles):
    load = transformers.AutoModelForCausalLM.from_pretrained
    twin = load(folder / "start").cuda()
    wanted = list(train(twin, optimizer_of(twin), range(STEPS)))

    losses = []
    for role, steps in zip(roles, (range(2), range(2, STEPS)), strict=True):
        with torch.device("meta"):
            model = zoo.llama()
        sw.parallelize(model, kwargs=zoo.padded_text(4), mesh=gpu_mesh(a=2), roles={"a": role})
        sw.materialize(model, None if steps.start else folder / "start")
        optimizer = optimizer_of(model)
        if steps.start:
            assert sw.load_checkpoint(folder / "run", model, optimizer) == {"step": steps.start}
        losses += train(model, optimizer, steps)
        sw.save_checkpoint(folder / "run", model, optimizer, {"step": steps.stop})
    assert all(p.is_cuda for p in model.parameters())
    assert_same(torch.stack(losses), torch.stack(wanted))

    sw.export(model, folder / "end")
    for name, weight in load(folder / "end").named_parameters():
        assert_same(weight, twin.get_parameter(name), name)


@pytest.mark.parametrize("roles", ["fsdp tensor", "context data", "pipeline fsdp"])
def test_a_run_resumes_under_another_role(roles, tmp_path):
    zoo.llama().save_pretrained(tmp_path / "start")
    on_gpus(2, run_and_resume, tmp_path, *roles.split())


def save_with_torch_asynchronously(directory):
    mesh, x = gpu_mesh(a=2, b=1, c=1), torch.ones(4, 6, device="cuda")
    with mock.patch.object(Group, "all_reduce", autospec=True) as all_reduce:
        MeshContext(mesh).settle_device()  # a stage must not be the world group's first user
    assert all_reduce.call_args.args[0].process_group is dist.group.WORLD
    model = sw.parallelize(torch.nn.Linear(6, 5).cuda(), x, mesh=mesh, roles={"a": "fsdp"})
    expected, group = sw.gather(model.weight).detach().clone(), dist.new_group(backend="gloo")
    future = dcp.async_save(model.state_dict(), checkpoint_id=directory, process_group=group)
    model.weight.detach().zero_()
    future.result()
    dcp.load(model.state_dict(), checkpoint_id=directory, process_group=group)
    assert_same(model.weight, expected)


def test_async_save_copies_shards_to_the_host_on_three_axes(tmp_path):
    on_gpus(2, save_with_torch_asynchronously, tmp_path)

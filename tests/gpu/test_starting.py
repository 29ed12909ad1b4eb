"""Each rank must end up on a GPU of its own, however the job was started."""

import os
import socket
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from fresh_ranks import on_fresh_ranks, open_mpi, srun, start_own_group, torchrun
from on_gpu import gpu_mesh, needs_nccl, simulated_only
from torch import nn

import shardwright as sw
from shardwright.comm import control
from shardwright.comm.control import SyncPoint
from shardwright.comm.host_copies import to_device
from shardwright.comm.mesh_context import MeshContext

X = torch.ones(4, 8)


def without_local_rank(rank, world):
    return {"RANK": rank, "WORLD_SIZE": world, "MASTER_ADDR": "127.0.0.1"}


def on_two(function, launcher=torchrun):
    return on_fresh_ranks(function, [launcher(rank, 2) for rank in range(2)])


def train(model):
    model(X).sum().backward()
    device = next(model.parameters()).grad.to_local().device
    assert device.index == torch.cuda.current_device()
    return device.index


def shard(mesh=None):
    return train(sw.parallelize(nn.Linear(8, 8), X, mesh=mesh))


def styled():
    return train(sw.parallelize_module(nn.Linear(8, 8), gpu_mesh(tp=2), sw.ColwiseParallel()))


def auto_parallel():
    with sw.AutoParallel(nn.Linear(8, 8), lambda: torch.ones(8, 8), gpu_mesh(dp=2)) as auto:
        auto.optimize_placement()
        return train(auto.apply_placement())


ENTRIES = {
    "no mesh": shard,
    "count": lambda: shard(2),
    "dict": lambda: shard({"dp": 2}),
    "init_mesh": lambda: shard(sw.init_mesh(dp=2)),
    "own mesh": lambda: shard(gpu_mesh(dp=2)),
    "styles": styled,
    "AutoParallel": auto_parallel,
}
EARLIER = {
    "nothing": lambda: None,
    "plan": lambda: sw.plan(nn.Linear(8, 8), X, mesh=2),
    "CUDA initialised": lambda: torch.cuda.current_device(),
}


def after_own_group(earlier, entry, *backend):
    EARLIER[earlier]()
    start_own_group(*backend)
    return ENTRIES[entry]()


@needs_nccl
@pytest.mark.parametrize("entry", ENTRIES)
def test_own_nccl_group_with_cuda_initialised_too_early(entry):
    assert on_two(partial(after_own_group, "CUDA initialised", entry, "nccl")) == [0, 1]


@needs_nccl
@pytest.mark.parametrize("launcher", [torchrun, without_local_rank])
@pytest.mark.parametrize("earlier", ["nothing", "plan"])
def test_own_nccl_group(earlier, launcher):
    assert on_two(partial(after_own_group, earlier, "no mesh", "nccl"), launcher) == [0, 1]


def detect():
    return sw.Cluster.load(None).devices_per_node, torch.cuda.current_device()


@needs_nccl
def test_detection_takes_this_ranks_gpu():
    assert on_two(detect, srun) == [(2, 0), (2, 1)]


def no_backend_on_two_hosts():
    start_own_group()
    socket.gethostname = lambda: f"host{dist.get_rank()}"  # so that no Unix socket stands in
    mesh = sw.init_mesh(dp=2)
    model = sw.parallelize(nn.Linear(8, 8), X, mesh=mesh)
    return mesh.device_type, train(model), "1 per node" in str(sw.plan_of(model))


@needs_nccl
def test_own_group_without_a_backend():
    assert on_two(no_backend_on_two_hosts) == [("cuda", 0, True), ("cuda", 1, True)]


def reversed_gpus(how):
    gpu = torch.device("cuda", 1 - int(os.environ["RANK"]))
    if how == "bound":
        start_own_group("nccl", device_id=gpu)
    else:
        torch.cuda.set_device(gpu)
    return shard()


@needs_nccl
@pytest.mark.parametrize("how", ["set", "bound"])
def test_the_users_device_is_kept(how):
    assert on_two(partial(reversed_gpus, how)) == [1, 0]


@needs_nccl
@pytest.mark.parametrize("launcher", [srun, open_mpi, without_local_rank])
def test_launchers(launcher):
    assert on_two(shard, launcher) == [0, 1]


def seeing(*visible):
    return [srun(r, len(visible)) | {"CUDA_VISIBLE_DEVICES": x} for r, x in enumerate(visible)]


@needs_nccl
def test_one_visible_gpu_a_task():
    assert on_fresh_ranks(shard, seeing("0", "1")) == [0, 0]


def refused(message):
    with pytest.raises(sw.ShardingError, match=f'{message}.*CUDA_VISIBLE_DEVICES=""'):
        shard()


@pytest.mark.parametrize(
    ("visible", "message"), [("0", "Ranks 0 and 1 would share a GPU"), ("", "Rank 1 .* no GPU")]
)
def test_too_few_gpus_is_an_error_on_every_rank(visible, message):
    on_fresh_ranks(partial(refused, message), seeing("0", visible))


def save_and_load(folder):
    control._MOST_TO_CONNECT_EAGERLY = 0
    model = sw.parallelize(nn.Linear(8, 8), X, roles={"ranks": "fsdp"})
    saved = model(X)
    sw.save_checkpoint(folder, model)
    nn.init.zeros_(model.weight)
    sw.load_checkpoint(folder, model)
    assert torch.equal(model(X), saved)


@needs_nccl
def test_checkpoints_go_through_a_lazily_connected_gloo_group(tmp_path):
    on_two(partial(save_and_load, tmp_path))


def wait_in_vain():
    start_own_group("nccl", timeout=timedelta(seconds=4))
    mesh = sw.init_mesh(a=2, b=2)
    group = MeshContext(mesh).control
    if dist.get_rank() == 0:
        with pytest.raises(dist.DistBackendError, match="in 4 s"):
            dist.all_reduce(X.cuda(), group=mesh.get_group("a"))
        with pytest.raises(sw.ShardingError, match="silent for 4 s"):
            group.sync(SyncPoint.CALL)


@simulated_only  # a real timeout ends the process
def test_the_groups_timeout_holds():
    on_fresh_ranks(wait_in_vain, [torchrun(rank, 4) for rank in range(4)])


@pytest.mark.parametrize("pinned", [False, True])
def test_an_input_may_be_overwritten_once_it_is_on_its_way(pinned):
    x = torch.ones(1 << 20, pin_memory=pinned)
    moved = to_device(x, torch.device("cuda", 0))
    x.zero_()
    assert moved.is_cuda and moved.all()


@simulated_only
def test_a_lone_model_takes_inputs_without_waiting():
    import simulated_gpu

    model = sw.parallelize(nn.Linear(8, 8), X)
    with simulated_gpu.counting() as counts:
        model(X)
    assert not counts.syncs.total()

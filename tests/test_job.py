"""Launchers, and what is detected of the machine."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from fresh_ranks import LOOPBACK, hydra, on_fresh_ranks, open_mpi, srun, torchrun

import shardwright as sw
from shardwright.comm.job import Job, job_to_join, master_address

NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
SBATCH = {"SLURM_PROCID": 0, "SLURM_LOCALID": 0, "SLURM_NTASKS": 16, "SLURM_JOB_ID": 77}
THREE_NODES = srun(9, 10) | {
    "SLURM_LOCALID": 1,
    "SLURM_NODEID": 2,
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),2",
    "SLURM_STEP_NODELIST": "rack[2-3]-gpu[03,07-09],big1",
}


@pytest.fixture
def environment(monkeypatch):
    return lambda env: monkeypatch.setattr(os, "environ", {k: str(x) for k, x in env.items()})


@pytest.mark.parametrize(
    ("env", "job"),
    [
        ({}, Job()),
        (SBATCH, Job()),
        (srun(0, 4) | {"SLURM_STEP_ID": 4294967290}, Job()),  # salloc's shell
        (srun(1, 4) | {"WORLD_SIZE": 1}, Job()),
        (THREE_NODES, Job("srun", 9, 10, 1, 2)),
        (srun(1, 4) | {"WORLD_SIZE": 4, "PMI_RANK": 1, "PMI_SIZE": 4}, Job("srun", 1, 4, 1, 4)),
        (srun(0, 2) | torchrun(3, 8), Job("torchrun", 3, 8, 3, 8)),
        (srun(0, 2) | open_mpi(3, 8), Job("mpirun", 3, 8, 3, 8)),
        (srun(0, 2) | hydra(3, 8), Job("mpirun", 3, 8, 3, 8)),
    ],
)
def test_the_innermost_launcher_gives_the_rank(environment, env, job):
    environment(env)
    assert job_to_join() == job


def test_the_first_slurm_node_is_the_master_and_each_step_has_its_port(environment):
    environment(THREE_NODES)
    host, port = master_address(job_to_join())
    assert host == "rack2-gpu03"
    environment(THREE_NODES | {"SLURM_STEP_ID": 1})
    assert master_address(job_to_join())[1] != port
    environment(THREE_NODES | {"MASTER_ADDR": "localhost", "MASTER_PORT": 1234})
    assert master_address(job_to_join()) == ("localhost", 1234)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"WORLD_SIZE": 4}, "Set RANK and WORLD_SIZE"),
        ({"RANK": 2}, "set WORLD_SIZE=1"),
        (torchrun(4, 4), "RANK=4 is not a rank in a world of WORLD_SIZE=4"),
        (torchrun("one", 4), "RANK must be a whole number"),
        (torchrun(0, 2) | {"MASTER_PORT": 70000}, "MASTER_PORT must be"),
        (open_mpi(1, 4) | {"OMPI_COMM_WORLD_LOCAL_SIZE": 2}, "-x MASTER_ADDR"),
        (srun(0, 4) | {"SLURM_PTY_PORT": 1}, "without --pty"),
    ],
)
def test_an_incomplete_environment_is_refused(environment, env, message):
    environment(env)
    with pytest.raises(sw.ShardingError, match=message):
        master_address(job_to_join())


def shard_a_layer():
    x = torch.ones(4, 4)
    model = sw.parallelize(torch.nn.Linear(4, 4), x, roles={"ranks": "fsdp"})
    return dist.get_rank(), dist.get_world_size(), model(x).sum().item()


@pytest.mark.parametrize("launcher", [srun, open_mpi, hydra])
def test_tasks_form_one_world(launcher):
    first, second = on_fresh_ranks(shard_a_layer, [launcher(r, 2) | NO_GPUS for r in range(2)])
    assert (first, second) == ((0, 2, first[2]), (1, 2, first[2]))


def test_launch_and_verify_inside_a_slurm_step(monkeypatch):
    for name, value in (THREE_NODES | NO_GPUS).items():
        monkeypatch.setenv(name, str(value))
    assert sw.launch(dist.get_world_size, 2) == [2, 2]
    assert sw.verify(torch.nn.Linear(4, 4), torch.ones(4, 4), mesh=2).ok


def test_launch_refuses_more_ranks_than_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(sw.ShardingError, match=r'sees 1.*CUDA_VISIBLE_DEVICES=""'):
        sw.launch(print, 2)


def test_gpus_that_cuda_cannot_start_on_are_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(sw.ShardingError, match="CUDA cannot start"):
        sw.parallelize(torch.nn.Linear(4, 4), torch.ones(4, 4))


@pytest.mark.parametrize(("ending", "printed"), [("", "destroyed\n"), ("1 / 0", "")])
def test_the_group_is_destroyed_only_after_a_clean_end(ending, printed):
    script = (
        "import shardwright as sw, torch.distributed as dist; sw.init_mesh();"
        f"dist.destroy_process_group = lambda: print('destroyed'); {ending}"
    )
    env = os.environ | NO_GPUS | {"GLOO_SOCKET_IFNAME": LOOPBACK}
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert done.stdout == printed
    assert ("ZeroDivisionError" in done.stderr) == bool(ending)


@pytest.fixture
def four_gpus(monkeypatch):
    def install(name, major):
        card = SimpleNamespace(name=name, major=major, total_memory=24 << 30)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
        monkeypatch.setattr("shardwright.planner.cluster.current_gpu", lambda: 0)

    return install


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "profile"), [("NVIDIA H100 80GB HBM3", "h100"), ("NVIDIA A100-SXM4-40GB", "a100-40gb")]
)
def test_a_known_card_gets_its_profile_and_the_real_node_size(
    four_gpus, environment, name, profile
):
    four_gpus(name, 9)
    cluster = sw.Cluster.load(None)
    assert cluster.name == f"{profile} (4 per node, NVLink assumed)"
    assert (cluster.devices_per_node, cluster.memory) == (4, 24 << 30)
    environment(THREE_NODES)
    assert sw.Cluster.load(None).devices_per_node == 2


@pytest.mark.parametrize(
    ("name", "major", "assumed"),
    [
        ("NVIDIA A10", 8, "a100-80gb speed and PCIe"),
        ("NVIDIA RTX A1000", 8, "a100-80gb speed and PCIe"),
        ("NVIDIA H100 PCIe", 9, "h100 speed and PCIe"),
        ("NVIDIA H200 NVL", 9, "h200 speed and PCIe"),
        ("NVIDIA GB200", 10, "b200 speed and NVLink"),
    ],
)
def test_another_card_is_named_with_what_is_assumed(four_gpus, name, major, assumed):
    four_gpus(name, major)
    with pytest.warns(UserWarning, match=f"no profile of the {name}"):
        cluster = sw.Cluster.load(None)
    assert cluster.name == f"{name} (4 per node, {assumed} assumed)"
    assert (cluster.node_bandwidth < 100e9) == ("PCIe" in assumed)

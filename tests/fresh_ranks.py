"""Ranks that have started nothing yet, in the environment that a launcher would give them."""

import os
import socket
import sys
import traceback

import pytest
import torch
import torch.distributed as dist
from pool import CONTEXT, PATIENCE, pickling

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def torchrun(rank, world):
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    return dict(zip(names, (rank, rank, world, world), strict=True))


def srun(rank, world):
    return {
        "SLURM_PROCID": rank,
        "SLURM_LOCALID": rank,
        "SLURM_NODEID": 0,
        "SLURM_JOB_ID": 77,
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NUM_TASKS": world,
        "SLURM_STEP_TASKS_PER_NODE": world,
        "SLURM_STEP_NODELIST": "localhost",
    }


def open_mpi(rank, world):
    names = ("RANK", "LOCAL_RANK", "SIZE", "LOCAL_SIZE")
    values = (rank, rank, world, world)
    return {f"OMPI_COMM_WORLD_{name}": x for name, x in zip(names, values, strict=True)}


def hydra(rank, world):
    return {"PMI_RANK": rank, "PMI_SIZE": world, "MPI_LOCALRANKID": rank, "MPI_LOCALNRANKS": world}


def serve(pipe, work, env, path):
    sys.path[:] = path
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ.update({name: str(value) for name, value in env.items()})
    torch.set_num_threads(1)
    try:
        pipe.send((True, pickling.loads(work)()))
    except BaseException:
        pipe.send((False, traceback.format_exc()))
    pipe.poll(PATIENCE)  # peers may still need this rank's sockets


def on_fresh_ranks(function, envs):
    """Runs `function` in a new process for each environment. The store is kept here, as torchrun
    keeps it, since one in a rank would listen on every interface."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    shared = {
        "MASTER_PORT": store.port,
        "TORCHELASTIC_USE_AGENT_STORE": True,
        "NCCL_SOCKET_IFNAME": LOOPBACK,
    }
    pipes, work = [CONTEXT.Pipe() for _ in envs], pickling.dumps(function)
    ranks = [
        CONTEXT.Process(target=serve, args=(theirs, work, shared | env, sys.path))
        for (_, theirs), env in zip(pipes, envs, strict=True)
    ]
    try:
        for process, (_, theirs) in zip(ranks, pipes, strict=True):
            process.start()
            theirs.close()
        results = []
        for rank, (ours, _) in enumerate(pipes):
            succeeded, result = ours.recv() if ours.poll(PATIENCE) else (False, "no answer")
            if not succeeded:
                pytest.fail(f"On rank {rank}: {result}", pytrace=False)
            results.append(result)
        return results
    finally:
        for process in ranks:
            process.kill()
            process.join()


def start_own_group(*backend, **options):
    """As a user's script would, leaving `LOCAL_RANK` unread."""
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME=LOOPBACK)
    dist.init_process_group(*backend, **options)

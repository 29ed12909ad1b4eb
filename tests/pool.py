"""Ranks that stay alive between tests, since starting one costs seconds."""

import multiprocessing
import os
import socket
import sys
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

try:
    import cloudpickle as pickling
except ImportError:  # the GPU tests need only torch, transformers and pytest
    import pickle as pickling

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["warm_imports"])
PATIENCE = int(os.environ.get("TEST_PATIENCE", 180))  # seconds; a test that takes longer has hung


def select_gpu(rank, world):
    """Makes this rank's GPU current. With fewer GPUs than ranks, all ranks share GPU 0.

    NCCL rejects two ranks of one host on one GPU, so each of those ranks reports its own hostname,
    and NCCL then connects them through loopback sockets.
    """
    torch.backends.cudnn.allow_tf32 = False  # too coarse for the tolerances
    if torch.cuda.device_count() >= world:
        torch.cuda.set_device(rank)
        return
    hostname = f"host{rank}"
    disabled = ("NCCL_RAS_ENABLE", "NCCL_NVLS_ENABLE", "NCCL_MNNVL_ENABLE")
    os.environ.update(dict.fromkeys(disabled, "0"), NCCL_IB_DISABLE="1", NCCL_MAX_NCHANNELS="1")
    os.environ.update(NCCL_HOSTID=hostname, NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    socket.gethostname = lambda: hostname
    torch.cuda.set_device(0)


def serve(pipe, store, rank, world, device, path):
    sys.path[:] = path
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    if device == "cuda":
        select_gpu(rank, world)
    backend = "nccl" if device == "cuda" else "gloo"
    place = {"store": dist.FileStore(store, world), "rank": rank, "world_size": world}
    dist.init_process_group(backend, **place)
    while True:
        try:
            function, args, kwargs = pickling.loads(pipe.recv_bytes())
        except EOFError:
            os._exit(0)
        try:
            torch.manual_seed(0)
            answer = pickling.dumps((True, function(*args, **kwargs)))
        except BaseException:
            answer = pickling.dumps((False, f"On rank {rank}:\n{traceback.format_exc()}"))
        pipe.send_bytes(answer)


class Pool:
    def __init__(self, world, device):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(world):
            ours, theirs = CONTEXT.Pipe()
            args = (theirs, f"{self.folder.name}/store", rank, world, device, sys.path)
            self.processes.append(CONTEXT.Process(target=serve, args=args))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, function, args, kwargs):
        for pipe in self.pipes:
            pipe.send_bytes(pickling.dumps((function, args, kwargs)))
        results, deadline = {}, time.monotonic() + PATIENCE
        while waiting := [pipe for pipe in self.pipes if pipe not in results]:
            if not (ready := wait(waiting, max(deadline - time.monotonic(), 0))):
                pytest.fail(f"{len(waiting)} ranks gave no answer in {PATIENCE} s")
            for pipe in ready:
                succeeded, results[pipe] = pickling.loads(pipe.recv_bytes())
                if not succeeded:
                    pytest.fail(results[pipe], pytrace=False)
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


POOLS = {}


def run_in_pool(key, function, args, kwargs):
    if key not in POOLS:
        POOLS[key] = Pool(*key)
    try:
        return POOLS[key].run(function, args, kwargs)
    except BaseException:
        POOLS.pop(key).close()  # the other ranks may be stuck in a collective
        raise


def on_ranks(world, function, *args, **kwargs):
    """Runs `function` on `world` real gloo ranks, and returns what each returned."""
    return run_in_pool((world, "cpu"), function, args, kwargs)


def on_gpus(world, function, *args, **kwargs):
    """As `on_ranks`, over NCCL. Ranks share one GPU if there are fewer than `world`."""
    return run_in_pool((world, "cuda"), function, args, kwargs)

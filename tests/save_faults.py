"""Runs saves on short-lived ranks, and injects a fault at a chosen operation of a save."""

import errno
import itertools
import multiprocessing
import os
import resource
import signal
import sys
import tempfile
import threading
from typing import NamedTuple

import torch
import torch.distributed as dist
from fresh_ranks import LOOPBACK, on_fresh_ranks
from torch import nn

import shardwright as sw
from shardwright.comm.control import ControlGroup

RANK_TIMEOUT_SECONDS = 60
ALLOCATING_EVENTS = ("open", "os.mkdir", "os.rename")
DELETING_EVENTS = ("os.remove", "os.rmdir", "shutil.rmtree")


class Fault(NamedTuple):
    kind: str  # "kill", "destroy" or "disk_full"
    ranks: tuple[int, ...]
    operation_index: int


def build_training_state(version, is_sharded=False):
    """Returns a model and an optimizer whose values depend only on `version`."""
    torch.manual_seed(version)
    model = nn.Sequential(nn.Linear(8, 32), nn.Linear(32, 8))
    if is_sharded:
        sw.parallelize(model, torch.ones(6, 8), roles={"ranks": "fsdp"})
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    for parameter in model.parameters():
        optimizer.state[parameter]["momentum_buffer"] = parameter.detach() * 2
    return model, optimizer


def load_and_verify_version(directory):
    """Loads in one process, checks every value against the saved version, and returns that."""
    model, optimizer = build_training_state(10**6)
    extra = sw.load_checkpoint(directory, model, optimizer)
    expected_model, _ = build_training_state(extra["version"])
    for actual, expected in zip(model.parameters(), expected_model.parameters(), strict=True):
        assert torch.equal(actual, expected)
        assert torch.equal(optimizer.state[actual]["momentum_buffer"], expected * 2)
    return extra["version"]


def save_version(directory, version, state, background=False):
    extra = {"version": version, "rank": dist.get_rank() if dist.is_initialized() else 0}
    return sw.save_checkpoint(directory, *state, extra, background=background)


def install_fault(fault):
    """Triggers `fault` at its index among this process's file changes, fsyncs and barriers.

    It cannot be uninstalled. Returns a function that returns the number of operations so far.
    """
    is_target, counter = dist.get_rank() in fault.ranks, itertools.count(1)
    state = {"operation_count": 0, "is_disk_full": False}

    def count_operation(needs_space):
        state["operation_count"] = next(counter)
        if is_target and state["operation_count"] == fault.operation_index + 1:
            if fault.kind == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            elif fault.kind == "destroy":
                dist.destroy_process_group()
            else:
                state["is_disk_full"] = True
                resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))  # causes partial writes
                return
        if needs_space and state["is_disk_full"]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def audit(event, arguments):
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if event in ALLOCATING_EVENTS or event in DELETING_EVENTS:
            count_operation(needs_space=event in ALLOCATING_EVENTS)

    def count_calls(function, needs_space):
        def call(*args):
            count_operation(needs_space)
            return function(*args)

        return call

    os.fsync = count_calls(os.fsync, needs_space=True)
    ControlGroup.sync = count_calls(ControlGroup.sync, needs_space=False)
    sys.addaudithook(audit)
    return lambda: state["operation_count"]


def run_forked_ranks(rank_count, function):
    """Runs `function` on forked gloo ranks, and returns their exit codes.

    Unlike a launcher, it lets the other ranks continue after one fails, so that a hang shows.
    """

    def run_rank(store_path, rank):
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
        store = dist.FileStore(store_path, rank_count)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=rank_count)
        function()

    with tempfile.TemporaryDirectory() as directory:
        processes = [
            multiprocessing.get_context("fork").Process(
                target=run_rank, args=(f"{directory}/store", rank)
            )
            for rank in range(rank_count)
        ]
        try:
            for process in processes:
                process.start()
            for rank, process in enumerate(processes):
                process.join(RANK_TIMEOUT_SECONDS)
                assert process.exitcode is not None, f"rank {rank} hangs"
            return [process.exitcode for process in processes]
        finally:
            for process in processes:
                process.kill()
                process.join()


def run_in_fork_parent(function):
    """Runs `function` in a new process without threads, which can call `run_forked_ranks`."""

    def run():
        sw.plan(nn.Linear(4, 4), torch.ones(2, 4), mesh=2)  # lazy imports, once for all forks
        build_training_state(0)
        return function()

    return on_fresh_ranks(run, [{"CUDA_VISIBLE_DEVICES": ""}])[0]


def delay_background_writes():
    """Blocks `os.fsync` outside the main thread until the returned event is set."""
    release_event, fsync = threading.Event(), os.fsync

    def fsync_after_release(descriptor):
        if threading.current_thread() is not threading.main_thread():
            assert release_event.wait(RANK_TIMEOUT_SECONDS)
        fsync(descriptor)

    os.fsync = fsync_after_release
    return release_event

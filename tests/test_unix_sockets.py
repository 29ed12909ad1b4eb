"""The sockets between ranks on one machine, when something goes wrong."""

import os
import signal
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from fresh_ranks import on_fresh_ranks, start_own_group, torchrun

from shardwright.comm import unix_sockets
from shardwright.comm.groups import DATA
from shardwright.comm.meshes import join_world


def on_cpus(world, function):
    envs = [torchrun(rank, world) | {"CUDA_VISIBLE_DEVICES": ""} for rank in range(world)]
    return on_fresh_ranks(function, envs)


def linked(kind=socket.socket):
    """The sockets of ranks 0 and 1 in one process, and rank 0's end of the link."""
    with mock.patch.object(unix_sockets, "world_timeout", lambda: timedelta(seconds=3)):
        first, second = unix_sockets.UnixSockets(), unix_sockets.UnixSockets()
    ours, theirs = socket.socketpair()
    first._add(1, link := kind(fileno=ours.detach()))
    second._add(0, theirs)
    return first, second, link


def send(sockets, peer, tensor):
    sockets.wait([sockets.post(peer, tensor, False, DATA)])


def receive(sockets, peer, length):
    sockets.wait([sockets.post(peer, tensor := torch.zeros(length), True, DATA)])
    return tensor


def test_a_forked_worker_does_not_hide_the_death_of_its_rank():
    def run():
        first, second, link = linked()
        if not (worker := os.fork()):
            time.sleep(10)
            os._exit(0)
        try:
            send(first, 1, torch.ones(2))
            assert receive(second, 0, 2).tolist() == [1, 1]
            link.close()
            with pytest.raises(dist.DistNetworkError, match="Rank 0 has gone"):
                receive(second, 0, 2)
        finally:
            os.kill(worker, signal.SIGKILL)

    on_cpus(1, run)


@pytest.mark.skipif(not hasattr(socket, "MSG_NOSIGNAL"), reason="needs MSG_NOSIGNAL")
def test_sending_to_a_dead_rank_is_an_error_where_sigpipe_would_kill():
    def run():
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        _first, second, link = linked()
        link.close()
        with pytest.raises(dist.DistNetworkError, match="Rank 0 has gone"):
            send(second, 0, torch.ones(2))

    on_cpus(1, run)


def test_a_message_of_the_wrong_length_ends_the_link_on_both_sides():
    first, second, _ = linked()
    send(first, 1, torch.ones(8))
    with pytest.raises(dist.DistNetworkError, match="another collective"):
        receive(second, 0, 2)
    for sockets, peer in (first, 1), (second, 0):
        with pytest.raises(dist.DistNetworkError, match="has failed"):
            receive(sockets, peer, 2)


def after_the_first_send(action):
    actions = [action]

    class Link(socket.socket):
        def sendmsg(self, *args):
            sent = super().sendmsg(*args)
            if actions:
                actions.pop()()
            return sent

    return Link


def test_an_interrupted_send_is_not_delivered_twice():
    first, second, _ = linked(after_the_first_send(mock.Mock(side_effect=KeyboardInterrupt)))
    with pytest.raises(KeyboardInterrupt):
        send(first, 1, torch.ones(2))
    with pytest.raises(dist.DistNetworkError):
        send(first, 1, torch.zeros(2))
    assert receive(second, 0, 2).tolist() == [1, 1]
    with pytest.raises(dist.DistNetworkError, match="has gone"):
        receive(second, 0, 2)


def test_a_finalizer_may_wait_in_the_middle_of_a_send():
    first, second, _ = linked(after_the_first_send(lambda: first.wait([unneeded])))
    unneeded = first.post(1, torch.zeros(2), True, DATA)
    send(second, 0, torch.ones(2))
    for value in range(2):
        send(first, 1, torch.full((2,), float(value)))
        assert receive(second, 0, 2).tolist() == [value, value]


def test_one_thread_sends_while_another_receives():
    first, second, _ = linked()
    messages = torch.randn(20, 200_000)

    def send_all(sockets, peer):
        for message in messages:
            send(sockets, peer, message)

    def receive_all(sockets, peer):
        return torch.stack([receive(sockets, peer, len(message)) for message in messages])

    interval, ends = sys.getswitchinterval(), [(first, 1), (second, 0)]
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as threads:
            jobs = [threads.submit(work, *end) for work in (receive_all, send_all) for end in ends]
    finally:
        sys.setswitchinterval(interval)
    results = [job.result() for job in jobs]
    assert all(torch.equal(received, messages) for received in results[:2])


@pytest.mark.parametrize("fault", ["private", "missing"])
def test_a_rank_without_the_others_temporary_folder_uses_gloo(fault, tmp_path):
    def run():
        if os.environ["RANK"] == "1" and fault == "missing":
            tempfile.tempdir = str(tmp_path / "missing")
        elif os.environ["RANK"] == "2" and fault == "private":
            connect = socket.socket.connect
            socket.socket.connect = lambda link, to: connect(
                link, str(tmp_path / "missing") if link.family == socket.AF_UNIX else to
            )
        return join_world().largest([dist.get_rank()]), sorted(
            unix_sockets.UNIX_SOCKETS.get().peers
        )

    peers = [[1], [0], []] if fault == "private" else [[1, 2], [0], [0]]
    assert on_cpus(3, run) == [([2], own) for own in peers]


def test_a_rank_that_dies_while_connecting_is_an_error_on_the_other():
    def run():
        start_own_group("gloo", timeout=timedelta(seconds=60))
        if dist.get_rank() == 1:
            unix_sockets.UnixSockets._add = lambda *_: os._exit(1)
        start = time.monotonic()
        with pytest.raises(RuntimeError):
            join_world()
        pytest.fail(f"noticed at once: {time.monotonic() - start < 30}")

    with pytest.raises(pytest.fail.Exception, match="noticed at once: True"):
        on_cpus(2, run)

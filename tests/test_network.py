"""Interfaces, timeouts and the groups that ranks agree over."""

import gc
import os
import tempfile
import weakref
from datetime import timedelta
from functools import partial

import psutil
import pytest
import torch
import torch.distributed as dist
from fresh_ranks import LOOPBACK, on_fresh_ranks, start_own_group, torchrun

import shardwright as sw
from shardwright.comm import control, network, unix_sockets
from shardwright.comm.control import ControlGroup, SyncPoint
from shardwright.comm.meshes import join_world


def on_cpus(world, function):
    envs = [torchrun(rank, world) | {"CUDA_VISIBLE_DEVICES": ""} for rank in range(world)]
    return on_fresh_ranks(function, envs)


def test_the_masters_host_aims_at_another_host_if_its_name_is_loopback():
    def targets(*hosts):
        return network._choose_targets([{"name": n, "address": a, "fault": None} for n, a in hosts])

    other = "192.0.2.2"  # only compared, never contacted
    assert targets(("a", "127.0.0.1"), ("a", "127.0.0.1"), ("b", other)) == [(other, 2)] * 3
    assert targets(("a", "127.0.0.1"), ("a", "127.0.0.1")) == [("127.0.0.1", 2)] * 2
    assert targets(("a", "127.0.0.1"), ("b", "127.0.0.1")) == [(None, 1)] * 2


def test_the_interface_is_the_one_that_reaches_the_master():
    def run():
        return join_world().network, os.getenv("GLOO_SOCKET_IFNAME")

    assert on_cpus(2, run) == [((LOOPBACK, 2), None)] * 2


def test_a_missing_interface_on_one_rank_is_an_error_on_all():
    def run():
        if os.environ["RANK"] == "1":
            os.environ["GLOO_SOCKET_IFNAME"] = "nosuch0"
        with pytest.raises(sw.ShardingError, match="GLOO_SOCKET_IFNAME is 'nosuch0', but"):
            sw.init_mesh()

    on_cpus(2, run)


def test_a_failure_to_connect_is_explained():
    message = f"interface {LOOPBACK}.*set GLOO_SOCKET_IFNAME.*refused"
    with pytest.raises(sw.ShardingError, match=message), network.Network(LOOPBACK).connecting():
        raise RuntimeError("refused")


def test_a_long_temporary_folder(tmp_path):
    def run():
        tempfile.tempdir = str(folder)
        return join_world().largest([dist.get_rank()])

    (folder := tmp_path / ("x" * 200)).mkdir()
    assert on_cpus(2, run) == [[1], [1]]


def test_members_that_are_in_different_numbers_of_groups_agree():
    def run():
        start_own_group("gloo", timeout=timedelta(seconds=30))
        dist.new_group([0])
        found = ControlGroup.among([0, 1]).gather(dist.get_rank()) if dist.get_rank() < 2 else None
        # Nor may ours change the names that torch gives to the user's groups.
        if dist.get_rank():
            dist.barrier(dist.new_group([1, 2], use_local_synchronization=True))
        return found

    assert on_cpus(3, run) == [[0, 1], [0, 1], None]


def wait_in_vain(where):
    """Rank 0 waits for ranks that never come. Without the group's timeout, the test would hang."""
    start_own_group("gloo", timeout=timedelta(seconds=4))
    if where != "sockets":
        unix_sockets._MOST_PEERS = 0
    mesh = sw.init_mesh(a=2, b=2)
    group = ControlGroup.among([0, 1]) if dist.get_rank() < 2 else None
    if dist.get_rank() == 0:
        with pytest.raises((sw.ShardingError, RuntimeError), match=r"silent for 4 s|4000ms"):
            if where == "mesh":
                dist.recv(torch.empty(1), 2, mesh.get_group("a"))
            else:
                group.sync(SyncPoint.CALL)


@pytest.mark.parametrize("where", ["sockets", "gloo", "mesh"])
def test_the_groups_timeout_holds(where):
    on_cpus(4, partial(wait_in_vain, where))


def test_a_large_group_connects_only_the_pairs_that_talk():
    def sockets():
        return sum(c.status == "ESTABLISHED" for c in psutil.Process().net_connections("tcp"))

    def run():
        control._MOST_TO_CONNECT_EAGERLY = unix_sockets._MOST_PEERS = 0
        start_own_group("gloo")
        if dist.get_rank() == 7:
            return None
        before = sockets()
        group = ControlGroup.among(range(7))
        added = sockets() - before
        assert group.largest([dist.get_rank()]) == [6]
        assert group.broadcast_object(dist.get_rank()) == 0
        return added

    assert min(on_cpus(8, run)[:7]) <= 3


def test_a_destroyed_world_is_freed_once_another_starts(tmp_path):
    def run():
        os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
        made = []
        for name in "ab":
            store = dist.FileStore(str(tmp_path / name), 2)
            dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=2)
            made.append([weakref.ref(x) for x in (join_world(), unix_sockets.UNIX_SOCKETS.get())])
            dist.barrier()
            dist.destroy_process_group()
        gc.collect()
        return [ref() is None for ref in made[0]]

    assert on_cpus(2, run) == [[True, True]] * 2

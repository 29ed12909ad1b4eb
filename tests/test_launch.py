import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardwright as sw


def listening_addresses():
    own = {os.readlink(fd) for fd in Path("/proc/self/fd").iterdir() if fd.exists()}
    tables = Path("/proc/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ranks_form_a_group_on_loopback_and_return_results():
    def run(start):
        mesh = sw.init_mesh(dp=-1)
        total = torch.tensor(start + dist.get_rank(), device=mesh.device_type)
        dist.all_reduce(total, group=mesh.get_group())
        assert torch.compiler.config
        return total.item(), listening_addresses()

    for total, addresses in sw.launch(run, 2, args=(10,)):
        assert total == 21
        assert addresses and addresses <= {"0100007F", "0" * 24 + "01000000"}


def raises():
    raise KeyError("the cause")


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (raises, r"(?s)Rank 1 failed.*in raises.*KeyError: 'the cause'"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "Rank 1 was killed by signal 9"),
    ],
    ids=["exception", "signal"],
)
def test_when_a_rank_dies_the_others_end(fail, message):
    def run():
        fail() if dist.get_rank() else time.sleep(600)

    before = set(multiprocessing.active_children())
    with pytest.raises(sw.ShardingError, match=message):
        sw.launch(run, 2)
    assert set(multiprocessing.active_children()) <= before


def test_a_bad_count_is_refused():
    with pytest.raises(sw.ShardingError, match="nprocs"):
        sw.launch(print, 0)

"""Saving and resuming, and what happens when either goes wrong."""

import copy
import errno
import io
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import zoo
from parity import assert_same, split_as, whole
from pool import on_ranks
from torch import nn

import shardwright as sw
from shardwright.training.checkpoint_reader import SaveReader

MIXED = split_as(dp=(2, "fsdp"), tp=(2, "tensor"))
THREE = split_as(dp=(3, "fsdp"))
TWO = split_as(dp=(2, "fsdp"))
DISK_FULL = OSError(errno.ENOSPC, "No space left on device")


def saves_in(folder):
    return list(folder.glob("save-*"))


def stepped(seed, options=TWO):
    torch.manual_seed(seed)
    model, x = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 8)), torch.randn(4, 8)
    model = sw.parallelize(model, x, **options)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1 + seed)
    model(x).square().sum().backward()
    optimizer.step()
    return model, optimizer


def state_of(model, optimizer):
    tensors = [*model.parameters(), *(x for s in optimizer.state.values() for x in s.values())]
    return [whole(x).tolist() for x in tensors], optimizer.param_groups[0]["lr"]


def train(options, folder, save_after=None, resume=False):
    torch.manual_seed(int(resume))
    model = sw.parallelize(zoo.phi3(), kwargs=zoo.text(), **options)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.5 if resume else 0.01)
    start = sw.load_checkpoint(folder, model, optimizer)["step"] if resume else 0
    losses = []
    for step in range(start, 5):
        losses.append(model(**zoo.text()).loss)  # the data come from the restored generator
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        if step + 1 == save_after:
            sw.save_checkpoint(folder, model, optimizer, {"step": step + 1})
    return [loss.item() for loss in losses]


def test_a_run_resumes_on_another_mesh_and_in_one_process(tmp_path):
    wanted = pytest.approx(on_ranks(4, train, MIXED, tmp_path, save_after=2)[0][2:], rel=1e-5)
    assert on_ranks(3, train, THREE, tmp_path, resume=True)[1] == wanted
    assert train({}, tmp_path, save_after=3, resume=True) == wanted
    assert on_ranks(4, train, MIXED, tmp_path, resume=True)[2] == pytest.approx(
        wanted.expected[1:], rel=1e-5
    )
    assert len(saves_in(tmp_path)) == 1


def test_a_rank_killed_while_saving_leaves_the_last_checkpoint_whole(tmp_path):
    def die_while_writing():
        def write_then_die(*_):
            os.kill(os.getpid(), signal.SIGKILL)

        with mock.patch("os.fsync", write_then_die if dist.get_rank() else os.fsync):
            train(split_as(dp=(2, "fsdp")), tmp_path, save_after=4, resume=True)

    wanted = train({}, tmp_path, save_after=2)[2:]
    with pytest.raises(sw.ShardingError, match="killed by signal 9"):
        sw.launch(die_while_writing, 2)
    assert len(saves_in(tmp_path)) == 2 and train({}, tmp_path, resume=True) == wanted
    with mock.patch("os.fsync", side_effect=DISK_FULL), pytest.raises(sw.ShardingError):
        train({}, tmp_path, save_after=1)
    assert len(saves_in(tmp_path)) == 1  # room was made before writing


def test_bad_checkpoints_are_named_and_change_nothing(tmp_path):
    model = zoo.llama()
    with pytest.raises(sw.ShardingError, match="no complete checkpoint"):
        sw.load_checkpoint(tmp_path, model)
    with pytest.raises(sw.ShardingError, match=r"`extra` may hold only.*LlamaConfig"):
        sw.save_checkpoint(tmp_path, model, extra=model.config)
    sw.save_checkpoint(tmp_path, zoo.llama(intermediate_size=8))
    before = model.lm_head.weight.clone()
    with pytest.raises(sw.ShardingError, match=r"gate_proj.weight' is \[8, 48\]"):
        sw.load_checkpoint(tmp_path, model)
    assert torch.equal(before, model.lm_head.weight)
    (tmp_path / "latest.json").write_text('{"format": 99}')
    with pytest.raises(sw.ShardingError, match="newer shardwright"):
        sw.load_checkpoint(tmp_path, model)


def test_sharded_tensors_in_extra_come_back_on_any_mesh(tmp_path):
    def run(options, saves):
        torch.manual_seed(int(saves))
        model = sw.parallelize(zoo.llama(), kwargs=zoo.text(), **options)
        if saves:
            average = {name: 0.5 * x for name, x in model.state_dict().items()}
            sw.save_checkpoint(tmp_path, model, extra={"average": average, "step": 3})
            with pytest.raises(sw.ShardingError, match="only this rank's piece"):
                torch.save(average, io.BytesIO())
            return
        average = sw.load_checkpoint(tmp_path, model)["average"]
        for name, x in model.state_dict().items():
            assert_same(average[name].lerp_(x, 0.5), 0.75 * whole(x), name)

    on_ranks(3, run, THREE, True)
    on_ranks(4, run, MIXED, False)
    run({}, False)


def test_changed_bytes_in_any_file_are_refused(tmp_path):
    on_ranks(2, lambda: sw.save_checkpoint(tmp_path / "good", *stepped(0), extra=dist.get_rank()))
    files = [file.relative_to(tmp_path / "good") for file in tmp_path.glob("good/save-*/*")]
    assert len(files) == 6
    for file in files:
        damaged = shutil.copytree(tmp_path / "good", tmp_path / file.name) / file
        content = bytearray(damaged.read_bytes())
        content[len(content) // 2] ^= 1
        damaged.write_bytes(content)

    def run():
        before = state_of(*(pair := stepped(1)))
        for file in files:
            with pytest.raises(sw.ShardingError, match=f"{file.name} has changed"):
                sw.load_checkpoint(tmp_path / file.name, *pair)
        assert state_of(*pair) == before

    on_ranks(2, run)


@pytest.mark.parametrize("where", ["reading", "a hook"])
def test_a_load_that_fails_on_one_rank_changes_nothing_on_any(where, tmp_path):
    def run():
        sw.save_checkpoint(tmp_path, *(saved := stepped(0)))
        model, optimizer = stepped(1)
        before, fault = state_of(model, optimizer), mock.Mock(side_effect=OSError("gone"))
        failing = nullcontext()
        if dist.get_rank() and where == "reading":
            failing = mock.patch.object(SaveReader, "plan_copies", fault)
        elif dist.get_rank():
            failing = optimizer.register_load_state_dict_post_hook(fault)
        with failing, pytest.raises((sw.ShardingError, OSError), match="gone"):
            sw.load_checkpoint(tmp_path, model, optimizer)
        assert state_of(model, optimizer) == before
        sw.load_checkpoint(tmp_path, model, optimizer)
        assert state_of(model, optimizer) == state_of(*saved)

    on_ranks(2, run)


def test_a_failed_save_leaves_only_the_last_good_one(tmp_path):
    def run():
        sw.save_checkpoint(tmp_path, *stepped(0), extra="good")
        full = mock.patch("os.fsync", side_effect=DISK_FULL if dist.get_rank() else None)
        with full, pytest.raises(sw.ShardingError, match="No space left"):
            sw.save_checkpoint(tmp_path, *stepped(1), extra="bad")
        return sw.load_checkpoint(tmp_path, *stepped(2)), len(saves_in(tmp_path))

    assert on_ranks(2, run) == [("good", 1)] * 2


def test_a_folder_that_the_ranks_do_not_share_is_refused(tmp_path):
    def run():
        own = tmp_path / f"host{dist.get_rank()}"
        for host in range(2):
            sw.save_checkpoint(tmp_path / f"host{host}", *stepped(host), extra=host)
        with pytest.raises(sw.ShardingError, match="must see the same folder"):
            sw.save_checkpoint(own, *stepped(2))
        with pytest.raises(sw.ShardingError, match="must see the same folder"):
            sw.load_checkpoint(own, *stepped(2))
        return [sw.load_checkpoint(tmp_path / f"host{host}", *stepped(2)) for host in range(2)]

    assert on_ranks(2, run) == [[0, 1]] * 2
    assert len(list(tmp_path.glob("*/save-*"))) == 2


def test_a_save_waits_for_another_jobs(tmp_path):
    model, writing, resume = nn.Linear(2, 2), threading.Event(), threading.Event()
    finish = dcp.FileSystemWriter.finish

    def finish_slowly(*args, **kwargs):
        finish(*args, **kwargs)
        if not writing.is_set():
            writing.set()
            resume.wait(60)

    slow_writer = mock.patch.object(dcp.FileSystemWriter, "finish", finish_slowly)
    with slow_writer, ThreadPoolExecutor() as jobs:
        first = jobs.submit(sw.save_checkpoint, tmp_path, model, extra="first")
        assert writing.wait(60)
        second = jobs.submit(sw.save_checkpoint, tmp_path, copy.deepcopy(model), extra="second")
        threading.Timer(0.3, resume.set).start()
        assert first.result() is second.result() is None
    assert sw.load_checkpoint(tmp_path, model) == "second" and len(saves_in(tmp_path)) == 1


def test_each_rank_gets_its_own_extra_and_none_gets_anothers(tmp_path):
    def extra_of(rank):
        return {
            "step": 3,
            "best": torch.tensor(torch.nan),
            "loader": {"seed": torch.ones(2), "position": 10 + rank},
        }

    def run():
        rank, model = dist.get_rank(), stepped(0)[0]
        sw.save_checkpoint(tmp_path, model, extra=None if rank else "first")
        assert sw.load_checkpoint(tmp_path, model) == "first"
        sw.save_checkpoint(tmp_path, model, extra=extra_of(rank))
        return sw.load_checkpoint(tmp_path, model)["loader"]["position"]

    def resume(options):
        extra = sw.load_checkpoint(tmp_path, stepped(1, options)[0])
        position = extra["loader"]["position"]
        assert (extra["step"], extra["loader"]["seed"].tolist()) == (3, [1, 1])
        assert position.by_rank == [10, 11] and extra["best"].isnan()
        for use in (bool, range, lambda x: x == 10, lambda x: 1 + x):
            with pytest.raises(sw.ShardingError, match=r"\['position'\] differed between the 2"):
                use(position)

    assert on_ranks(2, run) == [10, 11]
    resume({})
    on_ranks(2, resume, split_as(tp=(2, "tensor")))  # as many ranks, which now share their data


def test_paths_may_start_at_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    sw.save_checkpoint("~/run", model := nn.Linear(2, 2), extra=1)
    (plan := sw.plan(model, torch.ones(2, 2), mesh=2)).save("~/plan.json")
    assert sw.load_checkpoint("~/run", model) == 1 and sw.Plan.load("~/plan.json") == plan
    assert {path.name for path in tmp_path.iterdir()} >= {"run", "plan.json"}
    assert not Path("~").exists()


def test_load_restores_numpy_state_and_any_tensor_layout(tmp_path):
    def build_model(scale):
        model, values = nn.Module(), scale * torch.arange(24.0)
        buffers = [values.view(4, 6), values.view(4, 6) + 1, values.view(6, 4).T, values[3:9:2]]
        buffers += [values[5], values[:0], values.bfloat16(), values > 4, (1j * values).conj()]
        for index, buffer in enumerate(buffers):
            model.register_buffer(f"buffer{index}", buffer if scale else buffer.clone())
        return model

    np.random.normal()  # which caches the second sample of a pair
    sw.save_checkpoint(tmp_path, build_model(1))
    expected = np.random.normal(size=3).tolist()
    sw.load_checkpoint(tmp_path, model := build_model(0))
    assert np.random.normal(size=3).tolist() == expected
    torch.testing.assert_close(model.state_dict(), build_model(1).state_dict())


def test_reduce_flag_is_true_on_all_ranks_if_on_any():
    def run():
        return [sw.reduce_flag(dist.get_rank() == rank) for rank in (-1, 0, 1)]

    assert on_ranks(2, run) == [[False, True, True]] * 2
    assert (sw.reduce_flag(0), sw.reduce_flag([1])) == (False, True)

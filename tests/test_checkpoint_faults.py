"""No fault during a save publishes an incomplete checkpoint or loses the last complete one."""

import errno
import itertools
import json
import multiprocessing
import os
import pickle
import random
import shutil
import signal
import stat
import subprocess
import sys
import time
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from pool import on_ranks
from save_faults import (
    Fault,
    build_training_state,
    delay_background_writes,
    install_fault,
    load_and_verify_version,
    run_forked_ranks,
    run_in_fork_parent,
    save_version,
)
from torch import nn

import shardwright as sw
from shardwright.training import file_channel
from shardwright.training.checkpoint_coverage import count_covered_elements
from shardwright.training.checkpoint_shards import ShardWriter

FAULT_SEED = int(os.environ.get("SAVE_FAULT_SEED", 0))
TRIALS_PER_CASE = int(os.environ.get("SAVE_FAULT_TRIALS", 6))


def list_entries(directory):
    """Returns the names in `directory`, without the random part of a save's name."""
    return sorted(path.name.split("-")[0] for path in directory.iterdir() if path.name != ".lock")


@pytest.mark.parametrize("rank_count", [2, 3])
def test_background_save_completes_after_destroy_process_group(rank_count, tmp_path):
    def save_and_exit():
        save_version(tmp_path, 1, build_training_state(1, is_sharded=True))
        state = build_training_state(2, is_sharded=True)
        release_event = delay_background_writes()
        os.chdir(tmp_path)
        assert not save_version(".", 2, state, background=True).cancel()
        dist.destroy_process_group()
        os.chdir(tmp_path.parent)
        release_event.set()
        for function in sw.save_checkpoint, sw.load_checkpoint:
            with pytest.raises(sw.ShardingError, match="process group that has been destroyed"):
                function(tmp_path, *state)

    exit_codes = run_in_fork_parent(lambda: run_forked_ranks(rank_count, save_and_exit))
    assert exit_codes == [0] * rank_count
    assert load_and_verify_version(tmp_path) == 2
    assert list_entries(tmp_path) == ["latest.json", "save"]


def run_fault_trials(directory, background):
    """Saves into `directory` under random faults, and checks the checkpoint after each save."""
    rng, versions = random.Random(f"{FAULT_SEED}-{background}"), itertools.count(1)
    operation_counts = multiprocessing.RawArray("i", 2)
    returned_versions = multiprocessing.RawArray("i", 2)

    def run_save(fault):
        def save():
            state = build_training_state(version, is_sharded=True)
            dist.barrier()
            get_operation_count = install_fault(fault)
            future = save_version(directory, version, state, background)
            returned_versions[dist.get_rank()] = version
            if not fault.ranks:
                assert future is None or future.result() is None
                operation_counts[dist.get_rank()] = get_operation_count()

        version = next(versions)
        return version, run_forked_ranks(2, save)

    no_fault, outcomes = Fault("kill", (), 0), set()
    save_version(directory, 0, build_training_state(0))
    last_version, exit_codes = run_save(no_fault)
    assert exit_codes == [0, 0]
    for kind, trial in itertools.product(("destroy", "disk_full", "kill"), range(TRIALS_PER_CASE)):
        ranks = rng.choice([(0,), (1,), (0, 1)])
        # Stratified sampling spreads a few trials over the full length of a save.
        position = (trial + rng.random()) / TRIALS_PER_CASE
        fault = Fault(kind, ranks, int(position * operation_counts[ranks[0]]))
        version, exit_codes = run_save(fault)
        loaded_version = load_and_verify_version(directory)
        is_published = loaded_version == version
        assert is_published or loaded_version == last_version, fault
        assert is_published or 0 not in exit_codes, (fault, exit_codes)
        if kind == "destroy" and list(returned_versions) == [version, version]:
            assert is_published and exit_codes == [0, 0], (fault, exit_codes)
        outcomes.add(is_published)
        last_version = loaded_version
    version, exit_codes = run_save(no_fault)
    assert exit_codes == [0, 0] and load_and_verify_version(directory) == version
    assert [name for name in list_entries(directory) if ".latest" not in name] == [
        "latest.json",
        "save",
    ]
    return outcomes


@pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
def test_last_checkpoint_survives_random_faults(background, tmp_path):
    assert run_in_fork_parent(lambda: run_fault_trials(tmp_path, background)) == {False, True}


@pytest.mark.parametrize("killed_rank", [0, 1])
def test_heartbeat_separates_slow_from_killed_ranks_without_locks(killed_rank, tmp_path):
    def save():
        state = build_training_state(1, is_sharded=True)
        write_shards = ShardWriter.write_shards

        def write_slowly(writer):
            time.sleep(1.5 * file_channel.HEARTBEAT_TIMEOUT_SECONDS)
            return write_shards(writer)

        os.lockf = mock.Mock(side_effect=OSError(errno.ENOLCK, "No locks available"))
        file_channel.HEARTBEAT_TIMEOUT_SECONDS = 1.0
        if dist.get_rank() == killed_rank:
            ShardWriter.write_shards = write_slowly
        save_version(tmp_path, 1, state, background=True).result()
        future = save_version(tmp_path, 2, state, background=True)
        dist.barrier()
        if dist.get_rank() == killed_rank:
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(sw.ShardingError, match=f"rank {killed_rank} ended"):
            future.result()
        os._exit(0)

    exit_codes = run_in_fork_parent(lambda: run_forked_ranks(2, save))
    assert exit_codes[killed_rank] == -signal.SIGKILL and exit_codes[1 - killed_rank] == 0
    assert load_and_verify_version(tmp_path) == 1


@pytest.mark.parametrize("failing_rank", [0, 2])
def test_background_failure_is_raised_on_every_rank(failing_rank, tmp_path):
    def run():
        state = build_training_state(1, is_sharded=True)
        save_version(tmp_path, 1, state, background=True).result()
        error = OSError(errno.ENOSPC, "No space left on device")
        with mock.patch("os.fsync", side_effect=error if dist.get_rank() == failing_rank else None):
            future = save_version(tmp_path, 2, state, background=True)
            with pytest.raises(sw.ShardingError, match="No space left"):
                future.result()
        with pytest.raises(sw.ShardingError, match="No space left"):
            sw.load_checkpoint(tmp_path, *state)
        return sw.load_checkpoint(tmp_path, *state)

    assert on_ranks(3, run) == [{"version": 1, "rank": rank} for rank in range(3)]
    assert list_entries(tmp_path) == ["latest.json", "save"]


EXIT_SCRIPT = """
import atexit, sys
atexit.register(print, "exit handler ran")
import torch, shardwright as sw
unclosed_log = open(sys.argv[1] + "/log", "w")
unclosed_log.write("buffered")
torch.distributed.checkpoint.FileSystemWriter.finish = None
sw.save_checkpoint(sys.argv[1], torch.nn.Linear(2, 2), background=True)
print("returned")
"""


def test_failed_last_background_save_sets_exit_status(tmp_path):
    command = [sys.executable, "-c", EXIT_SCRIPT, str(tmp_path)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "the last background save failed" in result.stderr
    assert result.stdout == "returned\nexit handler ran\n"
    assert (tmp_path / "log").read_text() == "buffered"


def rewrite_metadata(directory, modify):
    """Applies `modify` to the metadata of the latest save, and keeps its checksum valid."""
    pointer = json.loads((directory / "latest.json").read_text())
    path = directory / pointer["save"] / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    modify(metadata)
    path.write_bytes(pickle.dumps(metadata))
    if "checksums" in pointer:
        pointer["checksums"][".metadata"] = zlib.crc32(path.read_bytes())
    (directory / "latest.json").write_text(json.dumps(pointer))


def drop_shard(metadata):
    metadata.state_dict_metadata["model.0.weight"].chunks.pop()


def duplicate_shard(metadata):
    chunks = metadata.state_dict_metadata["model.0.weight"].chunks
    chunks[1] = chunks[0]


def drop_tensor(metadata):
    del metadata.state_dict_metadata["optimizer.0.weight.momentum_buffer"]


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (drop_shard, "cover 128 of the 256 elements of 'model.0.weight'"),
        (duplicate_shard, "cover 128 of the 256 elements of 'model.0.weight'"),
        (drop_tensor, "no shard of 'optimizer.0.weight.momentum_buffer'"),
        (lambda metadata: metadata.storage_data.popitem(), "no file holds the shard"),
    ],
    ids=["drop_shard", "duplicate_shard", "drop_tensor", "drop_location"],
)
def test_load_rejects_incomplete_checkpoint_with_valid_checksums(modify, message, tmp_path):
    def load(is_sharded):
        model, optimizer = build_training_state(2, is_sharded)
        with pytest.raises(sw.ShardingError, match=f"is incomplete: .*{message}"):
            sw.load_checkpoint(tmp_path, model, optimizer)
        assert torch.equal(sw.gather(model[0].weight), build_training_state(2)[0][0].weight)

    on_ranks(2, lambda: save_version(tmp_path, 1, build_training_state(1, is_sharded=True)))
    rewrite_metadata(tmp_path, modify)
    on_ranks(2, load, True)
    load(False)


def test_load_rejects_truncated_shard_file_in_format_1(tmp_path):
    directory = shutil.copytree(Path(__file__).parent / "released/0.1.0/checkpoint", tmp_path / "a")
    os.truncate(next(directory.glob("save-*/__1_0.distcp")), 10)
    with pytest.raises(sw.ShardingError, match=r"incomplete: __1_0\.distcp has 10 bytes"):
        sw.load_checkpoint(directory, nn.Linear(2, 2))


@pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
def test_save_rejects_shards_of_ranks_outside_the_save(background, tmp_path):
    def run():
        model, _ = state = build_training_state(1, is_sharded=True)
        save_version(tmp_path, 1, state)
        with pytest.raises(sw.ShardingError, match=r"incomplete: .*128 of the 256 .*'extra\.0'"):
            sw.save_checkpoint(
                tmp_path, nn.Linear(2, 2), extra=model[0].weight, background=background
            )

    on_ranks(2, run)
    assert load_and_verify_version(tmp_path) == 1


@pytest.mark.parametrize("background", [False, True], ids=["foreground", "background"])
def test_save_is_not_published_if_a_shard_was_not_written(background, tmp_path):
    def run():
        state, write_shards = build_training_state(1, is_sharded=True), ShardWriter.write_shards
        save_version(tmp_path, 1, state)
        with (
            mock.patch.object(
                ShardWriter, "write_shards", lambda writer: write_shards(writer)[dist.get_rank() :]
            ),
            pytest.raises(sw.ShardingError, match="incomplete: no file holds the shard"),
        ):
            save_version(tmp_path, 2, state, background)
            sw.load_checkpoint(tmp_path, *state)

    on_ranks(2, run)
    assert load_and_verify_version(tmp_path) == 1


def test_count_covered_elements_matches_a_mask():
    rng = random.Random(0)
    for _ in range(300):
        shape = [rng.randrange(6) for _ in range(rng.randrange(4))]
        shards = [
            (tuple(rng.randrange(n + 1) for n in shape), tuple(rng.randrange(n + 2) for n in shape))
            for _ in range(rng.randrange(5))
        ]
        mask = torch.zeros(shape, dtype=torch.bool)
        for offsets, sizes in shards:
            mask[tuple(slice(o, o + n) for o, n in zip(offsets, sizes, strict=True))] = True
        assert count_covered_elements(shape, shards) == mask.sum(), (shape, shards)


def test_save_succeeds_where_directories_cannot_be_synced(tmp_path):
    def fsync_files_only(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(errno.EINVAL, "Invalid argument")

    with mock.patch("os.fsync", fsync_files_only):
        save_version(tmp_path, 1, build_training_state(1))
    assert load_and_verify_version(tmp_path) == 1


def test_saved_shards_load_with_torch_distributed_checkpoint(tmp_path):
    def save():
        save_version(tmp_path, 1, build_training_state(1, is_sharded=True), True).result()

    on_ranks(3, save)
    tensors = {"model.1.weight": torch.empty(8, 32)}
    with pytest.warns(UserWarning, match="torch.distributed is"):
        dcp.load(tensors, checkpoint_id=next(tmp_path.glob("save-*")))
    assert torch.equal(tensors["model.1.weight"], build_training_state(1)[0][1].weight)

"""What `export` replaces, keeps and leaves after a failure, and the lock that it shares."""

import errno
import os
import threading
import time
from itertools import count
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import zoo
from torch import nn

import shardwright as sw
from shardwright.training.export_directory import create_staging_directory
from shardwright.utils import locks

SHARD_NAMES = [f"model-0000{index}-of-00002.safetensors" for index in (1, 2)]


def build_model(value):
    model = nn.Linear(4, 4)
    for parameter in model.parameters():
        parameter.detach().fill_(value)
    return model


def load_values(directory):
    model = sw.materialize(build_model(0), directory)
    return {value for parameter in model.parameters() for value in parameter.flatten().tolist()}


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_export_interrupted_at_any_rename_leaves_one_model(has_hard_links, tmp_path):
    replace, link = Path.replace, os.link if has_hard_links else mock.Mock(side_effect=OSError)
    for rename_limit in count():
        sw.export(build_model(1), tmp_path, file_bytes=1)
        assert sorted(os.listdir(tmp_path)) == [*SHARD_NAMES, "model.safetensors.index.json"]
        rename_counter = count()

        def replace_until_limit(path, target, counter=rename_counter, limit=rename_limit):
            if next(counter) == limit:
                raise KeyboardInterrupt
            return replace(path, target)

        with mock.patch.object(Path, "replace", replace_until_limit), mock.patch("os.link", link):
            try:
                sw.export(build_model(2), tmp_path, file_bytes=1)
                break
            except KeyboardInterrupt:
                assert load_values(tmp_path) in ({1}, {2})
    assert rename_limit >= 4 and load_values(tmp_path) == {2}


def test_export_removes_only_its_own_stale_files(tmp_path):
    user_names = {"diffusion_pytorch_model.safetensors", "model-1-of-2.safetensors", "notes.txt"}
    for name in user_names:
        (tmp_path / name).write_text(name)
    (tmp_path / ".shardwright-export-killed").mkdir()
    (tmp_path / ".shardwright-export-killed/.lock").touch()
    with create_staging_directory(tmp_path) as running:
        sw.export(build_model(1), tmp_path, file_bytes=1)
        sw.export(build_model(2), tmp_path)
        assert set(os.listdir(tmp_path)) == {*user_names, "model.safetensors", running.name}


def test_export_replaces_its_own_adapter_and_rejects_the_users(tmp_path):
    model = peft.get_peft_model(zoo.llama(num_hidden_layers=1), peft.LoraConfig(r=2))
    model.save_pretrained(tmp_path / "saved")
    sw.export(model, tmp_path / "exported")
    merged, names = model.merge_and_unload(), os.listdir(tmp_path / "saved")
    with pytest.raises(sw.ShardingError, match="adapter that export did not write"):
        sw.export(merged, tmp_path / "saved")
    assert os.listdir(tmp_path / "saved") == names
    sw.export(merged, tmp_path / "exported")
    assert not list(tmp_path.glob("exported/adapter_*"))


@pytest.mark.parametrize("error_number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_saves_without_flock_take_turns_and_break_a_stale_lease(error_number, tmp_path):
    (tmp_path / ".lock.lease").write_text("a job that was killed on another host")
    with (
        mock.patch("fcntl.flock", side_effect=OSError(error_number, "unsupported")),
        mock.patch.object(locks, "LEASE_TIMEOUT_SECONDS", 0.4),
    ):
        saver = threading.Thread(target=sw.save_checkpoint, args=(tmp_path, build_model(1)))
        with locks.lock_file(tmp_path / ".lock"):
            saver.start()
            time.sleep(0.6)
            assert not list(tmp_path.glob("save-*"))
        saver.join()
        sw.export(build_model(2), tmp_path / "export")
    sw.load_checkpoint(tmp_path, model := build_model(0))
    assert torch.equal(model.bias, torch.ones(4)) and not (tmp_path / ".lock.lease").exists()
    assert os.listdir(tmp_path / "export") == ["model.safetensors"]

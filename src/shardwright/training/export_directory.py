"""Replaces the weights in an export's directory, so that a kill never leaves a mix of two."""

import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import safetensors

from shardwright.errors import ShardingError
from shardwright.training import peft_adapters
from shardwright.training.weight_files import read_shard_names
from shardwright.utils.files import sync_directory, sync_file
from shardwright.utils.locks import lock_file

FILE_METADATA = {"format": "pt", "writer": "shardwright"}
_STAGING_PREFIX, _LOCK_NAME = ".shardwright-export-", ".lock"


def get_file_names(stem: str, file_count: int) -> list[str]:
    """Returns the names that `save_pretrained` gives to `file_count` weights files."""
    if file_count == 1:
        return [f"{stem}.safetensors"]
    return [f"{stem}-{i + 1:05}-of-{file_count:05}.safetensors" for i in range(file_count)]


def check_no_foreign_adapter(target: Path) -> None:
    """`from_pretrained` would apply such an adapter to the exported weights."""
    paths = [target / name for name in peft_adapters.FILE_NAMES]
    if any(map(Path.exists, paths)) and (paths[2].exists() or not _is_exported(paths[1])):
        raise ShardingError(
            f"export: {target} holds an adapter that export did not write, and from_pretrained "
            "would apply it to the new weights. Export to another directory, or move the adapter."
        )


@contextmanager
def create_staging_directory(target: Path) -> Iterator[Path]:
    """Yields a new directory in `target`, after removing those that killed exports left."""
    target.mkdir(parents=True, exist_ok=True)
    for path in target.glob(f"{_STAGING_PREFIX}*/{_LOCK_NAME}"):
        with suppress(OSError), lock_file(path, blocking=False):  # a running export holds it
            shutil.rmtree(path.parent, ignore_errors=True)
    staging = target / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
    try:
        with lock_file(staging / _LOCK_NAME):
            yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def publish_files(
    staging: Path, stem: str, weight_map: dict[str, str], removes_adapter: bool
) -> None:
    """Moves the files in `staging` to its parent, and deletes the weights that they replace.

    `weight_map` gives the file name of each tensor.
    """
    target, index_name = staging.parent, f"{stem}.safetensors.index.json"
    paths = [path for path in staging.iterdir() if not path.name.startswith(_LOCK_NAME)]
    new_names = {path.name for path in paths}
    shard_names = set(weight_map.values()) - {f"{stem}.safetensors"}
    shard_pattern = re.compile(rf"{stem}-\d+-of-\d+(-[0-9a-f]{{8}})?\.safetensors")
    replaced_names = {f"{stem}.safetensors", index_name}
    with suppress(ShardingError):
        replaced_names.update(
            filter(shard_pattern.fullmatch, read_shard_names(target / index_name))
        )
    if removes_adapter:
        replaced_names.update(peft_adapters.FILE_NAMES[:2])
    for path in paths:
        sync_file(path)
    total_size = sum((staging / name).stat().st_size for name in shard_names)

    def publish_index(file_names: dict[str, str]) -> None:
        index = {"metadata": {"total_size": total_size}, "weight_map": file_names}
        (staging / index_name).write_text(json.dumps(index, indent=2))
        sync_file(staging / index_name)
        sync_directory(target)
        (staging / index_name).replace(target / index_name)
        sync_directory(target)

    if shard_names & replaced_names:
        # The current index names these shards. Switch it to links to the new ones first.
        tag = staging.name[-8:]
        aliases = {name: f"{Path(name).stem}-{tag}.safetensors" for name in shard_names}
        for name, alias in aliases.items():
            _link_or_copy(staging / name, target / alias)
        publish_index({key: aliases[name] for key, name in weight_map.items()})
    for path in paths:
        path.replace(target / path.name)
    if shard_names:
        publish_index(weight_map)
        new_names.add(index_name)
    sync_directory(target)
    exported_shards = filter(shard_pattern.fullmatch, os.listdir(target))
    replaced_names.update(name for name in exported_shards if _is_exported(target / name))
    for name in sorted(replaced_names - new_names, key=lambda name: not name.endswith(".json")):
        (target / name).unlink(missing_ok=True)


def _is_exported(path: Path) -> bool:
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "pt") as file:
        return file.metadata() == FILE_METADATA
    return False


def _link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:  # object stores and FAT have no hard links
        temporary_path = source.with_suffix(".copy")
        shutil.copyfile(source, temporary_path)
        sync_file(temporary_path)
        temporary_path.replace(destination)

"""The files of a checkpoint: which save is complete, whether it is intact, and who may write.

`latest.json` names the one complete save and holds the checksums of its files. It is replaced last
and atomically, so a save that is cut short leaves the one before it intact.
"""

import json
import re
import shutil
import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from shardwright.comm.control import ControlGroup
from shardwright.errors import ShardingError
from shardwright.training.checkpoint_reader import SaveReader
from shardwright.utils.files import compute_crc32, write_atomically
from shardwright.utils.locks import lock_file

FORMAT = 2
REST = "rest.pt"
_POINTER, _LOCK = "latest.json", ".lock"
METADATA = ".metadata"  # which `torch.distributed.checkpoint` writes last
_SAVE = re.compile(r"save-[0-9a-f]{32}")
_CHANNEL = re.compile(r"\.channel-save-[0-9a-f]{32}")
_SHARE_IT = "All ranks must see the same folder, so use a file system that their hosts share."


class _Pointer(NamedTuple):
    save: str
    checksums: dict[str, int]  # by file name; format 1 has none


def choose_save_directory(root: Path, control: ControlGroup) -> Path:
    """Returns a new path below `root`, with the same name on all ranks."""
    return root / control.broadcast_object(f"save-{uuid.uuid4().hex}")


def get_channel_directory(save: Path) -> Path:
    """Returns the directory through which the ranks of a background save communicate."""
    return save.with_name(f".channel-{save.name}")


@contextmanager
def create_save(save: Path, control: ControlGroup) -> Iterator[None]:
    """Locks the parent of `save`, creates `save`, and removes it on exit unless it was published.

    Entering is a collective. Exiting is not, and may happen in another thread.
    """
    root = save.parent

    def create_directory() -> None:
        if control.is_first:
            with _explained(f"Cannot write a checkpoint to {root}"):
                root.mkdir(parents=True, exist_ok=True)
                # Another job's save in progress would look like what a killed one leaves.
                stack.enter_context(lock_file(root / _LOCK))
                stack.callback(remove_unless_published, save)
                _remove([path for path in _saves(root) if not (path / METADATA).exists()])
                _remove([path for path in root.iterdir() if _CHANNEL.fullmatch(path.name)])
                save.mkdir()

    def require_shared() -> None:
        if not save.is_dir():
            raise ShardingError(f"This rank cannot see what the first wrote in {root}. {_SHARE_IT}")

    with ExitStack() as stack:
        control.raise_on_all(create_directory)
        control.raise_on_all(require_shared)
        yield


def publish_save(save: Path, checksums: dict[str, int]) -> None:
    """Points `latest.json` at `save`, which must be complete, and then removes the other saves."""
    pointer = {"format": FORMAT, "save": save.name, "checksums": checksums}
    write_atomically(save.parent / _POINTER, json.dumps(pointer).encode())
    with suppress(OSError):  # the next save tries again
        _remove([path for path in _saves(save.parent) if path != save])


def is_published(save: Path) -> bool:
    """Returns whether `latest.json` is readable and names `save`."""
    try:
        return _read_pointer(save.parent).save == save.name
    except ShardingError:
        return False


def open_latest_save(root: Path, control: ControlGroup) -> SaveReader:
    """Returns a reader of the complete save in `root`, after verifying all its checksums."""
    save, checksums = control.raise_on_all(lambda: _read_pointer(root))
    control.require_same({f"the latest save in {root}": save}, _SHARE_IT)
    reader = SaveReader(root / save)

    def verify_checksums() -> None:
        for name, checksum in checksums.items():
            # On an unchanged mesh, a rank then verifies the file that it is about to read.
            writer_rank = int(match[0]) if (match := re.search(r"\d+", name)) else 0
            if writer_rank % control.size == control.index:
                reader.verify_checksum(name, checksum)

    control.raise_on_all(verify_checksums)
    return reader


def _read_pointer(root: Path) -> _Pointer:
    try:
        pointer = json.loads((root / _POINTER).read_bytes())
        if pointer["format"] > FORMAT:
            raise ShardingError(
                f"{root} has format {pointer['format']}, which needs a newer shardwright."
            )
        checksums = {} if pointer["format"] == 1 else dict(pointer["checksums"])
        return _Pointer(str(pointer["save"]), checksums)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ShardingError(f"{root} holds no complete checkpoint: {error!r}") from error


def compute_checksums(save: Path, names: Sequence[str]) -> dict[str, int]:
    """Returns the CRC-32 of each of the files `names` in `save`."""
    checksums = {}
    for name in names:
        with _explained(f"Cannot read {save / name}"):
            checksums[name] = compute_crc32(save / name)
    return checksums


def _saves(root: Path) -> list[Path]:
    return [path for path in root.iterdir() if _SAVE.fullmatch(path.name)]


def _remove(saves: Sequence[Path]) -> None:
    for save in saves:
        shutil.rmtree(save, ignore_errors=True)  # the next save tries again


def remove_unless_published(save: Path) -> None:
    """Keeps the save if the pointer exists and cannot be read, since it may name it."""
    try:
        pointer = (save.parent / _POINTER).read_bytes()
    except FileNotFoundError:
        pointer = b""
    except OSError:
        return
    if save.name.encode() not in pointer:
        _remove([save])


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardingError(f"{what}: {error}") from error

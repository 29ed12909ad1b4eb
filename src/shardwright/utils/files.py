"""Checksums of files, and writes after which a crash leaves either the old file or the new."""

import errno
import os
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

from shardwright.errors import ShardingError

_CHUNK_BYTES = 1 << 20


def compute_crc32(path: Path) -> int:
    checksum, buffer = 0, memoryview(bytearray(_CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        while byte_count := file.readinto(buffer):
            checksum = zlib.crc32(buffer[:byte_count], checksum)
    return checksum


def sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def sync_directory(directory: Path) -> None:
    """Makes the entries of `directory` durable, on file systems that support `fsync` for that."""
    if os.name != "posix":
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):
            raise
    finally:
        os.close(descriptor)


def write_atomically(path: Path, content: bytes) -> None:
    path = path.expanduser()
    if path.is_dir():
        raise ShardingError(f"Cannot write {path}: it is a folder.")
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    try:
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
        sync_directory(path.parent)  # the new name must be durable before an old save is removed
    except OSError as error:
        raise ShardingError(f"Cannot write {path}: {error.strerror}.") from error
    finally:
        with suppress(OSError):
            draft.unlink()

"""Checks that all ranks have files with equal contents, though perhaps at different paths."""

import os
import socket
import zlib
from collections.abc import Sequence
from pathlib import Path

from shardwright.comm.control import ControlGroup
from shardwright.errors import ShardingError
from shardwright.utils.files import compute_crc32

_SAMPLE_BYTES = 1 << 16
_HUB_BLOBS_DIRECTORY = "blobs"


def check_same_files(paths: Sequence[Path], control: ControlGroup, description: str) -> None:
    """Raises on all ranks unless `paths` have the same contents, in order, on each of them.

    Files are read in full only if their metadata differs between ranks, as that of copies does.
    """
    identities = control.raise_on_all(lambda: list(map(_get_identity, paths)))
    gathered = control.gather((socket.gethostname(), identities))
    if all(other == identities for _, other in gathered):
        return
    sizes_by_rank = [[size for size, _ in other] for _, other in gathered]
    contents: list[object] = list(sizes_by_rank)
    if all(sizes == sizes_by_rank[0] for sizes in sizes_by_rank):
        ranks_by_copy: dict[str, list[int]] = {}  # ranks that read one copy divide its files
        for rank, copy in enumerate(gathered):
            ranks_by_copy.setdefault(repr(copy), []).append(rank)
        peers = ranks_by_copy[repr(gathered[control.index])]
        own_paths = paths[peers.index(control.index) :: len(peers)]
        checksums = control.gather(
            control.raise_on_all(lambda: list(map(compute_crc32, own_paths)))
        )
        for ranks in ranks_by_copy.values():
            stride = len(ranks)
            merged = [checksums[ranks[i % stride]][i // stride] for i in range(len(paths))]
            for rank in ranks:
                contents[rank] = merged
    descriptions = control.gather(description)
    for rank, content in enumerate(contents):
        if content != contents[0]:
            raise ShardingError(
                f"Ranks would load different files: rank {control.members[0]} has "
                f"{descriptions[0]}, and rank {control.members[rank]} has {descriptions[rank]} "
                "with other contents. Pass the same checkpoint on every rank."
            )


def _get_identity(path: Path) -> tuple[int, object]:
    """Returns the file's size, and a value that is equal on ranks that have the same file."""
    target = path.resolve()
    with target.open("rb") as file:
        status = os.fstat(file.fileno())
        sample = file.read(_SAMPLE_BYTES)
        file.seek(max(status.st_size - _SAMPLE_BYTES, 0))
        sample_checksum = zlib.crc32(sample + file.read())
    if path.is_symlink() and target.parent.name == _HUB_BLOBS_DIRECTORY:  # named by content hash
        return status.st_size, (target.name, sample_checksum)
    return status.st_size, (str(target), status.st_mtime_ns, status.st_ctime_ns, sample_checksum)

"""Reads a save in the format of `torch.distributed.checkpoint` (DCP) through memory maps.

DCP's own reader copies each shard twice. Here the checksum and one copy read the same pages.
"""

import io
import mmap
import struct
import warnings
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex

from shardwright import torch_private
from shardwright.errors import ShardingError
from shardwright.training.stored_tensors import get_local_ranges

# The sizes of the name and of the extra field, which end a ZIP entry's local header.
_LOCAL_HEADER = struct.Struct("<26xHH")
# Read-only, so that it reserves no memory, and private, which FUSE's direct I/O mode requires.
_MAP_OPTIONS: dict[str, Any] = (
    {"flags": mmap.MAP_PRIVATE, "prot": mmap.PROT_READ}
    if hasattr(mmap, "MAP_PRIVATE")
    else {"access": mmap.ACCESS_READ}
)


class _BufferFile(io.RawIOBase):
    """A seekable file on a buffer, which `io.BytesIO` would copy."""

    def __init__(self, buffer: memoryview) -> None:
        self._buffer, self._position = buffer, 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, len(self._buffer))[whence] + offset, 0)
        return self._position

    def readinto(self, output: Any) -> int:
        data = self._buffer[self._position : self._position + len(output)]
        output[: len(data)] = data
        self._position += len(data)
        return len(data)


class SaveReader:
    """The files of the save in `directory`. They are unmapped when the reader is freed."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._buffers: dict[str, memoryview] = {}
        # By an archive's length: its bytes before the data, and the meta tensor they describe.
        self._headers: dict[int, list[tuple[bytes, Tensor]]] = {}

    def verify_checksum(self, name: str, expected: int) -> None:
        with self._convert_errors():
            if zlib.crc32(self._map_file(name)) != expected:
                raise ShardingError(f"{self.directory / name} has changed since it was saved.")

    def plan_copies(
        self, tensors: dict[str, Tensor], metadata: dcp.Metadata
    ) -> list[tuple[Tensor, Tensor]]:
        """Returns pairs of a part of this rank's shards of `tensors`, and its stored values."""
        with self._convert_errors(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given buffer is not writable")
            return [pair for key, x in tensors.items() for pair in self._match(key, x, metadata)]

    def _match(
        self, key: str, tensor: Tensor, metadata: dcp.Metadata
    ) -> Iterator[tuple[Tensor, Tensor]]:
        entry, local_ranges = metadata.state_dict_metadata[key], get_local_ranges(tensor)
        assert isinstance(entry, dcp.TensorStorageMetadata)
        if entry.size != tensor.shape:
            raise ValueError(f"'{key}' is stored as {list(entry.size)}, not {list(tensor.shape)}")
        for chunk in entry.chunks:
            overlaps = [
                range(max(local.start, offset), min(local.stop, offset + size))
                for local, offset, size in zip(
                    local_ranges, chunk.offsets, chunk.sizes, strict=True
                )
            ]
            if all(overlaps):
                location = metadata.storage_data[MetadataIndex(key, chunk.offsets)]
                buffer = self._map_file(location.relative_path)
                source = self._view_tensor(buffer[location.offset :][: location.length])
                target = torch_private.piece_of(tensor).detach()
                for dim, overlap in enumerate(overlaps):
                    source = source.narrow(dim, overlap.start - chunk.offsets[dim], len(overlap))
                    target = target.narrow(
                        dim, overlap.start - local_ranges[dim].start, len(overlap)
                    )
                yield target, source

    def _map_file(self, name: str) -> memoryview:
        if name not in self._buffers:
            with (self.directory / name).open("rb") as file:
                is_empty = not file.seek(0, io.SEEK_END)  # which cannot be mapped
                self._buffers[name] = memoryview(
                    b"" if is_empty else mmap.mmap(file.fileno(), 0, **_MAP_OPTIONS)
                )
        return self._buffers[name]

    def _view_tensor(self, archive: memoryview) -> Tensor:
        """Returns the tensor in the bytes that `torch.save` wrote, if possible without a copy."""
        known = self._headers.setdefault(len(archive), [])
        header = next((pair for pair in known if archive[: len(pair[0])] == pair[0]), None)
        if header is None:  # parsing is slow, and repeated blocks have equal headers
            layout = _load_archive(archive, "meta")
            is_dense = type(layout) is Tensor and layout.layout == torch.strided
            if not is_dense or layout.is_conj() or layout.is_neg():
                return _load_archive(archive, "cpu")
            known.append(header := (bytes(archive[: _find_data_offset(archive)]), layout))
        prefix, layout = header
        data = archive[len(prefix) :][: layout.untyped_storage().nbytes()]
        storage = torch.frombuffer(data, dtype=layout.dtype)
        return storage.as_strided(layout.shape, layout.stride(), layout.storage_offset())

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except ShardingError:
            raise
        except Exception as error:
            raise ShardingError(
                f"Cannot load the checkpoint in {self.directory}: {error!r}"
            ) from error


def _load_archive(archive: memoryview, device: str) -> Tensor:
    return torch.load(_BufferFile(archive), device, weights_only=True)  # type: ignore[arg-type]


def _find_data_offset(archive: memoryview) -> int:
    """Returns where the storage starts in a `torch.save` archive. The pickle precedes it."""
    with zipfile.ZipFile(_BufferFile(archive)) as file:
        entry = next(entry for entry in file.infolist() if entry.filename.endswith("/data/0"))
    field_sizes = _LOCAL_HEADER.unpack_from(archive, entry.header_offset)
    return entry.header_offset + _LOCAL_HEADER.size + sum(field_sizes)

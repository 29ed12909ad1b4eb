"""Checks that a checkpoint's shards cover every element of every tensor."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from torch.distributed.checkpoint import Metadata, TensorStorageMetadata
from torch.distributed.checkpoint.metadata import MetadataIndex

from shardwright.errors import ShardingError

_Shard = tuple[tuple[int, ...], tuple[int, ...]]  # offsets and sizes


def count_covered_elements(shape: Sequence[int], shards: Sequence[_Shard]) -> int:
    """Returns the number of elements of a tensor of `shape` that are in at least one shard.

    The shard boundaries divide the tensor into a grid, so the cost is independent of `shape`.
    """
    covered_ranges = [
        [
            (min(max(offset, 0), length), min(max(offset + size, 0), length))
            for offset, size, length in zip(offsets, sizes, shape, strict=True)
        ]
        for offsets, sizes in shards
    ]
    boundaries = [
        sorted({0, *(bound for ranges in covered_ranges for bound in ranges[dim])})
        for dim in range(len(shape))
    ]
    cell_indices = [{bound: index for index, bound in enumerate(bounds)} for bounds in boundaries]
    grid = np.zeros([len(bounds) - 1 for bounds in boundaries], dtype=np.int64)
    for ranges in covered_ranges:
        pairs = zip(cell_indices, ranges, strict=True)
        grid[tuple(slice(indices[start], indices[stop]) for indices, (start, stop) in pairs)] = 1
    for bounds in reversed(boundaries):
        grid = grid @ np.diff(bounds)
    return int(grid)


def find_coverage_gap(metadata: Metadata, required_keys: Iterable[str]) -> str | None:
    """Describes the first tensor that is missing or only partly covered, or returns None."""
    for key in required_keys:
        if key not in metadata.state_dict_metadata:
            return f"it has no shard of '{key}'"
    checked_layouts = set()  # repeated blocks and optimizer states have equal layouts
    for key, entry in metadata.state_dict_metadata.items():
        if not isinstance(entry, TensorStorageMetadata):
            return f"'{key}' is not a tensor"
        shards = tuple((tuple(chunk.offsets), tuple(chunk.sizes)) for chunk in entry.chunks)
        if (entry.size, shards) in checked_layouts:
            continue
        checked_layouts.add((entry.size, shards))
        covered, total = count_covered_elements(entry.size, shards), math.prod(entry.size)
        if covered != total:
            return f"its shards cover {covered} of the {total} elements of '{key}'"
    return None


def check_save_complete(directory: Path, metadata: Metadata, required_keys: Iterable[str]) -> None:
    """Raises unless the shards cover all tensors and the files in `directory` hold every shard."""
    if gap := find_coverage_gap(metadata, required_keys) or _find_storage_gap(directory, metadata):
        raise ShardingError(f"The checkpoint in {directory} is incomplete: {gap}.")


def _find_storage_gap(directory: Path, metadata: Metadata) -> str | None:
    required_bytes: dict[str, int] = {}
    for key, entry in metadata.state_dict_metadata.items():
        assert isinstance(entry, TensorStorageMetadata)
        for chunk in entry.chunks:
            location = (metadata.storage_data or {}).get(MetadataIndex(key, chunk.offsets))
            if location is None:
                return f"no file holds the shard of '{key}' at offsets {list(chunk.offsets)}"
            name, end = location.relative_path, location.offset + location.length
            required_bytes[name] = max(required_bytes.get(name, 0), end)
    for name, expected in required_bytes.items():
        try:
            actual = (directory / name).stat().st_size
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
        if actual < expected:
            return f"{name} has {actual} bytes, expected {expected}"
    return None

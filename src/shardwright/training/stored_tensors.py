"""Tensors in files, and tensors made from those, of which only what is indexed gets read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright.errors import ShardingError
from shardwright.layout.sizes import chunk
from shardwright.runtime.tensor.sharded import ShardedTensor

Index = tuple[slice, ...]  # with a start and a stop for each dim, and never empty


class StoredTensor(Protocol):
    """As a slice of a safetensors file is."""

    def get_shape(self) -> list[int]: ...

    def __getitem__(self, index: Index) -> Tensor: ...


def read_all(stored: StoredTensor) -> Tensor:
    return stored[tuple(slice(0, size) for size in stored.get_shape())]


def get_local_ranges(tensor: Tensor) -> list[range]:
    """Returns, for each dim, the indices of `tensor` that this rank holds."""
    ranges = [range(size) for size in tensor.shape]
    if isinstance(tensor, DTensor):
        mesh = tensor.device_mesh
        for axis, placement in enumerate(tensor.placements):
            if (dim := getattr(placement, "dim", None)) is not None:
                local = chunk(len(ranges[dim]), mesh.size(axis), mesh.get_local_rank(axis))
                ranges[dim] = ranges[dim][local.start : local.stop]
    if isinstance(tensor, ShardedTensor) and tensor.sharding.is_elsewhere:
        ranges[0] = range(0)
    return ranges


def read_shard(target: Tensor, source: StoredTensor) -> Tensor:
    """Returns the part of `source` that `target` holds on this rank."""
    ranges = get_local_ranges(target)
    if not all(ranges):
        return torch.empty([len(indices) for indices in ranges])
    return source[tuple(slice(indices.start, indices.stop) for indices in ranges)]


@dataclass
class InMemory:
    """A tensor that is already loaded or memory-mapped."""

    tensor: Tensor

    def get_shape(self) -> list[int]:
        return list(self.tensor.shape)

    def get_dtype(self) -> str:
        """Returns the dtype's name, which is safetensors' for floating-point dtypes."""
        name = str(self.tensor.dtype).removeprefix("torch.")
        return name.replace("float", "f").upper()

    def __getitem__(self, index: Index) -> Tensor:
        return self.tensor[index]


@dataclass
class Unsqueezed:
    """With a new dim of size one."""

    part: StoredTensor
    dim: int

    def get_shape(self) -> list[int]:
        shape = self.part.get_shape()
        return [*shape[: self.dim], 1, *shape[self.dim :]]

    def __getitem__(self, index: Index) -> Tensor:
        return self.part[index[: self.dim] + index[self.dim + 1 :]].unsqueeze(self.dim)


class Concatenated:
    """Reads only the parts that the index meets."""

    def __init__(self, parts: Sequence[StoredTensor], dim: int, name: str) -> None:
        shapes = [list(part.get_shape()) for part in parts]
        self._parts, self._dim, self._shape = parts, dim % len(shapes[0]), shapes[0]
        self._sizes = [shape.pop(self._dim) for shape in shapes]
        if any(shape != shapes[0] for shape in shapes):
            raise ShardingError(f"Some stored parts of '{name}' are missing or have other shapes.")
        self._shape.insert(self._dim, sum(self._sizes))

    def get_shape(self) -> list[int]:
        return list(self._shape)

    def __getitem__(self, index: Index) -> Tensor:
        pieces, start, dim = [], 0, self._dim
        for part, size in zip(self._parts, self._sizes, strict=True):
            within = slice(max(index[dim].start - start, 0), min(index[dim].stop - start, size))
            if within.start < within.stop:
                pieces.append(part[(*index[:dim], within, *index[dim + 1 :])])
            start += size
        return torch.cat(pieces, dim)


@dataclass
class Transposed:
    """With two dims swapped."""

    part: StoredTensor
    dims: tuple[int, int]

    def _swapped(self, items: Sequence) -> list:
        swapped, (a, b) = list(items), self.dims
        swapped[a], swapped[b] = swapped[b], swapped[a]
        return swapped

    def get_shape(self) -> list[int]:
        return self._swapped(self.part.get_shape())

    def __getitem__(self, index: Index) -> Tensor:
        return self.part[tuple(self._swapped(index))].transpose(*self.dims)


@dataclass
class BlockScaled:
    """Matrices in 8 bits, with one factor for each block."""

    part: StoredTensor
    scales: StoredTensor
    block: Sequence[int]

    def get_shape(self) -> list[int]:
        return self.part.get_shape()

    def __getitem__(self, index: Index) -> Tensor:
        rows, columns = (
            torch.arange(span.start, span.stop, device="cpu") // size
            for span, size in zip(index[-2:], self.block, strict=True)
        )
        return (
            self.part[index].float()
            * read_all(self.scales)[index[:-2]].float()[..., rows, :][..., columns]
        )

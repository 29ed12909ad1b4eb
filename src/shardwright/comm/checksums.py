"""Checksums of plain tensors, which must be the same on all ranks."""

import zlib
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright import torch_private

_WORD_BYTES = 8
_MOST_UNFOLDED_BYTES = 1 << 20
_WIDTHS = (4093, 4099)  # primes, so that no usual shape lines up with the columns


def is_compared(x: Tensor) -> bool:
    return not isinstance(x, DTensor) and not x.is_meta and x.numel() > 0


def checksum(x: Tensor, wait_for_device: bool = False) -> int:
    """Of every element. It is the same on any device, and 0 for a tensor that is left out."""
    if not is_compared(x) or not (x.is_cpu or wait_for_device):
        return 0
    with torch_private.no_modes():
        return _crc(_folded(x).cpu())


def _crc(data: Tensor) -> int:
    return zlib.crc32(data.numpy().data)


def _folded(x: Tensor) -> Tensor:
    """The bytes of a small tensor. A large one is cut into rows of each width, and these are summed
    as integers, which is exact in any order and leaves little to copy from a GPU."""
    flat = x.detach().resolve_conj().resolve_neg().reshape(-1)
    is_large = flat.nbytes > _MOST_UNFOLDED_BYTES
    if flat.stride(0) != 1 or (is_large and flat.storage_offset() * flat.itemsize % _WORD_BYTES):
        flat = flat.clone(memory_format=torch.contiguous_format)
    data = flat.view(torch.uint8)
    if not is_large:
        return data
    parts = []
    for width in _WIDTHS:
        cut = len(data) - len(data) % (width * _WORD_BYTES)
        sums = data[:cut].view(torch.int64).view(-1, width).sum(0)
        parts += [sums.view(torch.uint8), data[cut:]]
    return torch.cat(parts)


class DeviceChecksums:
    """Of the inputs that lie on a GPU. Their bytes travel to the host while forward is queued,
    so that reading them afterwards leaves the device no gap."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        with torch_private.no_modes():
            self._folded = [_folded(x).to("cpu", non_blocking=True) for x in tensors]
        self._copied = [
            torch.cuda.current_stream(d).record_event() for d in {x.device for x in tensors}
        ]

    def read(self) -> list[int]:
        for event in self._copied:
            if not event.query():
                event.synchronize()
        with torch_private.no_modes():
            return list(map(_crc, self._folded))

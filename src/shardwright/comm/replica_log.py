"""Values that must be equal on all ranks, compared in the next exchange that ranks make anyway."""

import math
import struct
import zlib
from collections import Counter, deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.errors import ShardingError

_DESCRIBED_ENTRY_COUNT = 256  # the latest entries, from which an error names one that differs
_DIGEST_MASK = (1 << 62) - 1
_NO_OPINION = -(1 << 62)
_GRADIENT_MISMATCH = (
    "Ranks pass different gradients into backward, so their copies of the weights would diverge. "
    "Compute the same loss on every rank: targets, rewards, noise and loss weights must not depend "
    "on the rank or on an unseeded generator. To give each rank its own data, use "
    "shardwright.join_batch."
)
_VALUE_MISMATCH = (
    "Ranks differ in {}. Every rank must run the same ops on sharded tensors with the same Python "
    "scalars, and step optimizers and schedulers with the same hyperparameters."
)


def _encode_float(number: float) -> int:
    """Maps floats to integers in the same order, so that ranks can take their maximum."""
    (bits,) = struct.unpack("q", struct.pack("d", abs(number)))
    return bits if number >= 0 else -bits


def _decode_float(code: int) -> float:
    return math.copysign(struct.unpack("d", struct.pack("q", abs(code)))[0], code)


def _compute_digest(entries: Sequence[object]) -> int:
    """The digest is independent of the order, since ranks may iterate over a set of tensors."""
    return sum(zlib.crc32(repr(entry).encode()) for entry in entries)


class _HostCopy:
    """Copies a tensor to the host without waiting for its device."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        is_cuda = tensor.is_cuda
        self.event = torch.cuda.current_stream(tensor.device).record_event() if is_cuda else None

    def read_values(self) -> Any:
        if self.event is not None and not self.event.query():
            self.event.synchronize()
        return self._copy.tolist()


class ReplicaLog:
    """What this rank has applied to its replicas since the last comparison.

    A gradient is logged as a fingerprint: a projection, and a tolerance for rounding.
    """

    def __init__(self) -> None:
        # Returns the hyperparameters of the next optimizer step, or None if they are unknown.
        self.predict_entries: Callable[[], Sequence[object] | None] = tuple
        self._digest = 0
        self._entries: deque[object] = deque(maxlen=_DESCRIBED_ENTRY_COUNT)
        self._fingerprints: list[_HostCopy] = []
        self._gathered_fingerprints: list[_HostCopy] = []

    @property
    def has_uncompared_gradients(self) -> bool:
        return bool(self._fingerprints)

    def add_entries(self, entries: Sequence[object]) -> None:
        """The `repr` of each entry must be the same in every process."""
        self._digest += _compute_digest(entries)
        self._entries += entries

    def add_fingerprint(self, fingerprint: Tensor) -> None:
        self._fingerprints.append(_HostCopy(fingerprint))

    def add_gathered_fingerprints(self, fingerprints: Tensor) -> None:
        """`fingerprints` has a row for each rank, so comparing them needs no further exchange."""
        self._gathered_fingerprints.append(_HostCopy(fingerprints))

    def check_gathered_fingerprints(self) -> None:
        copies, self._gathered_fingerprints = self._gathered_fingerprints, []
        for copy in copies:
            projections, tolerances = zip(*copy.read_values(), strict=True)
            is_finite = all(map(math.isfinite, projections))
            if is_finite and max(projections) - min(projections) > max(map(abs, tolerances)):
                raise ShardingError(_GRADIENT_MISMATCH)

    def encode(self, in_backward: bool) -> list[int]:
        """Returns the numbers whose maxima over the ranks `check_maxima` takes."""
        ready = [x for x in self._fingerprints if x.event is None or not in_backward]
        rows = [copy.read_values() for copy in ready]
        projection, tolerance = sum(row[0] for row in rows), sum(abs(row[1]) for row in rows)
        if not math.isfinite(projection + tolerance):  # an overflow, which `GradScaler` handles
            projection, tolerance = 0.0, math.inf
        digest, code = self._digest & _DIGEST_MASK, _encode_float(projection)
        predicted = self.predict_entries() if in_backward else None
        hint = None if predicted is None else _compute_digest(predicted)
        hints = [_NO_OPINION] * 2 if hint is None else [hint, -hint]
        return [digest, -digest, *hints, code, -code, _encode_float(tolerance)]

    def check_maxima(
        self, maxima: Sequence[int], in_backward: bool, gather: Callable[[Any], list[Any]]
    ) -> None:
        """Raises on every rank if the logs differ, and empties this one."""
        digest, negated_digest, hint, negated_hint, highest, negated_lowest, tolerance = maxima
        entries = list(self._entries) if digest != -negated_digest else []
        self.clear_entries(keeps_device_fingerprints=in_backward)
        if digest != -negated_digest:
            raise ShardingError(_describe_mismatch(gather(entries)))
        if hint > -negated_hint:
            predicted, self.predict_entries = self.predict_entries(), tuple
            raise ShardingError(_describe_mismatch(gather(predicted)))
        if _decode_float(highest) + _decode_float(negated_lowest) > _decode_float(tolerance):
            raise ShardingError(_GRADIENT_MISMATCH)
        if not in_backward:
            self.check_gathered_fingerprints()

    def clear_entries(self, keeps_device_fingerprints: bool = False) -> None:
        self._digest = 0
        self._entries.clear()
        on_device = [x for x in self._fingerprints if x.event is not None]
        self._fingerprints = on_device if keeps_device_fingerprints else []


def _describe_mismatch(entries_by_rank: list[Sequence[object] | None]) -> str:
    counts = {i: Counter(x) for i, x in enumerate(entries_by_rank) if x is not None}
    first, *others = counts
    for other in others:
        if counts[first] != counts[other]:
            extras = counts[first] - counts[other], counts[other] - counts[first]
            left, right = (next(iter(extra), "nothing more") for extra in extras)
            return _VALUE_MISMATCH.format(
                f"what they apply to sharded tensors: rank {first} has {left} and rank {other} "
                f"has {right}"
            )
    return _VALUE_MISMATCH.format("an earlier op on a sharded tensor")

"""Dates writes to sharded tensors, since one through `.data` increments no version counter."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

_WRITTEN_AT, _REPLACED_AT = "written_at", "replaced_at"  # attributes of a local tensor


class WriteClock:
    """A counter that advances with each op that writes to sharded tensors."""

    def __init__(self) -> None:
        self.time = 0

    def record_writes(self, tensors: Iterable[Any], is_replaced: bool = False) -> None:
        """`is_replaced` is True for an assignment to `.data`, which leaves the old memory as is."""
        self.time += 1
        for x in tensors:
            if (owner := getattr(x, "owner", None)) is not None:
                owner.__dict__[_REPLACED_AT if is_replaced else _WRITTEN_AT] = self.time

    def is_stale(self, parameter: Tensor, time: int, is_copied: bool) -> bool:
        """Returns whether what forward took of `parameter` at `time` now has other values."""
        stamps = getattr(parameter, "owner", parameter).__dict__
        return max(stamps.get(_REPLACED_AT, 0), stamps.get(_WRITTEN_AT, 0) * is_copied) > time


WRITE_CLOCK = WriteClock()

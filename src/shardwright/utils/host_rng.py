"""The state of Python's and NumPy's global random generators."""

import random
import zlib
from typing import Any, NamedTuple

import numpy as np


class HostRng(NamedTuple):
    """Equal for equal states."""

    python: tuple[Any, ...]
    numpy: tuple[Any, ...]

    @classmethod
    def now(cls) -> "HostRng":
        name, keys, *rest = np.random.get_state()
        return cls(random.getstate(), (name, keys.tobytes(), *rest))  # type: ignore[attr-defined]

    def digest(self) -> int:
        return zlib.crc32(self.numpy[1], (hash(self.python[1]) + self.numpy[2]) % (1 << 32))

    def restore(self) -> None:
        random.setstate(self.python)
        name, keys, *rest = self.numpy
        np.random.set_state((name, np.frombuffer(keys, np.uint32), *rest))  # type: ignore[arg-type]

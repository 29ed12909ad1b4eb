"""Notices when forward is captured so often that running it as written is quicker."""

from collections import defaultdict, deque

SHAPES = "the sizes of its inputs"
_CALLS_REMEMBERED = 64
_MOST_CAPTURES, _MOST_FOR_SHAPES = 8, 16


class Churn:
    """Counts calls and not seconds, so that all ranks come to the same answer."""

    def __init__(self) -> None:
        self.calls = 0
        self._captures: dict[str, deque[int]] = defaultdict(lambda: deque(maxlen=_MOST_FOR_SHAPES))

    def is_too_often(self, cause: str) -> bool:
        """Counts one more capture for this cause."""
        self._captures[cause].append(self.calls)
        recent = sum(self.calls - at < _CALLS_REMEMBERED for at in self._captures[cause])
        return recent >= (_MOST_FOR_SHAPES if cause == SHAPES else _MOST_CAPTURES)

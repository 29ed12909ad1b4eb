"""Says who waits for whom, once a check between ranks has taken a minute."""

import logging
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch.distributed as dist

from shardwright.torch_private.distributed import world_store

PATIENCE_SECONDS = 60.0
_POLL_SECONDS = 1.0
_MOST_NAMED = 8
_logger = logging.getLogger(__name__)


class Wait(NamedTuple):
    """A check that this rank has come to."""

    number: int  # the same on all ranks that are in step
    doing: str
    since: float


class Watchdog:
    """Waiting ranks sign in at the store, from a thread, and the first of them names the rest."""

    def __init__(self, members: Sequence[int], name: str, wait: Callable[[], Wait | None]) -> None:
        self._members, self._rank, self._wait = members, dist.get_rank(), wait
        self._store: Any = dist.PrefixStore(f"{name}/waiting", world_store())
        self._signed: Wait | None = None
        self._reported: Wait | None = None
        threading.Thread(target=_watch, args=(weakref.ref(self),), daemon=True).start()

    def look(self) -> None:
        wait = self._wait()
        if wait is None or wait is self._reported:
            return
        waited, key = time.monotonic() - wait.since, str(wait.number)
        if wait is not self._signed and waited > PATIENCE_SECONDS / 6:
            self._signed = wait
            self._store.append(key, f"{self._rank} ")
        elif waited > PATIENCE_SECONDS:
            self._reported = wait
            here = list(map(int, self._store.get(key).split()))
            missing = sorted(set(self._members).difference(here))
            if here[0] == self._rank and missing:
                _logger.warning(
                    "Rank %d is %s, and has waited %.0f s for %s. Every rank must make this call, "
                    "also to generate, gather or save.",
                    *(self._rank, wait.doing, waited, _named(missing)),
                )


def _named(ranks: list[int]) -> str:
    more = f" and {len(ranks) - _MOST_NAMED} more" * (len(ranks) > _MOST_NAMED)
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks[:_MOST_NAMED]))}{more}"


def _watch(weak: weakref.ref[Watchdog]) -> None:
    with suppress(RuntimeError):  # the store has gone, which the waiting thread will report
        while watchdog := weak():
            watchdog.look()
            del watchdog
            time.sleep(_POLL_SECONDS)

"""Passes messages between rank 0 and the other ranks through a directory, with no process group.

Each rank sends at most one message, as the file `message-<rank>`, and owns a file `alive-<rank>`.
A peer counts as disconnected once its `alive` file is deleted (which works on a full disk), is no
longer locked (its process ended), or has had no heartbeat for `HEARTBEAT_TIMEOUT_SECONDS` (its
host failed, or the file system has no locks).
"""

import errno
import os
import pickle
import shutil
import threading
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

HEARTBEAT_TIMEOUT_SECONDS = 300.0
_HEARTBEATS_PER_TIMEOUT = 60
_MIN_POLL_SECONDS, _MAX_POLL_SECONDS = 0.002, 0.25
_ALIVE, _MESSAGE = "alive-{}", "message-{}"


class _PeerMonitor:
    """Detects that the owner of an `alive` file has ended. Create it while the owner runs."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Some file systems have no locks, or show them only on the host that holds them.
        self._is_lock_visible = False
        with suppress(OSError), path.open("rb") as file:
            self._is_lock_visible = _is_locked(file.fileno())
        self._modification_time = 0
        self._missed_heartbeats = 0
        self._last_sample_time = time.monotonic()

    def has_ended(self) -> bool:
        try:
            with self.path.open("rb") as file:  # opening refreshes NFS's cached attributes
                if self._is_lock_visible and not _is_locked(file.fileno()):
                    return True
                modification_time = os.fstat(file.fileno()).st_mtime_ns
        except FileNotFoundError:
            return True
        except OSError:
            modification_time = self._modification_time
        # Counting samples tolerates clock skew between hosts, and a job that was suspended.
        if time.monotonic() - self._last_sample_time >= _get_heartbeat_interval():
            is_unchanged = modification_time == self._modification_time
            self._missed_heartbeats = self._missed_heartbeats + 1 if is_unchanged else 0
            self._modification_time, self._last_sample_time = modification_time, time.monotonic()
        return self._missed_heartbeats >= _HEARTBEATS_PER_TIMEOUT


class FileChannel:
    """One rank's endpoint. All ranks call `open`, pass a barrier, and then call `connect`."""

    def __init__(self, directory: Path, rank: int, rank_count: int) -> None:
        self.directory, self.rank = directory, rank
        self.peers = [0] if rank else list(range(1, rank_count))
        self._monitors: dict[int, _PeerMonitor] = {}
        self._resources = ExitStack()

    def open(self) -> None:
        """Creates and locks this rank's `alive` file, and starts its heartbeat."""
        self.directory.mkdir(exist_ok=True)
        path, stop_event = self.directory / _ALIVE.format(self.rank), threading.Event()
        self._resources.callback(path.unlink, missing_ok=True)
        file = self._resources.enter_context(path.open("wb"))
        with suppress(OSError, AttributeError):  # unlike flock, forked workers do not inherit it
            os.lockf(file.fileno(), os.F_TLOCK, 0)
        self._resources.callback(stop_event.set)
        threading.Thread(
            target=_send_heartbeats,
            args=(path, stop_event),
            name="shardwright-save-heartbeat",
            daemon=True,
        ).start()

    def connect(self) -> None:
        """Starts to monitor the peers, all of which must have returned from `open`."""
        self._monitors = {
            peer: _PeerMonitor(self.directory / _ALIVE.format(peer)) for peer in self.peers
        }

    def send(self, message: object) -> None:
        """Makes `message` available to all peers, atomically."""
        path = self.directory / _MESSAGE.format(self.rank)
        temporary_path = path.with_suffix(".tmp")
        temporary_path.write_bytes(pickle.dumps(message))
        temporary_path.replace(path)

    def receive(self) -> dict[int, Any]:
        """Returns the peers' messages by rank, omitting peers that disconnected without one."""
        self._wait_for_peers(self.peers, until_message=True)
        messages = {}
        for peer in self.peers:
            with suppress(FileNotFoundError):
                messages[peer] = pickle.loads((self.directory / _MESSAGE.format(peer)).read_bytes())
        return messages

    def close(self) -> None:
        """Disconnects. Rank 0 then waits until its peers have, and removes the directory."""
        with suppress(OSError):
            self._resources.close()
        if self.rank == 0:
            with suppress(OSError):
                self._wait_for_peers(self._monitors, until_message=False)
            shutil.rmtree(self.directory, ignore_errors=True)

    def _wait_for_peers(self, peers: Iterable[int], until_message: bool) -> None:
        """Blocks until each peer has disconnected or, with `until_message`, has sent a message."""
        remaining, poll_seconds = list(peers), _MIN_POLL_SECONDS
        while remaining:
            time.sleep(poll_seconds)
            poll_seconds = min(1.2 * poll_seconds, _MAX_POLL_SECONDS, _get_heartbeat_interval())
            names: set[str] = set()
            if until_message:
                # NFS caches a failed lookup of a name, but revalidates a directory listing.
                with suppress(FileNotFoundError):
                    names = set(os.listdir(self.directory))
            remaining = [
                peer
                for peer in remaining
                if _MESSAGE.format(peer) not in names and not self._monitors[peer].has_ended()
            ]


def _get_heartbeat_interval() -> float:
    return HEARTBEAT_TIMEOUT_SECONDS / _HEARTBEATS_PER_TIMEOUT


def _send_heartbeats(path: Path, stop_event: threading.Event) -> None:
    while not stop_event.wait(_get_heartbeat_interval()):
        with suppress(OSError):
            os.utime(path)


def _is_locked(descriptor: int) -> bool:
    """Returns whether another process holds a lock. Raises OSError if locks are unsupported."""
    if not hasattr(os, "lockf"):
        return False
    try:
        os.lockf(descriptor, os.F_TEST, 0)
    except OSError as error:
        if error.errno in (errno.EACCES, errno.EAGAIN):
            return True
        raise
    return False

"""An exclusive lock between processes, which also works on file systems without `flock`."""

import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import filelock

LEASE_TIMEOUT_SECONDS = 30.0
_HEARTBEATS_PER_TIMEOUT = 30
_POLL_SECONDS = 0.05
# Finite, which also turns off filelock's per-thread deadlock check: a background save releases the
# lock in another thread than the one that acquired it.
_LOCK_TIMEOUT_SECONDS = 24 * 3600


def lock_file(path: Path, blocking: bool = True) -> AbstractContextManager[object]:
    """Returns a context that holds the lock `path`, which any thread may exit.

    Without `blocking`, entering raises `TimeoutError` if a running process holds the lock.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if _supports_flock(path):
        return filelock.FileLock(path, _LOCK_TIMEOUT_SECONDS * blocking, thread_local=False)
    return _hold_lease(path.with_name(f"{path.name}.lease"), blocking)


def _supports_flock(path: Path) -> bool:
    if os.name != "posix":
        return True  # filelock uses the platform's own locks
    import fcntl

    with path.open("ab+") as file:
        try:
            fcntl.flock(file.fileno(), fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(file.fileno(), fcntl.LOCK_UN)
        except OSError as error:  # ENOSYS, ENOLCK or EOPNOTSUPP, unless the lock is held
            return isinstance(error, BlockingIOError)
    return True


@contextmanager
def _hold_lease(path: Path, blocking: bool) -> Iterator[None]:
    """The holder creates `path` and updates its modification time until it releases it."""
    token = f"{socket.gethostname()} {os.getpid()} {uuid.uuid4().hex}".encode()
    while True:
        try:
            with path.open("xb") as file:
                file.write(token)
            break
        except FileExistsError:
            _wait_for_release(path, blocking)
    stop_event = threading.Event()

    def send_heartbeats() -> None:
        while not stop_event.wait(LEASE_TIMEOUT_SECONDS / _HEARTBEATS_PER_TIMEOUT):
            with suppress(OSError):
                os.utime(path)

    try:
        threading.Thread(target=send_heartbeats, name="shardwright-lease", daemon=True).start()
        yield
    finally:
        stop_event.set()
        with suppress(OSError):
            if path.read_bytes() == token:
                path.unlink()


def _wait_for_release(path: Path, blocking: bool) -> None:
    """Returns once `path` is gone. Deletes it after `LEASE_TIMEOUT_SECONDS` without a heartbeat.

    Only changes of the modification time count, so the clocks of the hosts may differ.
    """
    with suppress(FileNotFoundError):
        last_state, last_change_time = _read_lease(path), time.monotonic()
        while True:
            time.sleep(_POLL_SECONDS)
            if (state := _read_lease(path)) != last_state:
                if not blocking:
                    raise TimeoutError(f"{path} is held by a running process.")
                last_state, last_change_time = state, time.monotonic()
            elif time.monotonic() - last_change_time > LEASE_TIMEOUT_SECONDS:
                path.unlink()
                return


def _read_lease(path: Path) -> tuple[bytes, int]:
    with path.open("rb") as file:  # opening refreshes NFS's cached attributes
        return file.read(), os.fstat(file.fileno()).st_mtime_ns

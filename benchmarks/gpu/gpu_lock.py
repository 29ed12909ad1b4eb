"""Shares one GPU among worker processes, through a lock file in which one byte stands for 1 GiB.

The operating system releases a worker's locks when the worker exits, however it exits.
"""

import fcntl
import os
import random
import time

import torch

_POLL_INTERVAL_SECONDS = 0.2
_RELEASE_TIMEOUT_SECONDS = 5
_CONTEXT_FRACTION = 0.1  # of GPU memory, left for the CUDA contexts of all workers


def reserve_gpu(lock_path: str, gib: int | None) -> None:
    """Blocks until this process holds `gib` GiB of the GPU, or the entire GPU if `gib` is None."""
    descriptor = os.open(lock_path, os.O_RDWR)
    if not torch.cuda.is_available():
        if gib is None:
            fcntl.lockf(descriptor, fcntl.LOCK_EX)
        return
    capacity_gib = int(torch.cuda.mem_get_info()[1] * (1 - _CONTEXT_FRACTION)) >> 30
    if gib is None or gib >= capacity_gib:
        gib = capacity_gib
        fcntl.lockf(descriptor, fcntl.LOCK_EX)
    else:
        while not _try_lock_bytes(descriptor, gib, capacity_gib):
            time.sleep(_POLL_INTERVAL_SECONDS * (1 + random.SystemRandom().random()))
    # The driver frees the previous holder's memory shortly after its locks are released.
    deadline = time.monotonic() + _RELEASE_TIMEOUT_SECONDS
    while torch.cuda.mem_get_info()[0] < gib << 30 and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)


def _try_lock_bytes(descriptor: int, count: int, capacity: int) -> bool:
    """Locks any `count` of the first `capacity` bytes, or none."""
    for offset in range(capacity):
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
        except (BlockingIOError, PermissionError):
            continue
        count -= 1
        if count == 0:
            return True
    fcntl.lockf(descriptor, fcntl.LOCK_UN)
    return False

"""Unix sockets between ranks on one machine, driven by the thread that waits for them.

gloo hands every message to a thread of its own, which has to win a core from the ranks' compute
first. With all cores busy that costs a millisecond or two a message, however small.
"""

import ctypes
import os
import select
import socket
import struct
import tempfile
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from itertools import chain, islice
from typing import Any

import torch.distributed as dist
from torch import Tensor

from shardwright.comm.per_world import PerWorld
from shardwright.torch_private.distributed import world_timeout

_MOST_PEERS = 63
_MOST_BUFFERS = 64  # in one system call
_BUFFER_BYTES = 4 << 20  # asked for; the kernel grants up to its own limit
_POLL_MS = 20  # short, since another thread may take the message that this one sleeps for
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)
_RANK = struct.Struct("q")
_HEADER = struct.Struct("qq")  # what a message is, and its length
_LINKS: weakref.WeakSet[socket.socket] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):  # a loader's workers would keep a dead rank's sockets open
    os.register_at_fork(after_in_child=lambda: list(map(socket.socket.close, _LINKS)))


class _Channel:
    """One direction of a socket. Messages go in order, each behind its header."""

    def __init__(self, link: socket.socket, peer: int, receives: bool) -> None:
        self.link, self.peer, self.receives = link, peer, receives
        self.queue: deque[memoryview] = deque()
        self.headers: deque[tuple[int, bytearray, bytes]] = deque()  # to check once they are in
        self.posted = self.done = 0

    def advance(self) -> bool:
        link, bufs = self.link, list(islice(self.queue, _MOST_BUFFERS))
        try:
            n = link.recvmsg_into(bufs)[0] if self.receives else link.sendmsg(bufs, (), _NO_SIGPIPE)
        except BlockingIOError:
            return False
        except OSError:
            n = 0
        if not n:
            raise dist.DistNetworkError(f"Rank {self.peer} has gone, or the link to it has failed.")
        self.done += n
        while n and n >= len(self.queue[0]):
            n -= len(self.queue.popleft())
        if n:
            self.queue[0] = self.queue[0][n:]
        while self.headers and self.headers[0][0] <= self.done:
            _, got, expected = self.headers.popleft()
            if got != expected:
                raise dist.DistNetworkError(f"Rank {self.peer} is in another collective.")
        return True


class UnixSockets:
    """This rank's outgoing and incoming channels, by the global rank at the other end."""

    def __init__(self) -> None:
        self.peers: dict[int, tuple[_Channel, _Channel]] = {}
        self._seconds = world_timeout().total_seconds()
        self._lock, self._advancing = threading.RLock(), 0  # and the thread that is in `_advance`

    def connect(self, members: Sequence[int], gather: Callable[[object], list[Any]]) -> None:
        """All `members` call this. Pairs that cannot connect are left to gloo."""
        rank, host, path, called = dist.get_rank(), socket.gethostname(), None, []
        with ExitStack() as stack:
            with suppress(OSError, AttributeError):  # no folder, too long a path, or no AF_UNIX
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="shardwright-"))
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(f"{folder}/socket")  # which only this user can reach
                listener.listen(_MOST_PEERS)
                path = listener.getsockname()
            everyone = zip(members, gather((host, path)), strict=True)
            near = {peer: theirs for peer, (name, theirs) in everyone if name == host}
            for peer, theirs in near.items() if len(near) <= _MOST_PEERS + 1 else ():
                if theirs and peer < rank and peer not in self.peers:
                    with suppress(OSError), socket.socket(socket.AF_UNIX) as link:
                        link.setblocking(False)
                        link.connect(theirs)
                        link.sendall(_RANK.pack(rank), _NO_SIGPIPE)
                        self._add(peer, link.dup())
                        called.append(peer)
            # Every caller has connected and sent its rank by now, so neither call can block.
            for _ in range(sum(rank in theirs for theirs in gather(called))):
                link = listener.accept()[0]
                self._add(_RANK.unpack(link.recv(_RANK.size, socket.MSG_WAITALL))[0], link)

    def _add(self, peer: int, link: socket.socket) -> None:
        link.setblocking(False)
        link.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        weakref.finalize(self, link.close)
        _LINKS.add(link)
        self.peers[peer] = _Channel(link, peer, False), _Channel(link, peer, True)

    def post(self, peer: int, tensor: Tensor, receiving: bool, tag: int) -> tuple[_Channel, int]:
        """Queues a contiguous tensor, and returns what to give to `wait`."""
        assert tensor.is_contiguous()
        # Not through NumPy, after which a storage can never be resized.
        memory = (ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr())
        vars(memory)["owner"] = tensor
        channel, header = self.peers[peer][receiving], bytearray(_HEADER.pack(tag, len(memory)))
        with self._lock:
            try:
                if receiving:
                    channel.headers.append((channel.posted + len(header), header, bytes(header)))
                channel.queue += memoryview(header), memoryview(memory).cast("B")
                channel.posted = mark = channel.posted + len(header) + tensor.nbytes
            except BaseException:  # an interrupt has left the queue and its count apart
                channel.link.close()
                raise
        if not receiving:
            self._advance([channel])
        return channel, mark

    def _advance(self, channels: Iterable[_Channel]) -> bool:
        with self._lock:
            moved, self._advancing = False, threading.get_ident()
            try:
                for channel in channels:
                    moved |= bool(channel.queue) and channel.advance()
            except BaseException:  # bytes may have moved uncounted, so the stream is of no more use
                channel.link.close()
                raise
            finally:
                self._advancing = 0
        return moved

    def close(self, peers: Iterable[int]) -> None:
        """Makes those of them that wait for this rank, now or later, raise."""
        for peer in self.peers.keys() & peers:
            self.peers[peer][0].link.close()

    def wait(self, marks: Sequence[tuple[_Channel, int]], seconds: float | None = None) -> None:
        """Keeps all sockets moving meanwhile, since a peer may be waiting on another."""
        if self._advancing == threading.get_ident():  # a finalizer: the queues keep its buffers
            return
        heard, seconds = time.monotonic(), seconds or self._seconds
        while late := [channel.peer for channel, mark in marks if channel.done < mark]:
            if self._advance(chain(*self.peers.values())):
                heard = time.monotonic()
            elif time.monotonic() - heard > seconds:
                raise dist.DistNetworkError(f"Rank {late[0]} was silent for {seconds:g} s.")
            else:
                ready = select.poll()
                for out, into in self.peers.values():
                    if mask := select.POLLOUT * bool(out.queue) | select.POLLIN * bool(into.queue):
                        ready.register(out.link, mask)
                ready.poll(_POLL_MS)


UNIX_SOCKETS = PerWorld(UnixSockets)

"""Collectives on flat buffers. Which primitive each backend uses is chosen here alone.

Each starts at once and returns without waiting. None changes its input, unless it says so.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.comm.unix_sockets import UNIX_SOCKETS
from shardwright.comm.waits import watched
from shardwright.torch_private.distributed import coalesce_collectives

# What a message is, so that one kind is never taken for the other, nor for a user's own.
DATA, CONTROL = 0x5357_0001, 0x5357_0002
_ALONE_BYTES = 1 << 18
_SMALL_BYTES = 1 << 16  # below this, one round of messages beats two smaller ones
_COMMON_DTYPES = (torch.bfloat16, torch.float32, torch.float16)
_INTEGERS_THAT_NCCL_LACKS = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
# Newer releases deprecate the older names.
_ALL_GATHER = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_REDUCE_SCATTER = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


class Pending(NamedTuple):
    """A collective that has started. Calling it gives the result."""

    wait: Callable[[], object]  # for the messages that are under way
    result: Callable[[], Tensor]

    def __call__(self) -> Tensor:
        self.wait()
        return self.result()


class Group:
    """A process group, with the facts that every collective would otherwise look up."""

    redistributions: ClassVar[int] = 0  # started so far, on any group

    def __init__(self, process_group: dist.ProcessGroup, tag: int = DATA) -> None:
        self.process_group, self._tag = process_group, tag
        self.seconds: float | None = None  # to wait on the host, in place of the group's timeout
        self.members: list[int] = dist.get_process_group_ranks(process_group)
        self.size = len(self.members)
        self.index = self.members.index(dist.get_rank())
        self.others = [index for index in range(self.size) if index != self.index]
        # By device type. The backend's own name is "undefined" where the user gave none.
        pairs = dist.get_backend_config(process_group).split(",")
        self._backends = dict(pair.split(":") for pair in pairs)
        self._sockets = UNIX_SOCKETS.get()
        self.is_fake = "fake" in self._backends.values()
        self._coalesced_work: dist.Work | None = None

    def uses_gloo(self, tensor: Tensor) -> bool:
        return self._backends.get("cpu" if tensor.is_cpu else "cuda") == "gloo"

    def sends_alone(self, tensor: Tensor, shard_length: int, total_length: int) -> bool:
        """Whether copying a tensor into and out of a shared buffer costs more than a message."""
        length = total_length if self.uses_gloo(tensor) else shard_length
        return length * tensor.itemsize >= _ALONE_BYTES

    @contextmanager
    def coalesce_launches(self) -> Iterator[None]:
        """Makes one NCCL launch of the all-gathers, reduce-scatters or all-reduces inside."""
        try:
            with coalesce_collectives(self.process_group) as self._coalesced_work:
                yield
        finally:
            self._coalesced_work = None

    def exchange(
        self,
        sends: Sequence[tuple[int, Tensor]],
        receives: Sequence[tuple[int, Tensor]],
        name: str = "messages",
    ) -> Callable[[], None]:
        """Sends contiguous tensors to, and receives others from, the members with these indices."""
        sends, receives = ([(i, x) for i, x in pairs if x.numel()] for pairs in (sends, receives))
        if not (sends or receives) or self.is_fake:
            return lambda: None
        group = self.process_group
        if not self.uses_gloo((sends or receives)[0][1]):
            steps = [
                dist.P2POp(start, _as_sendable(x), self.members[i], group)
                for start, pairs in ((dist.irecv, receives), (dist.isend, sends))
                for i, x in pairs
            ]
            works = dist.batch_isend_irecv(steps)
            return watched(name, partial(_wait_for, works), on_gpu=True)

        # gloo and sockets send from host memory only.
        buffers = [(i, x if x.is_cpu else torch.empty_like(x, device="cpu")) for i, x in receives]
        messages = [
            *((i, x, True) for i, x in buffers),
            *((i, x.cpu().resolve_conj().resolve_neg(), False) for i, x in sends),
        ]
        marks, works = [], []
        for index, x, receiving in messages:
            if self.members[index] in self._sockets.peers:
                marks.append(self._sockets.post(self.members[index], x, receiving, self._tag))
            else:
                works.append((group.recv if receiving else group.send)([x], index, self._tag))

        def wait(keep_alive: object = messages) -> None:
            self._sockets.wait(marks, self.seconds)
            _wait_for(works, self.seconds)
            for (_, target), (_, buffer) in zip(receives, buffers, strict=True):
                if buffer is not target:
                    target.copy_(buffer)

        return watched("a check" if self._tag == CONTROL else name, wait, on_gpu=False)

    # gloo's own collectives take two to four times as long as the same bytes sent directly.

    def all_gather(self, shard: Tensor, output: Tensor | None = None) -> Pending:
        """From `(length,)` to `(size, length)`, in the memory of `output` if that is given."""
        shape = self.size, shard.shape[0]
        out = shard.new_empty(shape) if output is None else output.view(shape)
        if not self.uses_gloo(shard):
            return self._native(out, _ALL_GATHER, _as_sendable(out), _as_sendable(shard))
        wait = self.exchange(
            [(i, shard) for i in self.others], [(i, out[i]) for i in self.others], "all_gather"
        )
        out[self.index] = shard
        return Pending(wait, lambda: out)

    def all_to_all(self, rows: Tensor) -> Pending:
        """Row `i` of `(size, length)` goes to member `i`, and what that sends takes its place."""
        out = torch.empty_like(rows)
        if not self.uses_gloo(rows):
            return self._native(out, dist.all_to_all_single, _as_sendable(out), _as_sendable(rows))
        wait = self.exchange(
            [(i, rows[i]) for i in self.others], [(i, out[i]) for i in self.others], "all_to_all"
        )
        out[self.index] = rows[self.index]
        return Pending(wait, lambda: out)

    def all_to_all_rows(self, rows: Tensor, sent: list[int], received: list[int]) -> Pending:
        """As `all_to_all`, with these numbers of rows for each member and from each."""
        out = rows.new_empty(sum(received), rows.shape[1])
        if not self.uses_gloo(rows):
            send = partial(
                dist.all_to_all_single, output_split_sizes=received, input_split_sizes=sent
            )
            return self._native(out, send, out, rows)
        parts, places = rows.split(sent), out.split(received)
        sends, receives = ([(i, runs[i]) for i in self.others] for runs in (parts, places))
        wait = self.exchange(sends, receives, "all_to_all")
        places[self.index].copy_(parts[self.index])
        return Pending(wait, lambda: out)

    def reduce_scatter(self, rows: Tensor) -> Pending:
        """From `(size, length)` to the sum, over members, of this rank's row."""
        if not self.uses_gloo(rows):
            parts = _summable(rows)
            out = parts.new_empty(parts.shape[1:])
            summed = self._native(out, _REDUCE_SCATTER, out.view(-1), parts.view(-1))
            return Pending(summed.wait, lambda: _as_dtype(out, rows.dtype))
        if self.size > 2:
            exchanged = self.all_to_all(rows)
            return Pending(exchanged.wait, lambda: exchanged.result().sum(0, dtype=rows.dtype))
        return self._sum_of_pair(rows[self.index], rows[self.others[0]], "reduce_scatter")

    def all_reduce(self, part: Tensor, may_overwrite: bool = False) -> Pending:
        """The sum over members of `(length,)`, with the same bits on each."""
        if not self.uses_gloo(part):
            out = _summable(part) if may_overwrite else _summable(part).clone()
            summed = self._native(out, dist.all_reduce, out)
            return Pending(summed.wait, lambda: _as_dtype(out, part.dtype))
        if self.size == 2:
            return self._sum_of_pair(part, part, "all_reduce")
        if part.nbytes < _SMALL_BYTES:
            gathered = self.all_gather(part)
            return Pending(gathered.wait, lambda: gathered.result().sum(0, dtype=part.dtype))
        padded = torch.nn.functional.pad(part, (0, -len(part) % self.size))
        summed = self.reduce_scatter(padded.view(self.size, -1))
        return Pending(
            summed.wait, lambda: self.all_gather(summed.result())().view(-1)[: len(part)]
        )

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """In place, and not returning before it is done."""
        self.start_broadcast(tensor, source)()

    def start_broadcast(self, tensor: Tensor, source: int) -> Pending:
        """In place."""
        if not self.uses_gloo(tensor):
            send = partial(dist.broadcast, src=self.members[source])
            return self._native(tensor, send, _as_sendable(tensor))
        if self.index == source:
            return Pending(self.exchange([(i, tensor) for i in self.others], []), lambda: tensor)
        return Pending(self.exchange([], [(source, tensor)]), lambda: tensor)

    def _sum_of_pair(self, own: Tensor, sent: Tensor, name: str) -> Pending:
        out = torch.empty_like(own)
        wait = self.exchange([(self.others[0], sent)], [(self.others[0], out)], name)
        return Pending(wait, lambda: out.add_(own))

    def _native(
        self, out: Tensor, collective: Callable[..., dist.Work], *tensors: Tensor
    ) -> Pending:
        work = collective(*tensors, group=self.process_group, async_op=True)
        name = getattr(collective, "func", collective).__name__
        return Pending(watched(name, (self._coalesced_work or work).wait, out.is_cuda), lambda: out)


def _as_sendable(x: Tensor) -> Tensor:
    """Flattens a contiguous tensor. NCCL lacks some dtypes, such as complex and int16."""
    if x.dtype in _COMMON_DTYPES:
        return x.resolve_neg().view(-1)
    flat = x.resolve_conj().resolve_neg().view(-1)
    if len(flat) <= 1:  # which may have any stride
        flat = flat.as_strided(flat.shape, (1,))
    return flat.view(torch.uint8)


def _summable(x: Tensor) -> Tensor:
    x = x.resolve_conj().resolve_neg()
    if x.is_complex():
        return torch.view_as_real(x)
    return x.long() if x.dtype in _INTEGERS_THAT_NCCL_LACKS else x


def _as_dtype(summed: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.view_as_complex(summed) if dtype.is_complex else summed.to(dtype)


def _wait_for(works: Sequence[dist.Work], seconds: float | None = None) -> None:
    for work in works:
        work.wait(timedelta(seconds=seconds)) if seconds else work.wait()

"""Host-side checks between ranks, so that a fault on one is an error on all, not a hang."""

import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from functools import reduce
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.groups import CONTROL, Group
from shardwright.comm.network import Network
from shardwright.comm.per_world import PerWorld, world_group
from shardwright.comm.rendezvous import Rendezvous
from shardwright.comm.replica_log import ReplicaLog
from shardwright.comm.unix_sockets import UNIX_SOCKETS
from shardwright.comm.watchdog import Wait, Watchdog
from shardwright.errors import CollectiveError, ShardingError
from shardwright.torch_private.distributed import new_gloo_group

T = TypeVar("T")
_MOST_TO_GATHER = 4  # ranks; so few are quickest with one round of messages between every pair
# Connecting every pair at once shows a broken network early, but takes a socket for each rank.
_MOST_TO_CONNECT_EAGERLY = 64
_CONTROL_GROUPS: PerWorld[dict[tuple[int, ...], "ControlGroup"]] = PerWorld(dict)
_SYNC_LENGTH = 4  # numbers in a `sync`: all have one size, so that any two can tell they differ
_RANK_BITS = 24
_SECONDS_AFTER_FAILURE = 15.0  # the others may be stuck in the step that this rank has left
_INTERRUPTED = (
    "A step was interrupted, or failed, at a different point on each rank, so they can no longer "
    "communicate. Start again from the last checkpoint. To stop and save, set a flag in a signal "
    "handler, and agree on it between steps."
)
_PASS_THE_SAME = "Pass the same on every rank."
_KEEP_IN_STEP = (
    "Every rank must make the same calls, so all must save, and loaders must give each the same "
    "number of batches."
)


class SyncPoint(Enum):
    """A call that all ranks must make together."""

    CALL = "calling the model"
    INPUTS = "comparing the model's inputs"
    BACKWARD = "running the model's backward"
    LOCAL_CALL = "in the model's forward or backward"
    JOIN = "in join_batch"
    STEP = "in optimizer.step"
    SAVE = "in save_checkpoint"
    LOAD = "in load_checkpoint"
    EXPORT = "in export"
    FILL = "in materialize"
    MEASURE = "in measure"
    READ = "reading a sharded tensor"
    DRAW = "drawing random numbers for a sharded tensor"
    CHECK = "checking that no rank has failed"
    BARRIER = "at a barrier"
    FLAG = "in reduce_flag"
    # Scripts often call it on one rank, which alone is refused. As the last, it is always noticed.
    SAVE_PRETRAINED = "in save_pretrained"


_INSIDE_A_STEP = (
    SyncPoint.INPUTS,
    SyncPoint.READ,
    SyncPoint.DRAW,
    SyncPoint.CHECK,
)
_POINTS = list(SyncPoint)
_CODES = {point: code << _RANK_BITS for code, point in enumerate(_POINTS)}


class ControlGroup:
    """Ranks that check on one another over gloo, and so never wait for a device."""

    def __init__(self, members: Sequence[int], existing: Group | None) -> None:
        self.members = list(members)
        self._group: Group | None = None
        self.wait: Wait | None = None
        self.syncs = self._step_start = self._step_length = 0
        self._in_step = self._is_broken = False
        self.network, self.replica_log = Network(), ReplicaLog()
        self.is_fake = len(members) > 1 and (existing or Group(world_group())).is_fake
        if len(members) == 1 or self.is_fake:
            return
        rendezvous = Rendezvous.among(self.members)
        self.network = Network.find(rendezvous)
        self._group = Group(existing.process_group if existing else world_group(), CONTROL)
        on_host = torch.empty(0, device="cpu")
        if self._group.members != self.members or not self._group.uses_gloo(on_host):
            with self.network.connecting(lazily=len(members) > _MOST_TO_CONNECT_EAGERLY):
                self._group = Group(new_gloo_group(self.members, rendezvous.name), CONTROL)
                self.largest([0])  # makes the connections that every step needs
        UNIX_SOCKETS.get().connect(self.members, self.gather)
        self._watchdog = Watchdog(self.members, rendezvous.name, lambda: self.wait)

    @classmethod
    def among(cls, members: Sequence[int], existing: Group | None = None) -> "ControlGroup":
        """`existing` is a group of these members, which spares making one if it uses gloo."""
        known = _CONTROL_GROUPS.get()
        if tuple(members) not in known:
            known[tuple(members)] = cls(members, existing)
        return known[tuple(members)]

    @property
    def process_group(self) -> dist.ProcessGroup | None:
        return self._group.process_group if self._group else None

    @property
    def index(self) -> int:
        return self._group.index if self._group else 0

    @property
    def size(self) -> int:
        """The ranks that take part in checks, which under a fake process group is one."""
        return self._group.size if self._group else 1

    @property
    def is_first(self) -> bool:
        return self.index == 0

    @property
    def is_in_step(self) -> bool:
        return self._in_step

    def largest(self, numbers: Sequence[int]) -> list[int]:
        """For each position, the largest number that any rank has there."""
        if self._group is None:
            return list(numbers)
        own = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        return _all_reduce(self._group, own, torch.maximum).tolist()

    def largest_and_sums(
        self, compared: Sequence[int], summed: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        """`largest` of some numbers and the sums of others, in the same messages."""
        if self._group is None:
            return list(compared), [number * len(self.members) for number in summed]
        cut = len(compared)

        def combine(a: Tensor, b: Tensor) -> Tensor:
            return torch.cat([a[:cut].maximum(b[:cut]), a[cut:] + b[cut:]])

        own = torch.tensor([*compared, *summed], dtype=torch.int64, device="cpu")
        found = _all_reduce(self._group, own, combine).tolist()
        return found[:cut], found[cut:]

    def sync(self, point: SyncPoint, numbers: Sequence[int] = (0,) * _SYNC_LENGTH) -> list[int]:
        """As `largest`, but ranks that are at different points get an error."""
        if self._group is None:
            return list(numbers)
        if self._is_broken:
            raise CollectiveError(_INTERRUPTED)
        # Hooks and checkpoints rightly come here in the middle of a backward.
        in_backward = torch_private.in_backward()
        is_nested = in_backward or point in _INSIDE_A_STEP
        left_step = self._in_step and (point is SyncPoint.SAVE or not is_nested)
        code, last = _CODES[point], len(self.members) - 1
        own = [code + last - self.index, -code - self.index, int(left_step), *numbers]
        own += self.replica_log.encode(in_backward)
        if left_step:
            self.end_step()
        highest, lowest, any_left_step, *found = self._meet(point, own, left_step)
        if any_left_step:
            most, least = self._meet(point, [self._step_length, -self._step_length], True)
            if most != -least:
                self._break()
                raise ShardingError(_INTERRUPTED)
        (one, from_last), (other, index) = (divmod(n, 1 << _RANK_BITS) for n in (highest, -lowest))
        if _POINTS[one] is SyncPoint.SAVE_PRETRAINED is not point:
            return self.sync(point, numbers)
        if one != other:
            pairs = sorted([(self.members[last - from_last], one), (self.members[index], other)])
            doing = ", and ".join(f"rank {rank} is {_POINTS[at].value}" for rank, at in pairs)
            self.replica_log.clear_entries()
            raise CollectiveError(f"Ranks are out of step: {doing}. {_KEEP_IN_STEP}")
        if point is not SyncPoint.CHECK:  # which may be about to report the cause
            self.replica_log.check_maxima(found[_SYNC_LENGTH:], in_backward, self.gather)
        return found[:_SYNC_LENGTH]

    def _meet(self, point: SyncPoint, numbers: list[int], after_failure: bool) -> list[int]:
        assert self._group is not None
        self.syncs += 1
        self._group.seconds = _SECONDS_AFTER_FAILURE if after_failure else None
        try:
            self.wait = Wait(self.syncs, point.value, time.monotonic())
            return self.largest(numbers)
        except BaseException as error:
            self._break()
            if not isinstance(error, RuntimeError):  # gloo raises nothing narrower
                raise
            raise CollectiveError(
                f"Rank {dist.get_rank()} is {point.value}, but another rank has ended or is in "
                f"some other collective, or did not come within the group's timeout. "
                f"{_INTERRUPTED if after_failure else _KEEP_IN_STEP} ({error})"
            ) from error
        finally:
            self.wait = self._group.seconds = None

    def _break(self) -> None:
        """Messages are under way that nobody will match, and must not be taken for later ones."""
        self._is_broken = True
        UNIX_SOCKETS.get().close(self.members)

    def begin_step(self) -> None:
        """Of a forward or a backward. One that never ends may leave collectives unmatched."""
        self._in_step, self._step_start = True, Group.redistributions

    def end_step(self) -> None:
        self._in_step, self._step_length = False, Group.redistributions - self._step_start

    def gather(self, item: T) -> list[T]:
        if self._group is None:
            return [item]
        items = [item] * self._group.size
        dist.all_gather_object(items, item, self._group.process_group)
        return items

    def broadcast_object(self, item: T) -> T:
        box = [item]
        if self._group is not None:
            dist.broadcast_object_list(box, self.members[0], self._group.process_group)
        return box[0]

    def raise_on_all(self, work: Callable[[], T]) -> T:
        """Returns what `work` returns, unless it raises on any rank: then all raise."""
        try:
            result = work()
        except Exception as error:
            self.sync(SyncPoint.CHECK, [1, 0, 0, 0])
            self.gather(str(error) if isinstance(error, ShardingError) else repr(error))
            raise
        if any(self.sync(SyncPoint.CHECK)):
            messages = zip(self.members, self.gather(None), strict=True)
            raise ShardingError(
                next(f"On rank {m}: {text}" for m, text in messages if text is not None)
            )
        return result

    def compare(
        self,
        describe: Callable[[], tuple[Mapping[str, object], Sequence[int]]],
        count: int,
        advice: str = _PASS_THE_SAME,
    ) -> list[list[int]]:
        """`describe` gives facts that all ranks must share, or raises, and `count` numbers of
        this rank's own. Returns every rank's numbers."""
        rows = self.compare_briefly(describe, count, advice)
        return rows * (len(self.members) // len(rows))

    def compare_briefly(
        self,
        describe: Callable[[], tuple[Mapping[str, object], Sequence[int]]],
        count: int,
        advice: str = _PASS_THE_SAME,
    ) -> list[list[int]]:
        """As `compare`, but where all ranks have the same numbers it may return them only once."""
        try:
            facts, numbers = describe()
            row = [zlib.crc32(repr(facts).encode()), *numbers]
        except ShardingError:
            row = [-1] * (count + 1)
        rows = self._distinct_rows(row)
        if any(other[0] != row[0] for other in rows) or row[0] < 0:
            self.require_same(self.raise_on_all(describe)[0], advice)
        return [other[1:] for other in rows]

    def _distinct_rows(self, row: list[int]) -> list[list[int]]:
        """Every rank's row, or just one where all are known to be equal."""
        if self._group is None:
            return [row]
        own = torch.tensor(row, device="cpu")
        if self._group.size <= _MOST_TO_GATHER:
            return self._group.all_gather(own)().tolist()
        highest = self.largest([*row, *(-number for number in row)])
        if highest[: len(row)] == [-number for number in highest[len(row) :]]:
            return [row]
        table = own.new_zeros(self._group.size, len(row))
        table[self._group.index] = own
        return _all_reduce(self._group, table, torch.add).tolist()

    def require_same(self, facts: Mapping[str, object], advice: str) -> None:
        first, *others = self.gather(facts)
        for member, other in zip(self.members[1:], others, strict=False):
            for name in {**first, **other}:
                if first.get(name) != other.get(name):
                    raise ShardingError(
                        f"Ranks differ in {name}: rank {self.members[0]} has "
                        f"{first.get(name, 'none')} and rank {member} has "
                        f"{other.get(name, 'none')}. {advice}"
                    )


def _all_reduce(group: Group, own: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """By recursive doubling: a rank sends at most log2(size) + 1 messages, each the size of `own`.
    gloo's own reduction is a ring, with a round for each rank."""
    if 2 < group.size <= _MOST_TO_GATHER:
        return reduce(combine, group.all_gather(own.view(-1))()).view(own.shape)
    index, paired = group.index, 1 << (group.size.bit_length() - 1)
    theirs = torch.empty_like(own)
    # Ranks beyond the last power of two leave their part to a rank below it.
    if index >= paired:
        group.exchange([(index - paired, own)], [(index - paired, theirs)])()
        return theirs
    extra = index + paired
    if extra < group.size:
        group.exchange([], [(extra, theirs)])()
        own = combine(own, theirs)
    for bit in range(paired.bit_length() - 1):
        partner = index ^ (1 << bit)
        group.exchange([(partner, own)], [(partner, theirs)])()
        own = combine(own, theirs)
    if extra < group.size:
        group.exchange([(extra, own)], [])()
    return own

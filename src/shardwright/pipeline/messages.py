"""What chunks send each other during a schedule.

All ranks post their sends and receives in one order, that of the times at which the schedule has
them sent, and then of their senders' ranks. So none can wait for a message that is queued behind
it, even on NCCL's single stream.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from shardwright.comm.groups import Group
from shardwright.pipeline.chunks import ChunkSteps
from shardwright.planner.staged.schedules import FORWARD, WEIGHTS, Action


class Message(NamedTuple):
    """Activations in forward, and their gradients in backward."""

    kind: str
    sender: int  # chunks
    receiver: int
    microbatch: int


class Timetable(NamedTuple):
    """One rank's part of a schedule."""

    actions: list[Action]
    receives: dict[Action, list[Message]]  # from other ranks, to post before each action
    taken: dict[Message, float]  # when the receiver of each that this rank sends will have it


def timetable(
    actions: Sequence[Sequence[Action]], chunks: Sequence[ChunkSteps], rank: int
) -> Timetable:
    starts = {action[:3]: action.start for own in actions for action in own}
    arrivals, taken = [], {}
    for action in (action for own in actions for action in own if action.kind != WEIGHTS):
        chunk = chunks[action.chunk]
        for other in chunk.outgoing if action.kind == FORWARD else chunk.incoming:
            message = Message(action.kind, action.chunk, other, action.microbatch)
            if chunks[other].rank == rank != chunk.rank:
                arrivals.append(((action.end, chunk.rank), message))
            elif chunk.rank == rank != chunks[other].rank:
                taken[message] = starts[action.kind, other, action.microbatch]
    pending = deque(sorted(arrivals))
    receives: dict[Action, list[Message]] = {action: [] for action in actions[rank]}
    for action, messages in receives.items():
        while pending and pending[0][0] < (action.end, rank):
            messages.append(pending.popleft()[1])
    return Timetable(list(actions[rank]), receives, taken)


class Mail:
    """The messages of one run of a timetable."""

    def __init__(
        self,
        table: Timetable,
        chunks: Sequence[ChunkSteps],
        group: Group | None,
        buffers: Callable[[Message], list[Tensor]],
    ) -> None:
        self._table, self._chunks, self._group, self._buffers = table, chunks, group, buffers
        self._posted: dict[Message, tuple[Callable[[], None], list[Tensor]]] = {}
        self._sending: list[tuple[float, Callable[[], None]]] = []

    def before(self, action: Action) -> None:
        """Makes room for what will be sent before the action ends, and frees what has arrived."""
        for message in self._table.receives[action]:
            assert self._group is not None
            tensors, rank = self._buffers(message), self._chunks[message.sender].rank
            self._posted[message] = self._group.exchange([], [(rank, x) for x in tensors]), tensors
        self._wait_for_sends(action.start)

    def send(self, message: Message, tensors: Sequence[Tensor]) -> None:
        if message not in self._table.taken:
            self._posted[message] = (lambda: None), list(tensors)
            return
        assert self._group is not None
        sends = [(self._chunks[message.receiver].rank, x.contiguous()) for x in tensors]
        self._sending.append((self._table.taken[message], self._group.exchange(sends, [])))

    def receive(self, message: Message) -> list[Tensor]:
        wait, tensors = self._posted.pop(message)
        wait()
        return tensors

    def finish(self) -> None:
        self._wait_for_sends(float("inf"))

    def _wait_for_sends(self, now: float) -> None:
        for taken, wait in self._sending:
            if taken < now:
                wait()
        self._sending = [pair for pair in self._sending if pair[0] >= now]

"""Redistributes several tensors without waiting, in as few collectives as possible.

Small tensors are concatenated into one message. Large ones are sent from, and received in, their
own memory, and NCCL launches all messages of one kind together.
"""

from collections.abc import Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.groups import Group, Pending
from shardwright.layout.redistribute import Move
from shardwright.runtime.comm_steps import AverageStep, CommStep

_COALESCED_MOVES = (Move.ALL_GATHER, Move.ALL_REDUCE, Move.REDUCE_SCATTER)
Outputs = Sequence[Tensor | None]


class _Member(NamedTuple):
    """One tensor's part in a message."""

    tensor_index: int
    step: CommStep
    shape: Sequence[int]  # before the step
    is_last_step: bool


class _Message:
    """One collective, for the matching steps of one or more tensors."""

    def __init__(self, members: Sequence[_Member]) -> None:
        self.indices = [member.tensor_index for member in members]
        self._steps = steps = [member.step for member in members]
        self._move, self._group = steps[0].move, steps[0].group
        self._lengths = [step.length for step in steps]
        self._is_direct = [x.is_last_step and x.step.in_order for x in members]
        self._is_flat = len(steps) > 1 and all(step.in_order and step.length for step in steps)
        self._cuts_first_dim = all(x.shape and not x.shape[0] % self._group.size for x in members)

    @cached_property
    def _result_templates(self) -> list[Tensor]:
        return [torch.empty(step.result, device="meta") for step in self._steps]

    def start(self, tensors: Sequence[Tensor], outputs: Outputs, is_private: bool) -> Pending:
        buffer, is_shared = self._pack([tensors[i] for i in self.indices]), len(self.indices) > 1
        if self._move is Move.ALL_REDUCE:
            return self._group.all_reduce(buffer, is_shared or is_private)
        if self._move is Move.ALL_GATHER and not is_shared:
            return self._group.all_gather(buffer, self._select_outputs(outputs)[0])
        return self._steps[0].start(buffer)

    def _pack(self, tensors: list[Tensor]) -> Tensor:
        if self._is_flat and self._move in (Move.ALL_GATHER, Move.ALL_REDUCE):
            return torch_private.concatenate_flat(tensors)
        if self._is_flat and self._move is Move.REDUCE_SCATTER and self._cuts_first_dim:
            return torch_private.concatenate_chunks(tensors, 0, self._group.size)
        packed = [step.pack(x) for step, x in zip(self._steps, tensors, strict=True)]
        return torch.cat(packed, -1) if len(packed) > 1 else packed[0].contiguous()

    def _select_outputs(self, outputs: Outputs) -> Outputs:
        """Returns the outputs that an all-gather can write to as it is."""
        pairs = zip(self.indices, self._is_direct, strict=True)
        return [outputs[index] if is_direct else None for index, is_direct in pairs]

    def unpack(self, buffer: Tensor, outputs: Outputs) -> Sequence[Tensor]:
        steps = self._steps
        if len(steps) == 1:
            (output,) = self._select_outputs(outputs) if self._move is Move.ALL_GATHER else [None]
            return [steps[0].unpack(buffer) if output is None else output]
        if not self._is_flat:
            return list(map(CommStep.unpack, steps, buffer.split_with_sizes(self._lengths, -1)))
        if buffer.ndim == 1:
            return torch_private.split_flat(buffer, self._result_templates)
        # Each would be copied as it is unpacked. On a GPU, this copies them all in one kernel.
        results = [
            buffer.new_empty(step.result) if output is None else output
            for step, output in zip(steps, self._select_outputs(outputs), strict=True)
        ]
        row_count = self._group.size
        rows = [x.view(row_count, -1) for x in results]
        torch.split_with_sizes_copy(buffer, self._lengths, 1, out=rows)
        return results


class _Round(NamedTuple):
    """What all tensors do next. Each launch has the group that coalesces it, if one does."""

    local_steps: list[tuple[int, CommStep]]
    launches: list[tuple[Group | None, list[_Message]]]
    sent_count: int


class RedistributionSchedule:
    """The messages for tensors with given steps, shapes and dtypes. It can be reused."""

    def __init__(self, tensors: Outputs, comm_steps: Sequence[Sequence[CommStep]]) -> None:
        pairs = enumerate(zip(tensors, comm_steps, strict=True))
        examples = {i: x for i, (x, steps) in pairs if steps and x is not None}
        remaining = {i: list(comm_steps[i]) for i in examples}
        shapes: dict[int, Sequence[int]] = {i: x.shape for i, x in examples.items()}
        self.rounds: list[_Round] = []
        while any(remaining.values()):
            local_steps = []
            launches: dict[Hashable, list[_Member]] = {}
            for index, steps in remaining.items():
                while steps:
                    step, shape = steps.pop(0), shapes[index]
                    shapes[index] = step.result
                    if step.move.communicates:
                        key = step.move, step.group, step.stage, examples[index].dtype
                        launches.setdefault(key, []).append(_Member(index, step, shape, not steps))
                        break
                    local_steps.append((index, step))
            grouped = [_group_messages(x, examples[x[0].tensor_index]) for x in launches.values()]
            self.rounds.append(_Round(local_steps, grouped, sum(map(len, launches.values()))))


def _group_messages(members: list[_Member], example: Tensor) -> tuple[Group | None, list[_Message]]:
    move, group = members[0].step.move, members[0].step.group
    uses_gloo = group.uses_gloo(example)
    if len(members) == 1 or not (uses_gloo or move in _COALESCED_MOVES):
        return None, [_Message(members)]
    messages: dict[int, list[_Member]] = {}
    for member in members:
        # Judged by the padded buffer, since shards differ and all ranks must batch alike.
        step = member.step
        total_length = step.length * (1 if step.cut is None else group.size)
        is_alone = group.sends_alone(example, step.length, total_length)
        messages.setdefault(member.tensor_index if is_alone else -1, []).append(member)
    is_coalesced = len(messages) > 1 and not uses_gloo
    return group if is_coalesced else None, list(map(_Message, messages.values()))


class AsyncRedistribute:
    """Starts the first collectives at once."""

    def __init__(
        self,
        tensors: Sequence[Any],
        steps: Sequence[Sequence[CommStep]] | RedistributionSchedule,
        outputs: Outputs = (),
        is_private: Sequence[bool] = (),
    ) -> None:
        """Results are written to the contiguous `outputs`, where given. A tensor for which
        `is_private` holds may be overwritten."""
        self._in_flight: list[tuple[_Message, Pending]] = []
        if not isinstance(steps, RedistributionSchedule):
            steps = RedistributionSchedule(tensors, steps)
        self._tensors, self._rounds = list(tensors), iter(steps.rounds)
        self._outputs = outputs or [None] * len(tensors)
        self._is_private = is_private or [False] * len(tensors)
        self._launch()

    def _launch(self) -> None:
        local_steps, launches, sent_count = next(self._rounds, ((), (), 0))
        averaged, factor = [], 1.0
        for index, step in local_steps:
            if type(step) is AverageStep and step.owns_tensor:  # which is a tensor's last step
                averaged.append(self._tensors[index])
                factor = step.factor
            else:
                self._tensors[index] = step.run_locally(self._tensors[index])
        torch_private.scale_all(averaged, factor)
        Group.redistributions += sent_count
        for coalescing_group, messages in launches:
            if coalescing_group is None:
                self._start_messages(messages)
                continue
            with coalescing_group.coalesce_launches():
                self._start_messages(messages)

    def _start_messages(self, messages: Sequence[_Message]) -> None:
        for message in messages:
            is_private = self._is_private[message.indices[0]]
            self._in_flight.append(
                (message, message.start(self._tensors, self._outputs, is_private))
            )

    def __del__(self) -> None:
        """A gather that turns out not to be needed must still finish before its buffers go."""
        for _, pending in self._in_flight:
            with suppress(RuntimeError):  # a peer that has gone is reported by whatever runs next
                pending.wait()

    def advance(self) -> None:
        """Waits for the collectives that are under way, and starts the next."""
        finishing, self._in_flight = self._in_flight, []
        for message, pending in finishing:
            results = message.unpack(pending(), self._outputs)
            for index, result in zip(message.indices, results, strict=True):
                self._tensors[index] = result
        self._launch()

    def finish(self) -> list[Any]:
        while self._in_flight:
            self.advance()
        pairs = zip(self._tensors, self._outputs, strict=True)
        misplaced = [(x, output) for x, output in pairs if output is not None and x is not output]
        if not misplaced:
            return self._tensors
        torch_private.copy_all([output for _, output in misplaced], [x for x, _ in misplaced])
        pairs = zip(self._tensors, self._outputs, strict=True)
        self._tensors = [x if output is None else output for x, output in pairs]
        return self._tensors

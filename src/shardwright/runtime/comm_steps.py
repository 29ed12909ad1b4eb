"""One step of a redistribution on this rank: how a tensor is packed, sent and unpacked."""

from collections.abc import Callable, Sequence
from math import prod

import torch
from torch import Tensor

from shardwright.comm.groups import Group, Pending
from shardwright.layout.redistribute import Move
from shardwright.layout.sizes import chunk

_COLLECTIVES: dict[Move, Callable[[Group, Tensor], Pending]] = {
    Move.ALL_GATHER: Group.all_gather,
    Move.ALL_REDUCE: Group.all_reduce,
    Move.ALL_TO_ALL: Group.all_to_all,
    Move.REDUCE_SCATTER: Group.reduce_scatter,
}


class CommStep:
    """One step on this rank. It views the tensor so that each factor it touches is a dim."""

    stage: int | None = None

    def __init__(
        self,
        move: Move,
        group: Group,
        factors: Sequence[int],
        joined: int | None,
        cut: int | None,
        result: Sequence[int],
    ) -> None:
        """`factors` is the view with the dims `joined` and `cut` at their sizes over the group."""
        self.move, self.group, self.factors, self.result = move, group, list(factors), list(result)
        self.joined, self.cut = joined, cut
        self.given, self.shard = list(factors), list(factors)
        if joined is not None:
            self.given[joined] = len(self._own(joined))
        for dim in {joined, cut} - {None}:
            assert dim is not None
            self.shard[dim] = len(chunk(factors[dim], group.size, 0))
        self.length = prod(self.shard)
        # Equal shards of the outermost factor lie in a buffer as they do in the tensor.
        dims = [dim for dim in (joined, cut) if dim is not None]
        self.in_order = len(dims) < 2 and all(
            prod(factors[:dim]) == 1 and not factors[dim] % group.size for dim in dims
        )

    def for_chunks(self, count: int) -> "CommStep":
        """For one of so many equal parts of the last dim, which no axis may split."""
        factors, result = ([*x[:-1], x[-1] // count] for x in (self.factors, self.result))
        return CommStep(self.move, self.group, factors, self.joined, self.cut, result)

    def _own(self, dim: int) -> range:
        return chunk(self.factors[dim], self.group.size, self.group.index)

    def start(self, buffer: Tensor) -> Pending:
        return _COLLECTIVES[self.move](self.group, buffer)

    def run_locally(self, x: Tensor) -> Tensor:
        if self.cut is not None:
            own = self._own(self.cut)
            return x.reshape(self.given).narrow(self.cut, own.start, len(own)).reshape(self.result)
        if self.joined is None:
            return torch.zeros_like(x) if self.group.index else x
        own, padded = self._own(self.joined), x.new_zeros(self.factors)
        padded.narrow(self.joined, own.start, len(own)).copy_(x.reshape(self.given))
        return padded.view(self.result)

    def pack(self, x: Tensor) -> Tensor:
        """The buffer to send, with every shard padded to the length of the first."""
        if self.in_order:
            return x.reshape(self.length if self.cut is None else (self.group.size, self.length))
        if self.joined is not None:
            x = _pad(x.reshape(self.given), self.joined, self.shard[self.joined])
        if self.cut is None:
            return x.reshape(self.length)
        x = x if self.joined is not None else x.reshape(self.given)
        size, longest = self.group.size, self.shard[self.cut]
        x = _pad(x, self.cut, size * longest).unflatten(self.cut, (size, longest))
        return x.movedim(self.cut, 0).reshape(size, self.length)

    def unpack(self, buffer: Tensor) -> Tensor:
        if self.in_order:
            return buffer.reshape(self.result)
        if self.joined is None:
            x = buffer.view(self.shard)
        else:
            x = buffer.view(self.group.size, *self.shard).movedim(0, self.joined)
            x = x.flatten(self.joined, self.joined + 1)
            x = x.narrow(self.joined, 0, self.factors[self.joined])
        if self.cut is not None:
            x = x.narrow(self.cut, 0, len(self._own(self.cut)))
        return x.reshape(self.result)


class StageStep(CommStep):
    """Brings a shard of this shape from one stage to all, or keeps it on that one alone."""

    def __init__(self, move: Move, group: Group, stage: int, shape: Sequence[int]) -> None:
        self._is_here = group.index == stage
        result = shape if self._is_here or move is Move.BROADCAST else (0, *shape[1:])
        super().__init__(move, group, [prod(shape)], None, None, result)
        self.stage = stage

    def start(self, buffer: Tensor) -> Pending:
        assert self.stage is not None
        return self.group.start_broadcast(buffer, self.stage)

    def run_locally(self, x: Tensor) -> Tensor:
        return x if self._is_here else x.new_empty(self.result)

    def pack(self, x: Tensor) -> Tensor:
        """A copy on every stage, so that all of them free a gathered weight alike."""
        buffer = x.new_empty(self.length)
        return buffer.copy_(x.reshape(self.length)) if self._is_here else buffer


class AverageStep(CommStep):
    """Divides a summed gradient by the number of ranks, in place if `owns_tensor`."""

    def __init__(
        self, group: Group, shape: Sequence[int], rank_count: int, owns_tensor: bool
    ) -> None:
        super().__init__(Move.AVERAGE, group, [prod(shape)], None, None, shape)
        self.factor, self.owns_tensor = 1 / rank_count, owns_tensor

    def run_locally(self, x: Tensor) -> Tensor:
        return x * self.factor


def _pad(x: Tensor, dim: int, length: int) -> Tensor:
    missing = length - x.shape[dim]
    return torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, missing)) if missing else x

"""Sends rows to the ranks of a group, without waiting for them in forward or in backward."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.comm.groups import Group, Pending
from shardwright.utils.autograd import Ctx


class Hop(NamedTuple):
    """How many rows this rank sends to each member of a group, and receives from each."""

    group: Group
    sent: list[int]
    received: list[int]

    def back(self) -> "Hop":
        return Hop(self.group, self.received, self.sent)

    def send(self, rows: Tensor) -> Callable[[], Tensor]:
        """Returns a function that waits for the rows that arrive."""
        transfer = _Transfer(self)
        return partial(_Finish.apply, transfer, _Start.apply(transfer, rows))


class _Transfer:
    def __init__(self, hop: Hop) -> None:
        self.hop = hop
        self.pending: list[Pending] = []
        self.gradient: list[Callable[[], Tensor]] = []

    def __del__(self) -> None:
        """A recomputation may stop early, and the buffers must outlive their messages."""
        with suppress(RuntimeError):  # a peer that has gone is reported by whatever runs next
            for pending in self.pending:
                pending.wait()


class _Start(torch.autograd.Function):
    """Returns an empty tensor that ties it to `_Finish` for autograd."""

    @staticmethod
    def forward(ctx: Ctx, transfer: _Transfer, rows: Tensor) -> Tensor:
        ctx.transfer, (group, sent, received) = transfer, transfer.hop
        transfer.pending.append(group.all_to_all_rows(rows.contiguous(), sent, received))
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Ctx, _: Tensor) -> tuple[None, Tensor]:
        return None, ctx.transfer.gradient.pop()()


class _Finish(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, transfer: _Transfer, token: Tensor) -> Tensor:
        ctx.transfer, ctx.token = transfer, token.detach()
        return transfer.pending.pop()().detach()

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> tuple[None, Tensor]:
        ctx.transfer.gradient.append(ctx.transfer.hop.back().send(grad))
        return None, ctx.token

"""Copies each token once for each of its keys, in the order of the keys, and adds the copies up."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.utils.autograd import Ctx


class _Copies(NamedTuple):
    tokens: Tensor  # of each row
    by_token: Tensor  # the rows
    starts: Tensor  # where each token's are among those

    def sum_rows(self, rows: Tensor) -> Tensor:
        """On a GPU, `index_add` would add in the rows' own precision, and in no fixed order."""
        if not rows.numel():
            return rows.new_zeros(len(self.starts), rows.shape[1])
        return F.embedding_bag(self.by_token, rows.detach().contiguous(), self.starts, mode="sum")


class _FusibleCopies(NamedTuple):
    """The same for a compiled graph, which fuses the sum with the ops around it."""

    tokens: Tensor
    row_indices: Tensor  # (tokens, keys); past the last row for a key without a copy
    has_all_rows: bool

    def sum_rows(self, rows: Tensor) -> Tensor:
        if self.has_all_rows:
            return rows[self.row_indices].sum(1)
        is_present = self.row_indices < rows.shape[0]
        return rows[self.row_indices * is_present].where(is_present[..., None], 0).sum(1)


class Grouping:
    """A key is an expert or a rank, or `none` for no copy."""

    def __init__(self, keys: Tensor, none: int, total: int | None, in_graph: bool = False) -> None:
        """`keys` has a row for each token, and `total` that are not `none`. None means all."""
        in_order, pairs = keys.flatten().sort(stable=True)
        self.keys, self._pairs = in_order[:total], pairs[:total]
        tokens = self._pairs // keys.shape[1]
        self._copies: _Copies | _FusibleCopies
        if in_graph:
            positions = torch.arange(pairs.shape[0], device=pairs.device)
            row_indices = torch.empty_like(pairs).scatter(0, pairs, positions).view(keys.shape)
            self._copies = _FusibleCopies(tokens, row_indices, total is None)
        else:
            counts = (keys < none).sum(1)
            self._copies = _Copies(tokens, self._pairs.argsort(), counts.cumsum(0) - counts)

    def spread(self, by_token: Tensor) -> Tensor:
        return _Spread.apply(self._copies, by_token)

    def collect(self, rows: Tensor) -> Tensor:
        return _Collect.apply(self._copies, rows)

    def pick(self, by_key: Tensor) -> Tensor:
        """From one number for each key of each token, a column with one for each row."""
        return by_key.reshape(-1, 1).index_select(0, self._pairs)


def distinct(keys: Tensor, none: int) -> Tensor:
    """With `none` in place of each key that its token has already."""
    if keys.shape[1] == 1:
        return keys
    keys = keys.sort(1).values
    keys[:, 1:].masked_fill_(keys[:, 1:] == keys[:, :-1], none)
    return keys


def count(keys: Tensor, none: int) -> Tensor:
    """How often each key occurs, `none` last. `bincount` would wait for a GPU."""
    flat = keys.flatten()
    return flat.new_zeros(none + 1).scatter_add_(0, flat, flat.new_ones(1).expand_as(flat))


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, copies: _Copies | _FusibleCopies, by_token: Tensor) -> Tensor:
        ctx.copies = copies
        return by_token.index_select(0, copies.tokens)

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> tuple[None, Tensor]:
        return None, _Collect.apply(ctx.copies, grad)


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, copies: _Copies | _FusibleCopies, rows: Tensor) -> Tensor:
        ctx.copies = copies
        return copies.sum_rows(rows)

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> tuple[None, Tensor]:
        return None, _Spread.apply(ctx.copies, grad)

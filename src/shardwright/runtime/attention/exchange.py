"""Moves tokens and heads from one `TokenLayout` to another, differentiably.

This one exchange is the causal balancing, the gathering of keys, and both halves of Ulysses.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from shardwright.runtime.attention.token_layout import TokenLayout, count, overlap, with_offsets
from shardwright.utils.autograd import Ctx


def _heads(layout: TokenLayout, member: int, all_heads: int) -> range:
    return layout.heads[member] if layout.heads else range(all_heads)


def _common(
    own: TokenLayout, other: TokenLayout, member: int, heads: int
) -> list[tuple[slice, ...]]:
    """Where this rank has, under `own`, what `member` has under `other`; by rising position."""
    own_heads = _heads(own, own.index, heads)
    both = overlap(own_heads, _heads(other, member, heads))
    ranges = [
        (shared, shift)
        for run, shift in with_offsets(own.own)
        for theirs in other.ranges[member]
        if both and (shared := overlap(run, theirs))
    ]
    in_heads = slice(both.start - own_heads.start, both.stop - own_heads.start)
    return [
        (slice(None), in_heads, slice(run.start + shift, run.stop + shift))
        for run, shift in sorted(ranges, key=lambda pair: pair[0].start)
    ]


def _volume(layout: TokenLayout, heads: int) -> int:
    return sum(
        len(_heads(layout, i, heads)) * count(ranges) for i, ranges in enumerate(layout.ranges)
    )


class _ExchangeTokens(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Ctx, before: TokenLayout, after: TokenLayout, *tensors: Tensor
    ) -> tuple[Tensor | None, ...]:
        assert before.group is not None
        ctx.layouts = after, before
        outs, sends, receives = [], [], []
        writes: list[tuple[Tensor, Tensor]] = []
        for x in tensors:
            heads = max(h.stop for h in before.heads) if before.heads else x.shape[1]
            sums = _volume(before, heads) > _volume(after, heads)  # the gradient of a gather
            shape = x.shape[0], len(_heads(after, after.index, heads)), count(after.own), x.shape[3]
            outs.append(x.new_zeros(shape) if sums else x.new_empty(shape))
            for i, member in enumerate(before.members):
                parts = [x[at] for at in _common(before, after, i, heads)]
                targets = [outs[-1][at] for at in _common(after, before, i, heads)]
                if i != before.index:
                    sends += [(member, part.contiguous()) for part in parts]
                    parts = [x.new_empty(target.shape) for target in targets]
                    receives += [(member, part) for part in parts]
                writes += zip(targets, parts, strict=True)
        before.group.exchange(sends, receives)()
        for target, part in writes:
            target.add_(part) if sums else target.copy_(part)
        return tuple(outs)

    @staticmethod
    def backward(ctx: Ctx, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *_ExchangeTokens.apply(*ctx.layouts, *grads)


def exchange_tokens(before: TokenLayout, after: TokenLayout, *tensors: Tensor) -> Sequence[Tensor]:
    """The tensors are (batch, heads, tokens, width), and have the same heads."""
    return tensors if before == after else _ExchangeTokens.apply(before, after, *tensors)

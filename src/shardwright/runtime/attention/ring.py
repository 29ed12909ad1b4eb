"""Attention of this rank's queries to keys that pass around a ring, a shard at a time.

The next rank's keys travel while the current ones are used. A ring of one rank is blockwise
attention on the keys at hand.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shardwright.ir.ops import Attention
from shardwright.runtime.attention import block_mask
from shardwright.runtime.attention.backends import Block, Kernel, choose_kernel, precise
from shardwright.runtime.attention.tiles import Kind, Tile, subdivide
from shardwright.runtime.attention.token_layout import Ranges, TokenLayout, count
from shardwright.runtime.rng import mix
from shardwright.utils.autograd import Ctx, first_order_only


@dataclass
class RingPlan:
    """What ring attention needs besides its tensors."""

    attention: Attention
    keys: TokenLayout
    tiles: Callable[[Ranges], list[Tile]]  # between this rank's queries and the given keys
    floor: Tensor | None = None  # see `block_mask._Scan`
    seed: int = 0


def _send_to_next(
    layout: TokenLayout, turn: int, tensors: Sequence[Tensor]
) -> Callable[[], list[Tensor]]:
    """Sends what this rank holds in `turn` to the next, and receives what it holds in the next."""
    assert layout.group is not None
    size, index = len(layout.members), layout.index
    tokens = count(layout.ranges[(index - turn - 1) % size])
    incoming = [x.new_empty(*x.shape[:2], tokens, x.shape[3]) for x in tensors]
    following, previous = layout.members[(index + 1) % size], layout.members[index - 1]
    wait = layout.group.exchange(
        [(following, x.contiguous()) for x in tensors], [(previous, x) for x in incoming]
    )

    def wait_for_next() -> list[Tensor]:
        wait()
        return incoming

    return wait_for_next


def _turns(
    layout: TokenLayout, key: Tensor, value: Tensor
) -> Iterator[tuple[int, Ranges, Tensor, Tensor]]:
    size = len(layout.members)
    for turn in range(size):
        wait_for_next = _send_to_next(layout, turn, [key, value]) if turn + 1 < size else None
        yield turn, layout.ranges[(layout.index - turn) % size], key, value
        if wait_for_next:
            key, value = wait_for_next()


def _rows(x: Tensor, rows: range) -> Tensor:
    return x.narrow(2, rows.start, len(rows))


def _key_positions(tile: Tile) -> range:
    return range(tile.first_key, tile.first_key + len(tile.columns))


def _block(
    plan: RingPlan, tile: Tile, turn: int, tensors: Sequence[Tensor], inputs: Sequence[Tensor]
) -> Block:
    (query, key, value), attention = tensors, plan.attention
    bias = None
    if tile.kind is Kind.MASKED:
        assert attention.mask is not None
        bias = block_mask.evaluate(attention.mask, inputs, tile.rows, _key_positions(tile))
        if bias.dtype == torch.bool:
            bias = torch.where(bias, query.new_zeros(()), query.new_full((), -torch.inf))
        elif plan.floor is not None:
            bias = bias - _rows(plan.floor, tile.rows)
        bias = (
            bias.to(query.dtype)
            if query.is_cuda
            else bias.to(torch.promote_types(bias.dtype, query.dtype))
        )
    scale = query.shape[3] ** -0.5 if attention.scale is None else attention.scale
    seed = mix(plan.seed, turn, tile.rows.start, tile.columns.start)
    parts = _rows(query, tile.rows), _rows(key, tile.columns), _rows(value, tile.columns)
    return Block(*parts, bias, tile.kind is Kind.CAUSAL, scale, attention.dropout, seed)


def _merge(out: Tensor, lse: Tensor, new_out: Tensor, new_lse: Tensor) -> None:
    """Folds a block into the running output and log-sum-exp of its rows, in place."""
    share = torch.sigmoid(new_lse - lse).masked_fill_(new_lse.isneginf(), 0)
    out.lerp_(new_out.to(out.dtype), share[..., None])
    torch.logaddexp(lse, new_lse, out=lse)


class Ring(torch.autograd.Function):
    """Ring attention. In backward, the gradients of keys and values travel with them."""

    @staticmethod
    def forward(
        ctx: Ctx, plan: RingPlan, query: Tensor, key: Tensor, value: Tensor, *inputs: Tensor
    ) -> Tensor:
        dtype, learns_bias = precise(query.dtype), any(ctx.needs_input_grad[4:])
        out = query.new_zeros(*query.shape[:3], value.shape[3], dtype=dtype)
        lse = query.new_full(query.shape[:3], -torch.inf, dtype=dtype)
        done: list[list[tuple[Tile, Kernel[object], object]]] = []  # in each turn
        ctx.plan, ctx.done = plan, done
        for turn, ranges, *kv in _turns(plan.keys, key, value):
            done.append([])
            for uncut in plan.tiles(ranges) if out.numel() else ():
                # The kernel is chosen before the mask is built, which it may want in tiles.
                probe = _block(plan, uncut._replace(kind=Kind.FULL), turn, [query, *kv], inputs)
                probe = probe._replace(
                    bias=lse if uncut.kind is Kind.MASKED else None,
                    causal=uncut.kind is Kind.CAUSAL,
                )
                kernel = choose_kernel(probe, learns_bias, any(ctx.needs_input_grad))
                for tile in subdivide(uncut, kernel.side) if kernel.side else [uncut]:
                    *new, saved = kernel.forward(_block(plan, tile, turn, [query, *kv], inputs))
                    _merge(_rows(out, tile.rows), _rows(lse, tile.rows), *new)
                    done[-1].append((tile, kernel, saved))
        out = out.to(query.dtype)
        ctx.save_for_backward(out, lse.masked_fill_(lse.isneginf(), 0), query, key, value, *inputs)
        return out

    @staticmethod
    @first_order_only("Attention on split tokens")
    def backward(ctx: Ctx, grad: Tensor) -> tuple[Tensor | None, ...]:
        plan: RingPlan = ctx.plan
        out, lse, query, key, value, *inputs = ctx.saved_tensors
        grad = grad.contiguous()
        grad_query = torch.zeros_like(query, dtype=lse.dtype)
        learned = {
            i: torch.zeros_like(x, dtype=precise(x.dtype))
            for i, x in enumerate(inputs)
            if ctx.needs_input_grad[4 + i]
        }
        earlier = None  # the sums so far for the keys at hand, on their way from the previous rank
        for turn, _, *kv in _turns(plan.keys, key, value):
            sums = [x.new_zeros(x.shape, dtype=lse.dtype) for x in kv]
            for tile, kernel, saved in ctx.done[turn]:
                block = _block(plan, tile, turn, [query, *kv], inputs)
                grads = kernel.backward(
                    block, *(_rows(x, tile.rows) for x in (grad, out, lse)), saved
                )
                _rows(grad_query, tile.rows).add_(grads[0])
                for summed, part in zip(sums, grads[1:3], strict=True):
                    _rows(summed, tile.columns).add_(part)
                if learned:
                    _add_mask_gradients(plan, tile, inputs, grads[3], learned)
            for summed, part in zip(sums, earlier() if earlier else (), strict=False):
                summed += part
            earlier = _send_to_next(plan.keys, turn, sums) if len(plan.keys.members) > 1 else None
        grad_key, grad_value = earlier() if earlier else sums
        of_inputs = (learned[i].to(x.dtype) if i in learned else None for i, x in enumerate(inputs))
        return (
            None,
            grad_query.to(query.dtype),
            grad_key.to(key.dtype),
            grad_value.to(value.dtype),
            *of_inputs,
        )


def _add_mask_gradients(
    plan: RingPlan, tile: Tile, inputs: Sequence[Tensor], grad_bias: Tensor, sums: dict[int, Tensor]
) -> None:
    assert plan.attention.mask is not None
    area = tile.rows, _key_positions(tile)
    parts = [
        block_mask.window(x, *area).detach().requires_grad_(i in sums) for i, x in enumerate(inputs)
    ]
    with torch.enable_grad():
        bias = plan.attention.mask(*parts).to(grad_bias.dtype).expand(grad_bias.shape)
    for i, grad in zip(
        sums, torch.autograd.grad(bias, [parts[i] for i in sums], grad_bias), strict=True
    ):
        block_mask.window(sums[i], *area).add_(grad)

"""`linear`s beside a collective on their input or result, which travels in chunks of features.

Each is the other's transpose, so two routines serve both directions of both.
"""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.runtime.redistribute import Redistribution, Steps, redistribute, start_steps
from shardwright.utils.autograd import Ctx


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2)


def _cut(x: Tensor, chunks: int, dim: int) -> Sequence[Tensor]:
    return x.tensor_split(chunks, dim) if chunks > 1 else [x]


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat([*parts], dim) if len(parts) > 1 else parts[0]


def _multiply_arrivals(
    steps: Steps, chunks: int, x: Tensor, matrices: Sequence[Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """`x`, once moved, times each matrix; and the chunks that arrived."""
    chunks = chunks if steps else 1
    moving = [start_steps(steps, part, chunks) for part in _cut(x, chunks, -1)]
    parts: list[Tensor] = []
    sums: list[Tensor] = []
    for number, wait in enumerate(moving):
        parts.append(wait())
        rows, pieces = _rows(parts[-1]), [_cut(m, chunks, 0)[number] for m in matrices]
        for total, piece in zip(sums, pieces, strict=False):
            total.addmm_(rows, piece)
        sums = sums or [rows @ piece for piece in pieces]
    return [x.unflatten(0, parts[0].shape[:-1]) for x in sums], parts


def _send_products(
    steps: Steps,
    chunks: int,
    pairs: Sequence[tuple[Tensor, Tensor]],
    bias: Tensor | None = None,
) -> Callable[[], Tensor]:
    """Starts to move the sum of each tensor times its matrix. What it returns waits for that."""
    chunks, moving = chunks if steps else 1, []
    shape, lefts = pairs[0][0].shape[:-1], [_rows(x) for x, _ in pairs]
    for number in range(chunks):
        first, *others = (_cut(matrix, chunks, 1)[number] for _, matrix in pairs)
        total = F.linear(lefts[0], first.T, None if bias is None else _cut(bias, chunks, 0)[number])
        for left, piece in zip(lefts[1:], others, strict=True):
            total.addmm_(left, piece)
        moving.append(start_steps(steps, total.unflatten(0, shape), chunks))
    return lambda: _joined([wait() for wait in moving], -1)


class _MoveThenLinears(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Ctx, plan: Redistribution, chunks: int, x: Tensor, *held: Tensor
    ) -> tuple[Tensor, ...]:
        weights, biases = held[::2], held[1::2]
        outs, parts = _multiply_arrivals(plan.forward, chunks, x, [w.T for w in weights])
        ctx.plan, ctx.chunks, trains = plan, chunks, any(ctx.needs_input_grad[3::2])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*weights, *([x, *parts] if trains else ()))
        outs = [(y if b is None else y.add_(b)).detach() for y, b in zip(outs, biases, strict=True)]
        for_x, *for_held = ctx.needs_input_grad[2:]
        tracks = [for_x or any(for_held[2 * i : 2 * i + 2]) for i in range(len(outs))]
        ctx.mark_non_differentiable(*(y for y, one in zip(outs, tracks, strict=True) if not one))
        return tuple(outs)

    @staticmethod
    def backward(ctx: Ctx, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, (for_x, *for_held) = ctx.saved_tensors, ctx.needs_input_grad[2:]
        weights, parts = saved[: len(grads)], [*saved[len(grads) + 1 :]]
        pairs = [(grad, w) for grad, w in zip(grads, weights, strict=True) if grad is not None]
        to_x, finish = None, None
        if torch.is_grad_enabled():  # `create_graph`
            parts = [redistribute(ctx.plan, saved[len(grads)])] if parts else []
            if for_x and pairs:
                total = torch.stack([grad @ weight for grad, weight in pairs]).sum(0)
                to_x = redistribute(Redistribution(*ctx.plan[::-1]), total)
        elif for_x and pairs:
            finish = _send_products(ctx.plan.backward, ctx.chunks, pairs)
        to_held: list[Tensor | None] = [None] * len(for_held)
        for i, rows in ((i, _rows(grad)) for i, grad in enumerate(grads) if grad is not None):
            if for_held[2 * i]:
                to_held[2 * i] = _joined([rows.T @ _rows(part) for part in parts], 1)
            if for_held[2 * i + 1]:
                to_held[2 * i + 1] = rows.sum(0)
        return None, None, finish() if finish else to_x, *to_held


class _LinearThenMove(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Ctx, plan: Redistribution, chunks: int, x: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.plan, ctx.chunks = plan, chunks
        ctx.save_for_backward(weight, *[x] * ctx.needs_input_grad[3])
        return _send_products(plan.forward, chunks, [(x, weight.T)], bias)().detach()

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *saved), (for_x, for_weight, for_bias) = (
            ctx.saved_tensors,
            ctx.needs_input_grad[2:],
        )
        if torch.is_grad_enabled():  # `create_graph`
            parts = [redistribute(Redistribution(*ctx.plan[::-1]), grad)]
            to_x = [parts[0] @ weight]
        else:
            to_x, parts = _multiply_arrivals(ctx.plan.backward, ctx.chunks, grad, [weight] * for_x)
        return (
            None,
            None,
            to_x[0] if for_x else None,
            _joined([_rows(part).T @ _rows(*saved) for part in parts], 0) if for_weight else None,
            _joined([_rows(part).sum(0) for part in parts], 0) if for_bias else None,
        )


def move_then_linears(
    plan: Redistribution, chunks: int, x: Tensor, *held: Tensor | None
) -> tuple[Tensor, ...]:
    """`held` has a weight and a bias, or None, for each."""
    return _MoveThenLinears.apply(plan, chunks, x, *held)


def linear_then_move(
    plan: Redistribution, chunks: int, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    return _LinearThenMove.apply(plan, chunks, x, weight, bias)

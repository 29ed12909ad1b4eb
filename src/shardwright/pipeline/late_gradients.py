"""Weight gradients that can be computed later, and are added straight to the sum so far."""

import weakref
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.compiler.gradient_sinks import GradientRoute, GradientSink, get_gradient_sink
from shardwright.utils.autograd import Ctx

Queue = list[Callable[[], None]]


class AccumulatingSink(GradientSink):
    """Adds `left @ right` to the gradient of a leaf when `queue` runs, or else at once."""

    route = GradientRoute(deferred_op=torch.ops.aten.mm.default)

    def __init__(self, leaf: Tensor, queue: Queue | None) -> None:
        self._leaf, self._queue = weakref.ref(leaf), queue

    def receive_gradient(self, *tensors: Tensor) -> None:
        leaf = self._leaf()
        assert leaf is not None
        accumulate = partial(_accumulate_matmul, leaf, *tensors)
        accumulate() if self._queue is None else self._queue.append(accumulate)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Hands the weight's gradient to its `AccumulatingSink`, as a compiled graph does.

    What it saves must not depend on the sink: a nested checkpoint recomputes from aliases.
    """
    if not (torch.is_grad_enabled() and weight.requires_grad):
        return F.linear(x, weight, bias)
    return _Linear.apply(x, weight, bias)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight, ctx.bias_shape = weight, getattr(bias, "shape", None)
        ctx.save_for_backward(x)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), weight, (to_x, _, *to_bias) = ctx.saved_tensors, ctx.weight, ctx.needs_input_grad
        left, right = grad[None].flatten(0, -2).T, x.detach()[None].flatten(0, -2).conj()
        if sink := get_gradient_sink(weight):
            sink.receive_gradient(left, right)
        return (
            grad @ weight.conj() if to_x else None,
            None if sink else left @ right,
            grad.sum_to_size(ctx.bias_shape) if any(to_bias) else None,
        )


@torch.no_grad()
def _accumulate_matmul(weight: Tensor, left: Tensor, right: Tensor) -> None:
    if weight.grad is None:
        weight.grad = (left @ right).to(weight.grad_dtype)
    elif weight.grad.dtype == right.dtype:
        weight.grad.addmm_(left, right)
    else:
        weight.grad.add_(left @ right)

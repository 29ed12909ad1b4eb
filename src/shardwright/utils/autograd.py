"""Helpers for writing an `autograd.Function`."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from shardwright.errors import ShardingError

_Backward = Callable[..., tuple[Tensor | None, ...]]


class Ctx(FunctionCtx):
    """torch's own type lacks what backward reads, and the attributes that forward may add."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        def __setattr__(self, name: str, value: object) -> None: ...


def first_order_only(what: str) -> Callable[[_Backward], _Backward]:
    """For a backward whose results raise if they are differentiated.

    torch's `once_differentiable` ties its error to no input, so `autograd.grad` passes it by.
    """

    def decorate(backward: _Backward) -> _Backward:
        @wraps(backward)
        def guarded(ctx: Ctx, *grads: Tensor) -> tuple[Tensor | None, ...]:
            if not torch.is_grad_enabled():
                return backward(ctx, *grads)
            saved = ctx.saved_tensors  # a checkpoint hands them out only once
            with torch.no_grad():
                results = backward(_WithSaved(ctx, saved), *grads)
            return tuple(
                x if x is None else _NoDerivative.apply(what, x, *grads, *saved) for x in results
            )

        return guarded

    return decorate


class _WithSaved:
    """A `ctx` whose saved tensors have been read already."""

    def __init__(self, ctx: Ctx, saved: tuple[Tensor, ...]) -> None:
        self._ctx, self.saved_tensors = ctx, saved

    def __getattr__(self, name: str) -> object:
        return getattr(self._ctx, name)


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, what: str, result: Tensor, *_: Tensor) -> Tensor:
        ctx.what = what
        return result.detach()

    @staticmethod
    def backward(ctx: Ctx, _: Tensor) -> NoReturn:
        raise ShardingError(f"{ctx.what} has no second derivative. Split the model another way.")

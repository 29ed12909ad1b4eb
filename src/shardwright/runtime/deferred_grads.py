"""Gradients that wait, unreduced, for a later backward.

Meanwhile `.grad` lacks them. So its memory is marked, and the first use of that, through any alias,
reduces them into it. If it is dropped instead, they go with it.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from shardwright import torch_private
from shardwright.errors import ShardingError
from shardwright.runtime.tensor.gradient_forms import has_user_hooks
from shardwright.runtime.tensor.sharded import ShardedTensor
from shardwright.runtime.tensor.sharding import agree


class _Deferred(NamedTuple):
    """The unreduced sum of one parameter's gradients in one layout."""

    parameter: ShardedTensor
    accumulated: Tensor
    reduce: Callable[[Tensor], Tensor]  # gives what to add to `.grad`


DEFERRING: set[int] = set()  # ids of the parameters under `no_sync`
_WITHOUT_ROOM = WeakIdKeyDictionary()  # parameters whose latest call left no memory to defer in
_DEFERRED: dict[tuple[int, Hashable], _Deferred] = {}  # by parameter and layout
_MARKED: dict[int, Tensor] = {}  # by parameter, the memory of its `.grad` as backward left it


def note_room(tensors: Iterable[Tensor], has_room: bool) -> None:
    """Whether the budget has room for the unreduced gradients of these, beside their call."""
    if not has_room:
        _WITHOUT_ROOM.update((x, True) for x in tensors if x.requires_grad)
    elif _WITHOUT_ROOM:
        for x in tensors:
            _WITHOUT_ROOM.pop(x, None)


def is_active() -> bool:
    """Whether `combine` can do anything but return its gradient."""
    return bool(DEFERRING or _DEFERRED)


def combine(
    parameter: ShardedTensor,
    layout: Hashable,
    grad: Tensor | None,
    reduce: Callable[[Tensor], Tensor],
) -> Tensor | None:
    """The gradient to reduce now: None while it is deferred, and later the sum of all that was.

    Hooks must see each backward's gradient, so that of a parameter with hooks is never deferred.
    """
    key = id(parameter), layout
    defers = id(parameter) in DEFERRING and not has_user_hooks(parameter)
    defers = defers and isinstance(parameter, ShardedTensor) and parameter not in _WITHOUT_ROOM
    if (
        grad is None
        or not (defers or key in _DEFERRED)
        or not torch_private.will_accumulate(parameter)
    ):
        return grad
    accumulated = _DEFERRED.pop(key).accumulated.add_(grad) if key in _DEFERRED else grad.clone()
    if not defers:
        return accumulated
    _DEFERRED[key] = _Deferred(parameter, accumulated, reduce)
    return None


def enter_backward() -> None:
    """Before any gradient of a backward is combined."""
    _unmark()
    if _DEFERRED or DEFERRING:
        torch_private.after_backward(_leave_backward)


def _leave_backward() -> None:
    if _MARKED:
        return
    # Those that are due, but that this backward did not reach.
    _reduce([key for key in _DEFERRED if key[0] not in DEFERRING])
    for parameter, _, _ in _DEFERRED.values():
        owner = _MARKED[id(parameter)] = _grad_of(parameter).owner
        vars(owner)["finish"] = _release


def _grad_of(parameter: ShardedTensor) -> ShardedTensor:
    grad = parameter.grad
    if grad is None:
        grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)
    parameter.grad = grad  # which lays it out as the parameter is
    return parameter.grad


def _unmark() -> None:
    """Also forgets the deferred part of each `.grad` that has been dropped."""
    for key, (parameter, _, _) in list(_DEFERRED.items()) if _MARKED else ():
        owner = _MARKED[key[0]]
        if getattr(parameter.grad, "owner", None) is owner:
            vars(owner).pop("finish", None)
        else:
            vars(owner)["finish"] = _refuse_use
            del _DEFERRED[key]
    _MARKED.clear()


@torch.no_grad()
def _reduce(keys: list[tuple[int, Hashable]]) -> None:
    for parameter, accumulated, reduce in [_DEFERRED.pop(key) for key in keys]:
        _grad_of(parameter).add_(reduce(accumulated))


def _release() -> None:
    """Reduces all that is deferred into `.grad`."""
    _unmark()
    for mesh_ctx in {one.parameter.sharding.mesh_ctx: None for one in _DEFERRED.values()}:
        agree(mesh_ctx, {"the use of gradients that no_sync holds": True})
    _reduce(list(_DEFERRED))


def _refuse_use() -> NoReturn:
    raise ShardingError(
        "This gradient was taken from its parameter while no_sync held a part of it. "
        "Clone it first, or run its backward outside no_sync."
    )

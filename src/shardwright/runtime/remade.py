"""Saves for backward the way to make a tensor, in place of the tensor."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.errors import ShardingError
from shardwright.utils.trees import map_leaves


class _Kept:
    """Autograd does not check the version of what a hook has saved."""

    def __init__(self, x: Tensor) -> None:
        self._tensor, self._version = x.detach(), torch_private.version(x)

    def __call__(self) -> Tensor:
        if torch_private.version(self._tensor) != self._version:
            raise ShardingError(
                "A tensor changed between a forward and its backward, which needs it."
            )
        return self._tensor


class Recipe:
    """A call whose arguments may be recipes. Its result lasts for as long as it does itself."""

    def __init__(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> None:
        self._function, self._result = function, None
        self._arguments: Any = map_leaves(
            lambda x: _Kept(x) if isinstance(x, Tensor) else x, (args, kwargs)
        )

    def __call__(self) -> Any:
        if self._arguments is not None:
            args, kwargs = map_leaves(
                lambda x: x() if isinstance(x, (Recipe, _Kept)) else x, self._arguments
            )
            with torch.no_grad(), torch_private.no_autocast():
                self._result, self._arguments = self._function(*args, **kwargs), None
        return self._result


def _meaning(x: Tensor) -> Hashable:
    """Equal for tensors that differ only in their sizes, strides and offset."""
    return torch_private.storage_id(x), x.dtype, x.is_conj(), x.is_neg()


def _view_of(recipe: Recipe, strides: Sequence[int], *view: Any) -> Tensor:
    made = recipe()
    if made.stride() != strides:  # as where a compiler made the first
        made = made.new_empty_strided(made.shape, strides).copy_(made)
    size, stride, offset = view
    return made.as_strided(size, stride, made.storage_offset() + offset)


def without_saving(
    remade: Sequence[tuple[Tensor, Recipe]],
    function: Callable[..., Any],
    /,
    *args: object,
    **kwargs: object,
) -> Any:
    """Where the call would save one of these tensors, or a view of one, it saves the recipe."""
    if torch_private.saved_tensors_are_hooked():  # the user has chosen what becomes of them
        return function(*args, **kwargs)
    # Autograd holds on to the hook, so the hook must not hold the tensors.
    known = {_meaning(x): (recipe, x.stride(), x.storage_offset()) for x, recipe in remade}

    def pack(x: Tensor) -> Callable[[], Tensor]:
        if not x.numel() or (found := known.get(_meaning(x))) is None:
            return _Kept(x)
        recipe, strides, offset = found
        return partial(_view_of, recipe, strides, x.shape, x.stride(), x.storage_offset() - offset)

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, _unpack):
            return function(*args, **kwargs)
    finally:
        known.clear()


def _unpack(saved: Callable[[], Tensor]) -> Tensor:
    return saved()

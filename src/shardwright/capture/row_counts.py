"""Detects that an expert's code depends on its row count, which differs from rank to rank."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardwright import torch_private
from shardwright.torch_private import Args, Kwargs
from shardwright.utils.trees import map_leaves

_SIZE_GETTERS = (Tensor.shape.__get__, Tensor.size, Tensor.numel, torch.numel, Tensor.__len__)  # type: ignore[attr-defined]


class RowCountObserver(TorchFunctionMode):
    """Returns the row count as a symbol, so that any use of it but as an op's argument is seen.

    A size counts as the row count if it is a multiple of it, so `row_count` should be a prime.
    """

    def __init__(self, row_count: int) -> None:
        super().__init__()
        self._row_count = row_count
        self._shapes: Any = None

    @property
    def is_row_count_used(self) -> bool:
        """A test for zero rows does not count."""
        return self._shapes is not None and bool(self._shapes.guards)

    @cached_property
    def _symbol(self) -> Any:
        self._shapes = torch_private.fake_mode().shape_env
        # torch assumes that a size is at least 2, and an expert may get one row.
        return torch_private.new_size(self._shapes, 0, self._row_count + 1) - 1

    def _make_symbolic(self, size: object) -> object:
        is_multiple = type(size) is int and size > 0 and size % self._row_count == 0
        return self._symbol * (size // self._row_count) if is_multiple else size  # type: ignore[operator]

    def _make_concrete(self, item: Any) -> object:
        is_symbolic = isinstance(item, (torch.SymInt, torch.SymFloat, torch.SymBool))
        return item.node.hint if is_symbolic and item.node.shape_env is self._shapes else item

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        # Arithmetic on a symbol calls `torch.sym_float` and its kin.
        if self._shapes is not None and not getattr(func, "__name__", "").startswith("sym_"):
            args, kwargs = map_leaves(self._make_concrete, (args, kwargs))
        result = func(*args, **kwargs or {})
        if func not in _SIZE_GETTERS:
            return result
        if isinstance(result, torch.Size):
            return torch.Size(list(map(self._make_symbolic, result)))  # type: ignore[arg-type]
        return self._make_symbolic(result)

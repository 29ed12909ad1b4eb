"""FlexAttention's `BlockMask` as an argument: its mask function, with the tensors in its closure.

Programs make a new mask, and so a new function, for each batch. Its code stays the same.
"""

import types
from typing import Any

from torch.nn.attention.flex_attention import BlockMask

from shardwright.capture.guards import get_cell_contents
from shardwright.utils.trees import map_argument

_PROTOTYPES: dict[tuple[types.CodeType, int], types.FunctionType] = {}  # by code and globals


def with_open_closure(obj: object) -> Any:
    """For `flatten`."""
    if type(obj) is not BlockMask:
        return NotImplemented
    return object.__new__, (BlockMask,), vars(obj) | {"mask_mod": _opened(obj.mask_mod, ())}


def _opened(item: object, outer: tuple[object, ...]) -> object:
    is_closure = type(item) is types.FunctionType and (item.__closure__ or "<" in item.__qualname__)
    return _Closure(item, outer) if is_closure and item not in outer else item


class _Closure:
    """Is pickled as a function without variables, and their values."""

    def __init__(self, function: Any, outer: tuple[object, ...]) -> None:
        self._function, self._outer = function, (*outer, function)

    def __reduce__(self) -> Any:
        function = self._function
        code, scope, cells = function.__code__, function.__globals__, function.__closure__ or ()
        if (code, id(scope)) not in _PROTOTYPES:
            empty = tuple(types.CellType() for _ in cells)
            _PROTOTYPES[code, id(scope)] = types.FunctionType(code, scope, closure=empty)
        values = function.__defaults__, function.__kwdefaults__, [*map(get_cell_contents, cells)]
        opened = map_argument(lambda item: _opened(item, self._outer), values)
        return _closed, (_PROTOTYPES[code, id(scope)], *opened)  # type: ignore[misc]


def _closed(prototype: Any, defaults: Any, keywords: Any, values: list[object]) -> Any:
    cells = tuple(map(types.CellType, values))
    function = types.FunctionType(prototype.__code__, prototype.__globals__, None, defaults, cells)
    function.__kwdefaults__ = keywords
    return function

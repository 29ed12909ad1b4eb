"""Walks nested Python objects. There are two ways, for two kinds of object.

Use `leaves`, `map_leaves` and `frozen` on the arguments and results of ops. They enter only lists,
tuples and dicts, and are fast. `map_argument` is for arguments that go back to Python code,
which can tell a `torch.Size` from a tuple.

Use `flatten` on whatever users pass to forward or return from it. It finds tensors in any object,
such as a dataclass or a model's output class, by pickle's walk (in memory only), and is slower.
"""

from __future__ import annotations

import io
import operator
import pickle
import types
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright.errors import ShardingError

_NEVER_COPIED = (
    type,
    types.FunctionType,
    types.MethodType,
    types.BuiltinFunctionType,
    types.ModuleType,
    types.CodeType,
    weakref.ref,
    nn.Module,
    torch.Generator,
)
_NESTS = (list, tuple, dict)
_PLAIN = frozenset({str, int, float, bool, type(None), tuple, list, dict})
SYMBOLIC_NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool)


@dataclass(eq=False)
class Hole:
    """Makes an item, as a tensor is, of any other value."""

    value: int


def _no_change(_: object) -> Any:
    return NotImplemented


class TreeSpec(NamedTuple):
    """An object with holes where its tensors were. Equal objects give equal specs."""

    pickled: bytes
    references: tuple[object, ...]

    def unflatten(self, items: Sequence[object]) -> Any:
        reader = _Reader(io.BytesIO(self.pickled))
        reader.items, reader.references = items, self.references
        return reader.load()


class _Reader(pickle.Unpickler):
    """Rebuilds an object from a `TreeSpec` and new items."""

    items: Sequence[object]
    references: Sequence[object]

    def persistent_load(self, number: int) -> object:
        return self.items[number] if number >= 0 else self.references[~number]


class _Writer(pickle.Pickler):
    """Pickles an object, and sets aside its tensors and what must not be copied."""

    def __init__(
        self,
        file: io.BytesIO,
        substitute: Callable[[object], object],
        reduce: Callable[[object], object],
    ) -> None:
        self.reducer_override = reduce  # type: ignore[method-assign, assignment]
        super().__init__(file)
        self.fast = True  # no memo, whose use depends on which equal strings are one object
        self.substitute = substitute
        self.items: dict[int, tuple[int, object]] = {}
        self.references: list[object] = []

    def persistent_id(self, obj: object) -> int | None:
        if type(obj) in _PLAIN:
            return None
        if (other := self.substitute(obj)) is not NotImplemented:
            self.references.append(other)
        elif isinstance(obj, (Tensor, Hole, *SYMBOLIC_NUMBERS)):
            return self.items.setdefault(id(obj), (len(self.items), obj))[0]
        elif isinstance(obj, _NEVER_COPIED):
            self.references.append(obj)
        else:
            return None
        return -len(self.references)


def flatten(
    obj: object,
    substitute: Callable[[object], object] = _no_change,
    reduce: Callable[[object], object] = _no_change,
) -> tuple[list[Any], TreeSpec]:
    """The distinct tensors and symbolic numbers in `obj`, and the rest of it.

    Unless `substitute` returns NotImplemented for a part, the spec refers to what it returns.
    `reduce` takes the place of a part's `__reduce__` likewise.
    """
    file = io.BytesIO()
    writer = _Writer(file, substitute, reduce)
    try:
        writer.dump(obj)
    except (pickle.PicklingError, TypeError, ValueError, RecursionError) as error:
        raise ShardingError(
            f"An argument or result of forward cannot be copied ({error}). "
            "Use tensors, numbers, strings, and containers or plain objects that hold them."
        ) from error
    items = [item for _, item in writer.items.values()]
    return items, TreeSpec(file.getvalue(), tuple(writer.references))


def map_tensors(
    function: Callable[[Tensor], object], obj: Any, is_opaque: Callable[[object], bool]
) -> Any:
    """As `flatten` and back, but the parts in which nothing changes keep their identity."""
    items, spec = flatten(obj, lambda x: x if is_opaque(x) else NotImplemented)
    new = [function(x) if isinstance(x, Tensor) else x for x in items]
    if all(map(operator.is_, items, new)):
        return obj
    if type(obj) not in (tuple, list, dict):
        return spec.unflatten(new)
    known = dict(zip(map(id, items), new, strict=True))
    inner = partial(map_tensors, lambda x: known[id(x)], is_opaque=is_opaque)
    return (
        {k: inner(x) for k, x in obj.items()} if type(obj) is dict else type(obj)(map(inner, obj))
    )


def leaves(nest: Iterable[object]) -> list[Any]:
    """The items of nested lists, tuples and dicts."""
    found = []
    for item in nest.values() if isinstance(nest, dict) else nest:
        if isinstance(item, _NESTS):
            found += leaves(item)
        else:
            found.append(item)
    return found


def map_leaves(function: Callable[[Any], object], nest: object) -> Any:
    """A copy of nested lists, tuples and dicts, with `function` applied to each item."""
    if isinstance(nest, tuple):
        items = [map_leaves(function, item) for item in nest]
        return (
            type(nest)(*items)
            if hasattr(nest, "_fields") and hasattr(nest, "_make")
            else tuple(items)
        )
    if isinstance(nest, list):
        return [map_leaves(function, x) if isinstance(x, _NESTS) else function(x) for x in nest]
    if isinstance(nest, dict):
        return {key: map_leaves(function, item) for key, item in nest.items()}
    return function(nest)


def map_argument(function: Callable[[object], object], argument: object) -> object:
    """As `map_leaves`, but leaves subclasses of list, tuple and dict as they are."""
    if type(argument) is list or type(argument) is tuple:
        return type(argument)([map_argument(function, item) for item in argument])
    if type(argument) is dict:
        return {key: map_argument(function, item) for key, item in argument.items()}
    return function(argument)


def frozen(nest: object, describe: Callable[[Any], object]) -> Hashable:
    """A hashable copy of nested arguments, with `describe` applied to each item."""
    if isinstance(nest, (list, tuple)):
        return tuple([frozen(item, describe) for item in nest])
    if isinstance(nest, dict):
        return tuple([(key, frozen(item, describe)) for key, item in nest.items()])
    return describe(nest)

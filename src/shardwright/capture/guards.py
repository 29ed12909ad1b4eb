"""References to the Python state that a graph depends on, and the check that it is unchanged."""

import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Set
from itertools import chain, compress, count, repeat
from operator import is_, is_not
from typing import Any, NamedTuple

SCALAR_TYPES = (bool, int, float, complex, str, bytes)
CONTAINER_TYPES = (OrderedDict, dict, list, tuple, set, frozenset, deque)


class Missing:
    """The value of an entry that does not exist."""


class Items(tuple):
    """The contents of a container. A dict's keys and values alternate."""


class StateRef(NamedTuple):
    """One entry of a namespace or closure, or the items of a container."""

    label: str
    getter: Callable[..., Any]
    args: tuple[Any, ...]
    write: Callable[[Any], None] | None = None  # None if a change cannot be replayed

    def read(self) -> Any:
        return self.getter(*self.args)


class Namespace(NamedTuple):
    """The `__dict__` of an object, class or module, in which a new key may shadow another value."""

    label: str
    entries: dict[str, Any]


def get_cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return Missing


def get_container_base(container: object) -> Any:
    """Returns the built-in type, whose methods run no code of a subclass such as a lazy mapping."""
    return next(base for base in CONTAINER_TYPES if issubclass(type(container), base))


def get_items(container: Any) -> Items:
    base = get_container_base(container)
    if issubclass(base, dict):
        return Items(chain.from_iterable(base.items(container)))
    return Items(base.__iter__(container))


def is_same_value(current: Any, expected: Any) -> bool:
    """Compares scalars by value, tuples by item, and other objects by identity."""
    if current is expected:
        return True
    if type(current) is not type(expected):
        return False
    if type(current) in (Items, tuple):
        return len(current) == len(expected) and (
            all(map(is_, current, expected)) or all(map(is_same_value, current, expected))
        )
    return isinstance(current, SCALAR_TYPES) and current == expected


class _ValueGuards:
    """References with one getter, which `map` calls without a Python frame if it is a builtin."""

    def __init__(self, refs: list[StateRef]) -> None:
        self._refs, self._getter = refs, refs[0].getter
        self._columns = list(zip(*(ref.args for ref in refs), strict=True))
        self._expected = list(self._read_values())

    def _read_values(self) -> Iterator[object]:
        return map(self._getter, *self._columns)

    def find_change(self) -> str | None:
        for index in compress(count(), map(is_not, self._read_values(), self._expected)):
            if not is_same_value(self._refs[index].read(), self._expected[index]):
                return self._refs[index].label
        return None


class _ContainerGuards:
    """Compares the items of all containers in one pass."""

    def __init__(self, refs: list[StateRef]) -> None:
        self._refs, self._expected = refs, [ref.read() for ref in refs]
        containers = [ref.args[0] for ref in refs]
        self._empty = [container for container in containers if not container]  # mostly hook tables
        filled = list(filter(None, containers))
        self._iterables = [*filled, *(x.values() for x in filled if isinstance(x, dict))]
        self._record_items()

    def _record_items(self) -> None:
        self._lengths = list(map(len, self._iterables))
        self._items = list(chain.from_iterable(self._iterables))

    def find_change(self) -> str | None:
        if (
            not any(self._empty)
            and list(map(len, self._iterables)) == self._lengths
            and all(map(is_, chain.from_iterable(self._iterables), self._items))
        ):
            return None
        for ref, expected in zip(self._refs, self._expected, strict=True):
            if not is_same_value(ref.read(), expected):
                return ref.label
        self._record_items()  # scalars were replaced by equal ones
        return None


class _NewKeyGuards:
    """Detects a new key that is one of `names`. An insertion changes a dict's size or last key."""

    def __init__(self, namespaces: list[Namespace], names: Set[str] | None) -> None:
        self._namespaces, self._names = namespaces, names
        self._dicts = [namespace.entries for namespace in namespaces]
        self._keys, self._summary = list(map(set, self._dicts)), self._summarize_keys()

    def _summarize_keys(self) -> list[object]:
        return [*map(len, self._dicts), *map(next, map(reversed, self._dicts), repeat(None))]

    def find_change(self) -> str | None:
        if (summary := self._summarize_keys()) != self._summary:
            for (label, entries), keys in zip(self._namespaces, self._keys, strict=True):
                for key in entries.keys() - keys:
                    if key[:2] != "__" and (self._names is None or key in self._names):
                        return f"{label}.{key}".lstrip(".")
            self._summary = summary
        return None


class Guards:
    """The values that forward read, as they were before the call."""

    def __init__(
        self, refs: Iterable[StateRef], namespaces: list[Namespace], names: Set[str] | None
    ) -> None:
        """`names` has the keys that must not be added to `namespaces`, or is None for any key."""
        self._namespaces, self._names = namespaces, names
        self._refs_by_getter: dict[object, list[StateRef]] = defaultdict(list)
        for ref in refs:
            is_bulk = ref.getter is get_items and type(ref.args[0]) in CONTAINER_TYPES
            self._refs_by_getter[None if is_bulk else ref.getter].append(ref)
        self.accept_changes()

    def accept_changes(self) -> None:
        self._groups: list[_ValueGuards | _ContainerGuards | _NewKeyGuards] = [
            _ContainerGuards(refs) if getter is None else _ValueGuards(refs)
            for getter, refs in self._refs_by_getter.items()
        ]
        self._groups.append(_NewKeyGuards(self._namespaces, self._names))

    def find_change(self) -> str | None:
        """Returns the label of a value that differs from the captured one, or None."""
        return next(filter(None, (group.find_change() for group in self._groups)), None)

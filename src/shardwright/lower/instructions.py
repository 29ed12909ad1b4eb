"""The calls that one rank makes.

Whatever depends on sizes is an entry in a table, which is built anew for each input shape. The
calls themselves then hold for every shape that the graph does.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from shardwright.layout.sizes import Size
from shardwright.planner.spmd_program import ScopePath, Slot, Step
from shardwright.utils.trees import leaves

Symbols = dict[Size, int]


class Variable:
    """A value of the program that is not a tensor of the graph."""


SYMBOLS, SEED, LIVE = Variable(), Variable(), Variable()
Name = Slot | Variable


@dataclass(frozen=True)
class TableEntry:
    """An argument that is looked up in the table."""

    index: int


class Table:
    """Collects how to build each entry from the values of the symbols."""

    def __init__(self) -> None:
        self._builders: list[Callable[[Symbols], object]] = []
        self._entries: dict[Hashable, TableEntry] = {}

    def entry(self, key: Hashable, build: Callable[[Symbols], object]) -> TableEntry:
        if key not in self._entries:
            self._entries[key] = TableEntry(len(self._builders))
            self._builders.append(build)
        return self._entries[key]

    def constant(self, item: object, key: Hashable = None) -> TableEntry:
        return self.entry(key or id(item), lambda _: item)

    def build(self, symbols: Symbols) -> list[object]:
        return [build(dict(symbols)) for build in self._builders]


@dataclass(eq=False)
class Instruction:
    """One call, whose arguments may be names and table entries."""

    function: Callable[..., Any]
    args: tuple[object, ...]
    results: Sequence[Name] = ()
    _: KW_ONLY
    kwargs: dict[str, object] = field(default_factory=dict)
    single: bool = True  # it returns its one result, not a sequence of them
    scopes: ScopePath = ()
    annotations: Mapping[str, object] | None = None
    uneven: bool = False  # some rank may skip it, and so save other tensors than the rest
    step: Step | None = None  # that it completes
    part_of: Step | None = None  # that a later one completes
    remade: tuple[tuple[Name, object], ...] = ()  # tensors that it saves the recipe of
    fused_steps: Sequence[Step] = ()  # a redistribution, and the matmuls that overlap it
    reads: list[Name] = field(init=False)

    def __post_init__(self) -> None:
        self.reads = [
            x for x in leaves((self.args, self.kwargs, self.remade)) if isinstance(x, Name)
        ]

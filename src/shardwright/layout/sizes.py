"""Arithmetic on sizes, which are integers or expressions over symbols."""

from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import sympy

Size: TypeAlias = int | sympy.Expr  # an expression is expanded: see `simplest`
Shape: TypeAlias = tuple[Size, ...]


def input_symbol(index: int, example: int) -> Size:
    """A size read from the inputs. Its name carries the value that the search prices."""
    return sympy.Symbol(f"n{index}_{example}", integer=True, positive=True)


def data_symbol(index: int, example: int, *, integer: bool) -> Size:
    """A number that only running the graph reveals, such as the length of `x[mask]`."""
    return sympy.Symbol(f"u{index}_{example}", integer=integer or None, real=True)


def is_symbolic(size: object) -> bool:
    return isinstance(size, sympy.Basic)


def depends_on_data(size: object) -> bool:
    return isinstance(size, sympy.Basic) and any(s.name[0] == "u" for s in size.free_symbols)


def simplest(size: Size) -> Size:
    """The canonical form of a size, so that equal sizes compare equal."""
    if not isinstance(size, sympy.Expr):
        return size
    return int(size) if size.is_Integer else sympy.expand(size)


def product(sizes: Iterable[Size]) -> Size:
    total = 1
    for size in sizes:
        total *= size
    return total if type(total) is int else simplest(total)


def quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, or None unless it is whole for every value of the symbols."""
    if type(size) is int and type(divisor) is int:
        return None if divisor == 0 or size % divisor else size // divisor
    return _symbolic_quotient(size, divisor)


@lru_cache(maxsize=4096)
def _symbolic_quotient(size: Size, divisor: Size) -> Size | None:
    numerator, denominator = sympy.fraction(sympy.together(sympy.cancel(size / divisor)))
    return simplest(numerator) if denominator == 1 else None


def substitute(size: Size, values: Mapping[Size, float]) -> Any:
    """The Python number that `size` stands for."""
    if not isinstance(size, sympy.Basic):
        return size
    if size in values:
        return values[size]
    return _evaluate(size, *[values[symbol] for symbol in _symbols(size)])


@lru_cache(maxsize=4096)
def _symbols(size: sympy.Basic) -> tuple[sympy.Basic, ...]:
    return tuple(sorted(size.free_symbols, key=str))


@lru_cache(maxsize=4096, typed=True)
def _evaluate(size: sympy.Basic, *values: float) -> Any:
    numbers = map(sympy.sympify, values)
    result = sympy.sympify(size.xreplace(dict(zip(_symbols(size), numbers, strict=True))))
    if not isinstance(result, sympy.Expr):
        return bool(result)
    return int(result) if result.is_Integer else float(result)


def typical(size: Size) -> int:
    """The value of `size` on the example inputs."""
    return size if type(size) is int else _typical(size)


@lru_cache(maxsize=4096)
def _typical(size: sympy.Expr) -> int:
    return int(substitute(size, {s: int(s.name.split("_")[1]) for s in size.free_symbols}))


def chunk(size: int, parts: int, index: int) -> range:
    """The indices in one of `parts` pieces, cut as `torch.chunk` cuts. Late pieces may be empty."""
    longest = -(-size // parts)
    return range(min(index * longest, size), min((index + 1) * longest, size))

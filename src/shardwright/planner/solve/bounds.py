"""Bounds a quantity by putting a price on it, since elimination takes no constraints."""

from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_ROUNDS = 10
_SPAN = 1e4  # prices are tried from this far below the natural one to this far above


def cheapest_that(solve: Callable[[float], T], holds: Callable[[T], bool], natural: float) -> T:
    """The solution at about the lowest price at which it `holds`, or else at the highest tried.

    `natural` is the price at which the quantity would weigh as much as time does.
    """
    low, high = natural / _SPAN, natural * _SPAN
    best = solve(high)
    for _ in range(_ROUNDS if holds(best) else 0):
        middle = low * (high / low) ** 0.5
        if holds(solution := solve(middle)):
            best, high = solution, middle
        else:
            low = middle
    return best

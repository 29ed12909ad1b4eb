"""Sizes as people type them."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from shardwright.errors import ShardingError

_QUANTITY = re.compile(
    r"\s*((?:\d+(?:[_,]\d{3})*(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?)\s*([kmgt]?)(i?)(b?)\s*",
    re.IGNORECASE,
)


def _amount(match: re.Match[str], kilo: int) -> float:
    if "," in match[1] and match[2]:
        return 0.0  # `1,500 GB` is one and a half in much of the world
    return float(match[1].replace(",", "")) * kilo ** " kmgt".index(match[2].lower() or " ")


def parse_bytes(given: object, what: str) -> int:
    """`80GB` is decimal, and `80GiB` and `80g` are binary."""
    size = given
    if isinstance(given, str) and (match := _QUANTITY.fullmatch(given)):
        size = _amount(match, 1000 if match[4] and not match[3] else 1024)
    if not (type(size) is int or type(size) is float) or not 1 <= size < math.inf:
        raise ShardingError(f"{what} must be a positive size such as '70GiB', not {given!r}.")
    return int(size)


def parse_count(given: str, what: str) -> int:
    """`128k` is 131,072, as it is for tokens."""
    match = _QUANTITY.fullmatch(given)
    count = _amount(match, 1024) if match and not match[4] else 0.0
    if not 1 <= count < 1 << 40 or not count.is_integer():
        raise ShardingError(
            f"{what} must be a positive whole number such as 8192 or 8k, not {given!r}."
        )
    return int(count)


def format_bytes(size: float, rounding: Callable[[float], int] = round) -> str:
    power = next((power for power in range(4) if size < 1024 ** (power + 1)), 4)
    if not power:
        return f"{rounding(size)} B"
    return f"{rounding(10 * size / 1024**power) / 10:.1f} {' KMGT'[power]}iB"


def format_seconds(seconds: float) -> str:
    return (
        f"{seconds:.2f} s"
        if seconds >= 1
        else f"{seconds * 1e3:.{1 if seconds >= 0.01 else 2}f} ms"
    )

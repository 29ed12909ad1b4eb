"""The one exception type that users catch."""

import difflib
from collections.abc import Iterable


class ShardingError(Exception):
    """Base of every error that a model, an input or an option can cause."""


class CollectiveError(ShardingError):
    """An error that every rank raises at once, so that none needs to report it to the others."""


def unknown(what: str, given: object, known: Iterable[object]) -> ShardingError:
    names = list(map(str, known))
    close = difflib.get_close_matches(str(given), names, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    shown = ", ".join(names[:8]) + ", ..." * (len(names) > 8)
    return ShardingError(f"{what} {given!r}.{hint} Choose from: {shown}.")

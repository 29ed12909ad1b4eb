"""Why a capture failed, and whether running forward as written gets around that."""

import linecache
import re
import traceback

from shardwright import torch_private
from shardwright.errors import ShardingError
from shardwright.utils.frames import is_users

NEEDS_VALUES = "It needs the values in a tensor as Python numbers."


class Uncapturable(ShardingError):
    """No graph can stand for this forward, but it can run as written."""

    module = ""  # the innermost that was running
    where = ""

    def __init__(self, cause: str, whole: bool = False) -> None:
        """`whole` is for code that takes nothing but plain tensors, in its submodules too."""
        super().__init__(cause)
        self.cause, self.whole = cause, whole

    def without_frames(self) -> "Uncapturable":
        """A copy that does not keep the traced tensors alive."""
        copy = Uncapturable(self.cause, self.whole)
        copy.module, copy.where = self.module, self.where
        return copy

    def __str__(self) -> str:
        return f"Forward cannot be captured{self.where}\n{self.cause}"


def is_refusal(error: Exception) -> bool:
    return isinstance(error, ShardingError) and not isinstance(error, Uncapturable)


def is_raised_by_user(error: BaseException | None) -> bool:
    """By a `raise` or an `assert`, and not by some op."""
    if error is None or error.__traceback__ is None:
        return False
    last = traceback.extract_tb(error.__traceback__)[-1]
    return is_users(last.filename) and bool(re.search(r"\b(raise|assert) ", last.line or ""))


def at_line(file: str, line: int | None) -> str:
    return f" at {file}:{line}\n    {linecache.getline(file, line or 0).strip()}" if file else ""


def explain(error: Exception, module: str) -> ShardingError:
    frames = traceback.extract_tb(error.__traceback__)
    users = [frame for frame in frames if is_users(frame.filename)]
    where = at_line(users[-1].filename, users[-1].lineno) if users else ""
    raised = f"It raised {type(error).__name__}: {error}"
    if isinstance(error, Uncapturable):
        found = Uncapturable(error.cause, error.whole)
        where, module = error.where or where, error.module or module
    elif isinstance(error, torch_private.VALUE_NEEDED):
        found = Uncapturable(NEEDS_VALUES)
    elif isinstance(error, ShardingError):
        return ShardingError(f"Forward cannot be captured{where}\n{error}")
    elif torch_private.lacks_fake_form(error):
        found = Uncapturable(f"It needs real tensors ({type(error).__name__}).", whole=True)
    else:
        return ShardingError(f"Forward cannot be captured{where}\n{raised}")
    found.module, found.where = module, where
    return found

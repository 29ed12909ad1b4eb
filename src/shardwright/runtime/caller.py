"""Whether a module is called by the user, or from a forward that runs as written."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum

from shardwright.compiler.compiler import Compiler


class Caller(Enum):
    """The last three are the ways to run as written, by what tensors the code is given."""

    USER = "not as written"
    SPLIT = "on sharded tensors"
    GATHERED = "on gathered activations, with its own weights gathered"
    WHOLE = "on gathered tensors, with its submodules"


class _Running(threading.local):
    caller = Caller.USER
    owner: object = None  # the sharded model whose code runs
    compiler: Compiler | None = None


RUNNING = _Running()


@contextmanager
def called_from(caller: Caller, owner: object, compiler: Compiler | None) -> Iterator[None]:
    before = RUNNING.caller, RUNNING.owner, RUNNING.compiler
    RUNNING.caller, RUNNING.owner, RUNNING.compiler = caller, owner, compiler
    try:
        yield
    finally:
        RUNNING.caller, RUNNING.owner, RUNNING.compiler = before

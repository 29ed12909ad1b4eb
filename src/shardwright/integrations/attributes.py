"""Changes attributes for a while."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from shardwright import torch_private


@contextmanager
def temporarily(owner: object, **attributes: object) -> Iterator[None]:
    with ExitStack() as stack:
        for name, item in attributes.items():
            stack.enter_context(torch_private.set_temporarily(owner, name, item))
        yield

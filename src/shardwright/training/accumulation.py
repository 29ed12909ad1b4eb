"""Gradient accumulation without a reduction on every step."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from shardwright.runtime import deferred_grads


@contextmanager
def no_sync(model: nn.Module) -> Iterator[None]:
    """A backward inside keeps each rank's gradients to itself, for the next one outside to reduce.

    Using a `.grad` reduces them too. Until then they take the memory of unsharded gradients, so
    where the budget has no room for that, every backward reduces them.
    """
    parameters = list(model.parameters())  # held, so that no other object can take their ids
    added = set(map(id, parameters)) - deferred_grads.DEFERRING
    deferred_grads.DEFERRING |= added
    try:
        yield
    finally:
        deferred_grads.DEFERRING -= added

"""Tensors inside `torch.vmap` and the other transforms of `torch.func`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor


def is_batched(tensor: Tensor) -> bool:
    return torch._C._functorch.is_batchedtensor(tensor)


def inside_transform() -> bool:
    return torch._C._functorch.peek_interpreter_stack() is not None


def outside_transforms() -> AbstractContextManager[object]:
    return torch._functorch.pyfunctorch.temporarily_clear_interpreter_stack()


def unwrapped(tensor: Tensor) -> Tensor:
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def is_indexing_mode(mode: object) -> bool:
    """It routes `x[i]` through a custom Function, or `vmap` would read `i` as a number."""
    return type(mode).__name__ == "TransformGetItemToIndex"


@contextmanager
def no_indexing_mode() -> Iterator[None]:
    modes = torch.overrides._get_current_function_mode_stack()
    with (
        torch.overrides._pop_mode_temporarily()
        if modes and is_indexing_mode(modes[-1])
        else nullcontext()
    ):
        yield

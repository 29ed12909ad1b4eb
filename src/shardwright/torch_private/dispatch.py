"""Dispatch modes, and ways to step out of them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
import torch.utils.checkpoint
from torch._dispatch.python import enable_python_dispatcher
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import _disable_current_modes


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    """The base of our dispatch modes."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # ours never run under it, and guarding against it imports it


@contextmanager
def no_autograd_kernels() -> Iterator[None]:
    """Turns autograd's kernels off, so that a dispatch mode sees `linear` and not its parts."""
    with torch._C._AutoDispatchBelowADInplaceOrView():
        yield


def current_dispatch() -> Callable[[], AbstractContextManager[None]]:
    """Returns a context that brings back dispatch as it is now, without modes or autocast."""
    with torch._C._DisableAutocast():
        keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )

    @contextmanager
    def restored() -> Iterator[None]:
        with no_modes(), torch._C._ForceDispatchKeyGuard(*keys):
            yield

    return restored


@contextmanager
def no_modes() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


no_dispatch_modes = _disable_current_modes
PACK_SEQUENCES = (torch._pack_padded_sequence, torch._pad_packed_sequence)
SET_GRAD_MODE = torch._C._set_grad_enabled
IS_ALL_TRUE = torch._is_all_true
assert_async = torch._assert_async
no_function_modes = torch._C.DisableTorchFunction
no_autocast = torch._C._DisableAutocast
python_shape_functions = enable_python_dispatcher


def users_function_modes() -> list[object]:
    modes = torch.overrides._get_current_function_mode_stack()
    return [m for m in modes if not type(m).__module__.startswith(("torch.", "shardwright."))]

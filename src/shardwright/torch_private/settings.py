"""Puts back the settings of torch that user code changed and did not restore."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device, _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from shardwright.torch_private.patches import SDPA_SETTINGS

_C = torch._C
_AUTOCAST_DEVICES = ("cpu", "cuda")
# What entering a mode sets in Python, besides pushing it.
_MODE_VARIABLES = (
    (_python_dispatch, "_is_in_torch_dispatch_mode"),
    (_python_dispatch, "_is_in_non_infra_torch_dispatch_mode"),
    (_python_dispatch, "_is_in_any_mode_without_ignore_compile_internals"),
    (_device, "CURRENT_DEVICE"),
    (torch._GLOBAL_DEVICE_CONTEXT, "device_context"),
)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()


def _saved_tensors_hooks() -> object:
    return _C._autograd._top_saved_tensors_default_hooks(True)


class _ThreadState(NamedTuple):
    """The settings of a thread that `_autograd_and_dispatch_guard` does not restore."""

    function_modes: list[TorchFunctionMode]
    dispatch_modes: list[TorchDispatchMode]
    mode_variables: list[object]
    autocast_dtypes: list[torch.dtype]
    autocast_cache: bool
    autocast_depth: int
    saved_tensors_hooks: object

    @classmethod
    def now(cls) -> "_ThreadState":
        return cls(
            _get_current_function_mode_stack(),
            _python_dispatch._get_current_dispatch_mode_stack(),
            [getattr(owner, name, None) for owner, name in _MODE_VARIABLES],
            [torch.get_autocast_dtype(kind) for kind in _AUTOCAST_DEVICES],
            torch.is_autocast_cache_enabled(),
            _autocast_depth(),
            _saved_tensors_hooks(),
        )

    def restore(self) -> None:
        while _C._len_torch_function_stack():
            _C._pop_torch_function_stack()
        for function_mode in self.function_modes:
            _C._push_on_torch_function_stack(function_mode)
        while _C._len_torch_dispatch_stack():
            _C._pop_torch_dispatch_stack(None)
        for dispatch_mode in self.dispatch_modes:
            _C._push_on_torch_dispatch_stack(dispatch_mode)
        for (owner, name), value in zip(_MODE_VARIABLES, self.mode_variables, strict=True):
            setattr(owner, name, value)
        if tell_dynamo := vars(_python_dispatch).get(
            "set_is_in_mode_without_ignore_compile_internals"
        ):
            tell_dynamo(bool(self.mode_variables[2]))
        for kind, dtype in zip(_AUTOCAST_DEVICES, self.autocast_dtypes, strict=True):
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(self.autocast_cache)
        while (excess := _autocast_depth() - self.autocast_depth) != 0:
            (torch.autocast_decrement_nesting if excess > 0 else torch.autocast_increment_nesting)()
        while _saved_tensors_hooks() not in (None, self.saved_tensors_hooks):
            _C._autograd._pop_saved_tensors_default_hooks()


@contextmanager
def _autograd_and_dispatch_guard() -> Iterator[None]:
    """Restores grad mode, inference mode and the dispatch keys, which say if autocast is on.

    Only a guard of inference mode can restore that, so what entering it changes is set back.
    """
    keys = _C._dispatch_tls_local_include_set(), _C._dispatch_tls_local_exclude_set()
    grad, forward_grad = torch.is_grad_enabled(), _C._is_fwd_grad_enabled()
    multithreading = _C._is_multithreading_enabled()
    with torch.inference_mode(torch.is_inference_mode_enabled()), _C._ForceDispatchKeyGuard(*keys):
        _C._set_grad_enabled(grad)
        _C._set_fwd_grad_enabled(forward_grad)
        _C._set_multithreading_enabled(multithreading)
        yield


@contextmanager
def preserve_settings() -> Iterator[None]:
    """Restores this thread's settings, and after a failure also those of the whole process."""
    thread, dtype, attention = _ThreadState.now(), torch.get_default_dtype(), SDPA_SETTINGS.choice
    with _autograd_and_dispatch_guard():
        try:
            yield
        except BaseException as error:
            # The traceback keeps suspended generators and entered guards alive. Ended any later,
            # they would bring back the settings that held when they began, such as autocast.
            cause: BaseException | None = error
            while cause is not None:
                traceback.clear_frames(cause.__traceback__)
                cause = cause.__cause__
            torch.set_default_dtype(dtype)
            # The order alone may rightly differ: torch fits it to the GPU on first use.
            if SDPA_SETTINGS.choice[0] != attention[0]:
                SDPA_SETTINGS.choice = attention
            raise
        finally:
            if _ThreadState.now() != thread:
                thread.restore()

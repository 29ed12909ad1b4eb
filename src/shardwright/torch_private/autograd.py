"""The state of autograd's engine and hooks."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

Hook = Callable[[Tensor], Tensor | None]


def inside_custom_forward() -> bool:
    """Whether the `forward` of an `autograd.Function` is running."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def apply_function(function: type, *args: object, **kwargs: object) -> object:
    """`function.apply`, past any interception."""
    return torch._C._FunctionBase.__dict__["apply"].__get__(None, function)(*args, **kwargs)


def saved_tensors_are_hooked() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def hidden_from_policies() -> AbstractContextManager[object]:
    """For ops that differ between forward and recomputation, which a selective policy forbids."""
    watched = torch._C._len_torch_dispatch_stack() and saved_tensors_are_hooked()
    return _disable_current_modes() if watched else nullcontext()


def will_accumulate(parameter: Tensor) -> bool:
    """Whether the running backward adds to `.grad`, which `torch.autograd.grad` does not."""
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter).node
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:
        return False


def will_execute(node: object) -> bool:
    """Whether the running backward includes `node`, which must not be its only root."""
    return torch._C._will_engine_execute_node(node)  # type: ignore[arg-type]


def in_forward_mode() -> bool:
    """Whether forward-mode differentiation is active."""
    return torch.autograd.forward_ad._current_level >= 0


def in_backward() -> bool:
    return backward_id() != -1


def backward_id() -> int:
    """The same throughout one backward pass."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_early_stop(error: BaseException) -> bool:
    """Whether a checkpoint raised `error` to end a recomputation that has all its tensors."""
    return isinstance(error, torch.utils.checkpoint._StopRecomputationError)


def gradient_hooks(parameter: Tensor) -> tuple[dict[int, Hook], dict[int, Hook]]:
    """The tables of hooks that run before, and after, a gradient is accumulated."""
    return parameter._backward_hooks or {}, parameter._post_accumulate_grad_hooks or {}

"""The registries and hooks of modules and optimizers."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch.distributed._composable.contract import REGISTRY_KEY
from torch.optim import Optimizer

T = TypeVar("T")

_HOOK_OPTION_TABLES = frozenset(
    ("_forward_hooks_with_kwargs", "_forward_hooks_always_called", "_forward_pre_hooks_with_kwargs")
)


def is_last_step_hook(optimizer: Optimizer, before: object, after: object) -> bool:
    """Whether no other hook runs between the global hooks `before` and `after`."""
    module = sys.modules["torch.optim.optimizer"]
    pre, post = module._global_optimizer_pre_hooks, module._global_optimizer_post_hooks
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return not own and [*pre.values()][-1] is before and next(iter(post.values())) is after


def reset_function(module: nn.Module) -> Callable[[], object] | None:
    """torch's attention and transformer modules keep theirs under a private name."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def uncompiled(module: T) -> T:
    return (
        vars(module).get("_modules", {}).get("_orig_mod", module)
        if hasattr(module, "__dict__")
        else module
    )


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return vars(module).get("_parameters", {})  # absent while a module is being built


def own_buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def own_modules(module: nn.Module) -> dict[str, nn.Module | None]:
    return module._modules


def has_legacy_backward_hook(module: nn.Module) -> bool:
    return bool(module._backward_hooks) and module._is_full_backward_hook is False


def global_module_hooks() -> list[Callable[..., object]]:
    """Those that run on every module, less the observers that are part of torch."""
    source = nn.modules.module
    tables = (
        source._global_forward_pre_hooks,
        source._global_forward_hooks,
        source._global_backward_pre_hooks,
        source._global_backward_hooks,
    )
    hooks = (hook for table in tables for hook in table.values())
    return [hook for hook in hooks if not str(getattr(hook, "__module__", "")).startswith("torch.")]


def is_unused_hook_table(module: nn.Module, name: str) -> bool:
    """Whether `name` holds the options of forward hooks, of which the module has none."""
    return name in _HOOK_OPTION_TABLES and not has_forward_hooks(module)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


DDP_IGNORES = "_ddp_params_and_buffers_to_ignore"
COMPOSABLE_REGISTRY = REGISTRY_KEY  # the attribute in which `fully_shard` and its kin note a module

"""Refuses to initialise weights whose `__init__` gave them other values, which `meta` has lost."""

import types
from collections.abc import Iterator, Mapping

from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture.code_names import get_code_names
from shardwright.errors import ShardingError

_WRITES = "_writes_on_meta"
_IN_PLACE = frozenset(
    f"{name}_"
    for name in ("normal", "uniform", "zero", "fill", "copy", "mul", "div", "add", "clamp")
)


def note_writes(old: Tensor, new: Tensor) -> None:
    """For a parameter on `meta` that is replaced."""
    vars(new)[_WRITES] = writes_on_meta(old)


def writes_on_meta(parameter: Tensor) -> int:
    return vars(parameter).get(_WRITES, torch_private.version(parameter) or 0)


def lost_initialisation(model: nn.Module, due: Mapping[nn.Parameter, int]) -> ShardingError | None:
    """After `reset_parameters`. `due` has the version that each parameter that it filled would
    have, had it been written to as often as on `meta`."""
    behind = {id(p) for p, version in due.items() if (torch_private.version(p) or 0) < version}
    filled = set(map(id, due))
    for path, module in _without_init_weights(model, ""):
        own = [name for name, p in module.named_parameters(path, False) if id(p) in behind]
        if own or (any(id(p) in filled for p in module.parameters()) and _writes_to_data(module)):
            return ShardingError(
                f"__init__ initialised {(own or [path or type(module).__name__])[0]!r} on meta, "
                "where values are lost. Move that code into a reset_parameters or init_weights "
                "method of its module, or build the model off meta."
            )
    return None


def _without_init_weights(module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
    if not callable(getattr(module, "init_weights", None)):
        yield path, module
        for name, child in module.named_children():
            yield from _without_init_weights(child, f"{path}.{name}".lstrip("."))


def _writes_to_data(module: nn.Module) -> bool:
    """Such writes are not counted, so this reads `__init__` and the functions that it names."""
    if torch_private.reset_function(module):
        return False
    kinds = [kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.")]
    found = [vars(kind).get("__init__") for kind in kinds]
    for function in found:
        if isinstance(function, types.FunctionType):
            names = get_code_names(function.__code__).names
            if "data" in names and any(name.endswith(tuple(_IN_PLACE)) for name in names):
                return True
            scopes = [function.__globals__, *map(vars, kinds)]
            named = (scope[name] for scope in scopes for name in names if name in scope)
            found += [x for x in named if isinstance(x, types.FunctionType) and x not in found]
    return False

"""Puts a model's parts in the first rank's order, so that a position means the same on all.

A model that registers them while iterating a set has another order in each process.
"""

from torch import nn

from shardwright import torch_private
from shardwright.capture.module_tensors import tensor_slots
from shardwright.comm.control import ControlGroup

_Names = dict[str, list[list[str]]]  # by module path, and then as `_registries` lists them


def follow_first_rank(model: nn.Module, control: ControlGroup) -> None:
    """Raises on all ranks unless they have parts of the same names, tied alike."""
    first = control.broadcast_object(_names(model))
    for path, module in nn.Module.named_modules(model, remove_duplicate=False):
        for registry, names in zip(_registries(module), first.get(path, []), strict=False):
            if (own := _keys(registry)) != names and set(own) == set(names):
                registry.update({name: registry.pop(name) for name in names})
    control.compare(
        lambda: (_tensors(model), ()), 0, "Every rank must build the same model, in any order."
    )


def _registries(module: nn.Module) -> tuple[dict, dict, dict]:
    return (
        torch_private.own_parameters(module),
        torch_private.own_buffers(module),
        torch_private.own_modules(module),
    )


def _keys(registry: dict) -> list[str]:
    return [key for key, _ in registry.items()]  # a scripted module's cannot be iterated


def _names(model: nn.Module) -> _Names:
    modules = nn.Module.named_modules(model, remove_duplicate=False)
    return {path: list(map(_keys, _registries(module))) for path, module in modules}


def _tensors(model: nn.Module) -> dict[str, object]:
    owners: dict[int, str] = {}
    facts: dict[str, object] = {}
    slots = tensor_slots(model)
    for path, holder, key, _ in slots:
        owner = owners.setdefault(id(tensor := holder[key]), path)
        kind = (list(tensor.shape), str(tensor.dtype))
        facts[f"'{path}'"] = kind if owner == path else f"a tie to '{owner}'"
    return facts | {f"tensor number {at}": slot.path for at, slot in enumerate(slots)}

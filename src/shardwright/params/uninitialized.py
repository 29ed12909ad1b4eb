"""Marks storage that has been allocated but not filled, so that running on it is an error."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.errors import ShardingError

_MARK = 0xA5  # every byte of an unfilled integer tensor; a float becomes a NaN with all bits set


def _local(tensor: Tensor) -> Tensor:
    return torch_private.piece_of(tensor).detach()


def mark(tensor: Tensor) -> None:
    local = _local(tensor)
    bytes_of = torch.empty(0, dtype=torch.uint8, device=local.device).set_(local.untyped_storage())
    bytes_of.fill_(0xFF if local.is_floating_point() else _MARK)


def is_uninitialized(tensor: Tensor) -> bool:
    local = _local(tensor).reshape(-1)
    if local.is_floating_point():
        return bool(
            (local[local.isnan()].view(torch.uint8).view(-1, local.itemsize) == 0xFF).all(1).any()
        )
    return local.numel() > 0 and bool((local.view(torch.uint8) == _MARK).all())


def refuse_uninitialized(model: nn.Module) -> None:
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if not tensor.is_meta and is_uninitialized(tensor):
            raise ShardingError(
                f"'{name}' was allocated but never filled. Load it, or initialise it in its "
                "module's reset_parameters; a buffer that is not persistent is in no checkpoint."
            )


def allocate(model: nn.Module, device: torch.device) -> None:
    """Gives marked storage to what is on `meta`. Unlike `to_empty` it keeps values and ties."""
    made: dict[int, tuple[Tensor, Tensor]] = {}
    for module in model.modules():
        for holder in torch_private.own_parameters(module), torch_private.own_buffers(module):
            for key, old in holder.items():
                if old is None or not old.is_meta:
                    continue
                if id(old) not in made:
                    new = torch.empty_like(old, device=device)
                    mark(new)
                    if isinstance(old, nn.Parameter):  # an optimizer may already point at it
                        torch.utils.swap_tensors(old, nn.Parameter(new, old.requires_grad))
                        new = old
                    made[id(old)] = old, new
                holder[key] = made[id(old)][1]


def mark_after_to_empty(model: nn.Module, notify: Callable[[], None]) -> None:
    for module in model.modules():
        module.to_empty = partial(_to_empty, module, notify)  # type: ignore[method-assign]


def _to_empty(
    module: nn.Module,
    notify: Callable[[], None],
    *,
    device: torch.device | str | int | None,
    recurse: bool = True,
) -> nn.Module:
    type(module).to_empty(module, device=device, recurse=recurse)
    for tensor in (*module.parameters(recurse), *module.buffers(recurse)):
        mark(tensor)
    notify()
    return module

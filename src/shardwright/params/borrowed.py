"""Puts gathered or cast copies in the place of weights, for code that runs as written."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.errors import ShardingError
from shardwright.runtime.param_buckets import CHANGED_SINCE_FORWARD
from shardwright.runtime.tensor.sharded import ShardedTensor, shard_in
from shardwright.runtime.tensor.write_clock import WRITE_CLOCK


class _StandIn(nn.Parameter):
    """Has the gradient and the attributes of the weight that it stands for."""

    _weight: Tensor

    @property
    def grad(self) -> Tensor | None:
        return self._weight.grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        self._weight.grad = grad

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        return self._weight.register_hook(hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Tensor], None]) -> Any:
        return self._weight.register_post_accumulate_grad_hook(hook)


def is_gathered_copy(tensor: Tensor) -> bool:
    return type(tensor) is _StandIn


def _standing_for(weight: Tensor, copy: Tensor) -> Tensor:
    if copy is not weight:
        vars(copy).update(vars(weight), _weight=weight)
        if copy.requires_grad and copy.ndim > 1:  # backward reads a matrix, and not a bias
            version = torch_private.version(weight)
            copy.register_hook(partial(_refuse_changes, weight, version, WRITE_CLOCK.time))
        if type(copy) is Tensor:
            copy.__class__ = _StandIn
    return copy


def _refuse_changes(weight: Tensor, version: int | None, time: int, _: Tensor) -> None:
    if torch_private.version(weight) != version or WRITE_CLOCK.is_stale(weight, time, True):
        raise ShardingError(CHANGED_SINCE_FORWARD)


class Copy(NamedTuple):
    """What stands for one weight of one module."""

    holder: dict[str, Tensor]
    key: str
    weight: Tensor
    copy: Tensor


def copies(modules: Iterable[nn.Module], convert: Callable[[Tensor], Tensor]) -> list[Copy]:
    """Gradients reach the weights through `convert`."""
    holders = list(map(torch_private.own_parameters, modules))
    slots = [(holder, key, x) for holder in holders for key, x in holder.items() if x is not None]
    weights = {id(x): x for _, _, x in slots}
    made = {identity: _standing_for(x, convert(x)) for identity, x in weights.items()}
    return [Copy(*slot, made[id(slot[2])]) for slot in slots if made[id(slot[2])] is not slot[2]]


@contextmanager
def in_place_of_weights(made: list[Copy]) -> Iterator[None]:
    before = [one.holder.get(one.key) for one in made]
    for holder, key, _, copy in made:
        holder[key] = copy
    try:
        yield
    finally:
        for (holder, key, _, copy), old in zip(made, before, strict=True):
            if holder.get(key) is copy and old is not None:
                holder[key] = old


@torch.no_grad()
def write_back(made: list[Copy]) -> None:
    """Always, since a write through `.data` leaves no trace but in the values."""
    for _, _, weight, copy in made:
        own = torch_private.piece_of(weight).data
        new = shard_in(copy, weight.sharding) if isinstance(weight, ShardedTensor) else copy
        own.copy_(new if new.dtype == own.dtype else own.where(new == own.to(new.dtype), new))

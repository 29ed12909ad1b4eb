"""Makes a parameter that sharding replaced stand for its replacement."""

import copy
from collections.abc import Callable
from typing import Any, SupportsIndex

from torch import Tensor, nn

from shardwright.capture.replaced_params import REPLACEMENTS
from shardwright.torch_private import Args, Kwargs
from shardwright.utils.trees import map_argument


class ForwardedParameter(nn.Parameter):
    """The class that an old parameter object takes. Every use of it is a use of the sharded one."""

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        named = {key: map_argument(_current, item) for key, item in (kwargs or {}).items()}
        return func(*(map_argument(_current, item) for item in args), **named)

    def __getattr__(self, name: str) -> Any:
        return getattr(_sharded(self), name)

    def __setattr__(self, name: str, value: object) -> None:
        vars(self).pop(name, None)
        setattr(_sharded(self), name, value)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(_sharded(self))

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return copy.deepcopy(_sharded(self), memo)

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return _sharded(self).__reduce_ex__(protocol)


def _sharded(old: ForwardedParameter) -> Tensor:
    return REPLACEMENTS[old]


def _current(item: object) -> object:
    return _sharded(item) if type(item) is ForwardedParameter else item

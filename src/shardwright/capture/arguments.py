"""The arguments of a call, as tensors and the rest."""

import inspect
from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright.capture.block_masks import with_open_closure
from shardwright.capture.kv_cache import with_open_counts
from shardwright.errors import ShardingError
from shardwright.ir.ops import by_position_or_name
from shardwright.torch_private import Args, Kwargs
from shardwright.utils.trees import Hole, TreeSpec, flatten

# The longest packed sequence, which collators pass for variable-length kernels. It changes with
# each batch, and so is treated as a size.
_LENGTH_ARGUMENTS = ("max_length_q", "max_length_k")


class Arguments(NamedTuple):
    """What forward is called with."""

    args: Args
    kwargs: Kwargs


def _opened(obj: object) -> object:
    reduced = with_open_counts(obj)
    return with_open_closure(obj) if reduced is NotImplemented else reduced


class FlatArguments:
    """A program serves other `tensors` and `counts` than it was captured with."""

    def __init__(self, arguments: Arguments) -> None:
        kwargs = {
            name: Hole(item) if name in _LENGTH_ARGUMENTS and type(item) is int else item
            for name, item in arguments.kwargs.items()
        }
        self._items, self.spec = flatten((arguments.args, kwargs), reduce=_opened)
        self.tensors: list[Tensor] = [x for x in self._items if type(x) is not Hole]
        self.counts = [x.value for x in self._items if type(x) is Hole]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [*(tuple(x.shape) for x in self.tensors), *((n,) for n in self.counts)]

    def rebuilt(self, tensors: Sequence[Tensor], counts: Sequence[object]) -> Arguments:
        supplies = {False: iter(tensors), True: iter(counts)}
        return Arguments(
            *self.spec.unflatten([next(supplies[type(x) is Hole]) for x in self._items])
        )


def attributes_of(x: Tensor) -> dict[str, Any]:
    """Those that the user gave a tensor."""
    own = {} if isinstance(x, DTensor) else vars(x)
    return {key: item for key, item in own.items() if key[0] != "_" and not callable(item)}


def python_side(x: Tensor) -> type | TreeSpec | None:
    """What forward can tell of an input besides its data. With a class it cannot be traced."""
    if type(x) not in (Tensor, nn.Parameter) and not isinstance(x, DTensor):
        return type(x)
    if not (attributes := attributes_of(x)):
        return None
    tensors, spec = flatten(attributes)
    return type(x) if tensors else spec


def input_names(
    forward: Callable[..., object], arguments: Arguments, tensors: list[Tensor]
) -> list[tuple[int | str, ...]]:
    """For each tensor, the position and name of the arguments that hold it."""
    parameters = inspect.signature(forward).parameters.values()
    positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    names: dict[int, list[int | str]] = {id(tensor): [] for tensor in tensors}
    for key, argument in by_position_or_name(*arguments).items():
        aliases: list[int | str] = [key]
        if isinstance(key, int):
            aliases += positional[key : key + 1]
        elif key in positional:
            aliases.insert(0, positional.index(key))
        for tensor in FlatArguments(Arguments((argument,), {})).tensors:
            names[id(tensor)] += aliases
    return [tuple(found) for found in names.values()]


class WatchedArguments:
    """Finds the containers and objects among the arguments whose contents forward changes."""

    def __init__(self, arguments: Arguments) -> None:
        self.by_key = by_position_or_name(*arguments)
        self._before = {key: self._summary(key) for key in self.by_key}

    def _summary(self, key: int | str) -> tuple[list[int], TreeSpec, list[Tensor]]:
        tensors, spec = flatten(self.by_key[key])
        return list(map(id, tensors)), spec, tensors

    def has_changed(self, key: int | str) -> bool:
        return self._summary(key)[:2] != self._before[key][:2]

    def copy_changes_to(self, originals: Arguments) -> None:
        for key, original in by_position_or_name(*originals).items():
            if original is not self.by_key[key] and self.has_changed(key):
                fill(original, contents(self.by_key[key]))


def contents(argument: Any) -> Any:
    """None for what cannot be filled anew, such as a tuple."""
    is_container = isinstance(argument, (list, MutableMapping))
    return argument if is_container else getattr(argument, "__dict__", None)


def fill(argument: object, new: Any) -> None:
    old = contents(argument)
    if old is None:
        raise ShardingError(
            f"Forward changes what a {type(argument).__name__} argument holds. Return the change."
        )
    if isinstance(old, list):
        old[:] = new
    else:
        old.clear()
        old.update(new)

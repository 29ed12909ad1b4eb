"""The arguments of a compiled function, and how a call is split into structure and values."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from shardwright.compiler.gradient_sinks import get_gradient_route
from shardwright.compiler.merged_weights import MergedWeights, concatenate_weights

_RECORD_TYPES: set[type] = set()


class DynamicSize(int):
    """A size that varies between calls. Tensor dims with this value are compiled as symbols."""


class IndependentSize(DynamicSize):
    """A size that varies between calls, and equals no dim or other size except by chance."""


class RuntimeInteger(int):
    """An integer that a graph only passes on to an op, such as a seed. It is never guarded."""


class UntraceableError(Exception):
    """This call has no graph form. It runs eagerly, which is expected and gives no warning."""


def register_record_type(record_type: type) -> None:
    """Makes the fields of a dataclass arguments of their own, where it would be one constant."""
    _RECORD_TYPES.add(record_type)


class FlatArguments:
    """Arguments are tensors, marked integers, hashable constants, and containers of those.

    An instance with one argument can stand for that argument, which many calls then visit once.

    Attributes:
        structure: Equal for calls that differ only in sizes, strides and tensor values.
        tensors: All tensors, including each member of a `MergedWeights`.
        spans: For each tensor input of the graph, its members in `tensors`.
    """

    __slots__ = ("integers", "sizes", "spans", "structure", "tensors")

    def __init__(self, arguments: Sequence[object]) -> None:
        self.tensors: list[Tensor] = []
        self.spans: list[slice] = []
        self.sizes: list[int] = []
        self.integers: list[int] = []
        self.structure = tuple(map(self._visit_argument, arguments))

    def _visit_argument(self, item: Any) -> Hashable:
        kind, start = type(item), len(self.tensors)
        if kind is FlatArguments:
            self.tensors += item.tensors
            self.spans += [slice(start + span.start, start + span.stop) for span in item.spans]
            self.sizes += item.sizes
            self.integers += item.integers
            return item.structure[0]
        if isinstance(item, Tensor):
            self.tensors.append(item)
            self.spans.append(slice(start, start + 1))
            return Tensor, item.dtype, item.device, item.requires_grad, get_gradient_route(item)
        if kind is MergedWeights:
            self.tensors += item
            self.spans.append(slice(start, start + len(item)))
            first = item[0]
            return Tensor, first.dtype, first.device, first.requires_grad, get_gradient_route(first)
        if kind is DynamicSize or kind is IndependentSize:
            self.sizes.append(item)
            return (DynamicSize,)
        if kind is RuntimeInteger:
            self.integers.append(item)
            return (RuntimeInteger,)
        if kind in _RECORD_TYPES:
            item = [getattr(item, field.name) for field in dataclasses.fields(item)]
        elif not isinstance(item, (tuple, list)):
            return _Constant(kind, item)
        return kind, *map(self._visit_argument, item)


class _Constant(NamedTuple):
    """The type is included because 1, 1.0 and True compare equal."""

    type: type
    value: Hashable


def merge_spans(tensors: Sequence[Tensor], spans: Sequence[slice]) -> list[Tensor]:
    """Returns the tensor inputs of a graph, outside autograd."""
    if len(tensors) == len(spans):
        return list(tensors)
    return [concatenate_weights(tensors[span]) for span in spans]


def rebuild_arguments(
    structure: Sequence[Hashable],
    tensors: Sequence[Any],
    sizes: Sequence[Any],
    integers: Sequence[Any],
) -> list[Any]:
    """The inverse of `FlatArguments`, with one tensor in place of each `MergedWeights`."""
    supplies: dict[type, Iterator[Any]] = {
        Tensor: iter(tensors),
        DynamicSize: iter(sizes),
        RuntimeInteger: iter(integers),
    }

    def rebuild_node(node: Any) -> Any:
        if type(node) is _Constant:
            return node.value
        kind, *children = node
        if kind in supplies:
            return next(supplies[kind])
        items = map(rebuild_node, children)
        return kind(*items) if kind in _RECORD_TYPES or hasattr(kind, "_fields") else kind(items)

    return list(map(rebuild_node, structure))


def list_tensor_structures(structure: Sequence[Any]) -> Iterator[Any]:
    """Yields `(Tensor, dtype, device, requires_grad, route)` for each tensor input."""
    for node in structure:
        if type(node) is not _Constant:
            yield from [node] if node[0] is Tensor else list_tensor_structures(node[1:])

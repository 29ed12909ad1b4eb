"""The sizes and strides for which a compiled graph holds."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.compiler.arguments import FlatArguments, IndependentSize, list_tensor_structures
from shardwright.torch_private import inductor

_SMALLEST_SYMBOLIC_SIZE = 2  # tracing assumes that a symbolic dim never broadcasts


def list_sizes(flat: FlatArguments, inputs: Iterable[Tensor]) -> list[int]:
    """Returns the dynamic sizes of a call, and then the shape and strides of each input."""
    sizes = list(flat.sizes)
    for x in inputs:
        shape = x.shape
        sizes += shape
        sizes += (
            0 if size == 1 else stride for size, stride in zip(shape, x.stride(), strict=True)
        )
    return sizes


class Signature:
    """Creates the fake inputs of a graph from one call, and checks later calls against them.

    Dynamic sizes with equal values share a symbol. If they differ later, the check fails.
    """

    def __init__(
        self,
        flat: FlatArguments,
        inputs: Sequence[Tensor],
        dynamic_values: Collection[int],
        earlier: Sequence["Signature"],
    ) -> None:
        """A size is dynamic if it is in `dynamic_values` or differs from an `earlier` signature."""
        self.mode = inductor.create_tracing_mode()
        self.example_sizes = list_sizes(flat, inputs)
        self._ranks = [x.ndim for x in inputs]
        shared_sizes = (size for size in flat.sizes if type(size) is not IndependentSize)
        self._dynamic_values = {*dynamic_values, *shared_sizes}
        self._earlier = [other.example_sizes for other in earlier if other._ranks == self._ranks]
        self._symbols: dict[int, torch.SymInt] = {}  # by example value, or by minus the position
        self._symbol_positions: list[int] = []
        self._pattern: list[Any] = []
        self.sizes = [self._add_size(size) for size in flat.sizes]
        structures = list_tensor_structures(flat.structure)
        self.tensors = [self._add_tensor(x, s[3]) for x, s in zip(inputs, structures, strict=True)]
        self.symbols = list(self._symbols.values())
        self.integers = [
            self._create_symbol(len(self.symbols) + index, _SMALLEST_SYMBOLIC_SIZE)
            for index in range(len(flat.integers))
        ]
        self._guard: Callable[[Sequence[int]], bool] | None = None

    def _create_symbol(self, index: int, example: int) -> Any:
        assert self.mode.shape_env is not None
        return torch_private.new_size(self.mode.shape_env, index, example)

    def _get_symbol(self, value: int, position: int) -> Any:
        if value < _SMALLEST_SYMBOLIC_SIZE:
            return int(value)
        key = -position if type(value) is IndependentSize else value
        if key not in self._symbols:
            self._symbols[key] = self._create_symbol(len(self._symbols), int(value))
            self._symbol_positions.append(position)
        return self._symbols[key]

    def _has_changed(self, position: int) -> bool:
        return any(sizes[position] != self.example_sizes[position] for sizes in self._earlier)

    def _add_size(self, value: int) -> Any:
        position = len(self._pattern)
        is_marked = type(value) is IndependentSize or value in self._dynamic_values
        is_dynamic = is_marked or self._has_changed(position)
        self._pattern.append(self._get_symbol(value, position) if is_dynamic else value)
        return self._pattern[-1]

    def _add_tensor(self, x: Tensor, requires_grad: bool) -> Tensor:
        shape = [self._add_size(size) for size in x.shape]
        start, strides = len(self._pattern), list[Any](x.stride())
        dense_stride: Any = 1
        dense_example = 1
        for dim in sorted(range(x.ndim), key=lambda dim: (x.stride(dim), -dim)):
            if x.shape[dim] == 1 or not x.stride(dim):
                continue
            if x.stride(dim) == dense_example:
                strides[dim] = dense_stride
            elif type(dense_stride) is not int or self._has_changed(start + dim):
                strides[dim] = self._get_symbol(x.stride(dim), start + dim)
            dense_stride, dense_example = strides[dim] * shape[dim], x.stride(dim) * x.shape[dim]
        self._pattern += (0 if x.shape[dim] == 1 else strides[dim] for dim in range(x.ndim))
        for dim in reversed(range(x.ndim)):
            if x.shape[dim] == 1:  # any stride is valid, so use the contiguous one
                strides[dim] = strides[dim + 1] * shape[dim + 1] if dim + 1 < x.ndim else 1
        fake = torch_private.fake_tensor(self.mode, shape, strides, x.dtype, x.device)
        return fake.requires_grad_(requires_grad)

    def freeze_guards(self) -> None:
        """Call it after compiling, which adds assumptions of its own."""
        symbolic = [size for size in self._pattern if type(size) is not int]
        self._guard = inductor.build_guard(self.mode, symbolic)

    def match_call(self, flat: FlatArguments, inputs: Sequence[Tensor]) -> list[int] | None:
        """Returns the value of each symbol, or None if the graph does not hold for this call."""
        assert self._guard is not None
        if [x.ndim for x in inputs] != self._ranks:
            return None
        sizes = list_sizes(flat, inputs)
        pairs = list(zip(self._pattern, sizes, strict=True))
        if any(type(expected) is int and expected != size for expected, size in pairs):
            return None
        if not self._guard([size for expected, size in pairs if type(expected) is not int]):
            return None
        return [int(sizes[position]) for position in self._symbol_positions]

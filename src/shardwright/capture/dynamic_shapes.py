"""Moves a graph from torch's symbolic integers to the sympy expressions of `layout.sizes`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import sympy
import torch

from shardwright import torch_private
from shardwright.ir.graph import Graph
from shardwright.layout.sizes import Shape, Size, data_symbol, input_symbol, simplest, substitute
from shardwright.utils.trees import SYMBOLIC_NUMBERS, map_leaves


@dataclass(frozen=True)
class InputShapes:
    """The input shapes for which a graph holds."""

    shapes: tuple[tuple[Size, ...], ...]
    conditions: tuple[sympy.Basic, ...]

    def match(self, shapes: Sequence[Sequence[int]]) -> dict[Size, int] | None:
        """The value of each symbol, or None if the graph does not hold for these shapes."""
        values: dict[Size, int] = {}
        for pattern, shape in zip(self.shapes, shapes, strict=True):
            for wanted, size in zip(pattern, shape, strict=True):
                if type(wanted) is not int:
                    if size < 2:  # torch traces on the premise that such a dim never broadcasts
                        return None
                    wanted = values.setdefault(wanted, size)
                if wanted != size:
                    return None
        return values if all(substitute(c, values) for c in self.conditions) else None


class Symbols:
    """Makes torch's symbols for input sizes, and translates them to ours."""

    def __init__(self, shapes: torch_private.ShapeEnv, examples: Mapping[Size, int]) -> None:
        """`examples` has values for some of the sizes that depend on data."""
        self._shapes, self._examples = shapes, examples
        self._inputs: dict[Hashable, torch.SymInt | int] = {}
        self._ours: dict[sympy.Expr, Size] = {}

    def size(self, label: Hashable, example: int) -> torch.SymInt | int:
        """A size that may vary between calls. Dims with one label vary together."""
        if label is None or example < 2:
            return example
        if label not in self._inputs:
            size = torch_private.new_size(self._shapes, len(self._inputs), example)
            assert isinstance(size, torch.SymInt)
            self._inputs[label] = size
            self._ours[torch_private.expression(size)] = input_symbol(len(self._ours), example)
        return self._inputs[label]

    def convert(self, item: object) -> object:
        if not isinstance(item, SYMBOLIC_NUMBERS):
            return item
        return self._rename(self._shapes.replace(torch_private.expression(item)))

    def input_shapes(self, shapes: Sequence[Shape]) -> InputShapes:
        patterns = map_leaves(
            lambda n: n if type(n) is int else self._ours[torch_private.expression(n)],
            tuple(shapes),
        )
        return InputShapes(patterns, tuple(self._rename(g.expr) for g in self._shapes.guards))

    def assertions(self) -> list[sympy.Basic]:
        """What forward demands of numbers that it reads from tensors."""
        deferred = self._shapes.deferred_runtime_asserts.values()
        return [self._rename(check.expr) for checks in deferred for check in checks]

    def convert_graph(self, graph: Graph) -> None:
        for node in graph.nodes:
            node.args, node.kwargs = map_leaves(self.convert, (node.args, node.kwargs))
            node.reveals = tuple((self._rename(s), i, dim) for s, i, dim in node.reveals)
            for value in node.results:
                value.shape = tuple(map(self.convert, value.shape))

    def _rename(self, expression: sympy.Basic) -> Size:
        for symbol in sorted(expression.free_symbols - self._ours.keys(), key=str):
            most = self._shapes.var_to_range[symbol].upper
            example = int(most) if isinstance(most, sympy.Integer) and most < 1 << 32 else 2
            example = max(self._examples.get(symbol, example), 2)
            self._ours[symbol] = data_symbol(len(self._ours), example, integer=symbol.is_integer)
        return simplest(expression.xreplace(self._ours))


def varying_dims(
    history: Sequence[Sequence[Sequence[int]]],
) -> Mapping[tuple[int, int], tuple[int, ...]]:
    """A label for each (input, dim) whose size has changed. Dims that moved together share one."""
    labels = {
        (index, dim): tuple(shapes[index][dim] for shapes in history)
        for index, shape in enumerate(history[-1])
        for dim in range(len(shape))
    }
    return {place: sizes for place, sizes in labels.items() if len(set(sizes)) > 1}

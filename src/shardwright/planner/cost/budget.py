"""Whether a program that was planned for one call stays within the budget on another."""

from collections.abc import Callable, Mapping
from functools import lru_cache

from shardwright.ir.graph import Graph
from shardwright.layout.placements import largest_piece, of_gradient
from shardwright.layout.sizes import (
    Size,
    depends_on_data,
    product,
    substitute,
    typical,
)
from shardwright.planner.cost.attention_memory import held_scores
from shardwright.planner.request import Request
from shardwright.planner.spmd_program import Redistribute, SpmdProgram

_ANSWERS_KEPT = 256


class BudgetCheck:
    """Scales a program's estimated peak to the sizes of a call."""

    def __init__(self, graph: Graph, request: Request, peak: Callable[[float, bool], int]) -> None:
        """`peak` takes the growth of activations, and whether earlier gradients are held."""
        shapes = {value.shape for node in graph.nodes for value in node.results}
        shapes |= held_scores(graph, request.cluster.device)
        self._volumes = {
            volume.primitive()[1]
            for volume in map(product, shapes)
            if not isinstance(volume, int) and not depends_on_data(volume) and typical(volume)
        }
        most = request.most_estimated
        self._spare = lru_cache(_ANSWERS_KEPT)(
            lambda growth, accumulates: most - peak(growth, accumulates)
        )

    def allows(self, symbols: Mapping[Size, int], accumulates: Callable[[], bool]) -> bool:
        """`accumulates` is only asked where that matters."""
        growth = self._growth(symbols)
        return self._spare(growth, True) >= 0 or (
            self._spare(growth, False) >= 0 and not accumulates()
        )

    def spare(self, symbols: Mapping[Size, int]) -> int:
        """The bytes that a call leaves, while earlier gradients are held."""
        return self._spare(self._growth(symbols), True)

    def _growth(self, symbols: Mapping[Size, int]) -> float:
        """Activations are taken to grow as much as the tensor that grows most."""
        if all(size <= typical(symbol) for symbol, size in symbols.items()):
            return 1.0
        return max([1.0, *(substitute(n, symbols) / typical(n) for n in self._volumes)])


def unreduced_bytes(spmd: SpmdProgram, request: Request) -> int:
    """The most that `no_sync` holds on a rank."""
    buckets = (s for s in spmd.steps if isinstance(s, Redistribute) and s.of_parameters)
    used = {
        (slot.value, slot.layout)
        for bucket in buckets
        for stored, slot in zip(bucket.operands, bucket.results, strict=True)
        if slot.value.requires_grad and of_gradient(slot.layout) != of_gradient(stored.layout)
    }
    sizes = (
        largest_piece(layout, value.shape, request.mesh)
        * (request.reduce_dtype or value.dtype).itemsize
        for value, layout in used
    )
    return round(sum(sizes))

"""What is known about how one op may be split.

A rule writes each dim of each tensor as a product of named factors, as in
`linear: b s i, o i -> b s o`. Splitting a factor splits every tensor that has it. An operand
without it is replicated, and a result without it is partial.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from shardwright.ir.graph import Node, Value
from shardwright.layout.placements import FactorShard
from shardwright.layout.sizes import Shape, Size, product
from shardwright.torch_private import Args

Dim: TypeAlias = str | tuple[str, ...] | None  # a factor, a product of them, or None: never sharded
Dims: TypeAlias = Sequence[Dim]
Resize: TypeAlias = Callable[[Args, Sequence[Shape]], Args]


class Cut(NamedTuple):
    """The part of a factor that an axis splits: the middle of `(outer, _, inner)`."""

    factor: str
    outer: Size = 1
    inner: Size = 1


class Statistics(NamedTuple):
    """Float32 numbers that a kernel gathers from the ranks that split a joined factor."""

    per: tuple[str, ...]  # `numbers` of them for each index of these factors
    numbers: int
    in_backward: bool


@dataclass(eq=False)
class Rule:
    """The factors of one node's tensors, and which of them may be sharded and how."""

    tensors: list[dict[str, FactorShard]]  # operands, then results: where each factor lies in each
    sizes: dict[str, Size]
    whole: frozenset[str] = frozenset()  # factors that may not be split on their own
    flops: Size | None = None  # of a matrix op's forward; other ops cost their memory traffic
    addends: tuple[int, ...] = ()  # operands added to the result, which a sum must count once
    resize: Resize | None = None  # the arguments for the local shapes of the results
    takes_empty: bool = False  # the op is known to accept tensors without elements
    # Some ops need other code than their own once a factor is split. It is named here and found
    # in `runtime.kernels`. A joined factor is one across which that code communicates, so that
    # results without it are replicated.
    kernel: str | None = None
    kernel_for: frozenset[str] | None = None  # None: always
    joined: frozenset[str] = frozenset()
    statistics: Statistics | None = None
    halos: Mapping[str, int] = field(default_factory=dict)  # indices needed from other shards
    unbroken: frozenset[str] = frozenset()  # factors to split only into one run per rank
    pairs: tuple[tuple[Cut, Cut], ...] = ()  # cuts that one axis may make together
    partners: Mapping[str, Cut] = field(default_factory=dict)  # the same, for any cut of a factor
    accepts: Callable[[Sequence[Any]], bool] | None = None  # judges the choices of all axes
    heads: frozenset[str] = field(default_factory=frozenset)  # may stand in for split tokens

    def splittable(self) -> list[str]:
        return [factor for factor in self.sizes if factor not in self.whole]

    def choices(self, cuts: Collection[Cut]) -> list[tuple[Cut, ...]]:
        """What one axis may do, given the cuts that are worth making."""
        paired = [(cut, self.partners[cut.factor]) for cut in cuts if cut.factor in self.partners]
        return [*((cut,) for cut in cuts), *self.pairs, *paired]


def rule(
    node: Node,
    operands: Sequence[Dims],
    results: Sequence[Dims],
    *,
    sizes: Mapping[str, Size] | None = None,
    whole: Iterable[str] = (),
    **facts: Any,
) -> Rule:
    """Builds a rule. `sizes` is needed for products; a dim of size one has no factor."""
    known, fixed = dict(sizes or {}), set(whole)
    tensors = []
    for value, dims in zip((*node.operands, *node.results), (*operands, *results), strict=True):
        places: dict[str, FactorShard] = {}
        for dim, (entry, size) in enumerate(zip(dims, value.shape, strict=True)):
            if entry is None or size == 1:
                continue
            if isinstance(entry, str) and known.setdefault(entry, size) != size:
                fixed.add(entry)
            factors = (entry,) if isinstance(entry, str) else entry
            for i, factor in enumerate(factors):
                if factor in places or size == 0:
                    fixed.add(factor)
                if known[factor] != 1:
                    outer, inner = (
                        product(known[f] for f in fs) for fs in (factors[:i], factors[i + 1 :])
                    )
                    places[factor] = FactorShard(dim, outer, inner)
        tensors.append(places)
    used = {factor: known[factor] for places in tensors for factor in places}
    return Rule(tensors, used, frozenset(fixed), **facts)


def names(value: Value | int, prefix: str = "d") -> list[str]:
    """A factor for each dim, numbered from the last so that broadcast operands line up."""
    ndim = value if isinstance(value, int) else len(value.shape)
    return [f"{prefix}{i}" for i in reversed(range(ndim))]


def dims_of(argument: int | Sequence[int] | None, ndim: int) -> set[int]:
    """The dims that a `dim` argument means. None or an empty list means all."""
    listed = [argument] if isinstance(argument, int) else argument or range(ndim)
    return {dim % ndim for dim in listed if ndim}


def shape_argument(position: int) -> Resize:
    return lambda args, shapes: (*args[:position], list(shapes[0]), *args[position + 1 :])

"""Which rows of the batch each microbatch has.

Where the batch comes or goes split over ranks, a microbatch takes some rows of each rank's part, so
that none has to move.
"""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod

import torch
from torch import Tensor

from shardwright.layout.placements import DTensorDims, FactorShard, MeshShape


def ways(dims: DTensorDims | None, split: FactorShard, mesh: MeshShape) -> int:
    """Over how many ranks the dim with the batch is split."""
    return prod(size for p, size in zip(dims or (), mesh, strict=False) if p == split.dim)


class Rows:
    """Reads the batch as `groups` equal parts, each of which gives a run to every microbatch."""

    def __init__(self, total: int, count: int, groups: int) -> None:
        count = max(min(count, total), 1)
        self._groups = groups if not total % groups and total // groups >= count else 1
        each = total // self._groups
        lengths = [(each + count - 1 - number) // count for number in range(count)]
        self._runs = list(pairwise(accumulate(lengths, initial=0)))
        self.sizes = [length * self._groups for length in lengths]

    def sequences(self) -> list[Tensor]:
        """Where those of each microbatch lie in the batch."""
        return self.take(torch.arange(sum(self.sizes), device="cpu"), FactorShard(0))

    def suits(self, split: FactorShard, ranks: int) -> bool:
        """Whether a shard of the batch, split this many ways, has a shard of each microbatch."""
        return ranks == 1 or (split.outer == 1 and not self._groups % ranks)

    def take(self, x: Tensor, split: FactorShard, ranks: int = 1) -> list[Tensor]:
        dim, lengths = split.dim, [stop - start for start, stop in self._runs]
        factors = split.outer * self._groups // ranks, sum(lengths), split.inner
        return [
            one.flatten(dim, dim + 2) for one in x.unflatten(dim, factors).split(lengths, dim + 1)
        ]

    def join(self, parts: Sequence[Tensor], split: FactorShard, ranks: int = 1) -> Tensor:
        dim, outer = split.dim, split.outer * self._groups // ranks
        pairs = zip(parts, self._runs, strict=True)
        runs = [x.unflatten(dim, (outer, stop - start, split.inner)) for x, (start, stop) in pairs]
        return torch.cat(runs, dim + 1).flatten(dim, dim + 2)

"""Follows a `local_map` region on tensors without data, to learn how its gradients must be summed.

Along an axis a tensor either varies between ranks or is the same on all. One that is the same
has its full gradient on each rank if ranks go on to treat it alike, and a partial one if it
meets something that varies. Placements cannot tell which, so this follows each such tensor.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.checksums import checksum
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.layout.placements import (
    REPLICATE,
    FactorShard,
    Layout,
    MeshShape,
    Placement,
    local_shape,
)
from shardwright.layout.sizes import chunk
from shardwright.torch_private import Args, Kwargs, OpOverload
from shardwright.utils.trees import frozen, leaves

Origin = tuple[int | None, int]  # an input's number, or None for a collective's result; an axis


class Facts(NamedTuple):
    """How one tensor differs between ranks."""

    varies: frozenset[int] = frozenset()  # along these axes
    origins: frozenset[Origin] = frozenset()  # that it follows from without varying on their axes
    # For each axis, a digest of the ops and constants since it last became the same along it.
    history: tuple[int, ...] = ()


class VaryingAxes(torch_private.TorchDispatchMode):
    """Tracks, for each tensor of a region, the mesh axes along which it varies."""

    def __init__(
        self, mesh: MeshShape, coordinate: Sequence[int], axis_of: Mapping[tuple[int, ...], int]
    ) -> None:
        """`coordinate` is the rank to simulate, and `axis_of` knows the groups by their members."""
        super().__init__()
        self.mesh, self.coordinate, self._axis_of = mesh, coordinate, axis_of
        self.met_varying: set[Origin] = set()
        self.treated_alike: set[Origin] = set()
        self.unknown_collective: str | None = None
        self.annotations: dict[str, object] = {}
        self._facts: dict[int, Facts] = defaultdict(Facts)  # by storage, which views share
        self._alive: list[Tensor] = []
        self._global_lengths: dict[tuple[int, int], int] = {}

    def note_input(self, number: int, x: Tensor, shape: Sequence[int], layout: Layout) -> None:
        same = {axis for axis, placement in enumerate(layout) if placement is REPLICATE}
        origins = frozenset((number, axis) for axis in same if x.requires_grad)
        self._note(x, Facts(frozenset(range(len(layout))) - same, origins, (number,) * len(layout)))
        for axis, placement in enumerate(layout):
            if isinstance(placement, FactorShard):
                alone = tuple(REPLICATE if a >= axis else p for a, p in enumerate(layout))
                length = local_shape(shape, alone, self.mesh, self.coordinate)[placement.dim]
                self._note_length(axis, length)

    def note_output(self, x: Tensor, same_along: Iterable[int]) -> set[int]:
        """Returns the axes along which the output varies although it should not."""
        facts, same = self._of(x), set(same_along)
        for origin in facts.origins:
            (self.treated_alike if origin[1] in same else self.met_varying).add(origin)
        return same & facts.varies

    def history(self, x: Tensor, axis: int) -> int:
        """Ranks that agree on it have computed `x` alike, and not from their own rank."""
        return sum(self._of(x).history[axis : axis + 1])

    def _of(self, x: Tensor) -> Facts:
        return self._facts[torch_private.storage_id(x)]

    def _note(self, x: Tensor, facts: Facts) -> None:
        self._alive.append(x)
        self._facts[torch_private.storage_id(x)] = facts

    def _note_length(self, axis: int, length: int) -> None:
        own = len(chunk(length, self.mesh[axis], self.coordinate[axis]))
        self._global_lengths[axis, own] = length

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        out = op(*args, **kwargs or {})
        if op.namespace == "prim":
            return out
        if "c10d" in op.namespace:
            self.unknown_collective = str(op)
        self.annotations |= torch_private.current_annotations()
        given = [self._of(x) for x in leaves((args, kwargs or {})) if isinstance(x, Tensor)]
        varies = frozenset().union(*(facts.varies for facts in given))
        origins = frozenset().union(*(facts.origins for facts in given))
        self.met_varying.update(origin for origin in origins if origin[1] in varies)
        call = op.name(), frozen((args, kwargs or {}), _describe)
        history = tuple(
            zlib.crc32(repr((call, [facts.history[axis : axis + 1] for facts in given])).encode())
            for axis in range(len(self.mesh))
        )
        unvaried = frozenset(o for o in origins if o[1] not in varies)
        for x in leaves([out]):
            if isinstance(x, Tensor):
                self._note(x, Facts(varies, unvaried, history))
        return out

    def _axis(self, axis_ctx: MeshContext) -> int:
        if tuple(axis_ctx.members) not in self._axis_of:
            raise ShardingError("A collective in a region must run along one axis of the mesh.")
        return self._axis_of[tuple(axis_ctx.members)]

    def lengths(self, axis_ctx: MeshContext, own: int) -> list[int]:
        axis, size = self._axis(axis_ctx), axis_ctx.shape[0]
        length = (
            self._global_lengths.get((axis, own), own * size) if own or self.coordinate[axis] else 0
        )
        return [len(chunk(length, size, index)) for index in range(size)]

    def move(
        self,
        axis_ctx: MeshContext,
        x: Tensor,
        shape: Sequence[int],
        source: Placement,
        target: Placement,
    ) -> Tensor:
        axis, facts = self._axis(axis_ctx), self._of(x)
        on_axis = {origin for origin in facts.origins if origin[1] == axis}
        (self.treated_alike if source is REPLICATE else self.met_varying).update(on_axis)
        if isinstance(target, FactorShard):
            self._note_length(axis, shape[target.dim])
        local = local_shape(shape, (target,), axis_ctx.shape, (self.coordinate[axis],))
        out = (
            x.sum() * torch.ones(local, dtype=x.dtype, device=x.device)
            if x.requires_grad
            else x.new_zeros(local)
        )
        history = facts.history or (0,) * len(self.mesh)
        if target is REPLICATE:
            history = (*history[:axis], 0, *history[axis + 1 :])
            made = {(None, axis)} if x.requires_grad else set()
            self._note(out, Facts(facts.varies - {axis}, facts.origins - on_axis | made, history))
        else:
            self._note(out, Facts(facts.varies | {axis}, facts.origins - on_axis, history))
        return out

    def is_ambiguous(self, axis: int) -> bool:
        """Whether some tensor's gradient along `axis` is neither all replicated nor all partial."""
        both = self.met_varying & self.treated_alike
        return (None, axis) in self.met_varying or any(origin[1] == axis for origin in both)


def _describe(item: object) -> object:
    if type(item) is Tensor:  # not traced, but made from Python numbers
        return checksum(item)
    return item if isinstance(item, (int, float)) else None

"""The weights of this rank's chunks during one call, and the sums of their gradients.

Those sums are private until backward delivers them, and have at least 32 bits.
"""

import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.ir.ops import Source
from shardwright.pipeline.late_gradients import AccumulatingSink, Queue
from shardwright.planner.staged.estimate import Weights
from shardwright.runtime.async_redistribute import AsyncRedistribute
from shardwright.runtime.param_buckets import Kept, keeping_gathered
from shardwright.runtime.parameter_group import ParameterGroup


class HoistedGroup(NamedTuple):
    """Weights that are gathered once for all microbatches, outside their chunk's program."""

    group: ParameterGroup
    sources: Sequence[Source]
    is_deferred: Sequence[bool]  # for each weight: its gradient waits for the schedule's W action


def summing_leaf(x: Tensor) -> Any:
    """Its gradient has memory of its own, so that it can be added to and scaled in place."""
    leaf = x.detach().requires_grad_()
    found = weakref.ref(leaf)
    leaf.register_hook(lambda g: g if g is None or _has_gradient(found()) else g.clone())
    return leaf


def _has_gradient(leaf: Tensor | None) -> bool:
    return leaf is not None and leaf.grad is not None


def _summing(x: Tensor, is_trained: bool) -> Any:
    if not is_trained:
        return x.detach()
    leaf = summing_leaf(x)
    leaf.grad_dtype = torch.promote_types(x.dtype, torch.float32)
    return leaf


class StepWeights:
    """Starts to gather them at once."""

    def __init__(
        self,
        parameters: Mapping[Source, Tensor],
        hoisted: Mapping[int, Sequence[HoistedGroup]],
        mode: Weights,
    ) -> None:
        """`hoisted` has the buckets of each chunk."""
        self._parameters, self._hoisted = parameters, hoisted
        self.queue: Queue = []
        self._gathers = {n: list(map(self._gather, buckets)) for n, buckets in hoisted.items()}
        self._leaves: dict[int, list[list[Tensor]]] = {}
        self._stand_ins: dict[Source, Tensor] = {}
        self._kept: Kept | None = {} if mode is Weights.GATHERED_ONCE else None
        self._reducing: list[tuple[HoistedGroup, AsyncRedistribute]] = []
        self._sums: dict[Source, Tensor] = {}

    def _gather(self, bucket: HoistedGroup) -> AsyncRedistribute:
        return bucket.group.start_gather([self._parameters[source] for source in bucket.sources])

    def stand_in(self, source: Source) -> Tensor:
        """For a chunk that gathers the weight itself."""
        if source not in self._stand_ins:
            parameter = self._parameters[source]
            self._stand_ins[source] = _summing(parameter, parameter.requires_grad)
        return self._stand_ins[source]

    def keeping(self) -> AbstractContextManager[None]:
        return nullcontext() if self._kept is None else keeping_gathered(sys.maxsize, self._kept)

    def gathered(self, chunk: int) -> list[Tensor]:
        if chunk not in self._leaves:
            self._leaves[chunk] = []
            for bucket, gather in zip(self._hoisted[chunk], self._gathers.pop(chunk), strict=True):
                trained = (self._parameters[source].requires_grad for source in bucket.sources)
                self._leaves[chunk].append(leaves := list(map(_summing, gather.finish(), trained)))
                for leaf, is_deferred in zip(leaves, bucket.is_deferred, strict=True):
                    if leaf.requires_grad:
                        AccumulatingSink(leaf, self.queue if is_deferred else None).attach_to(leaf)
        return [leaf for leaves in self._leaves[chunk] for leaf in leaves]

    def reduce(self, chunk: int) -> None:
        """After the chunk's last backward. Only one bucket's buffer is in flight at a time."""
        buckets = self._leaves.pop(chunk)
        for bucket in reversed(self._hoisted[chunk]):
            leaves = buckets.pop()
            started = bucket.group.start_reduction([leaf.grad for leaf in leaves])
            for leaf in leaves:
                leaf.grad = None
            self._finish_reducing()
            self._reducing.append((bucket, started))

    def _finish_reducing(self) -> None:
        while self._reducing:
            bucket, reduction = self._reducing.pop()
            for source, grad in zip(bucket.sources, reduction.finish(), strict=True):
                if grad is not None:
                    self._add(source, grad)

    def _add(self, source: Source, grad: Tensor) -> None:
        grad = grad.to(self._parameters[source].dtype)
        self._sums[source] = (
            self._sums[source] + grad if source in self._sums else grad.contiguous()
        )

    def gradients(self) -> dict[Source, Tensor]:
        """This rank's shards of those that its chunks made."""
        self._finish_reducing()
        for source, leaf in self._stand_ins.items():
            if (grad := leaf.grad) is not None:
                leaf.grad = None
                self._add(source, torch_private.piece_of(grad))
        sums, self._sums = self._sums, {}
        return sums

"""Parameters that are gathered together, and whose gradients are reduced together."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.layout.placements import Layout
from shardwright.runtime.async_redistribute import AsyncRedistribute, RedistributionSchedule
from shardwright.runtime.gather_buffers import GatherBuffers
from shardwright.runtime.redistribute import Redistribution


class ParameterSpec(NamedTuple):
    """How one parameter is unsharded, and how its gradient is reduced."""

    redistribution: Redistribution
    layout: Layout  # in which ops use it
    local_shape: tuple[int, ...]  # in that layout
    compute_dtype: torch.dtype
    reduce_dtype: torch.dtype
    has_private_gradient: bool  # no other tensor shares its unreduced gradient's memory
    is_saved: bool  # backward reads it
    merge_index: int | None = None  # equal for weights that one matmul reads as one matrix

    def is_copied(self, stored_dtype: torch.dtype) -> bool:
        """Whether ops read a gathered or cast copy, and not the shard's own memory."""
        return bool(self.redistribution.forward) or self.compute_dtype != stored_dtype


class ParameterGroup:
    """The storage format of one block's parameters. All repetitions of a block share it."""

    is_negotiated = False  # whether other ranks may be running other groups

    def __init__(self, specs: Sequence[ParameterSpec]) -> None:
        self.specs = tuple(specs)
        self._gather_steps = [spec.redistribution.forward for spec in specs]
        self._reduce_steps = [spec.redistribution.backward for spec in specs]
        self._gather_buffers: dict[tuple[torch.dtype, ...], GatherBuffers] = {}
        self._gather_schedule: RedistributionSchedule | None = None
        self._reduce_schedules: dict[tuple[bool, ...], RedistributionSchedule] = {}
        self.owns_reduced_gradient = [
            spec.has_private_gradient or any(step.move.communicates for step in steps)
            for spec, steps in zip(specs, self._reduce_steps, strict=True)
        ]

    def start_gather(self, parameters: Sequence[Tensor]) -> AsyncRedistribute:
        """Casts and gathers the shards. Merged weights arrive side by side in one buffer."""
        with torch.no_grad():
            return self._start_gather(list(map(torch_private.piece_of, parameters)))

    def _start_gather(self, shards: list[Tensor]) -> AsyncRedistribute:
        stored_dtypes = tuple([shard.dtype for shard in shards])
        if (buffers := self._gather_buffers.get(stored_dtypes)) is None:
            buffers = self._gather_buffers[stored_dtypes] = GatherBuffers(self.specs, stored_dtypes)
        outputs = buffers.allocate_outputs(shards[0].device)
        sources, targets = [], []
        for index in buffers.cast_indices:
            shard, dtype = shards[index], self.specs[index].compute_dtype
            output = None if self._gather_steps[index] else outputs[index]
            shards[index] = torch.empty_like(shard, dtype=dtype) if output is None else output
            sources.append(shard)
            targets.append(shards[index])
        torch_private.copy_all(targets, sources)
        if self._gather_schedule is None:
            self._gather_schedule = RedistributionSchedule(shards, self._gather_steps)
        return AsyncRedistribute(shards, self._gather_schedule, outputs)

    def start_reduction(self, gradients: Sequence[Tensor | None]) -> AsyncRedistribute:
        """Takes the unreduced gradients, and may overwrite those that are private."""
        converted, is_private = [], []
        for gradient, spec, steps in zip(gradients, self.specs, self._reduce_steps, strict=True):
            needs_cast = gradient is not None and steps and gradient.dtype != spec.reduce_dtype
            converted.append(gradient.to(spec.reduce_dtype) if needs_cast else gradient)  # type: ignore[union-attr]
            is_private.append(spec.has_private_gradient or bool(needs_cast))
        key = tuple([gradient is None for gradient in gradients])
        if key not in self._reduce_schedules:
            self._reduce_schedules[key] = RedistributionSchedule(converted, self._reduce_steps)
        return AsyncRedistribute(converted, self._reduce_schedules[key], is_private=is_private)

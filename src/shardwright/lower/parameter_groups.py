"""Builds the `ParameterGroup` of each step that gathers weights."""

from collections.abc import Collection, Hashable, Mapping

import torch

from shardwright.comm.mesh_context import MeshContext
from shardwright.ir.experts import FIRST_STACK, Experts
from shardwright.ir.graph import Value
from shardwright.ir.head import HeadLoss
from shardwright.layout.placements import (
    REPLICATE,
    REPLICATE_PARTIAL_GRAD,
    local_shape,
    stage_of,
    unreduced_axes,
)
from shardwright.planner.spmd_program import Compute, Slot, SpmdProgram, Step
from shardwright.runtime.parameter_group import ParameterGroup, ParameterSpec
from shardwright.runtime.redistribute import (
    Redistribution,
    append_average,
    between_stages,
    plan_redistribution,
)
from shardwright.runtime.replicas import synchronizing_steps


class ParameterGroups:
    """Returns one group for all steps that gather like weights."""

    def __init__(
        self,
        spmd: SpmdProgram,
        mesh_ctx: MeshContext,
        reduce_dtype: torch.dtype | None,
        merged_weights: Mapping[Slot, tuple[Slot, ...]],
        saved_values: Collection[Value] | None = None,
    ) -> None:
        """`saved_values` has the weights that backward reads, or is None for all."""
        self._stored, self._users, self._finals = spmd.stored, spmd.users(), set(spmd.finals)
        self._mesh_ctx, self._local_axes = mesh_ctx.storage, mesh_ctx.local_axes
        self._reduce_dtype = reduce_dtype
        self._merged_weights, self._saved_values = merged_weights, saved_values
        self._groups: dict[Hashable, ParameterGroup] = {}

    def get_group(self, step: Step) -> ParameterGroup:
        members = [
            (stored, used, self._describe_use(used, step))
            for stored, used in zip(step.operands, step.results, strict=True)
        ]
        key = tuple(
            (
                stored.layout,
                used.layout,
                stored.value.shape,
                stored.value.dtype,
                stage_of(self._stored[stored.value.node.source.name]),
                use,
            )
            for stored, used, use in members
        )
        if key not in self._groups:  # parameters have no symbolic sizes, so one serves all calls
            self._groups[key] = ParameterGroup([self._build_spec(*member) for member in members])
        return self._groups[key]

    def _describe_use(self, used: Slot, step: Step) -> tuple[bool, bool, int | None]:
        """Returns the last three fields of the weight's `ParameterSpec`."""
        is_saved = self._saved_values is None or used.value in self._saved_values
        merged = self._merged_weights.get(used)
        is_merged = merged is not None and all(slot in step.results for slot in merged)
        merge_index = step.results.index(merged[0]) if merged and is_merged else None
        return self._is_read_by_matmuls_only(used), is_saved, merge_index

    def _build_spec(
        self, stored: Slot, used: Slot, use: tuple[bool, bool, int | None]
    ) -> ParameterSpec:
        mesh_ctx, shape, dtype = self._mesh_ctx, stored.value.shape, stored.value.dtype
        mesh, coordinate = mesh_ctx.shape, mesh_ctx.coordinate
        layout = tuple(
            REPLICATE_PARTIAL_GRAD if p is REPLICATE and axis in self._local_axes else p
            for axis, p in enumerate(used.layout)
        )
        forward, backward = plan_redistribution(stored.layout, layout, shape, mesh_ctx)
        backward += synchronizing_steps(
            local_shape(shape, stored.layout, mesh, coordinate),
            unreduced_axes(stored.layout, layout, mesh),
            mesh_ctx,
        )
        redistribution = between_stages(
            Redistribution(forward, backward),
            (self._stored[stored.value.node.source.name], stored.layout),
            ((), layout),
            shape,
            mesh_ctx,
        )
        used_shape = local_shape(shape, layout, mesh, coordinate)
        if mesh_ctx.has_local_batches:
            redistribution = append_average(redistribution, used_shape, mesh_ctx)
        reduce_dtype = self._reduce_dtype or dtype
        return ParameterSpec(redistribution, layout, used_shape, dtype, reduce_dtype, *use)

    def _is_read_by_matmuls_only(self, slot: Slot) -> bool:
        """The backward of a matmul returns a new tensor."""
        return slot not in self._finals and all(
            isinstance(user, Compute)
            and user.rule is not None
            and user.rule.flops is not None
            and (getattr(user.node.op, "namespace", None) == "aten" or _is_projected(user, slot))
            and user.operands.index(slot) not in user.rule.addends
            for user in self._users[slot]
        )


def _is_projected(step: Compute, slot: Slot) -> bool:
    op = step.node.op
    return isinstance(op, HeadLoss) or (
        isinstance(op, Experts)
        and op.is_grouped
        and slot in step.operands[FIRST_STACK:][: op.stacks]
    )

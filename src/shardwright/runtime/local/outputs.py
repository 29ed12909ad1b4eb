"""The autograd nodes through which backward enters a call that all ranks ran alike.

Ranks' losses may depend on different outputs, and their collectives must match all the same.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import CollectiveError, ShardingError
from shardwright.runtime.call_record import CallRecord
from shardwright.runtime.local.coordinator import Coordinator
from shardwright.runtime.local.negotiated_group import negotiate_buckets
from shardwright.runtime.local.parameter_table import ParameterTable
from shardwright.runtime.local.pool import TensorMetadata, exchange_tensors
from shardwright.runtime.param_buckets import ParamBucket
from shardwright.runtime.rng import mix
from shardwright.runtime.tensor.sharded import ShardedTensor
from shardwright.utils.autograd import Ctx


class FinishedForward(NamedTuple):
    """Of one call."""

    outputs: Sequence[Tensor]
    record: CallRecord
    # Takes a flag for each differentiable output. Returns the ids of weights that no
    # flagged one reaches.
    find_unused_weights: Callable[[Sequence[int]], set[int]]


@dataclass
class _NegotiableCall:
    """Each output has its own node, so autograd runs nothing for an output that is not used."""

    coordinator: Coordinator
    table: ParameterTable
    pool_ctx: MeshContext
    call_id: int
    buckets: Iterable[ParamBucket]
    nodes: list["weakref.ref[Ctx]"] = field(default_factory=list)
    backward_id: int | None = None
    is_negotiated: bool = False

    def enter_backward(self, running_node: Ctx) -> None:
        """If ranks use different outputs, each requests its own gathers and reductions."""
        if self.backward_id == torch_private.backward_id():
            return
        self.backward_id, control = torch_private.backward_id(), self.pool_ctx.storage.control
        is_used = [
            node is running_node or (node is not None and torch_private.will_execute(node))
            for node in (reference() for reference in self.nodes)
        ]
        agreement = self.coordinator.start_backward(self.call_id, mix(*is_used))
        if not (agreement.has_same_digest or self.is_negotiated):
            self.is_negotiated = True
            negotiate_buckets(self.coordinator, self.table, self.buckets)
        if not self.is_negotiated:
            control.begin_step()
            torch_private.after_backward(control.end_step)


class _TrackOutput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, call: _NegotiableCall, output: Tensor) -> Tensor:
        ctx.call = call
        call.nodes.append(weakref.ref(ctx))
        return output.detach()

    @staticmethod
    def backward(ctx: Ctx, gradient: Tensor) -> tuple[None, Tensor]:
        ctx.call.enter_backward(ctx)
        return None, gradient


def track_outputs(
    coordinator: Coordinator, table: ParameterTable, pool_ctx: MeshContext, forward: FinishedForward
) -> list[Tensor]:
    """For a program whose only collectives gather full weights and reduce their gradients."""
    call_id = pool_ctx.storage.control.syncs
    call = _NegotiableCall(coordinator, table, pool_ctx, call_id, forward.record.buckets)
    return [x if x.grad_fn is None else _TrackOutput.apply(call, x) for x in forward.outputs]


@dataclass
class _PooledCall:
    """All outputs have one node, which gives a gradient to each output that any rank uses."""

    coordinator: Coordinator
    table: ParameterTable
    pool_ctx: MeshContext
    call_id: int
    metadata: list[list[TensorMetadata]]  # of the differentiable outputs, by member of the pool
    forwards: list[FinishedForward]  # without their outputs

    def share_gradients(self, own: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Returns the gradients of the outputs of all the pool's calls."""
        control, position = self.pool_ctx.storage.control, self.pool_ctx.control.index
        masks = self._merge_masks([int(gradient is not None) for gradient in own])
        for forward, mask in zip(self.forwards, masks, strict=True):
            forward.record.unused_parameter_ids = forward.find_unused_weights(mask)
        control.begin_step()
        torch_private.after_backward(control.end_step)
        metadata = [
            [output for output, flag in zip(outputs, mask, strict=True) if flag]
            for outputs, mask in zip(self.metadata, masks, strict=True)
        ]
        selected = [gradient for gradient, flag in zip(own, masks[position], strict=True) if flag]
        gradients = [
            torch.zeros(shape, dtype=dtype, device=self.pool_ctx.device) if x is None else x
            for x, (shape, dtype) in zip(selected, metadata[position], strict=True)
        ]
        if len(masks) > 1:
            if torch.is_grad_enabled():
                raise ShardingError(
                    'With batch="local", create_graph=True needs the roles data, fsdp or auto.'
                )
            exchanged = exchange_tensors(self.pool_ctx, gradients, metadata)
            gradients = [gradient for member in exchanged for gradient in member]
        supply = iter(gradients)
        return [next(supply) if flag else None for mask in masks for flag in mask]

    def _merge_masks(self, has_gradient: list[int]) -> list[list[int]]:
        """Returns, by member of the pool, whether each output has a gradient in any pool."""
        if self.coordinator.start_backward(self.call_id, mix(*has_gradient)).has_same_digest:
            return [has_gradient] * len(self.metadata)
        control, position = self.pool_ctx.storage.control, self.pool_ctx.control.index
        masks = [[0] * len(outputs) for outputs in self.metadata]
        masks[position] = has_gradient
        flags = iter(control.largest([flag for mask in masks for flag in mask]))
        masks = [[next(flags) for _ in mask] for mask in masks]
        if control.largest([masks[position] != has_gradient])[0]:
            torch_private.after_backward(self._reject_nan_gradients)
        return masks

    def _reject_nan_gradients(self) -> None:
        """A zero gradient for an output changes nothing, unless a derivative is not finite."""
        gradients = [x.grad for x in self.table.parameters if x.grad is not None]
        shards = [x.to_local() if isinstance(x, ShardedTensor) else x for x in gradients]
        has_nan = any(shard.isnan().any() for shard in shards)
        if self.pool_ctx.storage.control.largest([has_nan])[0]:
            raise CollectiveError(
                "A gradient is NaN, and some ranks' losses do not depend on an output that other "
                "ranks' losses do. With microbatches, or the roles expert, tensor, context or "
                "pipeline, backward runs from that output on all ranks. Keep it finite where it "
                "is unused, for example with count.clamp(min=1) in a denominator."
            )


class _SelectOutputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, call: _PooledCall, start: int, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        count = len(call.metadata[call.pool_ctx.control.index])
        return tuple(output.detach() for output in outputs[start : start + count])

    @staticmethod
    def backward(ctx: Ctx, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.call.share_gradients(gradients)


def select_own_outputs(
    coordinator: Coordinator,
    table: ParameterTable,
    pool_ctx: MeshContext,
    forwards: Sequence[FinishedForward],
) -> list[Tensor]:
    """Takes the forward of each member's call. Backward through the result runs all of theirs."""
    position = pool_ctx.control.index
    own = forwards[position].outputs
    tracked = [[x for x in forward.outputs if x.grad_fn is not None] for forward in forwards]
    if not tracked[position]:
        return list(own)
    call = _PooledCall(
        coordinator,
        table,
        pool_ctx,
        pool_ctx.storage.control.syncs,
        [list(map(TensorMetadata.from_tensor, member)) for member in tracked],
        [forward._replace(outputs=()) for forward in forwards],
    )
    start = sum(map(len, tracked[:position]))
    selected = iter(_SelectOutputs.apply(call, start, *(x for member in tracked for x in member)))
    return [x if x.grad_fn is None else next(selected) for x in own]

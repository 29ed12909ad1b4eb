"""What the modules of one model with local batches have in common."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntFlag
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.checksums import checksum
from shardwright.planner.request import find_local_axes
from shardwright.runtime import deferred_grads
from shardwright.runtime.local.coordinator import Agreement, Coordinator
from shardwright.runtime.local.negotiated_group import request_full_weights
from shardwright.runtime.local.parameter_table import ParameterTable
from shardwright.utils.units import format_bytes

if TYPE_CHECKING:
    from shardwright.model.sharded_model import ShardedModel


class CallFlag(IntFlag):
    """What holds for a call on all ranks if it holds on any."""

    HAS_CHANGED_BUFFERS = 1
    WRITES_BUFFERS = 2
    LACKS_MEMORY_TO_DEFER = 4  # gradients under `no_sync`
    MAY_BE_UNINITIALIZED = 8


class LocalState:
    """The contexts in which calls run, and the model's part in the `Coordinator`'s protocol.

    Attributes:
        pool_ctx: The ranks that run this rank's calls, as the roles say.
        own_ctx: This rank alone, for calls that cannot be pooled.
        searches_storage: Whether the first training call may still reshard the weights.
        is_trained: Whether any call has had gradients enabled.
        broadcasts_buffers: As the argument of DDP with that name.
    """

    def __init__(self, owner: "ShardedModel", roles: Sequence[str]) -> None:
        self._owner, mesh_ctx = owner, owner.mesh_ctx
        axes = [axis for axis, size in enumerate(mesh_ctx.shape) if size > 1]
        mesh_ctx.has_local_batches = True
        mesh_ctx.local_axes = find_local_axes(mesh_ctx.shape, roles)
        self.pool_ctx = mesh_ctx.within_pool(mesh_ctx.local_axes)
        self.own_ctx = mesh_ctx.within_pool(axes)
        self.coordinator = Coordinator.get_instance(owner.control)
        self.table = ParameterTable(owner.root, mesh_ctx)
        self.searches_storage = self.is_trained = False
        self._has_written_buffers = self._may_write_buffers = False
        self.broadcasts_buffers = self._is_after_training_call = True
        mesh_ctx.wait_for_ranks = self.coordinator.wait_for_ranks
        self._checksums: dict[int, tuple[weakref.ref[Tensor], int | None, int]] = {}

    def copy_for(self, owner: "ShardedModel") -> "LocalState":
        """For a deep copy of the model, which is registered at its first call."""
        state = object.__new__(LocalState)
        vars(state).update(vars(self), _owner=owner, _checksums={}, searches_storage=False)
        state.table = ParameterTable(owner.root, owner.mesh_ctx)
        return state

    @property
    def is_pooled(self) -> bool:
        return len(self.pool_ctx.members) > 1

    @property
    def needs_other_ranks(self) -> bool:
        """False for a call without gradients on replicated weights, which one rank may make."""
        is_settled = not (self._has_written_buffers or self._owner.may_be_uninitialized)
        return torch.is_grad_enabled() or not (self.table.is_replicated and is_settled)

    def ensure_registered(
        self, parameters: Iterable[Tensor], table: ParameterTable | None = None
    ) -> None:
        table = table or self.table
        if table.model_id is None:
            self.coordinator.register_table(table)
        elif not table.has_parameters(parameters):
            self.coordinator.refresh_table(table)

    def start_call(self, key: int, digest: int = 0, flags: int = 0) -> Agreement:
        """Announces a forward. As under DDP, a call that follows one with gradients, outside
        `no_sync`, starts from rank 0's buffers."""
        owner, table = self._owner, self.table
        is_due = self._is_after_training_call and not torch_private.in_backward()
        if (
            is_due
            and self.broadcasts_buffers
            and (self._has_written_buffers or table.has_changed_buffers())
        ):
            flags |= CallFlag.HAS_CHANGED_BUFFERS
        flags |= CallFlag.MAY_BE_UNINITIALIZED * owner.may_be_uninitialized
        agreement = self.coordinator.start_forward(table, key, digest, flags)
        self.is_trained |= torch.is_grad_enabled()
        if agreement.is_on_all_ranks:
            if agreement.flags & CallFlag.MAY_BE_UNINITIALIZED:
                owner.settle_filling()
            if agreement.flags & CallFlag.HAS_CHANGED_BUFFERS:
                table.broadcast_buffers()
                self._has_written_buffers = False
        self._may_write_buffers = bool(agreement.flags & CallFlag.WRITES_BUFFERS)
        return agreement

    def finish_announcements(self) -> None:
        """Call this after a call's last `start_call`."""
        if not torch_private.in_backward():
            is_training = torch.is_grad_enabled() and not deferred_grads.DEFERRING
            self._is_after_training_call = is_training and self.broadcasts_buffers
            self._has_written_buffers = self._is_after_training_call and self._may_write_buffers

    @contextmanager
    def negotiate_calls(self) -> Iterator[None]:
        """Inside, ranks may call the model any number of times, as `generate` does."""
        if self.coordinator.is_negotiating or not self.needs_other_ranks:
            yield
            return
        self.ensure_registered(self._owner.root.parameters())
        self.start_call(0)
        self.finish_announcements()
        with self.coordinator.negotiate():
            yield

    def request_full_weights(
        self, parameters: Sequence[Tensor], dtype: torch.dtype | None
    ) -> Sequence[Tensor]:
        return request_full_weights(self.coordinator, self.table, parameters, dtype)

    def list_checksums(self, tensors: Iterable[Tensor]) -> list[int]:
        """Reads a tensor's values only if it has changed since the last time."""
        cache, checksums = self._checksums, []
        for tensor in tensors:
            entry, version = cache.get(id(tensor)), torch_private.version(tensor)
            if entry is None or version is None or entry[1] != version:
                reference = weakref.ref(tensor, partial(cache.pop, id(tensor)))
                entry = cache[id(tensor)] = reference, version, checksum(tensor, True)
            checksums.append(entry[2])
        return checksums

    def warn_of_negotiation(self, cause: str) -> None:
        if self._owner.control.is_first:
            plan = self._owner.plan
            self._owner.warnings.warn_once(
                f"{cause} In such calls each rank requests its full weights, one block at a time, "
                "and no collective overlaps with compute.",
                f"A step sends a modelled {format_bytes(plan.comm_bytes)}." if plan else "",
            )

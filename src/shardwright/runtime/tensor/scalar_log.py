"""Logs the Python scalars of ops on sharded tensors, which must be the same on all ranks."""

from collections.abc import Sequence
from typing import Any

import torch

from shardwright.runtime.tensor.call import OpCall
from shardwright.runtime.tensor.sharded import ShardedTensor

_SCALAR_TYPES = frozenset({bool, int, float, complex})
_DEFERRED_ENTRIES = "deferred_entries"  # an attribute of a local tensor
_MAX_DEFERRED_ENTRIES = 16


def _is_statistic(tensor: ShardedTensor) -> bool:
    """Returns whether `tensor` is 0-dim, or computed from such tensors as a stack of norms is."""
    return not tensor.ndim or _DEFERRED_ENTRIES in tensor.owner.__dict__


def log_scalars(call: OpCall, items: Sequence[Any], writes: bool, result: object) -> None:
    """`items` has the leaves of the call's arguments.

    One rank may compute on a replicated 0-dim tensor alone, as when it logs a gradient norm. So
    those entries stay with the result, and are logged when another kind of op reads it.
    Each rank may read a view of its own, whose scalars are logged by the view's backward op.
    """
    control = call.mesh_ctx.control
    if control.size == 1 or call.op.is_view:
        return
    tracks = torch.is_grad_enabled() and any(x.requires_grad for x in call.tensors)
    scalars = {repr(x) for x in items if type(x) in _SCALAR_TYPES}
    entries = sorted(f"{call.op.name()} with {x}" for x in scalars)
    sharded = [x for x in call.tensors if isinstance(x, ShardedTensor)]
    for x in sharded:
        entries += x.owner.__dict__.get(_DEFERRED_ENTRIES, ())
    if not entries:
        return
    is_local = not tracks and all(x.sharding.is_replicated for x in sharded)
    if not is_local or writes:
        control.replica_log.add_entries(entries)
    elif isinstance(result, ShardedTensor) and (
        not result.ndim or all(map(_is_statistic, sharded))
    ):
        distinct = list(dict.fromkeys(entries))
        result.owner.__dict__[_DEFERRED_ENTRIES] = distinct[:_MAX_DEFERRED_ENTRIES]
    elif isinstance(result, (ShardedTensor, list, tuple)):
        control.replica_log.add_entries(entries)

"""Checks that all ranks start the same backward with the same gradients."""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from shardwright import torch_private
from shardwright.comm.control import SyncPoint
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.runtime.gradient_fingerprints import (
    can_fingerprint,
    compute_fingerprint,
    log_gradient,
)
from shardwright.runtime.rng import mix


def check_backward(
    outputs: Sequence[Tensor], is_replicated: Sequence[bool], mesh_ctx: MeshContext
) -> None:
    """Registers the checks. `is_replicated` says which of `outputs` every rank holds in full."""
    backward_ids: list[int] = []
    for index, output in enumerate(outputs):
        if output.grad_fn is not None:
            digest = mix(mesh_ctx.control.syncs, index)
            compared_index = output.output_nr if is_replicated[index] else None
            hook = partial(_enter_backward, mesh_ctx, digest, backward_ids, compared_index)
            output.grad_fn.register_prehook(hook)


def _enter_backward(
    mesh_ctx: MeshContext,
    digest: int,
    backward_ids: list[int],
    compared_index: int | None,
    gradients: Sequence[Tensor | None],
) -> None:
    control = mesh_ctx.control
    gradient = None if compared_index is None or control.size == 1 else gradients[compared_index]
    is_first = backward_ids != [torch_private.backward_id()]
    # Reading a device's fingerprint here would wait for forward, so the devices exchange it.
    is_gathered = is_first and can_fingerprint(gradient) and not gradient.is_cpu  # type: ignore[union-attr]
    if not is_gathered:
        log_gradient(control, gradient)
    if not is_first:
        return
    backward_ids[:] = [torch_private.backward_id()]
    digest = mix(digest, is_gathered)
    highest, lowest, *_ = control.sync(SyncPoint.BACKWARD, [digest, -digest, 0, 0])
    if highest != -lowest:
        raise ShardingError(
            "Ranks run backward from different outputs or calls of the model. Compute the same "
            "loss on every rank."
        )
    if is_gathered and gradient is not None:
        fingerprints = compute_fingerprint(gradient)
        for group in mesh_ctx.groups:
            fingerprints = group.all_gather(fingerprints.view(-1))()
        control.replica_log.add_gathered_fingerprints(fingerprints.view(-1, 2))
    control.begin_step()
    torch_private.after_backward(control.end_step)

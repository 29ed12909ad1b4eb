"""The table of kernels, which rules name for ops whose sharded form differs from the op itself."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from shardwright.errors import ShardingError
from shardwright.ir.ops import op_name
from shardwright.runtime.experts.mixture import finish_mixture
from shardwright.runtime.grouped_mm import aligned_product
from shardwright.runtime.kernels import attention, convolution, head, norms, vocab_parallel
from shardwright.runtime.kernels.attention import build_block_masks
from shardwright.runtime.local_op import LocalOp

__all__ = ["KERNELS", "build_block_masks"]


def _as_complex(local_op: LocalOp, x: Tensor) -> Tensor:
    """A copy, since a shard need not have the strides that a view needs."""
    return torch.complex(x[..., 0], x[..., 1])


def _grouped_product(
    local_op: LocalOp, rows: Tensor, matrices: Tensor, ends: Tensor, *rest: object
) -> Tensor:
    """`ends` says where, among all ranks' rows, those of each matrix end."""
    own = local_op.span(0, 0)
    return aligned_product(
        local_op.op, rows, matrices, (ends - own.start).clamp(0, len(own)), *rest
    )


def _region(local_op: LocalOp, *tensors: Tensor) -> Tensor | Sequence[Tensor]:
    results = local_op.op(*tensors)
    for index, x in enumerate([results] if local_op.single else results, len(tensors)):
        if tuple(x.shape) != local_op.local_shape(index):
            raise ShardingError(
                f"{op_name(local_op.op)} returned a piece of shape {tuple(x.shape)}, but this "
                f"rank's chunk of {local_op.shapes[index]} has {local_op.local_shape(index)}."
            )
    return results


KERNELS: dict[str, Callable[..., Tensor | Sequence[Tensor]]] = {
    "as_complex": _as_complex,
    "attention": attention.attention,
    "batch_norm": norms.batch_norm,
    "convolution": convolution.convolution,
    "cross_entropy": vocab_parallel.cross_entropy,
    "embedding": vocab_parallel.embedding,
    "experts": finish_mixture,
    "group_norm": norms.group_norm,
    "grouped_product": _grouped_product,
    "head_loss": head.head_loss,
    "layer_norm": norms.layer_norm,
    "mean": norms.mean,
    "region": _region,
    "rms_norm": norms.rms_norm,
}

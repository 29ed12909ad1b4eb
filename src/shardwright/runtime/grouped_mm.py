"""Calls torch's grouped matrix product, which is particular about how tensors lie in memory."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

ALIGNMENT = 16  # bytes, which the kernels demand of every row


def aligned_product(
    product: Callable[..., Tensor], rows: Tensor, matrices: Tensor, *rest: object
) -> Tensor:
    inner, columns = (-size % (ALIGNMENT // rows.itemsize) for size in matrices.shape[1:])
    if inner or columns:
        rows, matrices = F.pad(rows, (0, inner)), F.pad(matrices, (0, columns, 0, inner))
    by_columns = matrices.mT.is_contiguous()
    matrices = aligned(matrices.mT).mT if by_columns else aligned(matrices)
    out = product(aligned(rows), matrices, *rest)
    if out.requires_grad:
        out.register_hook(aligned)
    return out[:, :-columns] if columns else out


def aligned(x: Tensor) -> Tensor:
    x = x.contiguous()
    return x.clone() if x.data_ptr() % ALIGNMENT else x

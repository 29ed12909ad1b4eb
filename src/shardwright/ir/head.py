"""A model's last `linear` and the cross-entropy of its logits, as one op."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.ir.ops import Formula

_NO_LABEL = torch.iinfo(torch.int64).min


@dataclass(frozen=True)
class HeadLoss:
    """Takes rows of features, the weight, a label for each row, and perhaps a bias."""

    dtype: torch.dtype  # of the result
    scores: Formula | None = None  # from the logits, as under soft-capping or a temperature
    ignore_index: int | None = None
    smoothing: float = 0.0
    is_summed: bool = False  # over the rows

    @property
    def __name__(self) -> str:
        return "head_loss"

    def scores_of(self, logits: Tensor) -> Tensor:
        return self.scores(logits) if self.scores else logits

    def counted(self, target: Tensor) -> Tensor:
        if self.ignore_index is None:
            return torch.ones_like(target, dtype=torch.bool)
        return target != self.ignore_index

    def losses(self, scores: Tensor, target: Tensor) -> Tensor:
        precise = scores.to(torch.promote_types(scores.dtype, torch.float32))
        return F.cross_entropy(
            precise,
            target,
            ignore_index=_NO_LABEL if self.ignore_index is None else self.ignore_index,
            reduction="none",
            label_smoothing=self.smoothing,
        )

    def __call__(
        self, x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        losses = self.losses(self.scores_of(F.linear(x, weight, bias)), target)
        return (losses.sum() if self.is_summed else losses).to(self.dtype)

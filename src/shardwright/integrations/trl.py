"""What TRL's trainers need besides: a fused head that can be captured and sharded by tokens."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.integrations.attributes import temporarily
from shardwright.ir.graph import Node
from shardwright.rules.registry import rule_of
from shardwright.rules.rule import Rule, rule
from shardwright.training import peft_adapters

_OPTIONAL = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def computes_loss(trainer: Any) -> bool:
    """Whether the trainer's `compute_loss` is one of TRL's."""
    return trainer.compute_loss.__module__.partition(".")[0] == "trl"


def copy_reference_adapter(model: nn.Module) -> None:
    """TRL copies the adapter "default" to "ref" in its constructor, which has no effect on meta."""
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        parts = name.split(".")
        if "ref" in peft_adapters.list_adapter_parts(model, name):
            source = parameters[".".join("default" if part == "ref" else part for part in parts)]
            parameter.detach().copy_(source.detach())


@contextmanager
def patch_fused_head() -> Iterator[None]:
    """On a GPU, TRL would select the labelled tokens itself, which no plan could shard."""
    module = sys.modules.get("trl.trainer.utils")
    theirs = getattr(module, "_ChunkedLogProbFunction", None)
    ours = {"_ChunkedLogProbFunction": theirs and _with_rule(theirs), "_use_triton": _never}
    with temporarily(module, **ours) if theirs else nullcontext():
        yield


def _never(device: torch.device) -> bool:
    return False


@cache
def _with_rule(theirs: Any) -> type:
    if theirs.__module__ == __name__:  # `evaluate` inside `train`
        return theirs

    class LogProbabilities(theirs):
        """TRL's own kernels. They loop over the rows, so a capture is only told their shapes."""

        @staticmethod
        def forward(ctx: Any, hidden: Tensor, weight: Tensor, *others: Any) -> tuple[Any, ...]:
            if not isinstance(hidden, torch_private.FakeTensor):
                return theirs.forward(ctx, hidden, weight, *others)
            *_, wanted, _, score_ids, _ = others
            ctx.save_for_backward(hidden, weight)
            row = (hidden @ weight.T.to(hidden.dtype)).sum(1).float()
            made = [row > 0 if name == "is_top1" else row.clone() for name in _OPTIONAL]
            ctx.mark_non_differentiable(
                *(x for n, x in zip(_OPTIONAL[1:], made[1:], strict=True) if n in wanted)
            )
            optional = (
                x if name in wanted else None for name, x in zip(_OPTIONAL, made, strict=True)
            )
            return row, *optional, None if score_ids is None else score_ids.float()

    rule_of(LogProbabilities)(_by_rows)
    return LogProbabilities


def _by_rows(node: Node) -> Rule:
    """The weight and the bias are the floating-point operands after the first."""
    tensors = [
        [
            "t"
            if not dim and (not 0 < i < len(node.operands) or not value.dtype.is_floating_point)
            else None
            for dim in range(len(value.shape))
        ]
        for i, value in enumerate((*node.operands, *node.results))
    ]
    count = len(node.operands)
    return rule(node, tensors[:count], tensors[count:], takes_empty=True)

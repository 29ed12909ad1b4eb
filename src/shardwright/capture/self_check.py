"""Capture relies on torch's internals, and a release that moves them must not go unnoticed."""

from functools import cache

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.utils.checkpoint import checkpoint

from shardwright.capture.arguments import Arguments
from shardwright.capture.assumptions import Assumptions
from shardwright.capture.trace import Tracer
from shardwright.errors import ShardingError
from shardwright.ir import ops
from shardwright.utils.autograd import Ctx


class _Probe(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, x: Tensor) -> Tensor:
        return x + 1


@cache
def check_this_torch() -> None:
    """A custom backward that capture did not see would give wrong gradients without a word."""
    alias, cpu = _Probe.apply, torch.device("cpu")

    def forward(x: Tensor) -> Tensor:
        return checkpoint(alias, x, use_reentrant=False)

    with torch.inference_mode(False), torch.enable_grad():
        x = torch.empty(2, device="meta", requires_grad=True)
        policy = MixedPrecisionPolicy()
        tracer = Tracer(
            model=nn.Module(), forward=forward, device=cpu, has_rule=bool, precision=policy
        )
        last = tracer.capture(Arguments((x,), {}), Assumptions()).graph.nodes[-1]
    if not isinstance(last.op, ops.Opaque) or not any(scope.checkpoint for scope in last.scope):
        raise ShardingError(f"torch {torch.__version__} needs a newer shardwright.")

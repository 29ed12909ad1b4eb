"""Refuses the tools that would split a sharded model's batch, or average its gradients, again.

None of them has a hook for that, so each is met through an attribute that it reads first.
"""

import sys
import traceback
from dataclasses import dataclass
from typing import NoReturn

from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel

from shardwright import torch_private
from shardwright.errors import ShardingError

PREPARED = "_is_accelerate_prepared"


def _refuse_wrapper(name: str) -> NoReturn:
    raise ShardingError(
        f"A sharded model cannot be given to {name}: it already reduces its gradients. "
        'Leave that out. To pass each rank its own batch, write parallelize(model, batch="local").'
    )


class _NotForDDP:
    def __iter__(self) -> NoReturn:
        _refuse_wrapper("DistributedDataParallel")


class _NotForFSDP(dict[str, object]):
    """torch's state dict helpers also look for "replicate" here, so that lookup is not enough."""

    def __contains__(self, name: object) -> bool:
        constructor = FullyShardedDataParallel.__init__.__code__
        callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
        if name == "fully_shard" or constructor in callers:
            _refuse_wrapper("FSDP")
        return super().__contains__(name)

    def setdefault(self, name: str, item: object = None, /) -> NoReturn:
        _refuse_wrapper(name)


@dataclass(frozen=True)
class NotForAccelerate:
    """Takes the place of accelerate's own mark on a model."""

    is_prepared: bool = False

    def __bool__(self) -> NoReturn:
        raise ShardingError(
            "A stock Trainer or Accelerator cannot reduce or save a sharded model correctly. "
            "Write shardwright.integrations.transformers.sharded(Trainer)(...), or "
            "shardwright.integrations.accelerate.Accelerator()."
        )


def refuse_other_wrappers(model: nn.Module) -> None:
    vars(model)[torch_private.DDP_IGNORES] = _NotForDDP()
    vars(model).setdefault(PREPARED, NotForAccelerate())
    lists = (one for one in nn.Module.modules(model) if isinstance(one, nn.ModuleList))
    registry = torch_private.COMPOSABLE_REGISTRY
    for module in (model, *(block for one in lists for block in one.children())):
        vars(module)[registry] = _NotForFSDP(vars(module).get(registry, {}))

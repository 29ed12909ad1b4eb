"""Checks that all ranks step an optimizer with the same hyperparameters and gradients."""

import weakref
from numbers import Real

from torch import Tensor
from torch.optim import Optimizer

from shardwright import torch_private
from shardwright.comm.control import ControlGroup, SyncPoint
from shardwright.runtime.tensor.sharded import ShardedTensor

_STEPPED: "weakref.WeakSet[Optimizer]" = weakref.WeakSet()


def _list_hyperparameters(optimizer: Optimizer) -> list[str]:
    """Tensors on a device are left out, since reading them would be a host-device sync."""
    entries = []
    for group in optimizer.param_groups:
        for name, value in group.items():
            items = value if isinstance(value, tuple) else (value,)
            if all(isinstance(x, Real) or _is_host_scalar(x) for x in items):
                entries.append(f"{name}={', '.join(repr(float(x)) for x in items)}")
    return entries


def _is_host_scalar(value: object) -> bool:
    return type(value) is Tensor and value.is_cpu and value.numel() == 1 and not value.requires_grad


class _RecentOptimizers:
    """The optimizers of the last training step, whose hyperparameters backward compares."""

    def __init__(self, sync_count: int) -> None:
        self.sync_count = sync_count
        self.references: dict[int, weakref.ref[Optimizer]] = {}

    def __call__(self) -> list[str] | None:
        """Returns None once one is freed, which the garbage collector does at any time."""
        optimizers = [x for ref in self.references.values() if (x := ref()) is not None]
        if len(optimizers) < len(self.references):
            return None
        return [entry for optimizer in optimizers for entry in _list_hyperparameters(optimizer)]


def _find_control_group(optimizer: Optimizer) -> ControlGroup | None:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    sharded = next((p for p in parameters if isinstance(p, ShardedTensor)), None)
    return None if sharded is None else sharded.sharding.mesh_ctx.control


def check_optimizer_step(optimizer: Optimizer, *_: object) -> None:
    """A step pre-hook. It makes an exchange only for what backward could not compare."""
    control = _find_control_group(optimizer)
    if control is None or control.size == 1:
        return
    log = control.replica_log
    log.add_entries(_list_hyperparameters(optimizer))
    if torch_private.in_backward():  # ranks may run their gradient hooks in different orders
        return
    if optimizer not in _STEPPED or log.has_uncompared_gradients:
        control.sync(SyncPoint.STEP)
        _STEPPED.add(optimizer)
    log.check_gathered_fingerprints()
    recent = log.predict_entries
    if not isinstance(recent, _RecentOptimizers) or recent.sync_count != control.syncs:
        recent = log.predict_entries = _RecentOptimizers(control.syncs)
    recent.references[id(optimizer)] = weakref.ref(optimizer)

"""Keeps a module's saved inputs split until backward needs them."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from shardwright import collectives
from shardwright.comm.checksums import checksum
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.utils.trees import leaves


class _Shard(NamedTuple):
    values: Tensor


def input_reshard(module: nn.Module, mesh: DeviceMesh, dim: int | None = None) -> nn.Module:
    """Where autograd saves an input of `module`, each rank keeps only its chunk along `dim`.

    Inputs must be the same on all ranks of `mesh`. Under a checkpoint they are all that is saved.
    With `dim` None the module is left alone.
    """
    if dim is None:
        return module
    hooks: list[torch.autograd.graph.saved_tensors_hooks] = []

    def pack(inputs: set[int], x: Tensor) -> Tensor | _Shard:
        if id(x) not in inputs:
            return x.detach()
        return _Shard(collectives.split(x.detach(), dim, mesh).clone())

    def unpack(saved: Tensor | _Shard) -> Tensor:
        return collectives.gather(saved.values, dim, mesh) if isinstance(saved, _Shard) else saved

    def enter(_: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        inputs = [x for x in leaves((args, kwargs)) if type(x) is Tensor and x.is_floating_point()]
        own = sum(checksum(x, wait_for_device=True) for x in inputs)
        highest, lowest = MeshContext.of(mesh).control.largest([own, -own])
        if highest != -lowest:
            raise ShardingError("input_reshard needs the same inputs on all ranks. Pass dim=None.")
        ids = set(map(id, inputs))
        hooks.append(torch.autograd.graph.saved_tensors_hooks(lambda x: pack(ids, x), unpack))
        hooks[-1].__enter__()

    def leave(*_: object) -> None:
        if hooks:
            hooks.pop().__exit__()

    module.register_forward_pre_hook(enter, with_kwargs=True)
    module.register_forward_hook(leave, always_call=True)
    return module

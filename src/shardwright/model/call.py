"""One call of a sharded model's forward, and what about it a program depends on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.capture.arguments import Arguments, FlatArguments, python_side
from shardwright.comm.checksums import DeviceChecksums, checksum, is_compared
from shardwright.comm.host_copies import to_device
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.layout.placements import DTensorDims, from_dims, local_shape
from shardwright.runtime.caller import Caller
from shardwright.runtime.tensor.sharding import dtensor_dims
from shardwright.torch_private import sdpa
from shardwright.utils.trees import TreeSpec

Shapes = list[tuple[int, ...]]


class CallKind(NamedTuple):
    """All that a program depends on in a call, but for its sizes."""

    spec: TreeSpec  # the arguments without their tensors
    tensors: Sequence[tuple[torch.dtype, int, bool, object]]  # with ndim and `requires_grad`
    placements: list[DTensorDims | None]
    modes: dict[str, object]
    observers: list[object]  # hooks on all modules, and function modes
    caller: Caller


class Call:
    """The arguments of one call, and the modes of torch under which it is made."""

    is_example = False

    def __init__(
        self, arguments: Arguments, mesh_ctx: MeshContext, axes: Sequence[str], caller: Caller
    ) -> None:
        flat = FlatArguments(arguments)
        self.arguments, self.tensors, self.shapes = arguments, flat.tensors, flat.shapes
        placements = [
            _checked_placements(x, mesh_ctx, axes) if isinstance(x, DTensor) else None
            for x in self.tensors
        ]
        device = mesh_ctx.device.type
        modes: dict[str, object] = {
            "grad mode": torch.is_grad_enabled(),
            "inference mode": torch.is_inference_mode_enabled(),
            "autocast": torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device),
            "sdpa_kernel": sdpa.chosen_attention_backends(),
            "default dtype": torch.get_default_dtype(),
        }
        tensors = [(x.dtype, x.ndim, x.requires_grad, python_side(x)) for x in self.tensors]
        observers = [*torch_private.global_module_hooks(), *torch_private.users_function_modes()]
        self.kind = CallKind(flat.spec, tensors, placements, modes, observers, caller)

    def local_tensors(self, device: torch.device) -> list[Tensor]:
        local = (x.to_local() if isinstance(x, DTensor) else x for x in self.tensors)
        return [to_device(x, device) for x in local]

    def checksums(self, wait_for_device: bool) -> list[int]:
        return [checksum(x, wait_for_device) for x in self.tensors]

    def start_device_checksums(self) -> DeviceChecksums | None:
        """For the inputs that `checksums` leaves out unless it waits."""
        on_gpu = [x for x in self.tensors if x.is_cuda and is_compared(x)]
        return DeviceChecksums(on_gpu) if on_gpu else None

    def facts(self, names: Sequence[int | str]) -> dict[str, object]:
        """What all ranks must have in common, for an error that says which part they do not."""
        facts: dict[str, object] = {name: str(mode) for name, mode in self.kind.modes.items()}
        facts["the tensors passed"] = list(names)
        for name, x in zip(names, self.tensors, strict=True):
            facts[f"the input {name!r}"] = f"{x.dtype} {list(x.shape)}" + (
                f" as {x.placements}" if isinstance(x, DTensor) else ""
            )
        return facts


def _checked_placements(x: DTensor, mesh_ctx: MeshContext, axes: Sequence[str]) -> DTensorDims:
    dims, mesh = dtensor_dims(x, mesh_ctx.mesh, axes), mesh_ctx.shape
    shape, given = tuple(x.shape), tuple(torch_private.local_tensor(x).shape)
    expected = local_shape(shape, from_dims(dims, shape, mesh), mesh, mesh_ctx.coordinate)
    if given != expected:
        raise ShardingError(
            f"An input of global shape {shape}, placed as {x.placements}, should have the local "
            f"shape {expected} here, but has {given}."
        )
    return dims

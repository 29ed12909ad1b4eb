"""`local_map` regions and sharding constraints inside a captured model."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.experimental import local_map as torch_local_map

from shardwright import torch_private
from shardwright.capture.interceptor import Interceptor
from shardwright.errors import ShardingError
from shardwright.ir import ops
from shardwright.manual import collective_ops
from shardwright.manual.region import Capturing, PerArgument, Placements, Region
from shardwright.torch_private import Args, Kwargs
from shardwright.utils.trees import leaves

_CAPTURING: ContextVar[Capturing | None] = ContextVar("capturing", default=None)


@contextmanager
def capturing_regions(
    axes: Mapping[str, int], mesh: DeviceMesh | None, interceptor: Interceptor
) -> Iterator[None]:
    capturing = Capturing(interceptor, axes, mesh)
    with (
        collective_ops.setting(_CAPTURING, capturing),
        torch_private.intercept_local_map(partial(_record, capturing)),
    ):
        yield


def local_map(
    func: Callable[..., object] | None = None,
    out_placements: PerArgument | None = None,
    in_placements: PerArgument | None = None,
    in_grad_placements: PerArgument | None = None,
    device_mesh: DeviceMesh | None = None,
    *,
    redistribute_inputs: bool = True,
) -> Callable[..., Any]:
    """Marks a function of a sharded model that runs as written, on each rank's own shards.

    The arguments are those of torch's `local_map`, whose decorator works as well. Inputs are
    always brought to `in_placements`. On one device the function is simply called.
    """
    placements: Args = out_placements, in_placements, in_grad_placements, device_mesh
    if func is None:
        return lambda function: local_map(function, *placements)
    mapped = torch_local_map(func, *placements, redistribute_inputs=True)
    return mapped if in_grad_placements is not None else partial(_refuse_unsummed_gradients, mapped)


def _refuse_unsummed_gradients(
    mapped: Callable[..., object], /, *args: object, **kwargs: object
) -> object:
    """On `DTensor`s torch's own would run, and would never sum a replicated input's gradient."""
    tracked = any(isinstance(x, DTensor) and x.requires_grad for x in leaves(args))
    if tracked and _CAPTURING.get() is None:
        raise ShardingError("Outside a sharded model, local_map needs in_grad_placements.")
    return mapped(*args, **kwargs)


def with_sharding_constraint(
    x: Tensor, placements: Placements, device_mesh: DeviceMesh | None = None
) -> Tensor:
    """In a sharded model, `x` in the given placements. On one device, `x` itself."""
    capturing = _CAPTURING.get()
    if capturing is None or not capturing.interceptor.is_recording():
        return x
    shard_dims = capturing.read(placements, device_mesh, x.ndim, "with_sharding_constraint")
    recorder = capturing.interceptor.recorder
    with torch_private.no_modes():
        return recorder.record(
            ops.constrain, (recorder.stand_in(x),), {}, placements=((shard_dims,), (shard_dims,))
        )


def _record(
    capturing: Capturing,
    func: Callable[..., object],
    outs: PerArgument | None,
    ins: PerArgument | None,
    grads: PerArgument | None,
    mesh: DeviceMesh | None,
    args: Args,
    kwargs: Kwargs,
) -> object:
    if not capturing.interceptor.is_recording():
        return func(*args, **kwargs)
    capturing.interceptor.note_autocast()
    with torch_private.no_modes():
        return Region(capturing, func, mesh, (tuple(args), kwargs)).record(outs, ins, grads)

"""`ShardedTensor`: making one, reading it, and what Python does to it without dispatching an op."""

import copy
import sys
from collections.abc import Sequence
from functools import lru_cache, partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, SupportsIndex

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from shardwright import torch_private
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.layout.dtensor import read_placements, torch_placements
from shardwright.layout.placements import DTensorDims, on_stage
from shardwright.runtime.caller import RUNNING, Caller
from shardwright.runtime.gradient_fingerprints import log_gradient
from shardwright.runtime.redistribute import Redistribution, redistribute
from shardwright.runtime.tensor.sharding import (
    Sharding,
    agree,
    communicates,
    dtensor_dims,
    move,
    plan_between,
    plan_local_use,
)
from shardwright.runtime.tensor.write_clock import WRITE_CLOCK
from shardwright.utils.autograd import Ctx
from shardwright.utils.frames import is_users

_DATA: Any = Tensor.data
_GRAD: Any = Tensor.grad
_spec = lru_cache(maxsize=4096)(torch_private.new_spec)


class NoDataPointerError(ShardingError, NotImplementedError):
    """Code that only compares addresses, such as peft's, catches `NotImplementedError`."""


class ShardedTensor(DTensor):
    """Its shard has its dims in the same order in memory as its own strides say."""

    __slots__ = ("owner", "sharding")
    sharding: Sharding
    owner: Tensor  # the shard whose memory it shares, which is its own unless it is a view

    def settle(self) -> None:
        """Before its values are read or written, adds what `no_sync` still holds of them."""
        while finish := self.owner.__dict__.get("finish"):
            finish()

    def like(self, shard: Tensor) -> "ShardedTensor":
        """A tensor of this shape and layout with another, contiguous, shard."""
        spec = torch_private.dtensor_spec(self)
        if shard.dtype != self.dtype or not self.is_contiguous():
            return wrap(shard, self.shape, self.sharding, dense_strides(self))
        return _new(shard, spec, self.sharding, shard)

    def wrap_alias(self, shard: Tensor) -> "ShardedTensor":
        """For an alias of this tensor's shard. Autograd makes one of every gradient."""
        return _new(shard, torch_private.dtensor_spec(self), self.sharding, self.owner)

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        if _is_called_by_forward():
            return self if torch_private.is_tracing() else self.full_tensor()
        self.settle()
        if not (self.requires_grad and torch.is_grad_enabled()):
            return torch_private.local_tensor(self).detach()
        given = self.sharding if grad_placements is None else self._placed(grad_placements)
        return _ToShard.apply(self, given if grad_placements else given.reduced())

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        if torch_private.is_tracing() and _is_called_by_forward():
            return self
        replicated = Sharding.replicated(self.sharding.mesh_ctx)
        is_tracked = self.requires_grad and torch.is_grad_enabled()
        if grad_placements is None and replicated.mesh_ctx.has_local_batches and is_tracked:
            return _GatherForLocalUse.apply(self)
        if grad_placements is None:
            full, control = shard_in(self, replicated).contiguous(), replicated.mesh_ctx.control
            if full.grad_fn is not None and not control.is_in_step:
                full.register_hook(partial(log_gradient, control))
            return full
        return resharded(self, replicated).to_local(grad_placements=grad_placements)

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        *,
        async_op: bool = False,
        forward_dtype: torch.dtype | None = None,
        backward_dtype: torch.dtype | None = None,
    ) -> "ShardedTensor":
        if device_mesh is not None and device_mesh != self.device_mesh:
            raise ShardingError(f"A tensor on {self.device_mesh} cannot move to {device_mesh}.")
        return resharded(self.to(forward_dtype or self.dtype), self._placed(placements))

    def _placed(self, placements: object) -> Sharding:
        axes = self.sharding.mesh_ctx.axes
        return self.sharding.with_dims(
            read_placements(placements, axes, self.ndim, "The call", stages=True)
        )

    @property
    def data(self) -> Tensor:
        return _DATA.__get__(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        if torch_private.is_tracing():
            return _DATA.__set__(self, value)
        if value.shape != self.shape:
            raise ShardingError(
                f"A sharded tensor of shape {list(self.shape)} cannot take data of shape "
                f"{list(value.shape)}. Resize weights before sharding the model."
            )
        value = value.detach()
        if type(value) is not ShardedTensor or value.sharding[:2] != self.sharding[:2]:
            device = self.sharding.mesh_ctx.device
            # A plain tensor goes on sharing its memory, as on one device.
            shard = shard_in(value if value.is_meta else value.to(device), self.sharding)
            value = wrap_view(shard, _meta_like(value), self.sharding, shard)
        is_replaced = value.owner is not self.owner
        self.become(value, self.sharding.label)
        WRITE_CLOCK.record_writes([self], is_replaced)

    def _set_grad(self, grad: Tensor | None) -> None:
        is_alike = type(grad) is ShardedTensor and grad.sharding[:2] == self.sharding[:2]
        if grad is not None and not is_alike and grad.shape == self.shape:
            grad = resharded(grad, self.sharding.reduced())
        _GRAD.__set__(self, grad)

    grad = property(_GRAD.__get__, _set_grad, _GRAD.__delete__)

    def become(self, other: "ShardedTensor", label: str) -> None:
        """Takes the shape and the memory of another."""
        _DATA.__set__(self, other)
        self.__class__ = type(other)
        other.share_values_with(self)
        self.sharding, self.owner = other.sharding._replace(label=label), other.owner

    def share_values_with(self, other: "ShardedTensor") -> None:
        torch_private.set_shard(
            other, torch_private.local_tensor(self), torch_private.dtensor_spec(self)
        )

    def tolist(self) -> Any:
        is_traced = torch_private.is_tracing() and _is_called_by_forward()
        return Tensor.tolist(self if is_traced else self.detach().full_tensor())  # type: ignore[attr-defined]

    def numpy(self, *, force: bool = False) -> Any:
        array = Tensor.numpy(
            self if torch_private.is_tracing() else self.full_tensor(), force=force
        )
        if type(self) is not ShardedTensor or not self.sharding.is_replicated:
            array.flags.writeable = False  # it is a copy, so a write would be lost
        return array

    def data_ptr(self) -> int:
        """Returns the address of a replicated tensor's values, and raises for any other layout.

        A wrapper subclass would return 0, which Triton accepts and launches a kernel on.
        """
        null_pointer = Tensor.data_ptr(self)  # during capture, this starts the eager fallback
        if self.is_meta or torch_private.is_wrapper_subclass_probe(sys._getframe(1)):
            return null_pointer
        if type(self) is ShardedTensor and self.sharding.is_replicated:
            self.settle()
            shard = torch_private.local_tensor(self)
            strides = zip(self.shape, self.stride(), shard.stride(), strict=True)
            if all(size <= 1 or outer == inner for size, outer, inner in strides):
                return shard.data_ptr()
        raise NoDataPointerError(
            f"data_ptr: the sharded tensor {describe(self)} is not in one rank's memory, so a "
            "Triton or C++ kernel cannot read it. Pass tensor.full_tensor() for all its values, "
            "or tensor.to_local() for this rank's shard."
        )

    const_data_ptr = data_ptr

    # `torch.distributed.checkpoint` asks for these, and knows nothing of stages.

    def __create_write_items__(self, fqn: str, _: object) -> Any:
        own = None if self.sharding.is_elsewhere else _without_stage(self)
        return [] if own is None else own.__create_write_items__(fqn, own)

    def __create_chunk_list__(self) -> Any:
        return [] if self.sharding.is_elsewhere else _without_stage(self).__create_chunk_list__()

    def new_empty(self, *args: Any, **kwargs: Any) -> Tensor:
        """`async_save` builds its host copy from this result, and then copies the slots into it."""
        if not torch_private.is_checkpoint_stager(sys._getframe(1)):
            return super().new_empty(*args, **kwargs)
        self.settle()
        shard = torch.empty_like(torch_private.local_tensor(self), device="cpu")
        return _new(shard, torch_private.dtensor_spec(self), self.sharding, shard)

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if not self.ndim and not self.is_meta else repr(self)

    def __repr__(self) -> str:  # type: ignore[override]
        shard = torch_private.local_tensor(self)
        return f"ShardedTensor(shape={list(self.shape)}, placements={self.placements}, {shard=})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if not self.is_leaf:
            raise RuntimeError("Only leaves of autograd's graph support the deepcopy protocol.")
        new = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        vars(new).update(copy.deepcopy(vars(self), memo) if type(self) is type(new) else {})
        if not isinstance(self, nn.Parameter):  # which leaves its gradient behind
            new.grad = copy.deepcopy(self.grad, memo)
        return new

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if type(self) is not ShardedTensor or not self.sharding.is_replicated:
            raise ShardingError(
                "Pickling a sharded tensor, as torch.save does, would keep only this rank's piece. "
                "Call shardwright.save_checkpoint, export or gather, on every rank."
            )
        plain = self.to_local().detach().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, nn.Parameter)
        plain = nn.Parameter(plain, self.requires_grad) if is_parameter else plain
        return plain.__reduce_ex__(protocol)


# `async_save` reads only the most derived `__slots__`, and would not copy the shard.
ShardedTensor.__slots__ += tuple(DTensor.__slots__)  # type: ignore[assignment]


def _is_called_by_forward() -> bool:
    """Some models unwrap any `DTensor` that they meet, and must then get what one device has."""
    is_inside = RUNNING.caller is not Caller.USER or torch_private.is_tracing()
    return is_inside and is_users(sys._getframe(2).f_code.co_filename)


def _as_torchs_own(x: ShardedTensor) -> Any:
    """An asynchronous checkpoint hands each rank's shards to a process of that rank."""
    if x.sharding.stage:
        raise ShardingError("A tensor on one stage cannot be sent away. Use save_checkpoint.")
    return _without_stage(x).__reduce_ex__(2)


def _without_stage(x: ShardedTensor) -> DTensor:
    spec = spec_of(x.sharding.with_dims(on_stage(x.sharding.dims, None)), x)
    return torch_private.wrap_dtensor(DTensor, x.to_local().detach(), spec)


ForkingPickler.register(ShardedTensor, _as_torchs_own)


def _new(shard: Tensor, spec: Any, sharding: Sharding, owner: Tensor) -> ShardedTensor:
    new = torch_private.wrap_dtensor(ShardedTensor, shard, spec)
    new.sharding, new.owner = sharding, owner
    return new


_placements = lru_cache(maxsize=4096)(torch_placements)


def spec_of(sharding: Sharding, like: Tensor) -> Any:
    mesh, placements = sharding.mesh_ctx.mesh, _placements(sharding.dims)
    return _spec(mesh, placements, like.shape, like.stride(), like.dtype)


def _meta_like(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def dense_strides(x: Tensor, memory_format: torch.memory_format | None = None) -> tuple[int, ...]:
    """Those of a copy of `x`."""
    return torch.empty_like(_meta_like(x), memory_format=memory_format).stride()


def wrap(
    shard: Tensor, shape: Sequence[int], sharding: Sharding, strides: Sequence[int] | None = None
) -> ShardedTensor:
    """Outside autograd. `strides` leave no gaps, and are by default contiguous."""
    shard = shard.resolve_conj().resolve_neg()
    if strides is None:
        shard, like = shard.contiguous(), torch.empty(shape, dtype=shard.dtype, device="meta")
    else:
        order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        shard = shard.permute(order).contiguous().permute([*map(order.index, range(len(shape)))])
        like = torch.empty_strided(shape, strides, dtype=shard.dtype, device="meta")
    return _new(shard, spec_of(sharding, like), sharding, shard)


def wrap_view(shard: Tensor, like: Tensor, sharding: Sharding, owner: Tensor) -> ShardedTensor:
    """For a shard that must not be copied. `like` has the full shape, strides and offset."""
    new = torch_private.wrapper_like(ShardedTensor, like, shard.device)
    torch_private.set_shard(new, shard, spec_of(sharding, like))
    new.sharding, new.owner = sharding, owner
    return new


def adopted(x: Tensor, mesh_ctx: MeshContext) -> Tensor:
    """A plain tensor, or one of ours on this mesh. A `DTensor` of any other kind is converted."""
    if not isinstance(x, DTensor):
        return x
    if isinstance(x, ShardedTensor):
        own = x.sharding.mesh_ctx
        return x if own is mesh_ctx or own.mesh == mesh_ctx.mesh else x.full_tensor()
    try:
        dims = dtensor_dims(x, mesh_ctx.mesh, mesh_ctx.axes)
    except ShardingError:
        return torch_private.waited(x.full_tensor())
    return from_shard(torch_private.waited(x.to_local()), x.shape, Sharding(mesh_ctx, dims))


def shard_in(x: Tensor, target: Sharding) -> Tensor:
    """This rank's shard of `x` in that layout. A plain tensor counts as replicated."""
    mesh_ctx, x = target.mesh_ctx, adopted(x, target.mesh_ctx)
    source = x.sharding if isinstance(x, ShardedTensor) else Sharding.replicated(mesh_ctx)
    shard, shape = x.to_local() if isinstance(x, ShardedTensor) else x, tuple(x.shape)
    if source.dims == target.dims:
        return shard
    plan = plan_between(source.dims, target.dims, shape, mesh_ctx)
    if communicates(plan) and not x.is_meta:
        agree(mesh_ctx, {"the tensor that they read": describe(x)})
    return move(shard, plan, mesh_ctx)


def describe(x: Tensor) -> str:
    label = x.sharding.label if isinstance(x, ShardedTensor) else ""
    return f"{x.dtype} {list(x.shape)}{f' from {label}' * bool(label)}"


def resharded(x: Tensor, target: Sharding) -> ShardedTensor:
    return from_shard(shard_in(x, target), x.shape, target)


def shard_gradient(gradient: Tensor, target: Sharding) -> Tensor:
    """As `shard_in`. With local batches, a non-DTensor gradient is averaged over the ranks."""
    mesh_ctx = target.mesh_ctx
    if isinstance(gradient, DTensor) or not mesh_ctx.has_local_batches:
        return shard_in(gradient, target)
    agree(mesh_ctx, {"the gradient that they average": f"{describe(gradient)} of {target.label}"})
    forward, backward = plan_local_use(target.dims, tuple(gradient.shape), mesh_ctx)
    return redistribute(Redistribution(backward, forward), gradient.to(mesh_ctx.device))


def distribute(full: Tensor, sharding: Sharding) -> ShardedTensor:
    """A copy of this rank's shard of a tensor that is the same on all ranks, outside autograd."""
    shard = shard_in(full.detach(), sharding).clone(memory_format=torch.contiguous_format)
    return wrap(shard, full.shape, sharding)


def from_shard(shard: Tensor, shape: Sequence[int], sharding: Sharding) -> ShardedTensor:
    """As `wrap`, but differentiable."""
    if shard.requires_grad and torch.is_grad_enabled():
        return _FromShard.apply(shard, shape, sharding)
    return wrap(shard.detach(), shape, sharding)


def from_local(
    shard: Tensor, shape: Sequence[int], dims: DTensorDims, mesh_ctx: MeshContext, label: str = ""
) -> ShardedTensor:
    return from_shard(shard, shape, Sharding(mesh_ctx, dims, label).with_dims(dims))


class _FromShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, shard: Tensor, shape: Sequence[int], sharding: Sharding) -> Tensor:
        ctx.sharding = sharding
        ctx.set_materialize_grads(False)
        return wrap(shard.detach(), shape, sharding)

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor | None) -> tuple[Tensor | None, None, None]:
        mesh_ctx = ctx.sharding.mesh_ctx
        if not (mesh_ctx.control.is_in_step or mesh_ctx.has_local_batches):
            log_gradient(mesh_ctx.control, grad)
        return None if grad is None else shard_gradient(grad, ctx.sharding.reduced()), None, None


class _GatherForLocalUse(torch.autograd.Function):
    """Backward passes this rank's gradient on, to be averaged where it reaches a parameter."""

    @staticmethod
    def forward(ctx: Ctx, x: ShardedTensor) -> Tensor:
        return x.full_tensor().detach()

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> Tensor:
        return grad


class _ToShard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, x: ShardedTensor, of_gradient: Sharding) -> Tensor:
        ctx.shape, ctx.given, ctx.wanted = x.shape, of_gradient, x.sharding.reduced()
        ctx.set_materialize_grads(False)
        return torch_private.local_tensor(x).detach()

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor | None) -> tuple[Tensor | None, None]:
        if grad is None:
            return None, None
        # A copy, since autograd may keep it as `.grad` while others still point at the shard.
        given = from_shard(grad.clone(), ctx.shape, ctx.given)
        return given if ctx.given == ctx.wanted else resharded(given, ctx.wanted), None

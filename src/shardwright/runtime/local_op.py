"""One op on this rank, where calling it directly on the local shards would not do."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from shardwright.comm.mesh_context import MeshContext
from shardwright.compiler.compiler import Compiler
from shardwright.layout.placements import (
    FactorShard,
    Layout,
    Unsharded,
    held,
    local_shape,
    replicated,
)
from shardwright.layout.redistribute import Move
from shardwright.runtime.comm_steps import CommStep
from shardwright.runtime.redistribute import (
    Redistribution,
    plan_redistribution,
    redistribute,
    redistribute_no_grad,
)
from shardwright.runtime.rng import seeded
from shardwright.utils.autograd import Ctx
from shardwright.utils.trees import leaves, map_leaves


@dataclass(eq=False)
class LocalOp:
    """An op with the shapes and layouts of its operands and then results, numbered as in rules."""

    op: Any
    mesh_ctx: MeshContext
    shapes: Sequence[tuple[int, ...]]  # of the full tensors
    layouts: Sequence[Layout]
    dtypes: Sequence[torch.dtype]  # of the results
    single: bool  # the op returns a tensor, not a sequence of them
    kernel: Callable[..., Tensor | Sequence[Tensor]] | None = None
    skips_when_empty: bool = False  # many kernels reject, or crash on, a tensor without elements
    contiguous: Sequence[bool] = ()  # operands to make so, for ops that may rely on it
    autocast: torch.dtype | None = None
    split_axes: Sequence[int] = ()  # ranks that differ on these draw different random numbers
    differentiable: Sequence[bool] = ()  # of the results
    has_bias: bool = False
    compiler: Compiler | None = None  # for kernels that compile parts of themselves
    memo: dict[Hashable, Any] = field(default_factory=dict)  # for what a kernel works out once

    def local_shape(self, tensor: int) -> tuple[int, ...]:
        return local_shape(
            self.shapes[tensor], self.layouts[tensor], self.mesh_ctx.shape, self.mesh_ctx.coordinate
        )

    @cached_property
    def is_idle(self) -> bool:
        tensors = range(len(self.shapes)) if self.skips_when_empty else ()
        return any(0 in self.local_shape(t) and 0 not in self.shapes[t] for t in tensors)

    def axes(self, tensor: int, dims: Iterable[int]) -> list[int]:
        """Those that split the tensor along one of `dims`."""
        layout, wanted = self.layouts[tensor], set(dims)
        return [
            axis for axis, p in enumerate(layout) if isinstance(p, FactorShard) and p.dim in wanted
        ]

    def span(self, tensor: int, dim: int, coordinate: Sequence[int] | None = None) -> range:
        """The indices that a rank holds of a dim that is split into one run per rank."""
        shape, layout, mesh = self.shapes[tensor], self.layouts[tensor], self.mesh_ctx.shape
        coordinate = coordinate or self.mesh_ctx.coordinate
        innermost = {
            p[:3]: a for a, p in enumerate(layout) if isinstance(p, FactorShard) and p.dim == dim
        }
        start = sum(
            held(layout, axis, shape[dim] // (outer * inner), mesh, coordinate).start * inner
            for (_, outer, inner), axis in innermost.items()
        )
        return range(start, start + local_shape(shape, layout, mesh, coordinate)[dim])

    def local_index(self, tensor: int, dim: int) -> Tensor:
        """For each index of the full dim, where it lies in this rank's shard; -1 if elsewhere."""
        if (tensor, dim) not in self.memo:
            size, device = self.shapes[tensor][dim], self.mesh_ctx.device
            axes = self.axes(tensor, [dim])
            layout = tuple(
                p._replace(dim=0)
                if isinstance(p, FactorShard) and axis in axes
                else Unsharded.REPLICATE
                for axis, p in enumerate(self.layouts[tensor])
            )
            redistribution = plan_redistribution(
                replicated(self.mesh_ctx.shape), layout, (size,), self.mesh_ctx
            )
            with torch.inference_mode(False):
                own = redistribute_no_grad(
                    torch.arange(size, device=device), redistribution.forward
                )
                table = torch.full((size,), -1, device=device)
                self.memo[tensor, dim] = table.index_copy(
                    0, own, torch.arange(len(own), device=device)
                )
        return self.memo[tensor, dim]

    def all_gather_stacked(self, x: Tensor, axes: Sequence[int], *, used_alike: bool) -> Tensor:
        """Stacks `x` from all ranks along `axes`. Unless they go on to do the same with it, its
        gradient is summed over them."""
        x = x[None]
        for group in (self.mesh_ctx.groups[axis] for axis in axes):
            factors, stacked = [group.size, x.numel()], [group.size * len(x), *x.shape[1:]]
            forward = CommStep(Move.ALL_GATHER, group, factors, 0, None, stacked)
            backward = CommStep(
                Move.SLICE if used_alike else Move.REDUCE_SCATTER, group, factors, None, 0, x.shape
            )
            x = redistribute(Redistribution((forward,), (backward,)), x)
        return x


def run_local(
    local_op: LocalOp, seed: int | None, /, *args: object, **kwargs: object
) -> Tensor | Sequence[Tensor]:
    if local_op.is_idle:
        if not local_op.has_bias or 0 in local_op.local_shape(-1):
            return _zeros_for_empty_shard(local_op, args, kwargs)
        # This rank adds nothing to the sum, but must still work out the bias's full gradient.
        args = map_leaves(_with_one_zero, args)
    if local_op.contiguous:
        flags = iter(local_op.contiguous)
        args, kwargs = map_leaves(
            lambda x: x.contiguous() if isinstance(x, Tensor) and next(flags) else x, (args, kwargs)
        )
    if seed is None and local_op.autocast is None:
        return (
            local_op.kernel(local_op, *args, **kwargs)
            if local_op.kernel
            else local_op.op(*args, **kwargs)
        )
    with ExitStack() as stack:
        device = local_op.mesh_ctx.device
        if seed is not None:
            shard = (local_op.mesh_ctx.coordinate[axis] for axis in local_op.split_axes)
            stack.enter_context(seeded(device, seed, *shard))
        if local_op.autocast:
            stack.enter_context(torch.autocast(device.type, local_op.autocast, cache_enabled=False))
        return (
            local_op.kernel(local_op, *args, **kwargs)
            if local_op.kernel
            else local_op.op(*args, **kwargs)
        )


def _with_one_zero(x: object) -> object:
    if not isinstance(x, Tensor) or x.numel():
        return x
    return zeros_from([x], [max(size, 1) for size in x.shape], x.dtype)


def zeros_from(operands: Sequence[Tensor], shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Zeros whose backward reaches `operands`, so this rank joins the collectives behind them."""
    tracked = [x for x in operands if x.requires_grad]
    return _Zeros.apply(shape, dtype, operands[0].device, *tracked)


class _Zeros(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Ctx, shape: Sequence[int], dtype: torch.dtype, device: torch.device, *operands: Tensor
    ) -> Tensor:
        ctx.operands = [(x.shape, x.dtype) for x in operands]
        return torch.zeros(shape, dtype=dtype, device=device)

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> tuple[Tensor | None, ...]:
        zeros = (zeros_from([grad], shape, dtype) for shape, dtype in ctx.operands)
        return None, None, None, *zeros


def _zeros_for_empty_shard(
    local_op: LocalOp, args: Sequence[object], kwargs: Mapping[str, object]
) -> Tensor | list[Tensor]:
    operands = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
    results = [
        zeros_from(
            operands if tracked else [operands[0].detach()],
            local_op.local_shape(len(operands) + i),
            dtype,
        )
        for i, (dtype, tracked) in enumerate(
            zip(local_op.dtypes, local_op.differentiable, strict=True)
        )
    ]
    return results[0] if local_op.single else results

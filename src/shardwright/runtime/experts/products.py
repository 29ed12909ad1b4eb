"""Multiplies each expert's run of rows by its matrix, differentiably."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.compiler.gradient_sinks import GradientRoute, GradientSink, get_gradient_sink
from shardwright.ir.experts import Experts
from shardwright.runtime.grouped_mm import ALIGNMENT, aligned, aligned_product
from shardwright.utils.autograd import Ctx

_WITH_GROUPED_KERNEL = (9, 10)  # CUDA capabilities; elsewhere torch loops, after a wait of its own
_MOST_GROUPS = 1023  # that this kernel takes
Queue = list[tuple[int, Callable[[], Tensor]]]  # parts of a gradient, each with its backward's id


def has_grouped_kernel(op: Experts, held: Sequence[Tensor]) -> bool:
    """Whether the experts can run without the host knowing how many rows each has."""
    matrices = [x for x in held[: op.stacks] if x.ndim == 3 and x.shape[1] > 1]
    return (
        op.is_grouped
        and held[0].is_cuda
        and torch.version.hip is None  # AMD's GPUs report capability 9 too, but torch loops there
        and len(held[0]) <= _MOST_GROUPS
        and torch.cuda.get_device_capability(held[0].device)[0] in _WITH_GROUPED_KERNEL
        and all(x.dtype == torch.bfloat16 and x.numel() for x in matrices)
        and not any(size * x.itemsize % ALIGNMENT for x in matrices for size in x.shape[1:])
    )


class Runs(NamedTuple):
    """Where the rows of each expert end, for one kernel, or else their numbers, for a loop."""

    ends: Tensor | None = None
    sizes: Sequence[int] = ()

    def times(self, rows: Tensor, stack: Tensor) -> Tensor:
        if self.ends is not None:
            return aligned_product(torch_private.GROUPED_PRODUCT, rows, stack, self.ends)
        out, sizes = rows.new_empty(len(rows), stack.shape[2]), list(self.sizes)
        each = zip(sizes, rows.split(sizes), stack.unbind(), out.split(sizes), strict=True)
        for size, run, matrix, into in each:
            if size:
                torch.mm(run, matrix, out=into)
        return out

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        """A stack of `left.T @ right`."""
        if self.ends is not None:
            return torch_private.GROUPED_PRODUCT(aligned(left).T, aligned(right), self.ends)
        sizes = list(self.sizes)
        out = left.new_empty(len(sizes), left.shape[1], right.shape[1])
        for a, b, into in zip(
            left.T.split(sizes, 1), right.split(sizes), out.unbind(), strict=True
        ):
            torch.mm(a, b, out=into)
        return out


class GraphRuns(NamedTuple):
    """`Runs` in a compiled graph. `ends` on the CPU selects the loop."""

    ends: Tensor

    def times(self, rows: Tensor, stack: Tensor) -> Tensor:
        return _GROUPED_MATMUL(rows, stack, *self)

    def outer(self, left: Tensor, right: Tensor) -> Tensor:
        return _GROUPED_OUTER(left, right, *self)


def _to_runs(ends: Tensor) -> Runs:
    if ends.is_cpu:
        return Runs(sizes=[stop - start for start, stop in pairwise([0, *ends.tolist()])])
    return Runs(ends)


def _run_grouped_matmul(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    return _to_runs(ends).times(rows, stack).contiguous()


def _run_grouped_outer(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return _to_runs(ends).outer(left, right).contiguous()


_LIBRARY = torch.library.Library("shardwright", "FRAGMENT")
_LIBRARY.define("grouped_matmul(Tensor rows, Tensor stack, Tensor ends) -> Tensor")
_LIBRARY.define("grouped_outer(Tensor left, Tensor right, Tensor ends) -> Tensor")
_GROUPED_MATMUL = torch.ops.shardwright.grouped_matmul.default
_GROUPED_OUTER = torch.ops.shardwright.grouped_outer.default
_LIBRARY.impl(_GROUPED_MATMUL, _run_grouped_matmul, "CompositeExplicitAutograd")
_LIBRARY.impl(_GROUPED_OUTER, _run_grouped_outer, "CompositeExplicitAutograd")


@torch.library.register_fake(_GROUPED_MATMUL, lib=_LIBRARY)
def _grouped_matmul_fake(rows: Tensor, stack: Tensor, *_: object) -> Tensor:
    return rows.new_empty(rows.shape[0], stack.shape[2])


@torch.library.register_fake(_GROUPED_OUTER, lib=_LIBRARY)
def _grouped_outer_fake(left: Tensor, right: Tensor, ends: Tensor, *_: object) -> Tensor:
    return left.new_empty(ends.shape[0], left.shape[1], right.shape[1])


class _LateGradient(GradientSink):
    """Queues the parts of a stack's gradient."""

    route = GradientRoute(deferred_op=_GROUPED_OUTER)

    def __init__(self) -> None:
        self.queue: Queue = []

    def receive_gradient(self, *operands: Tensor) -> None:
        self.queue.append((torch_private.backward_id(), partial(_GROUPED_OUTER, *operands)))


def project_runs(runs: Runs | GraphRuns, rows: Tensor, stack: Tensor, transposes: bool) -> Tensor:
    sink = get_gradient_sink(stack)
    queue = sink.queue if isinstance(sink, _LateGradient) else None
    return _Product.apply(runs, transposes, queue, rows, stack)


def with_late_gradient(stack: Tensor) -> Tensor:
    """Its gradient is worked out only when backward gets back to this call. Whatever forward does
    between here and the products, such as to wait for tokens, then comes first in backward."""
    if not (stack.requires_grad and torch.is_grad_enabled()):
        return stack
    sink = _LateGradient()
    late = _Late.apply(sink.queue, stack)
    sink.attach_to(late)
    return late


class _Late(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, queue: Queue, stack: Tensor) -> Tensor:
        ctx.queue = queue
        ctx.set_materialize_grads(False)
        return stack.detach()

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor | None) -> tuple[None, Tensor | None]:
        # An earlier backward that did not want this gradient has left its parts behind.
        due = [make for number, make in ctx.queue if number == torch_private.backward_id()]
        ctx.queue.clear()
        if not due:
            return None, grad
        total = reduce(Tensor.add_, (due.pop()() for _ in range(len(due))))
        return None, total if grad is None else total + grad


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Ctx, runs: Runs, transposes: bool, queue: Queue | None, rows: Tensor, stack: Tensor
    ) -> Tensor:
        ctx.runs, ctx.transposes, ctx.queue = runs, transposes, queue
        *_, to_rows, to_stack = ctx.needs_input_grad
        ctx.save_for_backward(rows if to_stack else None, stack if to_rows else None)  # type: ignore[arg-type]
        return runs.times(rows, stack.mT if transposes else stack)

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> tuple[Tensor | None, ...]:
        (rows, stack), runs = ctx.saved_tensors, ctx.runs
        to_rows = to_stack = None
        if stack is not None:
            to_rows = _Product.apply(runs, not ctx.transposes, None, grad, stack)
        if rows is not None:
            make = partial(_Outer.apply, runs, *((grad, rows) if ctx.transposes else (rows, grad)))
            if ctx.queue is None:
                to_stack = make()
            else:
                ctx.queue.append((torch_private.backward_id(), make))
        return None, None, None, to_rows, to_stack


class _Outer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, runs: Runs, left: Tensor, right: Tensor) -> Tensor:
        ctx.runs = runs
        ctx.save_for_backward(left, right)
        return runs.outer(left, right)

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> tuple[None, Tensor, Tensor]:
        (left, right), runs = ctx.saved_tensors, ctx.runs
        return None, project_runs(runs, right, grad, True), project_runs(runs, left, grad, False)

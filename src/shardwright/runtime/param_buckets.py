"""Ties a `ParameterGroup`'s gather and reduction to autograd, for one call of a program.

A bucket is prefetched a block before it is needed, and unsharded when it is. Backward
runs the same two points in reverse, so gradients are reduced behind the next block's backward.
A bucket that takes several collectives each way starts a block earlier for each, and advances.
"""

import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.compiler.gradient_sinks import GradientRoute, GradientSink
from shardwright.errors import ShardingError
from shardwright.runtime import deferred_grads
from shardwright.runtime.async_redistribute import AsyncRedistribute
from shardwright.runtime.call_record import get_call_record
from shardwright.runtime.parameter_group import ParameterGroup, ParameterSpec
from shardwright.runtime.redistribute import Redistribution, redistribute, redistribute_no_grad
from shardwright.runtime.tensor.sharded import ShardedTensor, from_shard
from shardwright.runtime.tensor.write_clock import WRITE_CLOCK
from shardwright.utils.autograd import Ctx

CHANGED_SINCE_FORWARD = "Weights changed between a forward and its backward, which needs them."


Kept = dict[Hashable, tuple[object, list[Tensor]]]


class _Kept(threading.local):
    """Gathered weights that last from one call to the next, and the bytes that more may take."""

    buckets: Kept | None = None
    room = 0
    tracks = False  # calls with gradients keep them too


GroupReplacer = Callable[[ParameterGroup, Sequence[Tensor]], ParameterGroup]


class _Replacement(threading.local):
    replace_group: GroupReplacer | None = None


_KEPT, _REPLACEMENT = _Kept(), _Replacement()


@contextmanager
def replace_groups(replace_group: GroupReplacer) -> Iterator[None]:
    """Inside, each new bucket uses what `replace_group` returns for its group and parameters."""
    previous, _REPLACEMENT.replace_group = _REPLACEMENT.replace_group, replace_group
    try:
        yield
    finally:
        _REPLACEMENT.replace_group = previous


@contextmanager
def keeping_gathered(room: int, in_training: Kept | None = None) -> Iterator[None]:
    """Inside, calls without gradients gather a weight only once, unless it changes.

    With `in_training`, all calls do, and the weights last as long as that does.
    """
    before = _KEPT.buckets, _KEPT.room, _KEPT.tracks
    if before[0] is not None and in_training is None:
        yield
        return
    _KEPT.buckets = {} if in_training is None else in_training
    _KEPT.room, _KEPT.tracks = room, in_training is not None
    try:
        yield
    finally:
        _KEPT.buckets, _KEPT.room, _KEPT.tracks = before


class ParamBucket:
    """Parameters that are all-gathered together, and their gradients, during one step."""

    def __init__(
        self,
        group: ParameterGroup,
        parameters: Sequence[Tensor],
        previous: "ParamBucket | None",
        recomputed: bool,
        delay: int,
    ) -> None:
        """The gather starts after `delay` advances."""
        self.group, self.parameters = group, parameters
        self.members = list(zip(parameters, group.specs, strict=True))
        self.sinks: dict[int, _WideGradient] = {}  # by member
        self.previous = previous
        self.call_record = get_call_record()
        if self.call_record:
            self.call_record.buckets.add(self)
        self.needs_regather = recomputed and torch.is_grad_enabled()  # in backward
        self.gathered: dict[torch.UntypedStorage, int] = {}  # each copy, and a member in it
        self.was_gathered = False
        self.reduction: AsyncRedistribute | None = None
        self._gather: AsyncRedistribute | None = None
        self._versions = torch_private.list_versions(parameters)
        self._write_time = WRITE_CLOCK.time
        self._key: Hashable = None
        self._kept = _KEPT.buckets  # a recomputation may come on another thread
        if self._kept is not None and (_KEPT.tracks or not torch.is_grad_enabled()):
            used = ((id(p), entry.layout, entry.compute_dtype) for p, entry in self.members)
            self._key = (*used, *self._versions)
        self._is_kept, self._delay = self._key in (_KEPT.buckets or ()), delay + 1
        self.advance()

    def advance(self) -> None:
        self._delay -= 1
        if self._gather is not None:
            self._gather.advance()
        elif not (self._delay or self._is_kept):
            self._start_gather()

    def _start_gather(self) -> None:
        if self._gather is None:
            self._gather = self.group.start_gather(self.parameters)

    def find_changed_members(self) -> list[int]:
        """Autograd cannot: what it saved is a shard or a copy, with a version of its own."""
        versions = torch_private.list_versions(self.parameters)
        if versions == self._versions and WRITE_CLOCK.time == self._write_time:
            return []
        return [
            index
            for index, (p, spec) in enumerate(self.members)
            if versions[index] != self._versions[index]
            or WRITE_CLOCK.is_stale(p, self._write_time, spec.is_copied(p.dtype))
        ]

    def wait(self) -> list[Tensor]:
        if self._key is None or self._kept is None:
            return self._wait()
        if self._gather is None:
            return self._kept[self._key][1]
        tensors = self._wait()
        # By the full sizes, so that all ranks keep the same ones.
        size = sum(
            p.numel() * entry.compute_dtype.itemsize
            for p, entry in self.members
            if entry.is_copied(p.dtype)
        )
        if size <= _KEPT.room:
            self._kept[self._key] = self.members, tensors  # whose ids must stay taken
            _KEPT.room -= size
        return tensors

    def _wait(self) -> list[Tensor]:
        if self.was_gathered and self.find_changed_members():
            raise ShardingError(CHANGED_SINCE_FORWARD)
        self._start_gather()
        assert self._gather is not None
        gather, self._gather = self._gather, None
        if self.was_gathered and self.previous and self.previous.needs_regather:
            self.previous._start_gather()
        self.was_gathered = True
        return gather.finish()

    def regather(self, _: Tensor) -> None:
        """Refills the storages that `reshard_after_forward` freed, which autograd has saved."""
        if self.needs_regather:
            self.needs_regather = False
            with torch.no_grad():
                again = self.wait()
            for storage, index in self.gathered.items():
                torch_private.take_memory(storage, again[index].untyped_storage())
            self.gathered = {}


class _WideGradient(GradientSink):
    """Takes a gradient that a matmul has written directly in the dtype of the reduction."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.route = GradientRoute(dtype=dtype)
        self._backward_id = -1
        self._gradient: Tensor | None = None

    def receive_gradient(self, *tensors: Tensor) -> None:
        total = self.add_to(tensors[0])
        self._backward_id, self._gradient = torch_private.backward_id(), total

    def add_to(self, gradient: Tensor | None) -> Tensor | None:
        """Returns the sum of `gradient` and what the running backward has delivered."""
        received, self._gradient = self._gradient, None
        if received is None or self._backward_id != torch_private.backward_id():
            return gradient
        return received if gradient is None else received.add_(gradient)


class _Prefetch(torch.autograd.Function):
    """Its backward waits for the bucket's gradient reduction."""

    @staticmethod
    def forward(ctx: Ctx, bucket: ParamBucket, *parameters: Tensor) -> Tensor:
        ctx.bucket = bucket
        return torch.empty(0, device=parameters[0].device)

    @staticmethod
    def backward(ctx: Ctx, _: Tensor) -> tuple[Tensor | None, ...]:
        bucket = ctx.bucket
        reduced, bucket.reduction = bucket.reduction.finish(), None
        return None, *map(
            wrap_gradient, reduced, bucket.parameters, bucket.group.owns_reduced_gradient
        )


class _Advance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, bucket: ParamBucket, token: Tensor) -> Tensor:
        ctx.bucket = bucket
        return token.detach()

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> tuple[None, Tensor]:
        ctx.bucket.reduction.advance()
        return None, grad


class _Unshard(torch.autograd.Function):
    """Its backward starts the bucket's gradient reduction."""

    @staticmethod
    def forward(
        ctx: Ctx, bucket: ParamBucket, token: Tensor, tensors: list[Tensor]
    ) -> tuple[Tensor, ...]:
        ctx.bucket, ctx.token = bucket, token.detach()
        ctx.set_materialize_grads(False)  # an unused weight has no gradient, as on one device
        out = tuple(x.detach() for x in tensors)
        pairs = zip(out, bucket.members, strict=True)
        ctx.mark_non_differentiable(
            *(x for x, (parameter, _) in pairs if not parameter.requires_grad)
        )
        return out

    @staticmethod
    def backward(ctx: Ctx, *gradients: Tensor | None) -> tuple[None, Tensor, None]:
        bucket, grads = ctx.bucket, list(gradients)
        for index, sink in bucket.sinks.items():
            grads[index] = sink.add_to(grads[index])
        if unused := bucket.call_record and bucket.call_record.unused_parameter_ids:
            pairs = zip(bucket.parameters, grads, strict=True)
            grads = [None if id(parameter) in unused else grad for parameter, grad in pairs]
        for index in bucket.find_changed_members():
            parameter, spec = bucket.members[index]
            if spec.is_saved and (grads[index] is not None or not parameter.requires_grad):
                raise ShardingError(CHANGED_SINCE_FORWARD)
        deferred_grads.enter_backward()
        if torch.is_grad_enabled():  # `create_graph`: the reduction itself must be differentiable
            if bucket.group.is_negotiated:
                raise ShardingError(
                    "create_graph=True for weights needs all ranks to run the same captured ops."
                )
            reduced = [
                grad if grad is None else _reduce_with_history(grad, entry)
                for grad, (_, entry) in zip(grads, bucket.members, strict=True)
            ]
            bucket.reduction = AsyncRedistribute(reduced, [()] * len(reduced))
            return None, ctx.token, None
        may_defer = deferred_grads.is_active() and not bucket.group.is_negotiated
        for index, (parameter, spec) in enumerate(bucket.members if may_defer else ()):
            if spec.redistribution.backward and (grad := grads[index]) is not None:
                reduce = partial(
                    _reduce, parameter, spec, bucket.group.owns_reduced_gradient[index]
                )
                grad = grad.to(spec.reduce_dtype)
                grads[index] = deferred_grads.combine(parameter, spec.layout, grad, reduce)
        bucket.reduction = bucket.group.start_reduction(grads)
        return None, ctx.token, None


def _reduce_with_history(grad: Tensor, spec: ParameterSpec) -> Tensor:
    forward, backward = spec.redistribution
    return redistribute(Redistribution(backward, forward), grad.to(spec.reduce_dtype))


def wrap_gradient(grad: Any, parameter: Tensor, is_owned: bool) -> Any:
    """Autograd keeps a new tensor as `.grad` without a copy, and later adds to it in place."""
    if grad is None:
        return None
    if not (is_owned and grad.dtype == parameter.dtype and grad.is_contiguous()):
        grad = grad.to(parameter.dtype, copy=True, memory_format=torch.contiguous_format)
    if not isinstance(parameter, ShardedTensor):
        return grad
    if grad.requires_grad:
        return from_shard(grad, parameter.shape, parameter.sharding)
    return parameter.like(grad)


def _reduce(parameter: Tensor, spec: ParameterSpec, is_owned: bool, grad: Tensor) -> Tensor:
    return wrap_gradient(
        redistribute_no_grad(grad, spec.redistribution.backward), parameter, is_owned
    )


def get_local_weights(*parameters: Tensor) -> list[Tensor]:
    """Takes the place of a bucket on one device, where no weight is cast."""
    return [x.to_local() if type(x) is ShardedTensor else x for x in parameters]


def prefetch(
    group: ParameterGroup,
    previous: ParamBucket | None,
    recomputed: bool,
    delay: int,
    *parameters: Tensor,
) -> tuple[ParamBucket, Tensor | None]:
    """The token is an empty tensor that ties the two points together for autograd."""
    if _REPLACEMENT.replace_group is not None:
        group = _REPLACEMENT.replace_group(group, parameters)
    with torch_private.hidden_from_policies():
        bucket = ParamBucket(group, parameters, previous, recomputed, delay)
    return bucket, _Prefetch.apply(bucket, *parameters) if torch.is_grad_enabled() else None


def advance(bucket: ParamBucket, token: Tensor | None) -> Tensor | None:
    with torch_private.hidden_from_policies():
        bucket.advance()
    return _Advance.apply(bucket, token) if torch.is_grad_enabled() else None


def unshard(bucket: ParamBucket, token: Tensor, will_reshard: bool) -> tuple[Tensor, ...]:
    with torch_private.hidden_from_policies():
        tensors = bucket.wait()
    if not torch.is_grad_enabled():
        return tuple(tensors)
    # Under hooks for saved tensors, what autograd saves may be other tensors than these.
    if will_reshard and not torch_private.saved_tensors_are_hooked():
        bucket.gathered = {x.untyped_storage(): index for index, x in enumerate(tensors)}
        for parameter in bucket.parameters:
            bucket.gathered.pop(torch_private.piece_of(parameter).untyped_storage(), None)
    weights = _Unshard.apply(bucket, token, tensors)
    for index, spec in enumerate(bucket.group.specs):
        if spec.reduce_dtype != spec.compute_dtype and weights[index].requires_grad:
            bucket.sinks.setdefault(index, _WideGradient(spec.reduce_dtype)).attach_to(
                weights[index]
            )
    return weights


def reshard_after_forward(bucket: ParamBucket, *outputs: object) -> None:
    """Frees a block's gathered weights until the gradient of one of its outputs is ready."""
    tensors = [x for x in outputs if isinstance(x, Tensor)]
    tracked = [x for x in tensors if x.requires_grad]
    if not tracked or any(x.untyped_storage() in bucket.gathered for x in tensors):
        bucket.gathered = {}
    if bucket.gathered:
        for storage in bucket.gathered:
            storage.resize_(0)
        bucket.needs_regather = True
        for x in tracked:
            x.register_hook(bucket.regather)

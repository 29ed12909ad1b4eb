"""The body of one call as a single step of autograd, from feeds and weights to crossings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.checksums import checksum
from shardwright.compiler.compiler import Compiler
from shardwright.errors import ShardingError
from shardwright.ir.ops import Source
from shardwright.layout.redistribute import Move
from shardwright.pipeline.executor import Executor, Microbatch, Seeds, Stage
from shardwright.planner.spmd_program import Slot
from shardwright.planner.staged.batch_analysis import Join
from shardwright.planner.staged.batch_split import Part
from shardwright.planner.staged.estimate import Passes
from shardwright.planner.staged.schedules import BACKWARD, FORWARD
from shardwright.runtime.async_redistribute import AsyncRedistribute
from shardwright.runtime.call_record import get_call_record
from shardwright.runtime.comm_steps import CommStep, StageStep
from shardwright.runtime.param_buckets import CHANGED_SINCE_FORWARD
from shardwright.runtime.tensor.sharded import ShardedTensor
from shardwright.runtime.tensor.write_clock import WRITE_CLOCK
from shardwright.utils.autograd import Ctx

Key = tuple[int, int | None]  # a crossing, and the microbatch unless they are summed


@dataclass(eq=False)
class BodyCall:
    """One call, from its forward to its backward."""

    stage: Stage
    crossings: Sequence[tuple[Part, Slot]]
    reached: Callable[[frozenset[int]], set[Source]]  # by the gradients of these crossings
    parameters: Mapping[Source, ShardedTensor]
    microbatches: Sequence[Microbatch]
    shares: Sequence[float]  # of the batch, for each microbatch
    seed: int
    compiler: Compiler | None
    assumed: Mapping[Key, Tensor | None] | None = None  # the gradients, if the loss's is one
    scale: list[Tensor] = field(default_factory=list)  # the loss's own gradient, once it is known

    def __post_init__(self) -> None:
        self.keys: list[Key] = [
            (index, number)
            for index, (part, _) in enumerate(self.crossings)
            for number in (range(len(self.shares)) if part.split else [None])
        ]
        fed = [(s, n) for n, one in enumerate(self.microbatches) for s in one.feeds]
        self._tracked_feeds = [
            (s, n) for s, n in fed if self.microbatches[n].feeds[s].requires_grad
        ]
        self._trained = {s: p for s, p in self.parameters.items() if p.requires_grad}
        self._call_record = get_call_record()
        self._executor: Executor | None = None
        self._ready: list[Tensor | None] | None = None

    def discard_unused(self, gradients: Sequence[Tensor | None]) -> list[Tensor | None]:
        """Takes the result of `backward`, and removes the gradients that the `CallRecord` names."""
        unused = self._call_record.unused_parameter_ids if self._call_record else ()
        pairs = zip_longest(self._trained.values(), gradients)
        return [None if id(parameter) in unused else gradient for parameter, gradient in pairs]

    def run(self) -> dict[Key, Tensor]:
        """This rank's shards of the crossings."""
        feeds = [self.microbatches[n].feeds[s] for s, n in self._tracked_feeds]
        made = _Body.apply(self, *self._trained.values(), *feeds)
        return dict(zip(self.keys, made, strict=True))

    def _versions(self) -> list[object]:
        feeds = (x for one in self.microbatches for x in one.feeds.values())
        return [*torch_private.list_versions([*self.parameters.values(), *feeds])]

    def _new_executor(self) -> Executor:
        return Executor(self.stage, self.parameters, self.microbatches, self.seed, self.compiler)

    def forward(self) -> list[Tensor]:
        executor, passes = self._new_executor(), self.stage.estimate.passes
        self._seen, self._write_time = self._versions(), WRITE_CLOCK.time
        if self.assumed is not None:
            executor.run(FORWARD + BACKWARD, self._seeds(self.assumed))
            self._ready = self._gradients(executor, self.assumed)
        else:
            executor.run(FORWARD, keeps=passes is Passes.KEPT)
            self._executor = executor if passes is Passes.KEPT else None
        return self._joined(executor)

    def backward(self, grads: Mapping[Key, Tensor | None]) -> list[Tensor | None]:
        if torch.is_grad_enabled():
            raise ShardingError(
                "Second derivatives do not pass through microbatches or stages. Pass "
                "microbatches=1, and roles without a pipeline."
            )
        if WRITE_CLOCK.time != self._write_time and any(
            WRITE_CLOCK.is_stale(x, self._write_time, True) for x in self.parameters.values()
        ):
            raise ShardingError(CHANGED_SINCE_FORWARD)
        ready, executor, self._ready, self._executor = self._ready, self._executor, None, None
        if ready is not None and self.scale and self._is_scale_shared():
            scale = self.scale.pop()
            if scale.is_cuda or scale != 1:
                pieces = [torch_private.piece_of(x) for x in ready if x is not None]
                torch_private.scale_all(pieces, scale)
            return ready
        if self._versions() != self._seen:
            raise ShardingError(CHANGED_SINCE_FORWARD)
        passes = BACKWARD if executor else FORWARD + BACKWARD
        executor = executor or self._new_executor()
        executor.run(passes, self._seeds(grads))
        return self._gradients(executor, grads)

    def _is_scale_shared(self) -> bool:
        """Gradients that were averaged over local batches cannot take each rank's own scale."""
        mesh_ctx = self.stage.mesh_ctx
        if not mesh_ctx.local_axes:
            return True
        digest = checksum(self.scale[0], wait_for_device=True)
        highest, negated_lowest = mesh_ctx.storage.control.largest([digest, -digest])
        return highest == -negated_lowest

    def _seeds(self, grads: Mapping[Key, Tensor | None]) -> Seeds:
        def seed(number: int, index: int) -> Tensor | None:
            part = self.crossings[index][0]
            grad = grads[index, number if part.split else None]
            return (
                grad * self.shares[number] if grad is not None and part.join is Join.MEAN else grad
            )

        return [[seed(n, i) for i in range(len(self.crossings))] for n in range(len(self.shares))]

    def _joined(self, executor: Executor) -> list[Tensor]:
        """Adds up those that are summed, and brings all to every stage."""
        stage, made = self.stage, executor.crossings
        executor.crossings = [{} for _ in made]
        owners = {index: chunk.rank for chunk in stage.chunks for index in chunk.crossings}
        tensors, steps = [], []
        for index, number in self.keys:
            part, slot = self.crossings[index]
            shape = stage.shape_of(slot, self.microbatches[number or 0].symbols)
            if owners[index] != stage.rank:
                x = torch.empty(0, dtype=slot.value.dtype, device=stage.mesh_ctx.device)
            elif number is not None or len(made) == 1:
                x = made[number or 0].pop(index)
            else:
                x = _summed([one.pop(index) for one in made], self.shares, part.join)
            tensors.append(x)
            group = stage.group
            steps.append([StageStep(Move.BROADCAST, group, owners[index], shape)] if group else [])
        return AsyncRedistribute(tensors, steps).finish()

    def _gradients(
        self, executor: Executor, grads: Mapping[Key, Tensor | None]
    ) -> list[Tensor | None]:
        """In the order of `run`'s inputs. What lies on all stages gets the sum of theirs."""
        reached = self.reached(frozenset(key[0] for key, x in grads.items() if x is not None))
        own, group = executor.weights.gradients(), self.stage.group
        made = [
            (s, torch_private.local_tensor(p), own.pop(s, None), not p.sharding.stage)
            for s, p in self._trained.items()
        ]
        for source, number in self._tracked_feeds:
            grad = getattr(executor.leaves[number].get(source), "grad", None)
            made.append((source, self.microbatches[number].feeds[source], grad, True))
        tensors: list[Tensor | None] = []
        steps: list[list[CommStep]] = []
        for source, like, grad, is_on_all in made:
            grad = torch.zeros_like(like) if grad is None and source in reached else grad
            tensors.append(grad if source in reached else None)
            summing = partial(
                CommStep, Move.ALL_REDUCE, factors=[like.numel()], joined=None, cut=None
            )
            steps.append([summing(group, result=like.shape)] if group and is_on_all else [])
        found = AsyncRedistribute(tensors, steps).finish()
        weights = zip(self._trained.values(), found, strict=False)
        return [*(x if x is None else p.like(x) for p, x in weights), *found[len(self._trained) :]]


def _summed(parts: Sequence[Tensor], shares: Sequence[float], join: Join) -> Tensor:
    stacked = torch.stack(list(parts))
    if stacked.is_floating_point():
        stacked = stacked.to(torch.promote_types(stacked.dtype, torch.float32))
    if join is Join.MEAN:
        stacked = torch.stack([x * share for x, share in zip(stacked, shares, strict=True)])
    return stacked.sum(0).to(parts[0].dtype)


class _Body(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, call: BodyCall, *tracked: Tensor) -> tuple[Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        made = [x.detach() for x in call.forward()]
        values = (call.crossings[index][1].value for index, _ in call.keys)
        ctx.mark_non_differentiable(
            *(x for x, v in zip(made, values, strict=True) if not v.requires_grad)
        )
        return tuple(made)

    @staticmethod
    def backward(ctx: Ctx, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call = ctx.call
        return None, *call.discard_unused(call.backward(dict(zip(call.keys, grads, strict=True))))


class NoteScale(torch.autograd.Function):
    """Passes the loss on, and tells the call what backward multiplies it by."""

    @staticmethod
    def forward(ctx: Ctx, scale: list[Tensor], loss: Tensor) -> Tensor:
        ctx.scale = scale
        return loss.clone()

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> tuple[None, Tensor]:
        ctx.scale[:] = [grad.detach()]
        return None, grad

"""Records user code as one node, after a dry run that shows what it returns and touches."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture.failures import Uncapturable
from shardwright.capture.fake_eval import Outcome
from shardwright.capture.recorder import Recorder
from shardwright.errors import ShardingError
from shardwright.ir import ops
from shardwright.torch_private import Args, Kwargs, OpOverload
from shardwright.utils.trees import leaves, map_leaves

T = TypeVar("T")


class TensorSlot:
    """Where a tensor was, in arguments or results that outlive the capture."""


def without_tensors(nest: T) -> T:
    """Puts `TensorSlot` in place of each tensor.

    A symbolic size becomes a number here, and the program then holds for that size alone.
    """
    fixed = map_leaves(lambda x: int(x) if isinstance(x, torch.SymInt) else x, nest)
    return map_leaves(lambda x: TensorSlot if isinstance(x, Tensor) else x, fixed)


def with_tensors(nest: T, tensors: Sequence[Tensor]) -> T:
    supply = iter(tensors)
    return map_leaves(lambda x: next(supply) if x is TensorSlot else x, nest)


def identify(item: object) -> Hashable:
    by_value = item is None or isinstance(item, (int, float, str, torch.dtype))
    return (type(item), item) if by_value else id(item)


class DryRun(torch_private.TorchDispatchMode):
    """Runs user code on copies, and notes whether it draws random numbers or writes to them."""

    def __init__(self, op: ops.Opaque, recorder: Recorder) -> None:
        super().__init__()
        self.op, self.stand_ins = op, recorder.stand_ins
        self.random = False
        self.mutated: tuple[int, ...] = ()
        self.uses_real_memory = False

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        copies = [x.clone() for x in tensors]  # autograd bars writes to a leaf
        # A kernel that writes through a pointer increments no version counter.
        contents = {i: _fill_nonzero(x) for i, x in enumerate(copies) if self.uses_real_memory}
        versions = list(map(torch_private.version, copies))
        with self:
            results = self.op(*copies)
        self.mutated = tuple(
            i
            for i, x in enumerate(copies)
            if torch_private.version(x) != versions[i]
            or (i in contents and not torch.equal(x, contents[i]))
        )
        return results

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        self.random |= torch_private.draws(op, args, kwargs or {})
        for x in leaves((args, kwargs or {})):
            is_weight = isinstance(x, torch.nn.Parameter) and id(x) in self.stand_ins
            if is_weight or (isinstance(x, torch_private.FakeTensor) and hasattr(x, "alias")):
                raise Uncapturable(
                    f"{self.op.name} uses a weight or activation that is not among its arguments."
                )
        return op(*args, **kwargs or {})


@torch.no_grad()
def _fill_nonzero(zeros: Tensor) -> Tensor:
    """Fills a floating-point tensor in place, and returns a copy. Indices stay zero."""
    if zeros.is_floating_point():
        zeros.fill_(0.75)
    return zeros.clone()


def record_opaque(recorder: Recorder, op: ops.Opaque, tensors: list[Tensor]) -> Sequence[Tensor]:
    _, _, metas = recorder.operands(tensors)
    dry_run = DryRun(op, recorder)
    arguments: tuple[Args, Kwargs] = (tuple(tensors), {})

    def infer_outcome(function: Callable[..., object]) -> Outcome:
        real = dry_run.uses_real_memory
        with torch.random.fork_rng([], enabled=real):
            return recorder.inference.run(function, arguments, metas, recorder.autocast, real)

    try:
        outcome = infer_outcome(dry_run)
    except ShardingError:
        raise
    except Exception:  # it reads values or memory, as NumPy code and Triton kernels do
        dry_run.uses_real_memory = True
        outcome = infer_outcome(dry_run)
        dry_run.random = True  # dummy values may have steered it past a draw
    # What it saves was saved from copies, and so is counted as scratch.
    facts: Kwargs = {"random": dry_run.random, "autocast": recorder.autocast}
    if not dry_run.mutated:
        return recorder.record(op, *arguments, outcome=outcome, **facts)

    def on_copies(*operands: Tensor) -> Sequence[Tensor]:
        copies = [x.clone() if i in mutated else x for i, x in enumerate(operands)]
        return [*op(*copies), *(copies[i] for i in mutated)]

    mutated = dry_run.mutated
    pure = replace(op, function=on_copies, kind=None)
    outcome = infer_outcome(pure)
    results = recorder.record(pure, *arguments, outcome=outcome, **facts)
    for position, new in zip(mutated, results[-len(mutated) :], strict=True):
        recorder.write(tensors[position], new)
    return results[: -len(mutated)]

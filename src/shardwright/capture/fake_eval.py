"""Finds out what an op returns and saves by running it on tensors without data."""

import random
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from math import prod
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture.flops import FlopCount, example_value
from shardwright.ir.graph import Saved
from shardwright.layout.sizes import Shape, Size
from shardwright.torch_private import Args, Kwargs
from shardwright.utils.trees import SYMBOLIC_NUMBERS, frozen, leaves, map_leaves


class Meta(NamedTuple):
    """All that a fake tensor is made from."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor, requires_grad: bool) -> "Meta":
        device = torch_private.device_of(tensor)
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, device, requires_grad)


def dense(shape: Sequence[Size], dtype: torch.dtype, device: torch.device, grad: bool) -> Meta:
    strides: list[Size] = [1] * len(shape)
    for dim in reversed(range(len(shape) - 1)):
        strides[dim] = strides[dim + 1] * shape[dim + 1]
    return Meta(tuple(shape), tuple(strides), dtype, device, grad)


class Result(NamedTuple):
    """One tensor that an op returned."""

    meta: Meta
    contiguous: bool
    view_of: int | None  # the operand whose memory it shares
    is_operand: bool  # the op returned that very operand


class Outcome(NamedTuple):
    """What running an op on fake tensors showed."""

    returned: Any  # what the op returned, with each tensor's number in a `ResultSlot`
    results: list[Result]
    saved: Saved
    revealed: list[sympy.Symbol]  # symbols for sizes that depend on data
    flops: int = 0  # of the matrix products in it


class ResultSlot:
    """Stands for a result, by its number, in what an op returned."""

    def __init__(self, number: int) -> None:
        self.number = number


def _describe(argument: object) -> Hashable:
    if isinstance(argument, SYMBOLIC_NUMBERS):
        return torch_private.expression(argument)
    return type(argument), argument  # 1, 1.0 and True are equal, but promote differently


class Inference:
    """Remembers each outcome, so a repeated block costs little after its first call."""

    def __init__(self, symbolic: bool) -> None:
        self.mode = torch_private.fake_mode()
        assert self.mode.shape_env is not None
        self.shapes = self.mode.shape_env
        self.symbolic = symbolic
        self.outer_dispatch = torch_private.current_dispatch()
        self.running = False  # what an op does inside is not part of the graph
        self._outcomes: dict[Hashable, Outcome] = {}

    def tensor(self, meta: Meta) -> Tensor:
        tensor = torch_private.fake_tensor(self.mode, *meta[:4])
        return tensor.requires_grad_() if meta.requires_grad else tensor

    def outcome(
        self,
        op: Callable[..., object],
        arguments: tuple[Args, Kwargs],
        metas: list[Meta],
        autocast: torch.dtype | None = None,
    ) -> Outcome:
        """`metas` describes the tensors in `arguments`."""
        shapes = frozen(metas, _describe) if self.symbolic else tuple(metas)
        others = frozen(arguments, lambda x: None if isinstance(x, Tensor) else _describe(x))
        key = (op, shapes, others, autocast)
        if (outcome := self._outcomes.get(key)) is None:
            outcome = self.run(op, arguments, metas, autocast)
            if not outcome.revealed:
                self._outcomes[key] = outcome
        return outcome

    def run(
        self,
        op: Callable[..., object],
        arguments: tuple[Args, Kwargs],
        metas: list[Meta],
        autocast: torch.dtype | None,
        real: bool = False,
    ) -> Outcome:
        """With `real`, runs on zeros: some user code needs memory to point at."""
        kept: list[Tensor] = []
        with self.outer_dispatch(), torch.enable_grad(), ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())  # lazy imports in torch may draw
            self.running = True
            stack.callback(setattr, self, "running", False)
            operands = [_zeros(meta) if real else self.tensor(meta) for meta in metas]
            supply = iter(operands)
            args, kwargs = map_leaves(
                lambda x: next(supply) if isinstance(x, Tensor) else x, arguments
            )
            if not real:
                stack.enter_context(self.mode)
            if self.symbolic:
                stack.enter_context(torch_private.python_shape_functions())
            if autocast and metas:
                stack.enter_context(
                    torch.autocast(metas[0].device.type, autocast, cache_enabled=False)
                )
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(kept.append, lambda x: x))
            with FlopCount() as flops:
                returned = op(*args, **kwargs)
            revealed = list(self.shapes.pending_fresh_unbacked_symbols)
            self.shapes.pending_fresh_unbacked_symbols.clear()
            self.symbolic |= bool(revealed)
            return _describe_outcome(returned, operands, kept, revealed)._replace(flops=flops.total)


def _zeros(meta: Meta) -> Tensor:
    shape = [int(size) for size in meta.shape]
    return torch.zeros(shape, dtype=meta.dtype, device=meta.device).requires_grad_(
        meta.requires_grad
    )


def is_contiguous(shape: Shape, strides: Shape) -> bool:
    """Judged on the example sizes, so that asking puts no condition on symbolic ones."""
    expected = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if example_value(size) > 1 and example_value(stride) != expected:
            return False
        expected *= example_value(size)
    return True


def _describe_outcome(
    returned: object, operands: list[Tensor], kept: list[Tensor], revealed: list[sympy.Symbol]
) -> Outcome:
    tensors = [x for x in leaves([returned]) if isinstance(x, Tensor)]
    operand_at = {torch_private.storage_id(x): i for i, x in reversed(list(enumerate(operands)))}
    result_at = {torch_private.storage_id(x): i for i, x in enumerate(tensors)}
    results = [
        Result(
            Meta.of(x, x.requires_grad),
            is_contiguous(x.shape, x.stride()),
            operand_at.get(torch_private.storage_id(x)),
            any(x is operand for operand in operands),
        )
        for x in tensors
    ]
    saved = {torch_private.storage_id(x): x for x in kept}
    scratch = sum(
        prod(map(example_value, x.shape)) * x.element_size()
        for storage, x in saved.items()
        if storage not in operand_at and storage not in result_at
    )
    elements = prod(map(example_value, tensors[0].shape)) if tensors else 1
    numbers = iter(range(len(tensors)))
    return Outcome(
        map_leaves(lambda x: ResultSlot(next(numbers)) if isinstance(x, Tensor) else x, returned),
        results,
        Saved(
            tuple(operand_at[storage] for storage in saved if storage in operand_at),
            tuple(result_at[storage] for storage in saved if storage in result_at),
            scratch / max(elements, 1),
        ),
        revealed,
    )


def find_revealed(outcome: Outcome) -> tuple[tuple[Size, int, int], ...]:
    """For each size that depends on data: its symbol, and the result and dim that show it."""
    places = {
        torch_private.expression(size): (index, dim)
        for index, result in enumerate(outcome.results if outcome.revealed else ())
        for dim, size in enumerate(result.meta.shape)
        if isinstance(size, torch.SymInt)
    }
    return tuple((symbol, *places[symbol]) for symbol in outcome.revealed if symbol in places)

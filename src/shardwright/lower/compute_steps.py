"""Lowers the steps that run an op: its local arguments, and the kernel that it needs."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.mesh_context import MeshContext
from shardwright.compiler.arguments import DynamicSize
from shardwright.compiler.compiler import Compiler
from shardwright.ir.graph import fill
from shardwright.ir.ops import Opaque
from shardwright.layout.placements import (
    REPLICATE,
    FactorShard,
    bind,
    leaves_a_rank_empty,
    local_shape,
    of_data,
)
from shardwright.layout.sizes import Size, depends_on_data, is_symbolic, substitute
from shardwright.lower.instructions import (
    SEED,
    SYMBOLS,
    Instruction,
    Symbols,
    Table,
    TableEntry,
    Variable,
)
from shardwright.planner.spmd_program import (
    Compute,
    Slot,
    Step,
)
from shardwright.runtime.kernels import KERNELS
from shardwright.runtime.local_op import LocalOp, run_local
from shardwright.utils.trees import leaves, map_leaves

LITERAL_TYPES = (
    int,
    float,
    bool,
    str,
    type(None),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)


def reveal(symbols: Symbols, symbol: Size, tensor: Tensor, dim: int | None) -> None:
    number = tensor.item() if dim is None else tensor.shape[dim]
    symbols[symbol] = int(number) if isinstance(number, bool) else number  # type: ignore[assignment]


def _build(build: Callable[[Symbols], object], symbols: Symbols) -> object:
    return build(symbols)


class OtherBranch(Exception):
    """A program guessed a branch wrong, and has stopped there before changing anything."""

    def __init__(self, outcomes: tuple[bool, ...]) -> None:
        self.outcomes = outcomes  # the right ones, as far as it got


def expect(symbols: Symbols, symbol: Size, outcomes: tuple[bool, ...]) -> None:
    if bool(symbols[symbol]) != outcomes[-1]:
        raise OtherBranch((*outcomes[:-1], not outcomes[-1]))


def has_open_split(slot: Slot) -> bool:
    """Whether the sizes of its shards depend on the call."""
    splits = (p for p in slot.layout if isinstance(p, FactorShard))
    return any(is_symbolic(p.length(slot.value.shape)) for p in splits)


def select_kernel(step: Compute) -> str | None:
    """Returns the name of the op's kernel, where calling the op on the shards is not enough."""
    rule, factors = step.rule, step.strategy.factors()
    if rule and rule.kernel and (rule.kernel_for is None or factors & rule.kernel_for):
        return rule.kernel
    return "region" if step.node.placements else None


def _mark_if_symbolic(size: object, number: Any) -> Any:
    """`number` is the value that `size` has in one call, on this rank."""
    return DynamicSize(number) if is_symbolic(size) and type(number) is int else number


class ComputeLowering:
    """Appends the instructions of each `Compute` to `body`."""

    def __init__(
        self,
        table: Table,
        body: list[Instruction],
        mesh_ctx: MeshContext,
        is_filled: bool,
        compiler: Compiler | None,
    ) -> None:
        self.seeds: list[Instruction] = []
        self._table, self._body, self._mesh_ctx = table, body, mesh_ctx
        self._is_filled, self._compiler = is_filled, compiler

    def add(self, step: Compute, block_mask: Variable | None) -> None:
        node, rule = step.node, step.rule
        args, kwargs = self._arguments(step)
        factors, kernel = step.strategy.factors(), select_kernel(step)
        may_be_empty = bool(factors or node.placements) and any(
            map(self.may_be_empty, (*step.operands, *step.results))
        )
        communicates = rule is not None and (
            rule.kernel == "attention" or bool(factors & rule.joined)
        )
        skips = may_be_empty and not communicates and rule is not None and not rule.takes_empty
        function = node.function
        is_aten = isinstance(node.op, torch_private.OpOverload) and node.op.namespace == "aten"
        if kernel or skips or node.random or node.autocast or rule is None or not is_aten:
            if rule and node.has_data_dependent_shape:
                build = partial(self._build_local_op, step, kernel, skips)
                local_op: TableEntry | Variable = self.built_late(build, step)
            else:
                local_op = self.local_op(step, kernel, skips)
            function, args = run_local, (local_op, self.seed() if node.random else None, *args)
        self._body.append(
            Instruction(
                function,
                args,
                step.results,
                kwargs=kwargs | {"cache": block_mask} if block_mask else kwargs,
                single=node.single,
                scopes=step.scopes,
                annotations=node.annotations,
                uneven=may_be_empty,
                step=step,
            )
        )
        for symbol, index, dim in node.reveals:
            args = (SYMBOLS, self._table.constant(symbol), step.results[index], dim)
            self._body.append(Instruction(reveal, args, scopes=step.scopes))
            if node.expects:
                self._body.append(
                    Instruction(expect, (*args[:2], node.expects), scopes=step.scopes)
                )

    def built_late(self, build: Callable[[Symbols], object], step: Step) -> Variable:
        """In place of a table entry, for what depends on sizes that only the step reveals."""
        built = Variable()
        self._body.append(
            Instruction(_build, (self._table.constant(build), SYMBOLS), [built], scopes=step.scopes)
        )
        return built

    def local_op(self, step: Compute, kernel: str | None, skips: bool) -> TableEntry:
        key = step.node.representative, step.strategy
        return self._table.entry(key, partial(self._build_local_op, step, kernel, skips))

    def _build_local_op(
        self, step: Compute, kernel: str | None, skips: bool, symbols: Symbols
    ) -> LocalOp:
        node, axes = step.node, range(len(self._mesh_ctx.shape))
        slots = (
            []
            if node.has_data_dependent_shape and not step.rule
            else [*step.operands, *step.results]
        )
        trusts_strides = (
            step.rule is not None
            and getattr(node.op, "namespace", "aten") == "aten"
            and not isinstance(node.op, Opaque)
        )
        choices = (step.strategy.choices[axis] for axis in self._mesh_ctx.local_axes)
        crosses_local_axes = any(isinstance(choice, tuple) for choice in choices)
        return LocalOp(
            node.function,
            self._mesh_ctx.storage if crosses_local_axes else self._mesh_ctx,
            [tuple(substitute(n, symbols) for n in slot.value.shape) for slot in slots],
            [bind(slot.layout, symbols) for slot in slots],
            [value.dtype for value in node.results],
            node.single,
            KERNELS[kernel] if kernel else None,
            skips,
            () if trusts_strides else [value.contiguous for value in node.operands],
            node.autocast,
            [a for a in axes if any(of_data(s.layout)[a] is not REPLICATE for s in step.results)],
            [value.requires_grad for value in node.results],
            step.rule is not None and any(i < len(node.operands) for i in step.rule.addends),
            self._compiler,
        )

    def _local_arguments(self, step: Compute, symbols: Symbols) -> tuple[Any, Any]:
        args, kwargs = map_leaves(
            lambda x: _mark_if_symbolic(x, substitute(x, symbols)), fill(step.node, step.operands)
        )
        if step.rule and step.rule.resize:
            shapes = [
                local_shape(
                    [substitute(n, symbols) for n in slot.value.shape],
                    bind(slot.layout, symbols),
                    self._mesh_ctx.shape,
                    self._mesh_ctx.coordinate,
                )
                for slot in step.results
            ]
            marked = [
                tuple(map(_mark_if_symbolic, slot.value.shape, shape))
                for slot, shape in zip(step.results, shapes, strict=True)
            ]
            args = tuple(step.rule.resize(args, marked))
        return args, kwargs

    def _arguments(self, step: Compute) -> tuple[tuple[object, ...], dict[str, object]]:
        node = step.node
        given = fill(node, step.operands)
        items = leaves(given)
        if any(map(depends_on_data, items)):
            return map_leaves(lambda x: self._late_number(x, step), given)
        resized = step.rule and step.rule.resize and any(map(is_symbolic, node.results[0].shape))
        if not resized and not any(map(is_symbolic, items)):
            return map_leaves(self._literal, self._local_arguments(step, {}))
        key = node.representative, step.strategy

        def argument(position: int | str, item: object) -> object:
            if any(isinstance(x, Slot) for x in leaves([item])) or not (
                resized or any(map(is_symbolic, leaves([item])))
            ):
                return map_leaves(self._literal, item)
            is_keyword = isinstance(position, str)
            return self._table.entry(
                (*key, position), lambda s: self._local_arguments(step, s)[is_keyword][position]
            )

        args = tuple(argument(position, item) for position, item in enumerate(given[0]))
        return args, {name: argument(name, item) for name, item in given[1].items()}

    def _literal(self, item: object) -> object:
        return item if isinstance(item, (Slot, *LITERAL_TYPES)) else self._table.constant(item)

    def _late_number(self, item: object, step: Compute) -> object:
        if not is_symbolic(item):
            return self._literal(item)
        number = Variable()
        args = (self._table.constant(item), SYMBOLS)
        self._body.append(Instruction(substitute, args, [number], scopes=step.scopes))
        return number

    def may_be_empty(self, slot: Slot) -> bool:
        if has_open_split(slot):
            return not self._is_filled or any(map(depends_on_data, slot.value.shape))
        return leaves_a_rank_empty(slot.layout, slot.value.shape, self._mesh_ctx.shape)

    def seed(self) -> Variable:
        """Made outside all blocks, so that one function can serve blocks that draw differently."""
        seed = Variable()
        self.seeds.append(Instruction(operator.add, (SEED, len(self.seeds)), [seed]))
        return seed

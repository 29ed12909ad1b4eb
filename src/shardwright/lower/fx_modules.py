"""Assembles instructions into `fx` modules: one for each distinct block or checkpoint."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.checkpoint import checkpoint

from shardwright.lower.instructions import Instruction, Name, Table, TableEntry
from shardwright.runtime.remade import without_saving
from shardwright.utils.autograd import Ctx
from shardwright.utils.trees import frozen, map_leaves


class _Recompute(torch.autograd.Function):
    """Saves a tensor last and wants it first, so that all ranks recompute a checkpoint at one
    point of backward. Otherwise ranks with empty shards would reach its collectives out of step."""

    @staticmethod
    def forward(ctx: Ctx, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(tensors[0].new_empty(0))
        ctx.set_materialize_grads(False)
        return tuple(x.detach() for x in tensors)

    @staticmethod
    def backward(ctx: Ctx, *grads: Tensor) -> tuple[Tensor, ...]:
        _ = ctx.saved_tensors
        return grads


def recompute(function: nn.Module, options: dict[str, Any], in_step: bool, *args: object) -> object:
    def in_step_with_other_ranks(*args: object) -> tuple[object, ...]:
        results = function(*args)
        tracked = [x for x in results if isinstance(x, Tensor) and x.requires_grad]
        marked = dict(
            zip(map(id, tracked), _Recompute.apply(*tracked) if tracked else (), strict=True)
        )
        return tuple(marked.get(id(x), x) for x in results)

    body = in_step_with_other_ranks if in_step else function
    # Random ops are seeded by their place in the step, so there is no generator to preserve.
    return checkpoint(body, *args, use_reentrant=False, preserve_rng_state=False, **options)


def is_part_of_a_program(function: object) -> bool:
    """For what a checkpoint recomputes."""
    return isinstance(function, fx.GraphModule) or getattr(function, "__module__", "") == __name__


def describe_instructions(
    body: Sequence[Instruction], inputs: Sequence[Name | TableEntry], outputs: Sequence[Name]
) -> Hashable:
    """Returns a key that is equal for instruction lists that compute the same function."""
    names = (*inputs, *(name for instruction in body for name in instruction.results))
    numbers = {name: index for index, name in enumerate(names)}

    def describe_argument(item: object) -> object:
        if isinstance(item, (Name, TableEntry)) and item in numbers:
            return numbers[item]
        return type(item), repr(item) if type(item) is float else item  # 0.0 equals -0.0

    calls = tuple(
        (
            x.function,
            frozen((x.args, x.kwargs, x.results, x.remade), describe_argument),
            repr(x.annotations),
        )
        for x in body
    )
    return calls, tuple(numbers[name] for name in outputs)


def build_flat_function(
    body: Sequence[Instruction], inputs: Sequence[Any], outputs: Sequence[Name]
) -> Callable[..., Sequence[Tensor]]:
    """Returns a function of `inputs`, which include every table entry that `body` reads."""
    flat = [replace(instruction, scopes=()) for instruction in body]
    return partial(Assembler(Table()).assemble(flat, inputs, outputs).forward, None)


class Assembler:
    """Builds the modules, and shares one among blocks with the same instructions."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._functions: dict[Hashable, fx.GraphModule] = {}

    def assemble(
        self, body: list[Instruction], inputs: Sequence[Name], outputs: Sequence[Name]
    ) -> fx.GraphModule:
        """Returns a module that takes the table and `inputs`, and returns `outputs`."""
        return self._build(body, inputs, outputs, 0)

    def _function(
        self, body: list[Instruction], inputs: Sequence[Name], outputs: Sequence[Name], depth: int
    ) -> fx.GraphModule:
        checkpoints = tuple(
            tuple(
                scope.checkpoint and tuple(scope.checkpoint.items()) for scope in x.scopes[depth:]
            )
            for x in body
        )
        key: Any = describe_instructions(body, inputs, outputs), checkpoints
        if key not in self._functions:
            self._functions[key] = self._build(body, inputs, outputs, depth)
        return self._functions[key]

    def _build(
        self, body: list[Instruction], inputs: Sequence[Name], outputs: Sequence[Name], depth: int
    ) -> fx.GraphModule:
        graph = fx.Graph()
        table = graph.placeholder("table")
        nodes: dict[Name | TableEntry, fx.Node] = {
            name: graph.placeholder(f"x{i}") for i, name in enumerate(inputs)
        }
        children: dict[fx.GraphModule, str] = {}
        last_read = {name: one for one in body for name in one.reads} | dict.fromkeys(outputs)

        def argument(item: object) -> Any:
            if isinstance(item, TableEntry) and item not in nodes:
                nodes[item] = graph.call_function(operator.getitem, (table, item.index))
            return nodes[item] if isinstance(item, (TableEntry, Name)) else item

        def name_results(call: fx.Node, results: Sequence[Name], single: bool) -> None:
            for index, name in enumerate(results):
                nodes[name] = (
                    call if single else graph.call_function(operator.getitem, (call, index))
                )

        for scopes, group in groupby(body, lambda one: one.scopes[depth : depth + 1]):
            run = list(group)
            for one in run if not scopes else ():
                target, passed = one.function, one.args
                if one.remade:
                    inner = self._table.constant(target)
                    target, passed = without_saving, (one.remade, inner, *passed)
                call = graph.call_function(target, *map_leaves(argument, (passed, one.kwargs)))
                if one.annotations:
                    call.meta["custom"] = dict(one.annotations)
                name_results(call, one.results, one.single)
            for scope in scopes:
                made, inside = {name: None for one in run for name in one.results}, set(run)
                taken = list({name: None for one in run for name in one.reads if name not in made})
                given = [
                    name for name in made if name in last_read and last_read[name] not in inside
                ]
                function = self._function(run, taken, given, depth + 1)
                child = children.setdefault(function, f"block{len(children)}")
                module, args = graph.create_node("get_attr", child), (table, *map(argument, taken))
                if scope.checkpoint is None:
                    call = graph.call_method("forward", (module, *args))  # skips the hook checks
                else:
                    options = argument(
                        self._table.constant(scope.checkpoint, tuple(scope.checkpoint.items()))
                    )
                    in_step = any(one.uneven for one in run)
                    call = graph.call_function(recompute, (module, options, in_step, *args))
                if tags := {
                    key: tag for one in run for key, tag in (one.annotations or {}).items()
                }:
                    call.meta["custom"] = tags
                name_results(call, given, single=False)
        graph.output(tuple(nodes[name] for name in outputs))
        return fx.GraphModule({name: function for function, name in children.items()}, graph)

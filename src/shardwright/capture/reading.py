"""The ways in which forward reads values: branches, numbers, lists and sizes."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture import value_guards
from shardwright.capture.failures import NEEDS_VALUES, Uncapturable
from shardwright.capture.fake_eval import (
    Outcome,
    dense,
    find_revealed,
)
from shardwright.capture.values import Origin, foregone
from shardwright.ir.graph import Node, Value
from shardwright.ir.ops import Op
from shardwright.torch_private import Args, Kwargs
from shardwright.utils.trees import leaves, map_leaves

if TYPE_CHECKING:
    from shardwright.capture.recorder import Recorder

aten = torch.ops.aten
_MASKED = (aten.index.Tensor, aten.masked_select.default)


def contents(recorder: "Recorder", tensor: Tensor) -> Any:
    """As `tolist`, or None if they are better left open."""
    value, values = recorder.read(tensor, with_history=False), recorder.values
    if values.assumed.is_estimate and values.make_up(value):
        recorder.give_up(NEEDS_VALUES)
    origin = values.origin(value)
    is_fixed = values.assumed.fixes_numbers and origin is not Origin.ACTIVATION
    return values.read(value) if is_fixed or origin is Origin.CONSTANT else None


def with_example_sizes(
    recorder: "Recorder",
    outcome: Outcome,
    op: Op,
    arguments: tuple[Args, Kwargs],
    operands: list[Value],
) -> Outcome:
    """For an op whose sizes depend on data: fixes them, or notes what to price them at."""
    values = recorder.values
    if values.assumed.is_estimate:
        for operand in operands:
            values.make_up(operand)
    if op in _MASKED and len(operands) == 2 and not values.assumed.fixes_numbers:
        op, arguments, operands = aten.nonzero.default, ((operands[1],), {}), operands[1:]
    supply = iter(operands)
    args, kwargs = map_leaves(lambda x: next(supply) if isinstance(x, Tensor) else x, arguments)
    results = [recorder.value_for(result.meta, True) for result in outcome.results]
    Node(op, args, kwargs, results)
    if values.origin(results[0]) is Origin.ACTIVATION:
        return outcome
    if not values.assumed.fixes_numbers:
        for symbol, index, dim in find_revealed(outcome):
            found = values.evaluate(results[index]).shape
            values.examples[symbol] = found[dim if op is not aten.nonzero.default else 0]
        return outcome
    fixed = [
        result._replace(meta=dense(values.read(value, value_guards.shape), *result.meta[2:]))
        for result, value in zip(outcome.results, results, strict=True)
    ]
    return outcome._replace(results=fixed, revealed=[])


def branch(recorder: "Recorder", tensor: Tensor) -> bool:
    if tensor.numel() != 1:
        raise RuntimeError("Boolean value of Tensor with more than one value is ambiguous")
    if (known := foregone(recorder.read(tensor, with_history=False))) is not None:
        return known
    truth = recorder.call(aten.reshape.default, (tensor, []), {})
    value = recorder.read(recorder.call(aten.to.dtype, (truth, torch.bool), {}), with_history=False)
    if recorder.values.origin(value) is not Origin.ACTIVATION:
        return recorder.values.read(value)
    try:
        outcomes = recorder.values.guess(recorder.nodes)
    except Uncapturable as failure:
        recorder.give_up(failure.cause)
        return False
    recorder.count_question("It loops until an activation has some value.")
    _reveal(recorder, value, expects=outcomes)
    return outcomes[-1]


def item(recorder: "Recorder", tensor: Tensor) -> object:
    if tensor.dtype == torch.bool and recorder.values.assumed.fixes_numbers:
        return branch(recorder, tensor)
    if (known := contents(recorder, tensor)) is not None:
        return leaves([known])[0]
    value = recorder.read(tensor, with_history=False)
    number = _reveal(recorder, value)
    if type(number) is torch.SymInt and recorder.values.origin(value) is not Origin.ACTIVATION:
        example = recorder.values.evaluate(value)
        with recorder.inference.outer_dispatch():
            recorder.values.examples[torch_private.expression(number)] = int(example)
    return number == 1 if tensor.dtype == torch.bool else number


def _reveal(recorder: "Recorder", value: Value, expects: tuple[bool, ...] = ()) -> Any:
    shapes = recorder.inference.shapes
    floating = value.dtype.is_floating_point
    number = shapes.create_unbacked_symfloat() if floating else shapes.create_unbacked_symint()
    shapes.pending_fresh_unbacked_symbols.clear()
    recorder.inference.symbolic = True
    reveals = ((torch_private.expression(number), 0, None),)
    recorder.emit(aten.alias.default, (value,), value.like(), reveals=reveals, expects=expects)
    return number

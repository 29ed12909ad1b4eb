"""Values of tensors that a graph depends on, and that follow cheaply from inputs and buffers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.errors import ShardingError
from shardwright.ir.graph import Value
from shardwright.ir.ops import Op, Source
from shardwright.layout.sizes import Size, substitute
from shardwright.torch_private import Args, Kwargs
from shardwright.utils.trees import leaves, map_leaves


class Step(NamedTuple):
    """A node as it was recorded, which later passes leave alone."""

    op: Op
    arguments: tuple[Args, Kwargs]
    results: list[Value]


class Check(NamedTuple):
    """What forward read of one value."""

    value: Value
    read: Callable[[Tensor], object]
    seen: object


def contents(x: Tensor) -> object:
    return x.tolist()


def shape(x: Tensor) -> object:
    return tuple(x.shape)


class Evaluation:
    """Runs steps on real tensors, sharded or not."""

    def __init__(
        self, given: Mapping[Value, Tensor], device: torch.device, number: Callable[[Any], object]
    ) -> None:
        self.known: dict[Value, Tensor] = {}
        self._given, self._device, self._number = given, device, number

    @torch.no_grad()
    def run(self, step: Step) -> None:
        if isinstance(step.op, Source):
            (value,) = step.results
            x = self._given[value] if value in self._given else step.op.tensor()
            self.known[value] = x.to("cpu" if value.on_host else self._device, value.dtype)
            return
        args, kwargs = map_leaves(
            lambda x: self.known[x] if type(x) is Value else self._number(x), step.arguments
        )
        with torch_private.no_autocast():
            self.known.update(zip(step.results, leaves([step.op(*args, **kwargs)]), strict=True))


@dataclass
class ValueGuards:
    """Steps and checks in forward's order, so no step runs that an earlier branch would skip."""

    inputs: list[Value]
    device: torch.device
    sequence: list[Step | Check] = field(default_factory=list)
    fix_inputs: bool = False  # they hold for one value of some number in an input

    def hold(self, inputs: Sequence[Tensor], symbols: Mapping[Size, int]) -> bool:
        if not self.sequence:
            return True
        given = dict(zip(self.inputs, inputs, strict=True))
        evaluation = Evaluation(given, self.device, lambda x: substitute(x, symbols))
        try:
            for one in self.sequence:
                if isinstance(one, Step):
                    evaluation.run(one)
                elif one.read(evaluation.known[one.value]) != one.seen:
                    return False
        except ShardingError:
            raise
        except (RuntimeError, IndexError):  # a new capture will meet it too, and say where
            return False
        return True

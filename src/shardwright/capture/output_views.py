"""Outputs that share memory with another output, an input or a buffer, as they do on one device."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright.capture.recorder import Recorder
from shardwright.capture.value_guards import Step
from shardwright.ir.graph import Value
from shardwright.ir.ops import Source
from shardwright.layout.sizes import Size, substitute
from shardwright.utils.trees import leaves, map_leaves


@dataclass
class OutputView:
    """A program returns a copy of it, which is then swapped for a view of its base."""

    index: int
    base: int | Source  # a number counts the outputs, and then the inputs
    steps: list[tuple[Step, int]]  # each view op, and which of its results
    requires_grad: bool

    def restore(
        self, outputs: list[Tensor], inputs: Sequence[Tensor], symbols: Mapping[Size, float]
    ) -> None:
        base, copy = self.base, outputs[self.index]
        x = base.tensor() if isinstance(base, Source) else [*outputs, *inputs][base]
        if (isinstance(x, DTensor), x.device) != (isinstance(copy, DTensor), copy.device):
            return
        for step, index in self.steps:
            (_, *args), kwargs = map_leaves(lambda n: substitute(n, symbols), step.arguments)
            x = leaves([step.op(x, *args, **kwargs)])[index]  # type: ignore[operator]
        if (x.shape, x.dtype) == (copy.shape, copy.dtype):
            outputs[self.index] = x.detach() if x.requires_grad and not self.requires_grad else x


def find_views(
    outputs: Sequence[Any], inputs: Sequence[Any], recorder: Recorder
) -> list[OutputView]:
    bases: dict[tuple[object, tuple[Value, ...]], int | Source] = {}
    held = [(source, x) for source, x in recorder.held.items() if source.kind != "parameter"]
    candidates: list[tuple[int | Source, Any]] = [*held, *enumerate(inputs, len(outputs))]
    for base, x in (*candidates, *enumerate(outputs)):
        bases.setdefault((x.alias.memory, x.alias.path), base)
    views = []
    for index, x in enumerate(outputs):
        memory, path = x.alias.memory, x.alias.path
        start = next(n for n in range(len(path) + 1) if (memory, path[:n]) in bases)
        base, nodes = bases[memory, path[:start]], [value.node for value in path[start:]]
        is_cut = (
            x.requires_grad
            and isinstance(base, int)
            and not [*outputs, *inputs][base].requires_grad
        )
        if base != index and not is_cut and all(len(node.operands) == 1 for node in nodes):
            steps = [Step(node.op, (node.args, node.kwargs), []) for node in nodes]
            indices = [value.index for value in path[start:]]
            views.append(
                OutputView(index, base, [*zip(steps, indices, strict=True)], x.requires_grad)
            )
    return views

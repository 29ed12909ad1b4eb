"""Gradient hooks that forward registers, as code that attaches them again on each call."""

import types
from collections.abc import Callable, Sequence

from torch import Tensor
from torch.utils.hooks import BackwardHook

from shardwright import torch_private
from shardwright.capture.failures import Uncapturable
from shardwright.capture.guards import get_cell_contents
from shardwright.capture.opaque import (
    TensorSlot,
    with_tensors,
)
from shardwright.ir import ops
from shardwright.torch_private import Args

Hook = Callable[[Tensor], Tensor | None]
RecordOpaque = Callable[[ops.Opaque, Sequence[Tensor]], Sequence[Tensor]]


def hook_call(hook: Hook) -> tuple[Callable[..., Sequence[Tensor]], list[Tensor]]:
    """A function that attaches `hook`, and the traced tensors that the hook closes over."""
    cells = list(hook.__closure__ or ()) if isinstance(hook, types.FunctionType) else []
    contents = dict(enumerate(map(get_cell_contents, cells)))
    traced = {i: x for i, x in contents.items() if isinstance(x, torch_private.FakeTensor)}
    positions = list(traced)
    if positions:
        cells = [types.CellType() if i in traced else cell for i, cell in enumerate(cells)]
        hook = types.FunctionType(
            hook.__code__, hook.__globals__, None, hook.__defaults__, (*cells,)
        )

    def attach(x: Tensor, *closed_over: Tensor) -> Sequence[Tensor]:
        bound = hook
        if positions:
            new = dict(
                zip(positions, (types.CellType(t.detach()) for t in closed_over), strict=True)
            )
            closure = tuple(new.get(i, cell) for i, cell in enumerate(cells))
            bound = types.FunctionType(
                hook.__code__, hook.__globals__, None, hook.__defaults__, closure
            )
        x = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
        if x.requires_grad:
            x.register_hook(bound)
        return [x]

    return attach, list(traced.values())


class Handle:
    """What `register_hook` returns during capture."""

    def remove(self) -> None:
        raise Uncapturable("It removes a gradient hook.")


class ModuleHooks:
    """Stands in for torch's `BackwardHook`, and sets up a real one on each call."""

    def __init__(self, record: RecordOpaque, arguments: Args) -> None:
        self.record, self.arguments = record, arguments
        self.open: list[BackwardHook] = []

    def setup_input_hook(self, args: Args) -> Args:
        arguments, opened = self.arguments, self.open

        def on_inputs(items: Args) -> Args:
            opened[:] = [BackwardHook(*arguments)]
            return opened[0].setup_input_hook(items)

        return self._pass_through(on_inputs, args)

    def setup_output_hook(self, result: object) -> object:
        opened = self.open
        on_outputs = lambda items: opened[0].setup_output_hook(items)  # noqa: E731
        if isinstance(result, tuple):
            passed = self._pass_through(on_outputs, result)
            return passed if type(result) is tuple else type(result)(*passed)
        return self._pass_through(on_outputs, (result,))[0]

    def _pass_through(self, setup: Callable[[Args], Args], items: Args) -> Args:
        slots = tuple(TensorSlot if isinstance(x, Tensor) else None for x in items)

        def call(*tensors: Tensor) -> Sequence[Tensor]:
            return [x for x in setup(with_tensors(slots, tensors)) if x is not None]

        tensors = [x for x in items if isinstance(x, Tensor)]
        passed = iter(self.record(ops.Opaque("module_hook", call, call), tensors))
        return tuple(next(passed) if isinstance(x, Tensor) else x for x in items)

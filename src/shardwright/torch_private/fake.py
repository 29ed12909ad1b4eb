"""Fake tensors, which have shapes but no data, and symbolic sizes."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from types import FrameType

import sympy
import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    UnsupportedFakeTensorException,
    UnsupportedOperatorException,
)
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.utils._sympy.functions import FloorDiv, Mod, PythonMod
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from shardwright.torch_private.patching import set_temporarily

VALUE_NEEDED = (
    GuardOnDataDependentSymNode,
    DataDependentOutputException,
    DynamicOutputShapeException,
)
_NEEDS_MEMORY = re.compile(
    r"fake ?(tensor|impl)|meta (tensor|kernel)|data pointer|not allocated|tensor subclass", re.I
)
# These modules compare addresses, and never dereference one.
_NULL_POINTER_PROBES = (
    "torch.autograd.graph",
    "torch.distributed.checkpoint.",
    "torch.nn.modules.rnn",
)


def fake_mode() -> FakeTensorMode:
    shapes = ShapeEnv(allow_scalar_outputs=True, allow_dynamic_output_shape_ops=True)
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True, static_shapes=True)
    mode.cache_enabled = False  # capture remembers outcomes itself, and filling this one is slow
    # By default `data_ptr()` returns 0, which Triton accepts and launches a kernel on.
    mode._allow_unsafe_data_ptr_access = False
    return mode


def fake_tensor(
    mode: FakeTensorMode,
    shape: Sequence[int | torch.SymInt],
    strides: Sequence[int | torch.SymInt],
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    return FakeTensor(mode, torch.empty_strided(shape, strides, dtype=dtype, device="meta"), device)


def device_of(tensor: Tensor) -> torch.device:
    return tensor.fake_device if isinstance(tensor, FakeTensor) else tensor.device


def restride(tensor: Tensor, like: Tensor) -> None:
    """Gives a fake tensor the shape and strides of another, in place."""
    tensor.as_strided_(like.shape, like.stride())
    tensor.requires_grad = like.requires_grad


def new_size(shapes: ShapeEnv, index: int, example: int) -> torch.SymInt | int:
    from torch._dynamo.source import ConstantSource  # a slow import that few programs need

    symbol = shapes.create_symbol(example, ConstantSource(f"n{index}"), DimDynamic.DYNAMIC)
    return shapes.create_symintnode(symbol, hint=example)


def expression(number: torch.SymInt | torch.SymFloat | torch.SymBool) -> sympy.Expr:
    """The sympy expression of a `SymInt`, `SymFloat` or `SymBool`."""
    return number.node._expr


def is_wrapper_subclass_probe(caller: FrameType) -> bool:
    """Returns whether `caller` is torch code that reads `data_ptr() == 0` as "has no storage"."""
    return caller.f_globals.get("__name__", "").startswith(_NULL_POINTER_PROBES)


def is_checkpoint_stager(caller: FrameType) -> bool:
    """Returns whether `caller` copies a state dict to the host for `async_save`."""
    return caller.f_globals.get("__name__") == "torch.distributed.checkpoint._state_dict_stager"


def lacks_fake_form(error: Exception) -> bool:
    """Whether the code that raised it needs real tensors, and is not simply wrong."""
    kinds = (NotImplementedError, UnsupportedOperatorException, UnsupportedFakeTensorException)
    return isinstance(error, kinds) or bool(_NEEDS_MEMORY.search(str(error)))


def interpret(expression: sympy.Basic, values: Mapping[sympy.Basic, object]) -> object:
    """With Python's operators, so that the values may be symbolic numbers themselves."""
    return sympy_interp(PythonReferenceAnalysis, dict(values), expression)


def as_padding(remainder: torch.SymInt, number: torch.SymInt, divisor: int) -> torch.SymInt | int:
    """Rewrites `number % divisor` as `divisor * ceil(n / divisor) - n`, if `number` is like -n."""

    def is_remainder(x: sympy.Basic) -> bool:
        return isinstance(x, (Mod, PythonMod, sympy.Mod)) and x.args[1] == divisor

    constant, term = expression(number).as_coeff_Add()
    if constant % divisor or not term.could_extract_minus_sign() or remainder.node.hint is None:
        return remainder
    n = (-term).args[0] if is_remainder(-term) else -term
    padding = divisor * FloorDiv(n + divisor - 1, divisor) - n
    return remainder.node.shape_env.create_symintnode(padding, hint=remainder.node.hint)


def quiet_fake_failures() -> AbstractContextManager[None]:
    """torch logs the traceback of each op that fails on fake tensors, before raising it."""
    return set_temporarily(torch._subclasses.fake_tensor.log, "disabled", True)

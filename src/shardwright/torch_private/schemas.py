"""Ops with private names, and what an op's schema says."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, TypeAlias

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket

# The arguments of a call of an op, whose types only its schema knows.
Args: TypeAlias = tuple[Any, ...]
Kwargs: TypeAlias = dict[str, Any]

aten = torch.ops.aten
READ_ITEM = (aten.item.default, aten._local_scalar_dense.default)
COPY_TO = aten._to_copy
UNSAFE_VIEW = aten._unsafe_view
GROUPED_PRODUCT = aten._grouped_mm.default
UNSAFE_INDEX = aten._unsafe_index
SOFTMAXES = (aten._softmax, aten._log_softmax, aten._safe_softmax)
ASSERTIONS = (aten._assert_async, aten._is_all_true, aten._is_any_true)
UNSCALE = aten._amp_foreach_non_finite_check_and_unscale_.default
FOREACH_NORM = aten._foreach_norm.Scalar


@cache
def _defaults(op: OpOverload) -> Kwargs:
    return {argument.name: argument.default_value for argument in op._schema.arguments}


def named_arguments(op: OpOverload, args: Sequence[object], kwargs: Mapping[str, object]) -> Kwargs:
    return _defaults(op) | dict(zip(_defaults(op), args, strict=False)) | dict(kwargs)


@cache
def written_arguments(op: OpOverload) -> tuple[int | str, ...]:
    """The positions, or keywords, of the arguments that the op's schema says it mutates."""
    return tuple(
        argument.name if argument.kwarg_only else position
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    )


@cache
def out_of_place(op: OpOverload) -> OpOverload | None:
    """The op that returns what the in-place `op` writes to its first argument."""
    name = op._schema.name.split("::")[1]
    name = f"__{name[3:]}" if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    wanted = [(argument.name, str(argument.type)) for argument in op._schema.arguments][1:]
    for overload in overloads(packet) if packet else ():
        has = [(argument.name, str(argument.type)) for argument in overload._schema.arguments]
        takes_tensor = bool(has) and has[0][1] == "Tensor"
        if takes_tensor and has[1:] == wanted and not overload._schema.is_mutable:
            return overload
    return None


def with_defaults(op: OpOverload, args: Args) -> Args:
    """The dispatcher drops trailing arguments that equal this overload's defaults."""
    rest = op._schema.arguments[len(args) :]
    return (*args, *(argument.default_value for argument in rest if not argument.kwarg_only))


def draws(op: object, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether a call uses random numbers. Attention and RNNs are tagged even without dropout."""
    if not isinstance(op, OpOverload) or torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    named = named_arguments(op, args, kwargs)
    return named.get("dropout_p", named.get("dropout", 1)) != 0


def count_returns(op: OpOverload) -> int:
    return len(op._schema.returns)


def overloads(op: object) -> list[Any]:
    """The ops that a graph can hold for what a user calls `op`."""
    if isinstance(op, torch._library.custom_ops.CustomOpDef):
        return [op._opoverload]
    if isinstance(op, OpOverloadPacket):
        return [getattr(op, name) for name in op.overloads()]
    return [op]


@cache
def is_composite(op: object) -> bool:
    """Whether torch defines the op in terms of others."""
    return isinstance(op, OpOverload) and op._can_decompose()


def returns_tensors(op: OpOverload) -> bool:
    return all(str(result.type) == "Tensor" for result in op._schema.returns)


def returns_written(op: OpOverload) -> list[bool]:
    """For each result, whether it is an argument that the op writes to."""
    return [bool(r.alias_info and r.alias_info.is_write) for r in op._schema.returns]


def running_statistics(op: OpOverload, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """What a batch norm may update, although its schema does not say so."""
    named = named_arguments(op, args, kwargs) if "running_mean" in _defaults(op) else {}
    return [x for name in ("running_mean", "running_var") if (x := named.get(name)) is not None]


def op_for_one_tensor(op: OpOverload) -> list[OpOverload]:
    """The overloads that a `foreach` op may apply to each item of its lists."""
    name = op._schema.name.removeprefix("aten::_foreach_").removesuffix("_")
    is_known = op.name().startswith("aten::_foreach_") and name != "max" and hasattr(aten, name)
    return overloads(getattr(aten, name)) if is_known else []


def is_fused_step(op: OpOverload) -> bool:
    steps = aten._fused_sgd_, aten._fused_adagrad_, aten._fused_adam_, aten._fused_adamw_
    return op.overloadpacket in steps


def foreach_norm(
    tensors: list[Tensor], order: float, dtype: torch.dtype | None
) -> Sequence[Tensor]:
    return torch._foreach_norm(tensors, order, dtype=dtype)

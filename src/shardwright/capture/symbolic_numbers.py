"""Makes torch's symbolic numbers behave, in the user's code, as the numbers that they stand for."""

import dis
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from types import CodeType, FrameType
from typing import Any

import sympy
import torch

from shardwright import torch_private
from shardwright.utils.frames import is_users

UNKNOWN = "<known only at run time>"
_PYTHON_TYPES = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_REASSOCIATED = ("__add__", "__radd__", "__sub__", "__rsub__", "__mul__", "__rmul__")
_NEARBY = 6  # instructions


@contextmanager
def as_python_numbers() -> Iterator[None]:
    with ExitStack() as stack:

        def patch(owner: type, name: str, method: object) -> None:
            stack.enter_context(torch_private.set_temporarily(owner, name, method))

        for kind in _PYTHON_TYPES:
            patch(kind, "__getattribute__", _get_attribute)
            for name in ("__format__", "__str__", "__repr__"):
                patch(kind, name, _as_text(getattr(kind, name), name))
        patch(torch.SymInt, "__mod__", _with_plain_padding(torch.SymInt.__mod__))
        for name in _REASSOCIATED:
            patch(torch.SymFloat, name, _in_order(getattr(torch.SymFloat, name), name))
        yield


def _user_calling() -> FrameType | None:
    frame = sys._getframe(2)
    if frame.f_code.co_name == "__instancecheck__":  # of `numbers.Integral` and its kin
        frame = frame.f_back or frame
    return frame if is_users(frame.f_code.co_filename) else None


def _get_attribute(number: object, name: str) -> object:
    if name == "__class__" and _user_calling():  # which `isinstance` falls back on
        return _PYTHON_TYPES[type(number)]
    return object.__getattribute__(number, name)


def _fixed(number: Any) -> float:
    """The graph then holds for this value alone."""
    return _PYTHON_TYPES[type(number)](number)


def _as_text(original: Callable[..., str], name: str) -> Callable[..., str]:
    def method(number: object, *spec: str) -> str:
        if (frame := _user_calling()) is None:
            return original(number, *spec)
        if _is_in_a_sentence(frame.f_code, frame.f_lasti):
            return UNKNOWN
        return getattr(_fixed(number), name)(*spec)

    return method


@cache
def _is_in_a_sentence(code: CodeType, offset: int) -> bool:
    """Checks build their messages whether or not they fail, which must not fix every size."""
    instructions = list(dis.get_instructions(code))
    at = sum(one.offset < offset for one in instructions)
    nearby = instructions[max(at - _NEARBY, 0) : at + _NEARBY]
    return any(isinstance(one.argval, str) and " " in one.argval for one in nearby)


@cache
def asks_for_exact_types(code: CodeType) -> bool:
    """`type(n) is int` cannot be answered for a symbolic size, so such code needs plain ones."""
    names = {one.argval for one in dis.get_instructions(code) if one.opname == "LOAD_GLOBAL"}
    return {"type", "int"} <= names and "isinstance" not in names


def _in_order(original: Callable[..., object], name: str) -> Callable[..., object]:
    """sympy would turn `n * 0.1 * 3` into `n * 0.30000000000000004`, which rounds otherwise."""

    def is_compound(x: object) -> bool:
        is_size = type(x) is torch.SymFloat and x.node.hint is not None
        return is_size and isinstance(torch_private.expression(x), (sympy.Add, sympy.Mul))  # type: ignore[arg-type]

    def method(number: object, other: object) -> object:
        if not _user_calling():
            return original(number, other)
        other = _fixed(other) if is_compound(other) else other
        if not is_compound(number):
            return original(number, other)
        return _apply(name, _fixed(number), other)

    return method


def _apply(name: str, number: float, other: object) -> object:
    operation = getattr(operator, name.replace("__r", "__"))
    return operation(other, number) if name.startswith("__r") else operation(number, other)


def _with_plain_padding(original: Callable[..., object]) -> Callable[..., object]:
    """`n + -n % 64` is a multiple of 64, which sympy sees only if it is written as one."""

    def method(number: torch.SymInt, divisor: object) -> object:
        result = original(number, divisor)
        if type(divisor) is not int or divisor < 2 or type(result) is not torch.SymInt:
            return result
        return torch_private.as_padding(result, number, divisor) if _user_calling() else result

    return method

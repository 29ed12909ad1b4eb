"""Records a function that loops over a size, such as a chunked scan, as one node.

Unrolled, it would need a graph for each length, and a huge one for a long sequence. It is instead
traced once on its own, at a small length, to learn its results' shapes and which dims it may be
split along. At run time it is called as written, on each rank's shards.
"""

import gc
import sys
import types
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture.fake_eval import Outcome, Result, ResultSlot, dense
from shardwright.capture.flops import example_value
from shardwright.capture.opaque import TensorSlot, with_tensors
from shardwright.capture.recorder import Recorder
from shardwright.ir import ops
from shardwright.ir.graph import Saved
from shardwright.torch_private import Args, Kwargs
from shardwright.utils.frames import is_users
from shardwright.utils.trees import frozen, leaves, map_leaves

_MOST_OPS_OF_A_LINE = 128  # in one call of a module
_PLAIN = (Tensor, bool, int, float, str, torch.dtype, type(None))


class Operand(NamedTuple):
    """A tensor argument. Each dim is a size of one, or a multiple of a numbered symbol."""

    dims: tuple[tuple[int, int] | None, ...]
    dtype: torch.dtype
    requires_grad: bool


class Signature(NamedTuple):
    """All that the analysis of a call depends on."""

    function: Callable[..., object]
    arguments: Hashable  # those that are no tensors
    operands: tuple[Operand, ...]
    sizes: tuple[int, ...]  # of the symbols, made small
    device: torch.device
    autocast: torch.dtype | None


@dataclass(frozen=True)
class Summary:
    """What a function does, in terms of its signature's symbols."""

    returned: object  # without its tensors
    results: tuple[Operand, ...]
    free: Mapping[int, int]  # the symbols that may be split, each with the first that equals it
    holds: Callable[[Sequence[Any]], bool]  # whether its own branches go the same way for these
    flops: float  # these two for each element of the first result
    saved_bytes: float


Summaries = Mapping[Callable[..., object], Mapping[Signature, Summary | None]]


class Unanalysed(BaseException):
    """Ends a capture, past any `except` in forward, to start again once more is known."""

    def __init__(
        self, function: Callable[..., object], signature: Signature | None = None, call: Any = None
    ) -> None:
        self.function, self.signature, self.call = function, signature, call


@contextmanager
def capturing(recorder: Recorder, known: Summaries) -> Iterator[None]:
    passed_over: set[types.CodeType] = {function.__code__ for function in known}
    counts: Counter[object] = Counter()

    def notice(frame: types.FrameType) -> None:
        if frame.f_code not in passed_over and not recorder.inference.running:
            passed_over.add(frame.f_code)
            if function := _plain_function(frame):
                raise Unanalysed(function)

    def index(original: Callable[[object], int], size: object) -> int:
        if is_users((frame := sys._getframe(2)).f_code.co_filename):
            notice(frame)
        return original(size)

    def count(frame: types.FrameType) -> None:
        counts[key := (recorder.scope[-1:], frame.f_code, frame.f_lineno)] += 1
        if counts[key] == _MOST_OPS_OF_A_LINE:
            notice(frame)

    with ExitStack() as stack:
        stack.enter_context(torch_private.intercept(torch.SymInt, "__index__", index))
        stack.enter_context(torch_private.set_temporarily(recorder, "on_tensor", count))
        for function, summaries in known.items():
            record = partial(_record, recorder, function, summaries)
            stack.enter_context(torch_private.intercept_function(function, record))
        yield


def _plain_function(frame: types.FrameType) -> Callable[..., object] | None:
    """The function that is running, if it takes only tensors and numbers and has no closure."""
    code = frame.f_code
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    given = leaves([frame.f_locals.get(name) for name in names])
    if (
        code.co_freevars
        or not given
        or not all(isinstance(x, (*_PLAIN, torch.SymInt)) for x in given)
    ):
        return None
    return next((f for f in gc.get_referrers(code) if type(f) is types.FunctionType), None)


def _small(size: int) -> int:
    """The remainder decides about padding, and so is kept."""
    return size if size <= 512 else 256 + size % 256


def _signature(
    function: Callable[..., object], call: tuple[Args, Kwargs], recorder: Recorder
) -> tuple[Signature, list[Any]]:
    """Also returns the size that each symbol stands for. A dim that is a multiple of the same dim
    of another tensor shares its symbol, as heads do with the groups that they form."""
    tensors = [x for x in leaves(call) if isinstance(x, Tensor)]
    dims = [(dim, size) for x in tensors for dim, size in enumerate(x.shape)]
    symbols: list[tuple[int, Any]] = []

    def describe(dim: int, size: Any) -> tuple[int, int] | None:
        if type(size) is int and size <= 1:
            return None
        for number, (other_dim, other) in enumerate(symbols):
            are_fixed = type(size) is type(other) is int
            if dim == other_dim and (size % other == 0 if are_fixed else str(size) == str(other)):
                return size // other if are_fixed else 1, number
        symbols.append((dim, size))
        return 1, len(symbols) - 1

    for dim, size in sorted(dims, key=lambda pair: example_value(pair[1])):
        describe(dim, size)
    tracks = torch.is_grad_enabled()
    operands = tuple(
        Operand(tuple(map(describe, range(x.ndim), x.shape)), x.dtype, x.requires_grad and tracks)
        for x in tensors
    )
    others = frozen(call, lambda x: TensorSlot if isinstance(x, Tensor) else (type(x), x))
    sizes = tuple(_small(example_value(size)) for _, size in symbols)
    signature = Signature(function, others, operands, sizes, recorder.device, recorder.autocast)
    return signature, [size for _, size in symbols]


def _record(
    recorder: Recorder,
    function: Callable[..., object],
    summaries: Mapping[Signature, Summary | None],
    original: Callable[..., object],
    /,
    *args: object,
    **kwargs: object,
) -> object:
    call = map_leaves(recorder.stand_in, (args, kwargs))
    tensors = [x for x in leaves(call) if isinstance(x, Tensor)]
    sizes: list[Any] = [size for x in tensors for size in x.shape]
    if (
        recorder.inference.running
        or torch_private.inside_transform()
        or not all(isinstance(x, _PLAIN) for x in leaves(call))
        or not all(size if type(size) is int else size.node.hint for size in sizes)
        or any(x.device != recorder.device for x in tensors)
    ):
        return original(*args, **kwargs)
    signature, symbols = _signature(function, call, recorder)
    emptied = map_leaves(lambda x: TensorSlot if isinstance(x, Tensor) else x, call)
    if signature not in summaries:
        raise Unanalysed(function, signature, emptied)
    summary = summaries[signature]
    if summary is None or not summary.holds(symbols):
        return original(*args, **kwargs)

    def factors(operand: Operand) -> ops.Factors:
        free = summary.free
        return tuple((d[0], free[d[1]]) if d and d[1] in free else None for d in operand.dims)

    results = []
    for one in summary.results:
        shape = [1 if dim is None else dim[0] * [*symbols, 1][dim[1]] for dim in one.dims]
        results.append(
            Result(dense(shape, one.dtype, recorder.device, one.requires_grad), True, None, False)
        )
    flops = round(summary.flops * prod(map(example_value, results[0].meta.shape)))
    saved = Saved(scratch=summary.saved_bytes)
    outcome = Outcome([*map(ResultSlot, range(len(results)))], results, saved, [], flops)
    op = ops.Opaque(
        function.__name__,
        (function, signature.arguments),
        partial(_call, original, emptied),
        factors=tuple(map(factors, (*signature.operands, *summary.results))),
    )
    with torch_private.no_modes():
        made = recorder.record(op, tuple(tensors), {}, outcome=outcome, autocast=recorder.autocast)
    return with_tensors(summary.returned, made)


def _call(
    function: Callable[..., object], call: tuple[Args, Kwargs], *tensors: Tensor
) -> list[Tensor]:
    args, kwargs = with_tensors(call, tensors)
    return [x for x in leaves([function(*args, **kwargs)]) if isinstance(x, Tensor)]

"""Records a mixture of experts as one node, from `mix_experts` or from `transformers`.

One expert is traced on made-up rows. The nodes that this leaves are then folded into one op.
"""

import inspect
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture.expert_steps import Folded, NotRowWise, fold
from shardwright.capture.fake_eval import Outcome, Result, ResultSlot, dense
from shardwright.capture.flops import example_value
from shardwright.capture.recorder import Recorder
from shardwright.capture.row_counts import RowCountObserver
from shardwright.capture.state_tracker import StateTracker
from shardwright.ir import experts
from shardwright.ir.graph import Graph, Saved, Value

aten = torch.ops.aten
_ROWS = (101, 103)  # primes, which no other size is likely to share a factor with
_MOST_RESTARTS = 3
_STOCK = ("auto", "grouped_mm", "batched_mm")  # implementations in `transformers`
_KNOWN_FLAGS = {
    *("experts_class", "experts_interface", "is_concatenated", "is_transposed"),
    *("has_bias", "has_gate", "has_post_expert_norm"),
}


class Unfolded(BaseException):
    """Ends a capture, past any `except` in forward, to start again with a mixture as written."""

    def __init__(self, module: str, cause: str) -> None:
        self.module, self.cause = module, cause

    def added_to(self, known: Mapping[str, str]) -> dict[str, str]:
        return {**known, self.module if len(known) < _MOST_RESTARTS else "*": self.cause}


@contextmanager
def capturing(recorder: Recorder, tracker: StateTracker) -> Iterator[None]:
    is_watched = bool(torch_private.global_module_hooks())  # before capture adds its own
    with ExitStack() as stack:
        mix = partial(_mix_tokens, recorder, tracker)
        stack.enter_context(torch_private.intercept(experts, "mix_tokens", mix))
        moe: Any = sys.modules.get("transformers.integrations.moe")
        if hasattr(getattr(moe, "ExpertsInterface", None), "get_interface"):
            find = partial(_find_implementation, recorder, tracker, moe, is_watched)
            stack.enter_context(
                torch_private.intercept(moe.ExpertsInterface, "get_interface", find)
            )
        yield


def refuse_loose_ends(graph: Graph) -> None:
    """A tensor from inside an expert that forward kept, or wrote somewhere, has lost its node."""
    if mixtures := {node.module for node in graph.nodes if isinstance(node.op, experts.Experts)}:
        nodes = set(graph.nodes)
        read = [*graph.final_values(), *(v for node in graph.nodes for v in node.operands)]
        if not all(value.node in nodes for value in read):
            lost = next(value.node for value in read if value.node not in nodes)
            around = (s.name for s in reversed(lost.scope) if s.name in mixtures)
            raise Unfolded(next(around, "*"), "lets a tensor out")


def _can_record(recorder: Recorder, tensors: Sequence[Tensor]) -> bool:
    if recorder.inference.running or torch_private.inside_transform():
        return False
    hidden, index, weights, *stacks = tensors
    fixed = [*hidden.shape[1:], *index.shape[1:], *(n for x in stacks for n in x.shape)]
    return (
        hidden.ndim == index.ndim == weights.ndim == 2
        and hidden.is_floating_point()
        and weights.is_floating_point()
        and all(type(size) is int and size for size in fixed)
        and all(x.device == recorder.device for x in tensors)
    )


def _why_unfolded(recorder: Recorder) -> str | None:
    unfolded = recorder.values.assumed.unfolded
    cause = unfolded.get(recorder.module) or unfolded.get("*")
    return cause and f"Its expert {cause}, so tokens cannot be dispatched."


def _mix_tokens(
    recorder: Recorder,
    tracker: StateTracker,
    original: experts.Expert,
    expert: experts.Expert,
    *given: Tensor,
) -> Tensor:
    tensors = list(map(recorder.stand_in, given))
    if not _can_record(recorder, tensors):
        return original(expert, *given)
    if cause := _why_unfolded(recorder):
        recorder.give_up(cause)
        return original(expert, *given)
    trackers = [tracker, StateTracker(nn.Module(), expert, ())]  # the second for its closure
    with torch_private.no_modes():
        checks_index = not _is_below(recorder.read(tensors[1]), tensors[3].shape[0])
    return _fold(recorder, lambda _, *args: expert(*args), tensors, trackers, checks_index)


def _is_below(index: Value, limit: int) -> bool:
    """Returns whether `index` is certain to be less than `limit`, as indices from `topk` are."""
    node = index.node
    if node.op is aten.masked_fill.Scalar:
        return type(node.args[2]) is int and node.args[2] < limit and _is_below(node.args[0], limit)
    if node.view or node.op is aten.reshape.default:
        return _is_below(node.operands[0], limit)
    if node.op is not aten.topk.default or index.index != 1:
        return False
    size = node.operands[0].shape[node.named()["dim"]]
    return type(size) is int and size <= limit


def _fold(
    recorder: Recorder,
    expert: experts.Expert,
    tensors: Sequence[Tensor],
    trackers: Sequence[StateTracker],
    checks_index: bool = False,
) -> Tensor:
    """With `trackers`, the code is not trusted to do the same on any number of rows."""
    module, snapshots = recorder.module, [one.take_snapshot() for one in trackers]
    try:
        first, observer = _trace(recorder, expert, tensors, _ROWS[0]), RowCountObserver(_ROWS[1])
        others = [_trace(recorder, expert, tensors, _ROWS[1], observer)] if trackers else []
        if any((one.op, one.recipes()) != (first.op, first.recipes()) for one in others):
            raise NotRowWise("depends on the number of its rows, or differs from call to call")
        for tracker, snapshot in zip(trackers, snapshots, strict=True):
            if changed := tracker.find_changed_state(snapshot):
                raise NotRowWise(f"changes {changed}")
        if observer.is_row_count_used:
            raise NotRowWise("depends on the number of its rows")
    except NotRowWise as error:
        raise Unfolded(module, str(error)) from None
    op = replace(first.op, checks_index=checks_index)
    return _record(recorder, first._replace(op=op), tensors)


def _is_plain(module: nn.Module) -> bool:
    """Whether only the library's own code runs inside it."""
    inner = list(module.modules())[1:]
    kinds = (type(one).__module__.partition(".")[0] for one in (module, *inner))
    return (
        set(kinds) <= {"torch", "transformers"}
        and not any(torch_private.has_forward_hooks(one) for one in inner)
        and "_apply_gate" not in vars(module)
    )


def _find_implementation(
    recorder: Recorder,
    tracker: StateTracker,
    moe: Any,
    is_watched: bool,
    original: Callable[..., Any],
    interface: object,
    name: str | None,
    default: Callable[..., Tensor],
) -> Callable[..., Tensor]:
    """Any implementation but the library's own is left to be captured as it is written."""
    found = original(interface, name, default)
    is_eager = found is default and default.__module__.startswith("transformers.")
    is_stock = name in _STOCK and found.__module__ == moe.__name__
    if interface is not moe.ALL_EXPERTS_FUNCTIONS or not (is_eager or is_stock):
        return found
    flags = inspect.signature(moe.use_experts_implementation).parameters

    def forward(module: Any, *args: object, **kwargs: object) -> Tensor:
        newer = (flags[flag] for flag in flags.keys() - _KNOWN_FLAGS)
        if getattr(module, "_is_expert_parallel", False) or any(
            getattr(module, flag.name, flag.default) != flag.default for flag in newer
        ):
            return found(module, *args, **kwargs)
        up = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
        names = [up, "down_proj", *[f"{up}_bias", "down_proj_bias"] * module.has_bias]
        routed = inspect.signature(found).bind(module, *args, **kwargs).args[1:]
        tensors = [*map(recorder.stand_in, (*routed, *(getattr(module, n) for n in names)))]
        if len(routed) != 3 or not _can_record(recorder, tensors):
            return found(module, *args, **kwargs)
        if cause := _why_unfolded(recorder):
            warnings.warn(f"In {type(module).__name__}: {cause}", stacklevel=1)
            return found(module, *args, **kwargs)
        expert = partial(_transformers_expert, module, is_eager)
        return _fold(
            recorder, expert, tensors, [] if _is_plain(module) and not is_watched else [tracker]
        )

    return forward


def _transformers_expert(
    module: Any, is_eager: bool, own_id: Tensor, rows: Tensor, *slices: Tensor
) -> Tensor:
    up, down, up_bias, down_bias = [*slices, None, None][:4]

    def linear(x: Tensor, matrix: Any, bias: Tensor | None) -> Tensor:
        matrix = matrix.T if module.is_transposed else matrix
        if is_eager:
            return F.linear(x, matrix, bias)
        with torch.autocast(x.device.type, enabled=False):  # which grouped products ignore
            return F.linear(x.to(matrix.dtype), matrix, bias if bias is None else bias.to(matrix))

    gate = module._apply_gate if getattr(module, "has_gate", True) else module.act_fn
    rows = linear(gate(linear(rows, up, up_bias)), down, down_bias)
    has_norm = getattr(module, "has_post_expert_norm", False)
    return module._apply_post_expert_norm(rows, own_id) if has_norm else rows


def _trace(
    recorder: Recorder,
    expert: experts.Expert,
    tensors: Sequence[Any],
    count: int,
    observer: RowCountObserver | None = None,
) -> Folded:
    """`expert` takes its own index, as a tensor of one element, before its rows and slices."""
    hidden, _, _, *stacks = tensors
    with torch_private.no_modes():
        operands = recorder.operands(tensors)[1]
    rows = torch.zeros(count, hidden.shape[1], dtype=hidden.dtype, device=hidden.device)
    if hidden.requires_grad:
        rows = rows + hidden.sum()  # so that its steps say what they save
    own_id = torch.zeros(1, dtype=torch.long, device=hidden.device)
    slices = [x[0] for x in stacks]
    given = [recorder.read(x) for x in (rows, own_id, *slices)]
    start, guards = len(recorder.nodes), len(recorder.values.guards.sequence)
    writes = len(recorder.overwritten)
    try:
        with observer or nullcontext():
            out = expert(own_id, rows, *slices)
        with torch_private.no_modes():
            result = recorder.read(out, with_history=torch.is_grad_enabled())
    except Exception as error:  # a fault of its own shows again when it is captured as written
        raise NotRowWise("cannot be traced on its own") from error
    if len(recorder.values.guards.sequence) != guards:
        raise NotRowWise("branches on values")
    own = {given[0].node, *recorder.nodes[start:]}
    if not all(value.node in own for value in recorder.overwritten[writes:]):
        raise NotRowWise("writes to a tensor outside itself")
    stack_of = dict(zip(given[2:], operands[experts.FIRST_STACK :], strict=True))
    folded = fold(recorder.nodes[start:], given[0], given[1], stack_of, result)
    recorder.nodes[start:] = folded.outside
    return folded


def _record(recorder: Recorder, folded: Folded, tensors: Sequence[Tensor]) -> Tensor:
    hidden, index, weights = tensors[: experts.FIRST_STACK]
    op, tracks = folded.op, torch.is_grad_enabled()
    with torch_private.no_modes():
        operands = [hidden, index, weights, *map(recorder.tensor_for, folded.operands)]
        tracks = tracks and (folded.requires_grad or weights.requires_grad)
        meta = dense((hidden.shape[0], folded.width), hidden.dtype, recorder.device, tracks)
        per_token = index.shape[1] * (op.inner_costs.saved + op.other_costs.saved)
        saved = Saved(
            tuple(range(experts.FIRST_STACK, len(operands))), (), per_token / folded.width
        )
        flops = example_value(index.numel()) * (op.inner_costs.flops + op.other_costs.flops)
        outcome = Outcome(ResultSlot(0), [Result(meta, True, None, False)], saved, [], round(flops))
        return recorder.record(op, tuple(operands), {}, outcome=outcome, random=op.is_random)

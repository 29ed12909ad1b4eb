"""Keeps what a list of ATen ops would lose: custom backwards, hooks and checkpoint scopes."""

import logging
import threading
import traceback
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.hooks import BackwardHook

from shardwright import torch_private
from shardwright.capture import flex, reading
from shardwright.capture.failures import Uncapturable, is_refusal
from shardwright.capture.flash.interception import FlashInterceptor
from shardwright.capture.flops import example_value
from shardwright.capture.guards import get_cell_contents
from shardwright.capture.hooks import Handle, Hook, ModuleHooks, hook_call
from shardwright.capture.op_limit import OpCounter
from shardwright.capture.opaque import (
    identify,
    record_opaque,
    with_tensors,
    without_tensors,
)
from shardwright.capture.recorder import Recorder
from shardwright.capture.state_tracker import undo_function_changes
from shardwright.errors import ShardingError
from shardwright.ir import ops
from shardwright.ir.graph import Node, Scope, Value
from shardwright.torch_private import Args, Kwargs
from shardwright.utils.trees import frozen, leaves, map_argument

_REFUSED: dict[object, str] = {
    torch.autograd.backward: "Forward calls backward. Move that into the training loop.",
    Tensor.backward: "Forward calls backward. Move that into the training loop.",
}
_MEMORY_ACCESSORS = (
    Tensor.data_ptr,
    getattr(Tensor, "const_data_ptr", Tensor.data_ptr),  # not in torch 2.11
    Tensor.__dlpack__,
)
# Each with its cause, and whether it needs whole tensors.
_UNCAPTURABLE: dict[object, tuple[str, bool]] = {
    torch.autograd.grad: ("It computes gradients.", True),
    **dict.fromkeys((F.ctc_loss, torch.ctc_loss), ("ctc_loss reads its lengths.", False)),
    Tensor.retain_grad: ("It calls retain_grad.", False),
    Tensor.register_post_accumulate_grad_hook: ("It registers a hook on a weight.", False),
    **dict.fromkeys(_MEMORY_ACCESSORS, ("It needs a tensor's memory.", True)),
    **dict.fromkeys(torch_private.PACK_SEQUENCES, ("It packs sequences.", True)),
}
_Numbers = tuple[list[list[int]], list[float]]
_GET_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]


class Interceptor(TorchFunctionMode):
    """Intercepts modules, hooks, checkpoints and custom Functions during capture."""

    def __init__(self, recorder: Recorder, model: nn.Module, state_ids: Container[int]) -> None:
        """`state_ids` has the ids of the Python objects that outlive forward."""
        super().__init__()
        self.recorder, self._state_ids = recorder, state_ids
        self.names = {module: name for name, module in model.named_modules()}
        self.hooks: dict[Value, list[Node]] = {}
        self.written_by_hooks: dict[int, object] = {}  # must not be copied into a result
        self.refusal: Exception | None = None  # the last error that only capture would raise
        self.refusing_module = ""
        self.validations: list[tuple[Tensor, str]] = []  # a count of invalid values, and its error
        self.op_counter = OpCounter(recorder)
        self.flash = FlashInterceptor(recorder)
        self._grad_mode = torch.is_grad_enabled()  # as Python last set it
        self._thread = threading.get_ident()

    @contextmanager
    def installed(self) -> Iterator[None]:
        with (
            torch_private.intercept_modules(
                self._enter_module, self._leave_module, self._backward_hook
            ),
            torch_private.intercept_autograd(self._apply, self._checkpoint, self._in_forward),
            torch_private.intercept_transforms(self._transform),
            torch_private.intercept_vmap(self._vmap),
            torch_private.skip_identity_parametrization_writes(),
            flex.capturing(self.recorder),
            self.flash.installed(),
            torch_private.intercept_function(nn.TransformerEncoder.forward, _encode),
            self,
        ):
            yield

    def _transform(self, start: Callable[..., object], *args: object) -> object:
        if not self.is_recording():
            return start(*args)
        raise Uncapturable("It takes derivatives with torch.func.", whole=True)

    def _vmap(self, run: Callable[..., object], *args: object, **kwargs: object) -> object:
        """The recorder lies below it, and so sees ops on whole batches."""
        if not self.is_recording():
            return run(*args, **kwargs)
        function, batch, dims, tensors, *rest = args
        try:
            with torch_private.no_indexing_mode():
                traced = map_argument(self.recorder.stand_in, tensors)
                return run(function, batch, dims, traced, *rest, **kwargs)
        except Exception as error:
            if is_refusal(error):
                raise
            raise Uncapturable(
                "It uses vmap on code that needs real tensors.", whole=True
            ) from error

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        try:
            if self.op_counter.is_active:
                return self.op_counter.count_call(self._call, func, args, kwargs)
            self.op_counter.start_if_looping()
            return self._call(func, args, kwargs)
        except (ShardingError, *torch_private.VALUE_NEEDED) as error:
            frames = (frame for frame, _ in traceback.walk_stack(None))
            if not any(frame.f_globals is vars(logging) for frame in frames):  # only a line is lost
                self.refusal, self.refusing_module = error, self.recorder.module
            raise

    def _call(self, func: Callable[..., object], args: Args, kwargs: Kwargs | None) -> object:
        if func in _REFUSED:
            raise ShardingError(_REFUSED[func])
        if func == _GET_GRAD and isinstance(args[0], nn.Parameter):
            raise Uncapturable("It reads a parameter's .grad.")
        if func in _UNCAPTURABLE:
            raise Uncapturable(*_UNCAPTURABLE[func])
        if func is Tensor.numpy or func is Tensor.__array__:
            return self._numpy(args[0])
        if func is torch_private.SET_GRAD_MODE:
            self._grad_mode = args[0]
        self.note_autocast()
        stand_in = self.recorder.stand_in
        args = tuple([map_argument(stand_in, item) for item in args])
        kwargs = {key: map_argument(stand_in, item) for key, item in (kwargs or {}).items()}
        if func is Tensor.__getitem__ and torch_private.inside_transform():
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            if all(isinstance(i, Tensor) and i.dtype != torch.bool for i in indices):
                return torch.ops.aten.index(args[0], indices)  # not read as numbers, if scalars
        if func is torch_private.IS_ALL_TRUE and (message := _describe_validation()):
            self.validations.append((args[0].logical_not().sum(), message))
            return True
        if func is Tensor.register_hook:
            return self._register_hook(*args, **kwargs)
        if func == _SET_DATA:
            with torch_private.no_modes():
                self.recorder.rebind(*args)
            return None
        if func is Tensor.tolist:
            with torch_private.no_modes():
                known = reading.contents(self.recorder, args[0])
            return args[0].tolist() if known is None else known
        return func(*args, **kwargs)

    def _numpy(self, tensor: Tensor) -> object:
        self.recorder.give_up("It reads a tensor's values into NumPy.")
        dtype = str(tensor.dtype).removeprefix("torch.")
        return np.ones([*map(example_value, tensor.shape)], dtype)

    def note_autocast(self) -> None:
        kind = self.recorder.device.type
        enabled = torch.is_autocast_enabled(kind)
        self.recorder.autocast = torch.get_autocast_dtype(kind) if enabled else None

    def is_recording(self) -> bool:
        return not self.recorder.inference.running and threading.get_ident() == self._thread

    def record_external_access(self, event: str) -> None:
        if self.is_recording():  # a custom Function repeats its access in each call
            self.recorder.external_access = event

    def _enter_module(self, module: nn.Module, args: Args) -> None:
        if self.is_recording() and module in self.names:
            if torch_private.has_legacy_backward_hook(module):
                raise ShardingError(
                    f"'{self.names[module]}' has a hook from register_backward_hook, whose "
                    "arguments depend on how the module is run. Use register_full_backward_hook."
                )
            self.recorder.scope += (Scope(self.names[module]),)

    def _leave_module(self, module: nn.Module, args: Args, output: object) -> None:
        if self.is_recording() and module in self.names:
            self.recorder.scope = self.recorder.scope[:-1]

    def _checkpoint(self, context_fn: Callable[..., object]) -> Iterator[None]:
        outside = self.recorder.scope
        if torch.is_grad_enabled():
            name = outside[-1].name if outside else ""
            self.recorder.scope += (Scope(name, {"context_fn": context_fn}),)
        yield
        self.recorder.scope = outside

    def _opaque(self, op: ops.Opaque, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        self.note_autocast()
        if torch_private.inside_transform():
            raise Uncapturable(f"It calls {op.name} inside vmap.", whole=True)
        with torch_private.no_modes():
            return record_opaque(self.recorder, op, list(map(self.recorder.stand_in, tensors)))

    def _apply(self, function: type, args: Args, kwargs: Kwargs) -> object:
        if not self.is_recording():
            return torch_private.apply_function(function, *args, **kwargs)
        if function is CheckpointFunction:
            tracked = any(isinstance(x, Tensor) and x.requires_grad for x in args[2:])
            with torch.set_grad_enabled(tracked and torch.is_grad_enabled()):
                return torch.utils.checkpoint.checkpoint(args[0], *args[2:], use_reentrant=False)
        tensors = [x for x in leaves((args, kwargs)) if isinstance(x, Tensor)]
        call = _FunctionCall(function, (args, kwargs), self._state_ids)
        identity = (function, frozen((call.arguments, [*map(id, call.shared.values())]), identify))
        state = [x for x in (*args, *kwargs.values()) if id(x) in self._state_ids]
        with undo_function_changes(function, state):
            op = ops.Opaque(function.__name__, identity, call, function)
            results = self._opaque(op, tensors)
        call.captured_numbers = call.numbers
        return with_tensors(call.returned, results)

    def _in_forward(self, function: type, args: Args) -> object:
        if not self.is_recording():
            return NotImplemented
        # `apply` has turned gradients off meanwhile.
        with torch_private.no_function_modes(), torch.set_grad_enabled(self._grad_mode):
            return self._apply(function, args, {})

    def _register_hook(self, tensor: Tensor, hook: Hook) -> "Handle":
        if not tensor.requires_grad:
            raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
        call, closed_over = hook_call(hook)
        contents = map(get_cell_contents, getattr(hook, "__closure__", None) or ())
        self.written_by_hooks |= {id(x): x for x in contents if isinstance(x, (list, dict))}
        with torch.enable_grad():
            (hooked,) = self._opaque(ops.Opaque("hook", call, call), [tensor, *closed_over])
        node = hooked.alias.value.node  # type: ignore[attr-defined]
        self.hooks.setdefault(node.operands[0], []).append(node)
        return Handle()

    def _backward_hook(self, *arguments: object) -> "ModuleHooks | BackwardHook":
        return (
            ModuleHooks(self._opaque, arguments)
            if self.is_recording()
            else BackwardHook(*arguments)
        )


def _describe_validation() -> str | None:
    """Returns the error message for the check of `torch.distributions` that is running, if any."""
    scope = vars(torch.distributions.distribution)
    frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_globals is scope)
    if torch_private.inside_transform() or (frame := next(frames, None)) is None:
        return None
    variables = frame.f_locals
    subject = f"parameter {variables['param']}" if "param" in variables else "value argument"
    constraint = variables.get("constraint", variables.get("support"))
    return (
        f"The {subject} of the distribution {type(variables['self']).__name__} has values that "
        f"violate the constraint {type(constraint).__name__.lstrip('_')}."
    )


def _encode(forward: Any, encoder: Any, *args: object, **kwargs: object) -> object:
    """Outside training it may skip padding and return zeros there, but never under a mode."""
    padding = args[2] if len(args) > 2 else kwargs.get("src_key_padding_mask")
    tracks = torch.is_grad_enabled() and any(p.requires_grad for p in encoder.parameters())
    if padding is not None and encoder.use_nested_tensor and not (encoder.training or tracks):
        raise Uncapturable("nn.TransformerEncoder may use nested tensors.", whole=True)
    return forward(encoder, *args, **kwargs)


class _FunctionCall:
    """Calls a custom `autograd.Function` with new tensors."""

    def __init__(
        self, function: type, arguments: tuple[Args, Kwargs], state_ids: Container[int]
    ) -> None:
        self.function = function
        # The model's own containers are passed by reference, since the Function may write to them.
        self.shared = {
            key: x
            for key, x in ops.by_position_or_name(*arguments).items()
            if isinstance(x, (list, dict))
            and id(x) in state_ids
            and not any(isinstance(item, (Tensor, torch.SymInt)) for item in leaves(x))
        }
        self.arguments = without_tensors(arguments)
        self.returned: object = None
        # Of the last call and of the captured one: the shapes given, and the numbers returned.
        self.numbers: _Numbers | None = None
        self.captured_numbers: _Numbers | None = None

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        args, kwargs = with_tensors(self.arguments, tensors)
        copies, initial = (args, kwargs), frozen((args, kwargs), id)
        args = tuple(self.shared.get(index, x) for index, x in enumerate(args))
        kwargs = {name: self.shared.get(name, x) for name, x in kwargs.items()}
        returned = torch_private.apply_function(self.function, *args, **kwargs)
        if frozen(copies, id) != initial:
            raise Uncapturable(f"{self.function.__name__} writes to a list or dict argument.")
        self.returned = without_tensors(returned)
        if numbers := [x for x in leaves([self.returned]) if isinstance(x, (int, float))]:
            self.numbers = [list(map(int, x.shape)) for x in tensors], numbers
            self._refuse_other_numbers()
        return [x for x in leaves([returned]) if isinstance(x, Tensor)]

    def _refuse_other_numbers(self) -> None:
        """On shards, which a rule gives it, they may rightly be others."""
        now, then = self.numbers, self.captured_numbers
        if now and then and now[0] == then[0] and now[1] != then[1]:
            raise ShardingError(
                f"{self.function.__name__} returns a Python number that depends on its tensors' "
                "values, which a sharded model cannot follow. Return it as a tensor."
            )

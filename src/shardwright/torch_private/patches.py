"""Every temporary patch of torch."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.autograd import Function
from torch.nn.attention import SDPBackend

from shardwright.torch_private.patching import (
    UserFunction,
    intercept,
    intercept_function,
    set_temporarily,
    unpatched,
)

_LOCK = threading.Condition()
_capturing: list[int] = []  # the thread that captures, once for each nested capture


@contextmanager
def one_capture_at_a_time() -> Iterator[None]:
    """Waits for other threads' captures, since tracing uses state that the process shares."""
    thread = threading.get_ident()
    depth = _capturing.count(thread)
    try:
        with _LOCK:
            _LOCK.wait_for(lambda: not _capturing or _capturing[0] == thread)
            _capturing.append(thread)
        yield
    finally:
        with _LOCK:
            if thread in _capturing:
                del _capturing[depth:]
            _LOCK.notify_all()


def is_tracing() -> bool:
    """`torch.compiler.is_exporting()`, unless that is so because another thread captures."""
    return torch.compiler.is_exporting() and _capturing[:1] in ([], [threading.get_ident()])


class _Cudnn:
    """`torch.backends.cudnn` refuses assignments once torch's test helpers are imported."""

    enabled = property(
        lambda _: torch._C._get_cudnn_enabled(), lambda _, on: torch._C._set_cudnn_enabled(on)
    )


@contextmanager
def tracing_flags() -> Iterator[None]:
    """Sets the flags that turn off shortcuts which depend on the values or memory of tensors."""
    from torch._export.utils import _compiling_state_context

    with (
        _compiling_state_context(),
        torch.fx.traceback.preserve_node_meta(),
        set_temporarily(_Cudnn(), "enabled", False),  # its RNNs read their weights' addresses
        # On a fake tensor `data_ptr` raises, but `const_data_ptr` would return 0.
        set_temporarily(FakeTensor, "const_data_ptr", Tensor.data_ptr)
        if hasattr(Tensor, "const_data_ptr")
        else nullcontext(),
    ):
        yield


@contextmanager
def watch_attributes(touch: Callable[[nn.Module, str], None]) -> Iterator[None]:
    """Calls `touch` before an attribute of a module is read or written.

    It does so on every thread, since forward may hand some of its Python work to another.
    """

    def get(module: nn.Module, name: str) -> object:
        touch(module, name)
        return object.__getattribute__(module, name)

    def touching(method: UserFunction) -> UserFunction:
        def touch_first(module: nn.Module, name: str, *args: object, **kwargs: object) -> object:
            touch(module, name)
            return method(module, name, *args, **kwargs)

        return touch_first

    with ExitStack() as stack:
        stack.enter_context(set_temporarily(nn.Module, "__getattribute__", get))
        for name in ("__setattr__", "__delattr__", "register_buffer"):
            stack.enter_context(
                set_temporarily(nn.Module, name, touching(getattr(nn.Module, name)))
            )
        yield


@contextmanager
def intercept_modules(
    before: Callable[..., None], after: Callable[..., None], backward_hook: UserFunction
) -> Iterator[None]:
    """Adds forward hooks to all modules, and makes their `BackwardHook`s with `backward_hook`."""
    module = nn.modules.module
    with (
        module.register_module_forward_pre_hook(before),
        module.register_module_forward_hook(after),
        intercept(module, "BackwardHook", lambda _, *args: backward_hook(*args)),
    ):
        yield


def _intercept_checkpoint(handler: Callable[..., Iterator[None]]) -> AbstractContextManager[None]:
    """`handler(original, function, context_fn)` is given the generator that brackets a
    non-reentrant checkpoint, as a function of what to recompute."""
    module, name = torch.utils.checkpoint, "_checkpoint_without_reentrant_generator"
    name = f"{name}_impl" if hasattr(module, f"{name}_impl") else name

    def generator(
        original: UserFunction, function: UserFunction, /, *args: object, **kwargs: object
    ) -> Iterator[None]:
        context_fn = kwargs["context_fn"] if name.endswith("_impl") else args[1]
        return handler(lambda other: original(other, *args, **kwargs), function, context_fn)

    return intercept(module, name, generator)


@contextmanager
def intercept_autograd(
    apply: Callable[[type[Function], tuple[object, ...], dict[str, object]], object],
    open_checkpoint: Callable[[UserFunction], Iterator[None]],
    in_forward: Callable[[type[Function], tuple[object, ...]], object],
) -> Iterator[None]:
    """Routes `Function.apply`, on every thread, and non-reentrant `checkpoint` to these functions.

    Programs keep `alias = MyFunction.apply`. Where `apply` is Python, replacing it on a base class
    catches those too. Where it is built in, they are caught on entering `forward`, which goes on
    as usual if `in_forward` returns NotImplemented.
    """

    def entering(function: type[Function]) -> UserFunction:
        takes_context = function.setup_context is Function.setup_context

        def enter(forward: UserFunction, /, *args: object, **kwargs: object) -> object:
            result = in_forward(function, args[takes_context:])
            return forward(*args, **kwargs) if result is NotImplemented else result

        return enter

    def replacement(function: type[Function], /, *args: object, **kwargs: object) -> object:
        return apply(function, args, kwargs)

    is_built_in = not isinstance(vars(Function)["apply"], classmethod)
    functions = [Function] if is_built_in else []
    for function in functions:
        functions += (kind for kind in function.__subclasses__() if kind not in functions)
    with ExitStack() as stack:
        owner = Function if is_built_in else torch.autograd.function._SingleLevelFunction
        stack.enter_context(set_temporarily(owner, "apply", classmethod(replacement)))
        stack.enter_context(_intercept_checkpoint(lambda _, __, policy: open_checkpoint(policy)))
        # Subclasses first, or one that inherits `forward` would be entered as its base as well.
        for function in sorted(functions[1:], key=lambda kind: -len(kind.__mro__)):
            stack.enter_context(intercept(function, "forward", entering(function)))
        yield


@contextmanager
def wrap_recomputation(wrap: Callable[[UserFunction], UserFunction]) -> Iterator[None]:
    """Checkpoints that this thread opens inside the context recompute `wrap(function)`."""
    with (
        _intercept_checkpoint(lambda original, function, _: original(wrap(function))),
        intercept(
            torch.utils.checkpoint.CheckpointFunction,
            "forward",
            lambda forward, ctx, function, *args: forward(ctx, wrap(function), *args),
        ),
    ):
        yield


def intercept_attention(attend: Callable[..., Tensor]) -> AbstractContextManager[None]:
    """For torch's own calls of `F.scaled_dot_product_attention`, which modes do not see."""
    return intercept(F, "scaled_dot_product_attention", lambda _, *a, **k: attend(*a, **k))


def intercept_local_map(record: UserFunction) -> AbstractContextManager[None]:
    """`record` is given the function, its three kinds of placements, its mesh, args and kwargs."""
    from torch.distributed.tensor.experimental._func_map import _local_map_wrapped

    fixed = unpatched(_local_map_wrapped).call.__code__.co_argcount

    def sort_arguments(_: UserFunction, /, *given: object, **kwargs: object) -> object:
        return record(*given[:5], given[fixed:], kwargs)

    return intercept_function(_local_map_wrapped, sort_arguments)


@contextmanager
def intercept_transforms(handler: UserFunction) -> Iterator[None]:
    """For the start of `grad`, `jvp` and what is built on them."""
    with (
        intercept(torch._functorch.eager_transforms, "grad_increment_nesting", handler),
        intercept(torch._functorch.eager_transforms, "jvp_increment_nesting", handler),
    ):
        yield


def skip_identity_parametrization_writes() -> AbstractContextManager[None]:
    """`register_parametrization` swaps a weight's storage with itself, which needs real memory."""

    def set_storage(original: UserFunction, target: Tensor, source: Tensor) -> object:
        return None if target is source else original(target, source)

    return intercept(nn.utils.parametrize, "_maybe_set", set_storage)


def intercept_vmap(handler: UserFunction) -> AbstractContextManager[None]:
    return intercept(torch._functorch.vmap, "_flat_vmap", handler)


def intercept_module_calls(handler: UserFunction) -> AbstractContextManager[None]:
    return intercept(nn.Module, "_call_impl", handler)


SDPA_SWITCHES = {
    backend.value: (
        backend,
        getattr(torch._C, f"_get_{name}_sdp_enabled"),
        getattr(torch._C, f"_set_sdp_use_{name}"),
    )
    for backend, name in (
        (SDPBackend.FLASH_ATTENTION, "flash"),
        (SDPBackend.EFFICIENT_ATTENTION, "mem_efficient"),
        (SDPBackend.MATH, "math"),
        (SDPBackend.CUDNN_ATTENTION, "cudnn"),
        (SDPBackend.OVERRIDEABLE, "overrideable"),
    )
}


class _SdpaSettings:
    """Makes an attribute of the enabled attention backends and of the order of all backends."""

    @property
    def choice(self) -> tuple[Sequence[SDPBackend], list[int]]:
        enabled = [backend for backend, is_enabled, _ in SDPA_SWITCHES.values() if is_enabled()]
        return enabled, torch._C._get_sdp_priority_order()

    @choice.setter
    def choice(self, choice: tuple[Sequence[SDPBackend], list[int]]) -> None:
        for backend, _, enable in SDPA_SWITCHES.values():
            enable(backend in choice[0])
        torch._C._set_sdp_priority_order(choice[1])


SDPA_SETTINGS = _SdpaSettings()


def enable_only(backends: Sequence[SDPBackend]) -> AbstractContextManager[None]:
    first = [backend.value for backend in backends]
    rest = [number for number in torch._C._get_sdp_priority_order() if number not in first]
    return set_temporarily(SDPA_SETTINGS, "choice", (backends, first + rest))

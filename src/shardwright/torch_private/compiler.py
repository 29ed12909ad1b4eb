"""Working with `torch.compile` and `fx`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.utils.checkpoint

_frames: Any = torch._C._dynamo.eval_frame
T = TypeVar("T")


def outside_compiler(method: Callable[..., T]) -> Callable[..., T]:
    """Keeps `torch.compile` from tracing `method(self, compiler, args, kwargs)`. It is given the
    callback of the `torch.compile` that was at work, or None."""

    def call(self: object, /, *args: object, **kwargs: object) -> T:
        compiler = _frames.set_eval_frame(None)
        try:
            if compiler:
                _count_as_compiled()
            return method(self, compiler, args, kwargs)
        finally:
            _frames.set_eval_frame(compiler)

    skip = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
    _frames.set_code_exec_strategy(call.__code__, skip)
    call._torchdynamo_disable = True  # type: ignore[attr-defined]
    return call


def _count_as_compiled() -> None:
    """From torch 2.13, `fullgraph=True` raises unless a frame was compiled during the call."""
    set_count = getattr(_frames, "set_fullgraph_compiled_frame_count", None)
    if set_count and (count := set_count(-1)) >= 0:  # -1 means that nothing is being counted
        set_count(count + 1)


def get_requested_backend(callback: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the backend that `torch.compile` was given, and its options, from Dynamo's callback.

    A built-in backend is returned by its name.
    """
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    if isinstance(callback, torch._TorchCompileInductorWrapper):
        return "inductor", callback.config
    if isinstance(callback, torch._TorchCompileWrapper):
        is_built_in = callback.compiler_name in ("eager", "aot_eager")
        return callback.compiler_name if is_built_in else callback.compiler_fn, {}
    return callback, {}


def current_annotations() -> dict[str, object]:
    """The user's `fx.traceback.annotate` tags, without those that torch adds for itself."""
    tags = torch.fx.traceback.get_current_meta().get("custom", {})
    return {key: tag for key, tag in tags.items() if not str(key).startswith("_torchdynamo")}

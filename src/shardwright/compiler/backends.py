"""What turns a traced graph into a callable."""

import hashlib
import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import fx

from shardwright.errors import ShardingError, unknown
from shardwright.torch_private import inductor
from shardwright.torch_private.inductor import BoxedFunction
from shardwright.utils.locks import lock_file

_VARIABLE = "SHARDWRIGHT_COMPILE"
_BOOLEANS = {"0": False, "false": False, "1": True, "true": True}
_BUILT_IN_NAMES = ("auto", "eager", "aot_eager", "inductor")
_INDUCTOR_OPTIONS = {
    "emulate_precision_casts": True,  # round to 16 bits wherever eager ops do
}
# A collective reads its input after the op that started it has returned.
_OPTIONS_WITH_COLLECTIVES = {
    "allow_buffer_reuse": False,
    "inplace_buffers": False,
    "reorder_for_locality": False,
    "reorder_for_peak_memory": False,
}


@dataclass(frozen=True)
class Backend:
    """Inductor, `aot_eager`, or a function that takes a graph and example inputs."""

    target: str | Callable[..., Any]
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)  # of Inductor

    @property
    def is_inductor(self) -> bool:
        return self.target == "inductor"

    def get_inductor_options(self, is_distributed: bool, has_collectives: bool) -> Any:
        """Autotuning a reduction changes its rounding, on which replicas must agree."""
        if not self.is_inductor:
            return None
        options = _INDUCTOR_OPTIONS | {"deterministic": is_distributed} | dict(self.options)
        return options | _OPTIONS_WITH_COLLECTIVES if has_collectives else options

    def compile_graph(
        self, module: fx.GraphModule, mode: Any, *, is_backward: bool, is_inference: bool
    ) -> BoxedFunction:
        if self.is_inductor:
            with _lock_graph(module):
                return inductor.compile_with_inductor(module, mode, is_backward, is_inference)
        if isinstance(self.target, str):
            return inductor.interpret_boxed(module)
        inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        compiled = self.target(module, inputs)
        return lambda arguments: compiled(*arguments)


def _lock_graph(module: fx.GraphModule) -> AbstractContextManager[object]:
    """Of the ranks with the same device, one compiles and the others read Inductor's cache."""
    inputs = [str(node.meta["val"]) for node in module.graph.find_nodes(op="placeholder")]
    digest = hashlib.sha256(f"{module.code}{inputs}".encode()).hexdigest()[:32]
    return lock_file(Path(inductor.get_cache_directory(), "locks", f"shardwright-{digest}.lock"))


def parse_compile_option(option: object) -> object:
    """Checks a value of the option `compile`. `SHARDWRIGHT_COMPILE` takes the place of "auto"."""
    label = "compile"
    if option == "auto" and (text := os.environ.get(_VARIABLE, "").strip()):
        label, option = _VARIABLE, _BOOLEANS.get(text.lower(), text)
    if not isinstance(option, (bool, str)):
        raise ShardingError(
            f"compile must be 'auto', True, False or a backend's name, not {option!r}."
        )
    if isinstance(option, str) and option not in _BUILT_IN_NAMES:
        names = [*_BUILT_IN_NAMES, *torch.compiler.list_backends(())]
        if option not in names:
            raise unknown(f"Unknown value for {label}:", option, names)
    return option


def select_backend(
    option: object, device: torch.device, options: Mapping[str, Any] | None = None
) -> Backend | None:
    """Returns the backend for a checked option or a function, or None for eager ops."""
    if option == "auto":
        option = device.type == "cuda" and inductor.has_triton()
    if option is False or option == "eager":
        return None
    if option is True or option == "inductor":
        return Backend("inductor", dict(options or {}))
    if isinstance(option, str) and option != "aot_eager":
        option = inductor.look_up_backend(option)
    return Backend(option)  # type: ignore[arg-type]

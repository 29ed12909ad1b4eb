"""Builds and caches the compiled functions of one model, and handles compiler failures."""

import logging
import time
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence

from torch import fx
from tqdm import tqdm

from shardwright.compiler.arguments import UntraceableError
from shardwright.compiler.backends import Backend
from shardwright.compiler.executables import GraphExecutable
from shardwright.compiler.function import CompiledFunction, Function, FunctionOptions
from shardwright.compiler.signature import Signature
from shardwright.compiler.tracing import trace_function
from shardwright.torch_private import inductor
from shardwright.utils.dump import dump_text, is_dump_enabled

MIN_COMPILED_ELEMENTS = 1 << 14  # in the largest tensor of code that runs once in a step
_MAX_ERROR_LENGTH = 300
_logger = logging.getLogger(__name__)


class Compiler:
    """All programs of a model share one, so that equal blocks compile once.

    Attributes:
        disabled_names: The functions that run eagerly, since they failed on some rank.
        unshared_failures: This rank's errors that `record_failures` has not seen, by function.
    """

    def __init__(self, backend: Backend, is_distributed: bool, shows_progress: bool) -> None:
        self.backend, self._is_distributed = backend, is_distributed
        self._shows_progress = shows_progress and backend.is_inductor
        self.disabled_names: set[str] = set()
        self.unshared_failures: dict[str, str] = {}
        self._functions: dict[Hashable, CompiledFunction] = {}
        self._failed_names: set[str] = set()
        self._warned_names: set[str] = set()

    def get_function(
        self, key: Hashable, create: Callable[[], CompiledFunction]
    ) -> CompiledFunction:
        """`key` is equal for functions that compute the same."""
        if key not in self._functions:
            self._functions[key] = create()
        return self._functions[key]

    def compile_function(
        self, name: str, function: Function, options: FunctionOptions
    ) -> CompiledFunction:
        """For a module-level function."""
        return self.get_function(
            (function, options), lambda: CompiledFunction(self, name, function, options)
        )

    def build_executable(
        self,
        function: CompiledFunction,
        create_signature: Callable[[], Signature],
        structure: Sequence[Hashable],
        unused_outputs: frozenset[int] | None,
    ) -> tuple[Signature, GraphExecutable | None]:
        """The executable is None if calls with this signature must run eagerly."""
        name, start = function.name, time.monotonic()
        options = self.backend.get_inductor_options(
            self._is_distributed, function.options.has_collectives
        )
        progress = tqdm(
            desc=f"Compiling {name}", total=2, leave=False, disable=not self._shows_progress
        )
        executable = None
        with progress, inductor.isolate_compilation(options):
            signature = create_signature()
            try:
                with inductor.use_tracing_mode(signature.mode):
                    executable = self._compile_graphs(
                        function, signature, structure, unused_outputs, progress
                    )
            except UntraceableError as error:
                self._warn_once(name, f"Running {name} eagerly: {error}.")
            except Exception as error:
                _logger.debug("Compiling %s failed.", name, exc_info=True)
                self.unshared_failures[name] = f"{type(error).__name__}: {error}"
            signature.freeze_guards()
        _logger.info("Compiled %s in %.1f s.", name, time.monotonic() - start)
        return signature, executable

    def _compile_graphs(
        self,
        function: CompiledFunction,
        signature: Signature,
        structure: Sequence[Hashable],
        unused_outputs: frozenset[int] | None,
        progress: tqdm,
    ) -> GraphExecutable:
        graphs = trace_function(
            function.function,
            structure,
            signature,
            policy=function.options.policy,
            unused_outputs=unused_outputs,
            decompose=self.backend.is_inductor,
        )
        progress.total += graphs.backward is not None
        progress.update()

        def compile_graph(module: fx.GraphModule, is_backward: bool) -> inductor.BoxedFunction:
            if is_dump_enabled():
                direction = "backward" if is_backward else "forward"
                dump_text(f"{function.name}.{direction}", module.print_readable(False))
            compiled = self.backend.compile_graph(
                module, signature.mode, is_backward=is_backward, is_inference=not graphs.backward
            )
            progress.update()
            return compiled

        forward = compile_graph(graphs.forward, False)
        return GraphExecutable(
            graphs, forward, graphs.backward and compile_graph(graphs.backward, True)
        )

    def record_failures(self, failures_by_rank: Mapping[int, Mapping[str, str]]) -> None:
        """Takes the `unshared_failures` of every rank, and warns of each function once."""
        self.unshared_failures = {}
        for rank, failures in failures_by_rank.items():
            for name, message in failures.items():
                if name not in self._failed_names:
                    self._failed_names.add(name)
                    warnings.warn(
                        f"Compiling {name} failed on rank {rank}, so all ranks run it eagerly. "
                        f"{message[:_MAX_ERROR_LENGTH]}",
                        stacklevel=2,
                    )

    def disable_failed_functions(self) -> None:
        """Call it between steps: a checkpoint must recompute with the graphs that forward ran."""
        self.disabled_names |= self._failed_names

    def warn_of_recompilation(self, name: str, graph_count: int) -> None:
        self._warn_once(
            name, f"{name} was compiled for {graph_count} kinds of input. Others run eagerly."
        )

    def _warn_once(self, name: str, message: str) -> None:
        if name not in self._warned_names:
            self._warned_names.add(name)
            warnings.warn(message, stacklevel=3)

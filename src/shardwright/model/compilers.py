"""Chooses the compiler for a call, and keeps the ranks' compilers consistent."""

from shardwright import torch_private
from shardwright.comm.mesh_context import MeshContext
from shardwright.compiler.backends import Backend, select_backend
from shardwright.compiler.compiler import Compiler
from shardwright.errors import ShardingError


class Compilers:
    """The compilers of one model: one for each backend that its calls have asked for."""

    def __init__(self, option: object, mesh_ctx: MeshContext) -> None:
        self._mesh_ctx = mesh_ctx
        self._by_backend: dict[Backend, Compiler] = {}
        self._default = self._get_compiler(select_backend(option, mesh_ctx.device))

    def _get_compiler(self, backend: Backend | None) -> Compiler | None:
        if backend is not None and backend not in self._by_backend:
            is_distributed, is_first = (
                len(self._mesh_ctx.members) > 1,
                self._mesh_ctx.control.is_first,
            )
            self._by_backend[backend] = Compiler(backend, is_distributed, is_first)
        return None if backend is None else self._by_backend[backend]

    def select_compiler(self, dynamo_callback: object) -> Compiler | None:
        """A call under `torch.compile` has a callback, whose backend overrides the option."""
        compiler = self._default
        if dynamo_callback:
            target, options = torch_private.get_requested_backend(dynamo_callback)
            compiler = self._get_compiler(select_backend(target, self._mesh_ctx.device, options))
        if compiler and not torch_private.in_backward():
            compiler.disable_failed_functions()
        return compiler

    def share_failures(self, compiler: Compiler | None) -> None:
        """All ranks call this. A function that failed to compile on any is disabled on all."""
        control = self._mesh_ctx.control
        reports = control.gather(compiler and compiler.unshared_failures)
        is_compiled = [report is not None for report in reports]
        if any(is_compiled) != all(is_compiled):
            raise ShardingError(
                f"Rank {control.members[is_compiled.index(True)]} compiles the model and rank "
                f"{control.members[is_compiled.index(False)]} does not. Use the same option "
                "compile, and the same torch.compile call, on every rank."
            )
        if compiler:
            compiler.record_failures(dict(zip(control.members, reports, strict=False)))  # type: ignore[arg-type]

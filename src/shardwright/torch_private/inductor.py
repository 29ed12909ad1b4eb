"""Tracing, partitioning and Inductor, without Dynamo. Imports are late, since they are slow."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes

# Takes a list of inputs and empties it, so that each input is freed after its last use.
BoxedFunction = Callable[[list[Any]], Sequence[Any]]


def create_tracing_mode() -> FakeTensorMode:
    """Returns a fake tensor mode with its own symbols, which rejects real tensors."""
    return FakeTensorMode(shape_env=ShapeEnv(), static_shapes=True)


@contextmanager
def isolate_compilation(inductor_options: Mapping[str, Any] | None) -> Iterator[None]:
    """Isolates a compilation from the caller's modes, saved-tensor hooks and RNG state."""
    from torch._dynamo.convert_frame import compile_lock
    from torch._dynamo.utils import preserve_rng_state

    with ExitStack() as stack:
        stack.enter_context(compile_lock)
        stack.enter_context(_disable_function_modes())
        stack.enter_context(_disable_current_modes())
        stack.enter_context(preserve_rng_state())
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_identity, _identity))
        stack.enter_context(enable_python_dispatcher())
        if inductor_options is not None:
            from torch._inductor import config

            stack.enter_context(config.patch(dict(inductor_options)))
        yield


@contextmanager
def _disable_function_modes() -> Iterator[None]:
    """Tracing pushes modes of its own, so torch functions must be enabled."""
    modes = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    try:
        with torch._C._EnableTorchFunction():
            yield
    finally:
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)


def use_tracing_mode(mode: FakeTensorMode) -> AbstractContextManager[object]:
    from torch._guards import TracingContext, tracing

    return tracing(TracingContext(mode))


def _identity(x: Tensor) -> Tensor:
    return x


def trace_graph(
    function: Callable[..., Any], inputs: Sequence[Any], mode: FakeTensorMode, decompose: bool
) -> fx.GraphModule:
    """Records the ATen ops of `function`. With `decompose`, only ops that Inductor lowers."""
    from torch.fx.experimental.proxy_tensor import make_fx

    table = None
    if decompose:
        from torch._inductor.decomposition import select_decomp_table

        table = select_decomp_table()
    with mode:
        return make_fx(function, decomposition_table=table)(*inputs)


def is_mutating(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def tag_for_recomputation(node: fx.Node, is_recomputed: bool) -> None:
    """Makes the partitioner recompute `node` in backward, or forbids that."""
    from torch.utils.checkpoint import CheckpointPolicy

    policy = CheckpointPolicy.MUST_RECOMPUTE if is_recomputed else CheckpointPolicy.MUST_SAVE
    node.meta.update(recompute=policy, ac_graph_id=0)


def partition_joint_graph(
    joint: fx.GraphModule, output_count: int, minimize_memory: bool
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Splits `joint` into forward and backward by torch's minimum cut. Inputs are free to save."""
    from torch._functorch import config
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    placeholders = joint.graph.find_nodes(op="placeholder")
    primals = [node.meta["val"] for node in placeholders if node.name.startswith("primals")]
    tangents = [node.meta["val"] for node in placeholders[len(primals) :]]
    # Common subexpression elimination could make two outputs share memory.
    options = {"cse": False, "aggressive_recomputation": minimize_memory}
    with config.patch(options):
        return min_cut_rematerialization_partition(
            joint,
            (primals, tangents),
            num_fwd_outputs=output_count,
            static_lifetime_input_indices=list(range(len(primals))),
        )


def compile_with_inductor(
    module: fx.GraphModule, mode: FakeTensorMode, is_backward: bool, is_inference: bool
) -> BoxedFunction:
    """Compiles a decomposed graph. Every output keeps the strides that it was traced with."""
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.utils import BoxedBool
    from torch._inductor.virtualized import V

    output = module.graph.output_node()
    indices = [i for i, node in enumerate(output.args[0]) if isinstance(node, fx.Node)]  # type: ignore[arg-type]
    output.meta["user_visible_output_idxs"] = indices
    inputs = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    with V.set_fake_mode(mode), torch.no_grad():
        return compile_fx_inner(
            module,
            inputs,
            cudagraphs=BoxedBool(False),
            is_backward=is_backward,
            is_inference=is_inference,
        )


def interpret_boxed(module: fx.GraphModule) -> BoxedFunction:
    """Runs a graph op by op."""
    module.graph.set_codegen(fx.graph._BoxedCodeGen())
    module.recompile()
    return module.forward


def build_guard(
    mode: FakeTensorMode, sizes: Sequence[torch.SymInt]
) -> Callable[[Sequence[int]], bool]:
    """Returns a check that values for `sizes` meet all that tracing and compiling assumed."""
    shape_env = mode.shape_env
    assert shape_env is not None
    source = shape_env.produce_guards_expression(sizes, ignore_static=False) if sizes else None
    if source is None:
        return lambda _: True
    code: Any = compile(source, "<guard>", "eval")
    return partial(shape_env.evaluate_guards_expression, code)


def release_saved_tensors(ctx: Any) -> None:
    """In a custom backward, drops autograd's references unless the graph is retained."""
    ctx.maybe_clear_saved_tensors()


def is_graph_retained() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def get_cache_directory() -> str:
    from torch._inductor.runtime.runtime_utils import cache_dir

    return cache_dir()


def has_triton() -> bool:
    from torch.utils import _triton

    return _triton.has_triton()


def look_up_backend(name: str) -> Callable[..., Any]:
    from torch._dynamo.backends.registry import lookup_backend

    return lookup_backend(name)

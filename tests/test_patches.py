"""Capture leaves torch as it found it, however it ends, and other threads go on working."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
import torch
import torch.nn.functional as F
from parity import capture
from pool import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.experimental import _func_map, local_map
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import BaseTorchFunctionMode
from torch.utils import _python_dispatch
from torch.utils.checkpoint import CheckpointFunction, checkpoint

import shardwright as sw
from shardwright.manual.local_map import capturing_regions
from shardwright.torch_private import patches

PATIENCE = 60  # seconds


def state_of_torch():
    nesting = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    owners = (nn.Module, torch.autograd.Function, *torch.autograd.Function.__bases__)
    modules = nn.modules.module
    return {
        "classes": [dict(vars(owner)) for owner in (*owners, CheckpointFunction)],
        "checkpoint": dict(vars(torch.utils.checkpoint)),
        "local_map": _func_map._local_map_wrapped.__code__,
        "attention": F.scaled_dot_product_attention,
        "hooks": [*modules._global_forward_pre_hooks, *modules._global_forward_hooks],
        "backward hook": modules.BackwardHook,
        "tracing": (torch.compiler.is_compiling(), torch.compiler.is_exporting()),
        "validation": torch.distributions.Distribution._validate_args,
        "cudnn": torch.backends.cudnn.enabled,
        "kernels": (torch.backends.cuda.flash_sdp_enabled(), torch._C._get_sdp_priority_order()),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu"), nesting),
        "autocast cache": torch.is_autocast_cache_enabled(),
        "grad": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "forward grad": torch._C._is_fwd_grad_enabled(),
        "saved tensors": torch._C._autograd._top_saved_tensors_default_hooks(True),
        "included": str(torch._C._dispatch_tls_local_include_set()),
        "excluded": str(torch._C._dispatch_tls_local_exclude_set()),
        "function modes": torch.overrides._get_current_function_mode_stack(),
        "dispatch modes": _python_dispatch._get_current_dispatch_mode_stack(),
        "in a dispatch mode": _python_dispatch.is_in_torch_dispatch_mode(),
        "defaults": (torch.get_default_device(), torch.get_default_dtype()),
        "generator": torch.get_rng_state().numpy().tobytes(),
    }


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.weight, self.body = nn.Parameter(torch.ones(4, 4)), body

    def forward(self, x):
        return self.body(self, F.linear(x, self.weight))


def ops_of(body):
    model = Model(body)
    graph = capture(
        model,
        model.forward,
        [torch.ones(2, 4)],
        extend=lambda interceptor: capturing_regions({"dp": 2}, None, interceptor),
    ).graph
    return [(str(n.op), n.results[0].dtype, len(n.scope)) for n in graph.nodes if n.operands]


def healthy(m, h):
    return checkpoint(torch.sin, h, use_reentrant=False).cos()


def assert_leaves_no_trace(body, raised):
    expected, before = ops_of(healthy), state_of_torch()
    with pytest.raises(raised) as caught:
        ops_of(body)
    assert state_of_torch() == before
    del caught  # whatever the traceback kept alive ends now
    gc.collect(1)
    assert state_of_torch() == before
    assert ops_of(healthy) == expected


CONTEXTS = {
    "autocast": lambda: torch.autocast("cpu", torch.float16, cache_enabled=False),
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "sdpa_kernel": lambda: sdpa_kernel(SDPBackend.MATH, set_priority=True),
    "device": lambda: torch.device("meta"),
    "saved_tensors_hooks": torch.autograd.graph.save_on_cpu,
    "function_mode": BaseTorchFunctionMode,
    "dispatch_mode": _python_dispatch.BaseTorchDispatchMode,
}


def within(context, m, h, fail):
    with context():
        fail(h)


def never_left(context, m, h, fail):
    entered = context()
    entered.__enter__()
    fail(h)


def suspended_in(context):
    with context():
        yield


def in_generator(context, m, h, fail):
    with context():
        generator = suspended_in(context)
        next(generator)
        fail(h)


def in_stored_generator(context, m, h, fail):
    m.generator = suspended_in(context)
    next(m.generator)
    fail(h)


def in_function(h, fail):
    class Failing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            fail(x)

    Failing.apply(h)


def in_hook(h, fail):
    module = nn.Identity()
    module.register_forward_hook(lambda module, args, out: fail(out))
    module(h)


def after_setting_defaults(h, fail):
    torch.set_default_dtype(torch.float64)
    torch.set_default_device("meta")
    fail(h)


PLACES = {
    "checkpoint": lambda h, fail: checkpoint(fail, h, use_reentrant=False),
    "reentrant": lambda h, fail: checkpoint(fail, h, use_reentrant=True),
    "function": in_function,
    "hook": in_hook,
    "region": lambda h, fail: sw.local_map(fail, [Replicate()], ([Replicate()],))(h),
    "defaults": after_setting_defaults,
}


def raising(kind):
    def fail(h):
        raise kind

    return fail


def recurse(h):
    recurse(h)


FAILURES = [
    (raising(ValueError), sw.ShardingError),
    (raising(KeyboardInterrupt), KeyboardInterrupt),
    (raising(SystemExit), SystemExit),
    (recurse, sw.ShardingError),
    (lambda h: h @ h, sw.ShardingError),  # from inside the recorder
]


@pytest.mark.parametrize("how", [within, never_left, in_generator, in_stored_generator])
@pytest.mark.parametrize("context", CONTEXTS)
def test_a_failure_in_a_context_leaves_no_trace(context, how):
    for fail, raised in FAILURES:
        assert_leaves_no_trace(lambda m, h, f=fail: how(CONTEXTS[context], m, h, f), raised)


@pytest.mark.parametrize("place", PLACES)
def test_a_failure_in_user_code_that_capture_calls_leaves_no_trace(place):
    for fail, raised in FAILURES:

        def body(m, h, fail=fail):
            with torch.autocast("cpu"):
                PLACES[place](h, fail)

        assert_leaves_no_trace(body, raised)


@pytest.mark.parametrize("context", ["autocast", "no_grad", "inference_mode", "device"])
def test_the_callers_own_contexts_outlast_a_failure(context):
    def body(m, h):
        torch.set_autocast_enabled("cpu", False)
        torch.set_grad_enabled(True)
        raise KeyboardInterrupt

    with CONTEXTS[context]():
        assert_leaves_no_trace(body, KeyboardInterrupt)


def test_two_threads_capture_at_once():
    expected, before = ops_of(healthy), state_of_torch()
    first_inside, second_inside, first_done = (threading.Event() for _ in range(3))
    steps = {"first": (first_inside, second_inside), "second": (second_inside, first_done)}

    def run(name):
        class Meet(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                steps[name][0].set()
                steps[name][1].wait(0.5)
                return x.clone()

        found = ops_of(lambda m, h: (Meet.apply(h), healthy(m, h))[1])
        first_done.set()
        return [op for op in found if "Meet" not in op[0]]

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(run, "first")
        assert first_inside.wait(PATIENCE)
        second = pool.submit(run, "second")
        assert first.result(PATIENCE) == second.result(PATIENCE) == expected
    assert state_of_torch() == before


def during_a_capture(work):
    """Runs `work` on another thread while this one is in the middle of a capture."""
    results = SimpleQueue()  # capture would undo a change to a list

    class Pause(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with ThreadPoolExecutor(1) as pool:
                results.put(pool.submit(work).result(PATIENCE))
            return x.clone()

    ops_of(lambda m, h: Pause.apply(h))
    return results.get_nowait()


def test_another_thread_trains_during_a_capture():
    layer, calls = nn.Linear(4, 4), []
    layer.register_forward_pre_hook(lambda *_: calls.append("forward"))
    layer.register_full_backward_hook(lambda *_: calls.append("backward"))

    def step():
        calls.clear()
        x = torch.ones(2, 4, requires_grad=True)
        for reentrant in (False, True):
            checkpoint(layer, x, use_reentrant=reentrant).square().sum().backward()
        return list(calls), x.grad.tolist()

    assert during_a_capture(step) == step()


def another_thread_splits_by_hand_during_a_capture():
    mesh = sw.init_mesh(cp=2)

    def step():
        x = torch.ones(1, 2, 4, 8, requires_grad=True)
        with sw.context_parallel(mesh):
            out = checkpoint(F.scaled_dot_product_attention, x, x, x, use_reentrant=False)
        sw.collectives.reduce(out.sum(), mesh).backward()
        kind = local_map(lambda local: type(local).__name__, None)
        return x.grad.tolist(), kind(DTensor.from_local(x, mesh))

    expected = step()
    assert during_a_capture(step) == expected


def test_another_thread_splits_by_hand_during_a_capture():
    on_ranks(2, another_thread_splits_by_hand_during_a_capture)


def another_thread_recomputes_while_a_context_parallel_block_is_open():
    mesh, before = sw.init_mesh(cp=2), state_of_torch()
    x = torch.ones(1, 2, 4, 8, requires_grad=True)
    with sw.context_parallel(mesh), ThreadPoolExecutor(1) as pool:
        out = checkpoint(F.scaled_dot_product_attention, x, x, x, use_reentrant=False)
        pool.submit(out.sum().backward).result(PATIENCE)
    assert x.grad is not None and state_of_torch() == before


def test_another_thread_recomputes_while_a_context_parallel_block_is_open():
    on_ranks(2, another_thread_recomputes_while_a_context_parallel_block_is_open)


def test_patches_may_end_in_any_order():
    before, wrapped = state_of_torch(), []
    first, second = contextlib.ExitStack(), contextlib.ExitStack()
    for name, stack in (("first", first), ("second", second)):
        stack.enter_context(patches.wrap_recomputation(lambda f, n=name: wrapped.append(n) or f))
    first.close()
    checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=False)
    second.close()
    assert wrapped == ["second"] and state_of_torch() == before

"""Lets Inductor generate Triton kernels for the simulator's H100, and records their launches.

The generated wrapper code runs. Its Triton kernels are built by Triton and ptxas, but do not run.
This patches private parts of the torch version in constraints.txt.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from kernel_counts_footprint import count_kernel_bytes
from kernel_counts_recorder import Launch, allocate_strided
from simulated_gpu.cuda_api import H100
from torch._inductor import config
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.utils import fresh_cache
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

_H100_LIMITS = {
    "warp_size": 32,
    "regs_per_multiprocessor": 65536,
    "max_threads_per_multi_processor": 2048,
    "max_threads_per_block": 1024,
    "L2_cache_size": 50 << 20,
    "shared_memory_per_block_optin": 232448,
    "shared_memory_per_multiprocessor": 233472,
    "gcnArchName": "",
}
_OFFLINE_OPTIONS = {
    "compile_threads": 1,  # worker processes would lack the patches
    "fx_graph_cache": False,
    "shape_padding": False,  # it times matmuls, and only those with unaligned sizes
    "use_static_cuda_launcher": False,
}


@contextmanager
def compile_offline(record_launch: Callable[[Launch], None]) -> Iterator[list[str]]:
    """Yields a list that receives the source of each generated module."""
    get_metadata, sources = TritonKernel.inductor_meta_per_kernel, []

    def add_byte_count(kernel: TritonKernel) -> dict:
        return get_metadata(kernel) | {"byte_count": count_kernel_bytes(kernel)}

    def build_kernel(autotuner: CachingAutotuner, *_, **__) -> None:
        autotuner._precompile_config(autotuner.configs[0])

    def launch_kernel(autotuner: CachingAutotuner, *_, **__) -> None:
        metadata = autotuner.inductor_meta
        record_launch(Launch("triton", metadata["kernel_name"], metadata["byte_count"]))

    offline_driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, _H100_LIMITS["warp_size"]),
        get_current_device=lambda: 0,
    )
    patches = [
        (TritonKernel, "inductor_meta_per_kernel", add_byte_count),
        (CachingAutotuner, "precompile", build_kernel),
        (CachingAutotuner, "run", launch_kernel),
        (GraphLowering, "save_output_code", staticmethod(sources.append)),
        (type(driver), "active", offline_driver),
        (torch._inductor.runtime.triton_helpers, "set_driver_to_gpu", lambda: None),
        (torch._C._dynamo.guards, "_empty_strided_cuda", allocate_strided),
        (torch._C, "_cuda_getCurrentRawStream", lambda index: 0),
        *((H100, name, value) for name, value in _H100_LIMITS.items()),
    ]
    with ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        stack.enter_context(fresh_cache())  # keeps the patched kernels out of the user's cache
        stack.enter_context(config.patch(_OFFLINE_OPTIONS))
        yield sources

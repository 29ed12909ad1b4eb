"""Counts the bytes that a Triton kernel of Inductor loads and stores.

Repeated accesses to an element within a kernel count once, as if they all hit the cache.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import sympy
from torch._inductor.codegen.triton import TritonKernel
from torch._inductor.dependencies import Dep, MemoryDep
from torch._inductor.virtualized import V
from torch.utils._sympy.functions import Identity

_INDEX_FUNCTIONS = {
    "FloorDiv": operator.floordiv,
    "ModularIndexing": lambda index, divisor, modulus: index // divisor % modulus,
}


def count_accessed_elements(accesses: Sequence[Dep], size: int, iteration_count: int) -> int:
    """Returns how many of a buffer's `size` elements the index expressions of `accesses` reach.

    Masks are ignored, and data-dependent indices are taken to be distinct, so this rounds up.
    """
    indexed = {x.index: x for x in accesses if isinstance(x, MemoryDep)}
    if size <= iteration_count or not indexed:
        return size
    if len(indexed) == 1 or any(x.index.free_symbols - set(x.var_names) for x in indexed.values()):
        return min(size, len(indexed) * iteration_count)
    is_accessed = np.zeros(size, dtype=bool)
    for access in indexed.values():
        index = access.index.replace(Identity, lambda operand: operand)
        compute_index = sympy.lambdify(access.var_names, index, [_INDEX_FUNCTIONS, "numpy"])
        grid = np.indices([V.graph.sizevars.optimization_hint(n) for n in access.size], sparse=True)
        is_accessed.put(compute_index(*grid), True, mode="clip")
    return int(np.count_nonzero(is_accessed))


def count_kernel_bytes(kernel: TritonKernel) -> int:
    """Call it while Inductor generates `kernel`. An input updated in place counts twice."""
    graph, get_hint = V.graph, V.graph.sizevars.optimization_hint
    iteration_count = get_hint(math.prod(kernel.numels.values()))
    accesses = defaultdict(list)
    for name, buffer_accesses in kernel.features.buf_accesses().items():
        accesses[graph.scheduler.mutation_real_name.get(name, name)] += buffer_accesses
    nodes = kernel.features.scheduler_nodes()
    written_names = {write.name for node in nodes for write in node.read_writes.writes}
    workspaces = {x.outer_name: x for x in kernel.args.workspace_args}
    byte_count = sum(get_hint(x.count) * x.dtype.itemsize for x in workspaces.values())
    for name in kernel.args.python_argdefs()[1]:
        if isinstance(name, str) and name not in workspaces:
            size = get_hint(graph.get_numel(name))
            element_count = count_accessed_elements(accesses[name], size, iteration_count)
            in_place = kernel.args.inplace_buffers.get(name)
            pass_count = 2 if in_place and in_place.other_names[0] not in written_names else 1
            byte_count += pass_count * element_count * graph.get_dtype(name).itemsize
    return byte_count

"""Records the kernels of a full-size training step on a simulated GPU, and skips their math.

Bytes of ATen ops are modelled: each operand is read once and each result is written once. That is
a lower bound for matmuls and attention, which read their tiles repeatedly. An op counts as one
launch, although some (sort, attention's backward, large `foreach` ops) launch several kernels.
"""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

MAX_EXECUTED_ELEMENTS = 1 << 18  # larger ops return uninitialized memory, which is never touched
_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "_grouped_mm"}
_WITHOUT_KERNEL = {
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "resize_"),
    *("set_", "record_stream", "_unsafe_view", "_local_scalar_dense", "_fused_sdp_choice"),
}
_OVERWRITING_OPS = {"copy_", "_foreach_copy_", "fill_", "zero_"}
_FACTORIES = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full"}
_PYTHON_OP_NAMESPACES = ("fsdp", "shardwright")


class Launch(NamedTuple):
    category: str  # "triton", "aten", "matmul", "attention" or "collective"
    name: str
    byte_count: int


def list_gpu_tensors(tree) -> list[torch.Tensor]:
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor) and x.is_cuda]


def count_bytes(tree) -> int:
    """Counts the distinct elements of each tensor, so a broadcast dim counts once."""
    return sum(
        x.itemsize * math.prod(n for n, stride in zip(x.shape, x.stride(), strict=True) if stride)
        for x in list_gpu_tensors(tree)
    )


def allocate_like(device: str, x: torch.Tensor) -> torch.Tensor:
    return allocate_strided(x.shape, x.stride(), x.dtype, device)


def allocate_strided(shape, stride, dtype: torch.dtype, device: str = "cuda") -> torch.Tensor:
    """Integers are zeroed, since ops that do execute use them as indices."""
    with torch._C._DisableTorchDispatch():
        tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
        return tensor if dtype.is_floating_point or tensor.is_meta else tensor.zero_()


def classify_op(op) -> str:
    name = op.overloadpacket.__name__
    if op.namespace == "c10d":
        return "collective"
    return "matmul" if name in _MATMULS else "attention" if "attention" in name else "aten"


class LaunchRecorder(TorchDispatchMode):
    """Sees eager ops, and the library calls of compiled graphs. It does not affect compilation."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.launches: list[Launch] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if any(kind is not torch.Tensor for kind in types):
            return NotImplemented  # a DTensor dispatches again, with its local tensor
        if op.namespace in _PYTHON_OP_NAMESPACES:
            with self:  # records the ops in its implementation
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *args, **kwargs)
        name, operands = op.overloadpacket.__name__, list_gpu_tensors((args, kwargs))
        if op.is_view or name in _WITHOUT_KERNEL or op.namespace not in ("aten", "c10d"):
            return op(*args, **kwargs)
        values = dict(zip((x.name for x in op._schema.arguments), args, strict=False)) | kwargs
        written = [x for x in op._schema.arguments if x.alias_info and x.alias_info.is_write]
        outputs = [values[x.name] for x in written]
        if op.namespace == "c10d" or all(x.numel() <= MAX_EXECUTED_ELEMENTS for x in operands):
            result = op(*args, **kwargs)
        elif written:
            result = (None, outputs[0], tuple(outputs))[min(len(op._schema.returns), 2)]
        else:
            result = self._infer_result(op, args, kwargs)
        byte_count = 0 if name in _FACTORIES else count_bytes(operands)
        if op.namespace == "aten" and not written:
            byte_count += count_bytes(result)
        elif name not in _OVERWRITING_OPS:  # an in-place op also reads what it writes
            byte_count += count_bytes([values[x.name] for x in written if not x.is_out])
        if byte_count:
            self.launches.append(Launch(classify_op(op), name, byte_count))
        return result

    @staticmethod
    def _infer_result(op, args, kwargs):
        args, kwargs = tree_map_only(torch.Tensor, partial(allocate_like, "meta"), (args, kwargs))
        device = kwargs.get("device") or "cuda"
        kwargs |= {"device": "meta"} if "device" in kwargs else {}
        return tree_map_only(torch.Tensor, partial(allocate_like, device), op(*args, **kwargs))

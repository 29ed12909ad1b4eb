"""Rank 0 of torch's fake process group, whose collectives become one local copy each.

Depending on the torch version, the fake group leaves outputs uninitialized, and NaN operands run
faster than data. It also launches one copy per rank for each gathered tensor, where NCCL launches
one kernel. The replacements here apply to Shardwright and to its peers alike.
"""

from collections.abc import Callable
from functools import wraps

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.testing._internal.distributed.fake_pg import FakeStore


def copy_repeated(output: torch.Tensor, source: torch.Tensor) -> None:
    """Fills `output` with copies of `source`, in 8-byte elements if both are aligned."""
    ratio = max(8 // source.itemsize, 1)
    if not any(n % ratio for x in (output, source) for n in (len(x), x.storage_offset())):
        output, source = output.view(torch.int64), source.view(torch.int64)
    is_in_place = output.data_ptr() == source.data_ptr()  # as FSDP2's all-gather is
    output.view(-1, len(source))[int(is_in_place) :].copy_(source)


def copy_prefix(output: torch.Tensor, source: torch.Tensor) -> None:
    output.copy_(source[: len(output)])


def replace_collective(name: str, fill_output: Callable) -> None:
    collective = getattr(dist, name, None)
    if collective is None:
        return

    @wraps(collective)
    def run_collective(*args, **kwargs):
        keywords = ("output", "output_tensor", "input", "input_tensor")
        tensors = [*args[:2], *(kwargs.pop(key) for key in keywords if key in kwargs)]
        output, source = tensors[0].view(-1), tensors[1].reshape(-1)
        if len(source):
            fill_output(output, source)
        return collective(output[:0], source[:0], *args[2:], **kwargs)  # returns the work handle

    setattr(dist, name, run_collective)


def init_fake_mesh(device: str, world_size: int) -> DeviceMesh:
    """Call this before importing `shardwright`, which binds the collectives at import."""
    for name in ("all_gather_into_tensor", "all_gather_single"):
        replace_collective(name, copy_repeated)
    for name in ("reduce_scatter_tensor", "reduce_scatter_single", "all_to_all_single"):
        replace_collective(name, copy_prefix)
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    return init_device_mesh(device, (world_size,), mesh_dim_names=("ranks",))

"""For the tests in `gpu/`, which run on real and on simulated GPUs."""

from importlib.util import find_spec

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh

simulated_only = pytest.mark.skipif(not find_spec("simulated_gpu"), reason="needs the simulator")
needs_nccl = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


def gpu_mesh(**axes):
    return init_device_mesh("cuda", tuple(axes.values()), mesh_dim_names=tuple(axes))


def to_gpu(batch):
    return {key: x.cuda() for key, x in batch.items()}

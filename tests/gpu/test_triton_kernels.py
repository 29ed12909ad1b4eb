"""Real Triton kernels in forward. A launch on a null pointer would end the CUDA context."""

from importlib.util import find_spec

import pytest
import torch
from on_gpu import gpu_mesh, to_gpu
from parity import Around, programs_of, small_batch, step_both, twins
from pool import on_gpus

import shardwright as sw
from shardwright.ir.ops import Opaque

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")
pytestmark = pytest.mark.skipif(bool(find_spec("simulated_gpu")), reason="needs a real GPU")
BLOCK_SIZE = 128


@triton.jit
def multiply_kernel(left, right, output, element_count, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    in_bounds = offsets < element_count
    product = tl.load(left + offsets, mask=in_bounds) * tl.load(right + offsets, mask=in_bounds)
    tl.store(output + offsets, product, mask=in_bounds)


def launch_multiply(left, right):
    left, right = left.contiguous(), right.contiguous()
    output = torch.empty_like(left)
    grid = (triton.cdiv(left.numel(), BLOCK_SIZE),)
    multiply_kernel[grid](left, right, output, left.numel(), BLOCK=BLOCK_SIZE)
    return output


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return launch_multiply(x, x)

    @staticmethod
    def backward(ctx, grad):
        return 2 * launch_multiply(grad, *ctx.saved_tensors)


def call_function(_, hidden):
    return Square.apply(hidden)


def call_kernel(_, hidden):
    return hidden * launch_multiply(hidden.detach(), hidden.detach())


def train_step(step, role):
    batch, options = to_gpu(small_batch()), {"mesh": gpu_mesh(a=2), "roles": {"a": role}}
    model, reference = twins(lambda: Around(step).cuda(), batch, **options)
    step_both(model, reference, batch)
    torch.cuda.synchronize()
    return model


def check_function(role):
    (program,) = programs_of(train_step(call_function, role))
    assert sum(isinstance(node.op, Opaque) for node in program.captured.graph.nodes) == 1


@pytest.mark.parametrize("role", ["fsdp", "tensor"])
def test_function_with_triton_kernel_is_captured(role):
    on_gpus(2, check_function, role)


def check_kernel_outside_function():
    model = train_step(call_kernel, "fsdp")
    assert not programs_of(model)
    weight = model.first.weight.detach()
    with pytest.raises(sw.ShardingError, match="data_ptr"):
        launch_multiply(weight, weight)
    torch.cuda.synchronize()


def test_triton_kernel_outside_function_takes_eager_fallback():
    on_gpus(2, check_kernel_outside_function)

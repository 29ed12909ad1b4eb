"""Attention on CUDA's fused kernels."""

from math import prod

import pytest
import torch
from attention_cases import check_drawn_cases
from on_gpu import gpu_mesh
from pool import on_gpus
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

import shardwright as sw


def merge_blocks(backend, masking):
    mesh, steps = gpu_mesh(cp=3), torch.arange(1500, device="cuda")
    *qkv, grad = (torch.randn(2, heads, 1500, 64).cuda().bfloat16() for heads in (4, 2, 2, 4))
    mask = (steps[:, None] - steps).abs() < 200 if masking == "window" else None

    def results(tensors, grad):
        tensors = [x.clone().requires_grad_() for x in tensors]
        out = sdpa(*tensors, mask, is_causal=masking == "causal", enable_gqa=True)
        return [out, *torch.autograd.grad(out, tensors, grad)]

    def own(x):
        return x.chunk(3, 2)[mesh.get_local_rank()]

    exact, alone = results([x.double() for x in qkv], grad.double()), results(qkv, grad)
    with sw.context_parallel(mesh, method="ring"), sdpa_kernel(getattr(SDPBackend, backend)):
        split = results(map(own, qkv), own(grad))
    for right, one, three in zip(exact, alone, split, strict=True):
        assert (three - own(right)).norm() <= 2 * own(one - right).norm()


@pytest.mark.parametrize("masking", ["none", "causal", "window"])
@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"])
def test_each_kernel_merges_to_whole_attention(backend, masking):
    on_gpus(3, merge_blocks, backend, masking)


@pytest.mark.parametrize("shape", [(2,), (3,), (2, 2)], ids=str)
def test_drawn_heads_lengths_masks_and_methods(shape):
    on_gpus(prod(shape), check_drawn_cases, "cuda", shape, 40)

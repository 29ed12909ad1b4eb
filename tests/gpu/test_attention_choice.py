"""Which of CUDA's kernels runs: torch's choice, and the user's."""

from contextlib import contextmanager, nullcontext

import pytest
import torch
import zoo
from on_gpu import gpu_mesh, simulated_only, to_gpu
from pool import on_gpus
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import shardwright as sw

pytestmark = simulated_only
FLASH, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION
EFFICIENT, MATH = SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH


@contextmanager
def without_cudnn():
    torch.backends.cuda.enable_cudnn_sdp(False)
    yield
    torch.backends.cuda.enable_cudnn_sdp(True)


CHOICES = [
    (nullcontext, {"cudnn"}),
    (without_cudnn, {"flash"}),
    (lambda: sdpa_kernel([EFFICIENT, FLASH, CUDNN, MATH], set_priority=True), {"efficient"}),
    (lambda: sdpa_kernel([MATH, FLASH, CUDNN, EFFICIENT], set_priority=True), set()),
    (lambda: sdpa_kernel([FLASH, EFFICIENT, MATH]), {"flash"}),
    (nullcontext, {"cudnn"}),
]


def kernels_of(forward, choice=nullcontext):
    """Backward, and so recomputation, runs after the choice has ended."""
    from simulated_gpu import counting

    with counting() as counts:
        with choice():
            loss = forward()
        loss.backward()
    return {name.split("_")[4] for name in counts.launches if name.startswith("_scaled_dot")}


def follow_choices(role):
    batch = to_gpu(zoo.text(2, 16))
    options = {"mesh": gpu_mesh(a=2), "roles": {"a": role}, "recompute": "full"}
    model = sw.parallelize(zoo.llama().cuda().bfloat16(), kwargs=batch, **options)
    for choice, kernels in CHOICES:
        assert kernels_of(lambda: model(**batch).loss, choice) == kernels


@pytest.mark.parametrize("role", ["data", "context"])
def test_a_model_follows_each_calls_choice(role):
    on_gpus(2, follow_choices, role)


def follow_choices_by_hand(method):
    mesh = gpu_mesh(cp=2)
    x = torch.randn(1, 2, 16, 8, device="cuda", dtype=torch.bfloat16, requires_grad=True)

    def forward():
        with sw.context_parallel(mesh, method=method):
            return checkpoint(lambda x: sdpa(x, x, x, is_causal=True), x, use_reentrant=False).sum()

    for choice, kernels in CHOICES:
        assert kernels_of(forward, choice) == kernels


@pytest.mark.parametrize("method", ["ring", "ulysses"])
def test_context_parallel_follows_each_calls_choice(method):
    on_gpus(2, follow_choices_by_hand, method)


class Choosing(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        with sdpa_kernel([EFFICIENT, CUDNN], set_priority=True):
            return sdpa(x, x, x, is_causal=True).sum()


def choose_inside_forward(role):
    x = torch.randn(2, 1, 16, 8, device="cuda", dtype=torch.bfloat16)
    options = {"mesh": gpu_mesh(a=2), "roles": {"a": role}, "dims": {0: {"batch": 0, "tokens": 2}}}
    model = sw.parallelize(Choosing(8, 8).cuda().bfloat16(), x, **options)
    with sdpa_kernel(FLASH):
        assert kernels_of(lambda: model(x)) == {"efficient"}
    assert kernels_of(lambda: model(x)) == {"efficient"}


@pytest.mark.parametrize("role", ["data", "context"])
def test_a_choice_inside_forward_wins(role):
    on_gpus(2, choose_inside_forward, role)


def reach_a_fused_kernel(name):
    make_model, make_batch = zoo.MODELS[name]
    batch = to_gpu(make_batch(2, 16))
    options = {"mesh": gpu_mesh(a=2), "roles": {"a": "data"}}
    model = sw.parallelize(make_model().cuda(), kwargs=batch, **options)
    assert kernels_of(lambda: model(**batch).loss, lambda: sdpa_kernel(EFFICIENT)) == {"efficient"}
    assert kernels_of(lambda: model(**batch).loss) == {"efficient"}


@pytest.mark.parametrize("name", ["llama", "mistral", "t5"])
def test_float32_with_grouped_heads_or_a_strided_bias_is_fused(name):
    on_gpus(2, reach_a_fused_kernel, name)

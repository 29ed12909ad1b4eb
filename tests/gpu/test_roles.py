"""Stock models on GPUs under each role, beside one process."""

import pytest
import zoo
from on_gpu import gpu_mesh, to_gpu
from parity import assert_same, step_both, twins
from pool import on_gpus


def train_on_gpu(name, *roles):
    make_model, make_batch = zoo.MODELS[name]
    axes = dict(zip("ab", roles, strict=False))
    mesh = gpu_mesh(**dict.fromkeys(axes, 2))
    model, twin = twins(lambda: make_model().cuda(), to_gpu(make_batch()), mesh=mesh, roles=axes)
    for _ in range(2):
        step_both(model, twin, to_gpu(make_batch()))
    on_host = make_batch()
    assert_same(model(**on_host).loss, twin(**to_gpu(on_host)).loss)


@pytest.mark.parametrize("role", ["auto", "data", "fsdp", "tensor", "context"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "t5", "mixtral", "resnet"])
def test_parity_on_one_axis(name, role):
    on_gpus(2, train_on_gpu, name, role)


@pytest.mark.parametrize("roles", ["fsdp tensor", "data context", "tensor context"])
def test_parity_on_two_axes(roles):
    on_gpus(4, train_on_gpu, "phi3", *roles.split())

"""Models with `attn_implementation="flash_attention_2"` on GPUs, in bfloat16."""

import copy

import pytest
import reference_flash
import torch
import zoo
from on_gpu import gpu_mesh, simulated_only, to_gpu
from parity import whole
from pool import on_gpus

import shardwright as sw


def make_padded_batch():
    return to_gpu(zoo.chat((40, 23, 9, 31)))


def make_packed_batch():
    offsets = torch.tensor([0, 7, 40, 80, 100, 120, 121, 160], dtype=torch.int32)
    positions = torch.cat([torch.arange(length) for length in offsets.diff()]).view(4, 40)
    tensors = {"position_ids": positions, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    return to_gpu(zoo.text(4, 40) | tensors) | {"max_length_q": 40, "max_length_k": 40}


def make_model(window):
    options = {"attn_implementation": "flash_attention_2", "use_cache": False}
    return zoo.causal(zoo.hf.MistralConfig, **options, sliding_window=window).cuda().bfloat16()


def shard(model, batch, role):
    return sw.parallelize(model, kwargs=batch, mesh=gpu_mesh(a=2), roles={"a": role})


def compute_gradients(model, batch):
    model(**batch).loss.backward()
    return torch.cat([whole(weight.grad).flatten().float() for weight in model.parameters()])


def check_gradients(make_batch, window, role):
    with reference_flash.installed():
        model, batch = make_model(window), make_batch()
        exact = compute_gradients(copy.deepcopy(model).float(), batch)
        unsharded = compute_gradients(copy.deepcopy(model), batch)
        actual = compute_gradients(shard(model, batch, role), batch)
    assert (actual - exact).norm() <= 2 * (unsharded - exact).norm()


@pytest.mark.parametrize("role", ["fsdp", "tensor"])
@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize("make_batch", [make_padded_batch, make_packed_batch])
def test_gradients_are_as_exact_as_one_device(make_batch, window, role):
    on_gpus(2, check_gradients, make_batch, window, role)


def check_kernel_launches(make_batch, window):
    from simulated_gpu import counting

    with reference_flash.installed():
        batch = make_batch()
        model = shard(make_model(window), batch, "fsdp")
        with counting() as counts:
            model(**batch).loss.backward()
    launches = {name: count for name, count in counts.launches.items() if "attention" in name}
    assert launches == {"_flash_attention_forward": 2, "_flash_attention_backward": 2}


@simulated_only
@pytest.mark.parametrize("window", [None, 8])
@pytest.mark.parametrize("make_batch", [make_padded_batch, make_packed_batch])
def test_each_layer_makes_one_varlen_call(make_batch, window):
    on_gpus(2, check_kernel_launches, make_batch, window)

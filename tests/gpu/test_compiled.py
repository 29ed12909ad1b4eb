"""Compiled blocks in bfloat16: with Inductor on real GPUs, and `aot_eager` on simulated ones."""

import copy
import warnings
from importlib.util import find_spec

import mixtures
import pytest
import torch
import zoo
from on_gpu import gpu_mesh, to_gpu
from parity import whole
from pool import on_gpus
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardwright as sw

BACKEND = "aot_eager" if find_spec("simulated_gpu") else "inductor"
# The MLP's weights are large enough to be gathered and reduced without a shared buffer.
SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "head_dim": 64}
MODELS = {
    "llama": lambda: zoo.llama(**SIZES),
    "lora": lambda: add_lora(zoo.llama(**SIZES)),
    "moe": lambda: mixtures.qwen(num_experts=4, num_experts_per_tok=4, initializer_range=0.02),
}
BATCHES = {
    "dense": lambda step: zoo.text(4, 48),
    "padded": lambda step: zoo.chat((60, 9 + step, 30, 4 + 7 * step)),
}


def add_lora(model):
    import peft

    config = peft.LoraConfig(
        r=8, lora_alpha=6, target_modules="all-linear", init_lora_weights=False
    )
    return peft.get_peft_model(model, config)


def compare_rounding_errors(model_name, batch_name, role, options):
    """Our gradients are about as close to float32's as those of one device in bfloat16."""
    exact, make_batch = MODELS[model_name]().cuda(), BATCHES[batch_name]
    reference = copy.deepcopy(exact).bfloat16()
    if role:
        options = options | {"mesh": gpu_mesh(a=2), "roles": {"a": role}}
    if role == "fsdp":
        options["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    model = copy.deepcopy(exact if "mp_policy" in options else reference)
    sw.parallelize(model, kwargs=to_gpu(make_batch(0)), compile=BACKEND, **options)
    for step in range(2):
        batch = to_gpu(make_batch(step))
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Compiling .* failed")
            for module in model, reference, exact:
                module(**batch).loss.backward()
    for name, parameter in exact.named_parameters():
        if parameter.requires_grad:
            error, reference_error = (
                (whole(module.get_parameter(name).grad) - parameter.grad).norm()
                for module in (model, reference)
            )
            assert error < 2 * reference_error, name


@pytest.mark.parametrize(
    ("model_name", "batch_name", "role", "options"),
    [
        ("llama", "padded", None, {"outputs": "loss"}),
        ("llama", "padded", "data", {}),
        ("llama", "dense", "fsdp", {"outputs": "loss", "recompute": "full"}),
        ("llama", "dense", "tensor", {"outputs": "loss"}),
        ("llama", "dense", "pipeline", {"outputs": "loss", "microbatches": 2}),
        ("lora", "padded", "fsdp", {"outputs": "loss"}),
        ("moe", "dense", None, {"outputs": "loss"}),
        ("moe", "dense", "expert", {"outputs": "loss"}),
    ],
)
def test_compiled_gradients_match_one_device(model_name, batch_name, role, options):
    on_gpus(2 if role else 1, compare_rounding_errors, model_name, batch_name, role, options)

"""Branches, code that runs as written, and generation, with the model on GPUs."""

import copy

import pytest
import torch
import zoo
from on_gpu import gpu_mesh, to_gpu
from parity import Around, assert_same, assert_same_state, small_batch, step_both
from pool import on_gpus
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardwright as sw


def sharded_and_twin(model, batch, role="fsdp"):
    options = {"mesh": gpu_mesh(axis=2), "roles": {"axis": role}}
    return sw.parallelize(copy.deepcopy(model), kwargs=batch, **options), model.cuda()


def through_numpy(m, h, keep):
    return h * torch.from_numpy(h.detach().cpu().numpy().round()).to(h.device)


STEPS = {
    "input": lambda m, h, keep: h if keep.all() else h * keep[..., None],
    "activation": lambda m, h, keep: h.sin() if (h * keep[..., None]).abs().amin() > 0 else h,
    "numpy": through_numpy,
}


@pytest.mark.parametrize("name", STEPS)
def test_values_decide_with_inputs_on_either_device(name):
    def run():
        batches = [small_batch() | {"keep": torch.rand(5, 7) > p} for p in (-1, 0.5)]
        model, twin = sharded_and_twin(Around(STEPS[name]), batches[0])
        for batch in batches:
            assert_same(model(**batch), twin(**to_gpu(batch)))
            step_both(model, twin, to_gpu(batch))

    on_gpus(2, run)


MODELS = {
    "images": (zoo.vision_language, zoo.pictures),
    "linear attention": (
        zoo.linear_attention,
        lambda: zoo.text(2, int(torch.randint(70, 200, ()))),
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_shapes_that_keep_changing(name):
    def run():
        make, batch = MODELS[name]
        model, twin = sharded_and_twin(make(), batch())
        for _ in range(3):
            step_both(model, twin, to_gpu(batch()), 1e-4)

    on_gpus(2, run)


@pytest.mark.parametrize("role", ["fsdp", "tensor"])
@pytest.mark.parametrize(
    "options", [{"do_sample": True}, {"num_beams": 2}], ids=["sampling", "beams"]
)
def test_generate(options, role):
    def run():
        model, twin = sharded_and_twin(zoo.llama().eval(), zoo.text(), role)
        ids, found = zoo.text(4, 5)["input_ids"], []
        for one, prompts in (model, ids), (twin, ids.cuda()):
            torch.manual_seed(0)
            found.append(one.generate(prompts, max_new_tokens=5, min_new_tokens=5, **options))
        assert torch.equal(*found)

    on_gpus(2, run)


def test_flex_attention():
    def run():
        flex, batch = zoo.llama(attn_implementation="flex_attention"), zoo.padded_text()
        model, twin = sharded_and_twin(flex, batch, "context")
        twin.set_attn_implementation("sdpa")
        for one in model, twin:
            one(**to_gpu(batch)).loss.backward()
        assert_same_state(model, twin)

    on_gpus(2, run)


def test_one_rank_with_a_precision_policy():
    def run():
        twin, x = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8)), torch.randn(4, 6)
        policy = MixedPrecisionPolicy(torch.float32, output_dtype=torch.float64)
        model = sw.parallelize(copy.deepcopy(twin), x, mp_policy=policy)
        assert_same(model(x), twin.cuda()(x.cuda()).double())

    on_gpus(1, run)

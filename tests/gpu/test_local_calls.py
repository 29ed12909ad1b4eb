"""`batch="local"` with inputs on the host and weights on GPUs, beside the mean over ranks."""

import copy
from functools import partial

import mixtures
import pytest
import torch
import torch.distributed as dist
import zoo
from parity import assert_same, split_as
from pool import on_gpus
from test_local_batches import Network, make_features, make_text, run_selected_blocks

import shardwright as sw


def make_tokens(step):
    return {"x": make_features(step)["x"].repeat(1, 4).view(-1, 3, 8)}


def make_skipping_inputs(step):
    return make_features(step, indices=range(dist.get_rank() * step, 4))


def compare_gradients(make_model, make_inputs, options):
    reference = make_model()
    model = sw.parallelize(copy.deepcopy(reference), batch="local", **options)
    for step in range(3):
        outputs = [m(**make_inputs(step)) for m in (model, reference)]
        losses = [getattr(output, "loss", output) for output in outputs]
        assert losses[0].is_cuda
        assert_same(*losses)
        for loss in losses:
            (loss * (1 + step * dist.get_rank())).backward()
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        mean = (torch.zeros_like(expected) if expected.grad is None else expected.grad).cuda()
        dist.all_reduce(mean.div_(dist.get_world_size()))
        assert_same(actual.grad, mean.cpu(), tolerance=1e-4)


LLAMA = partial(zoo.llama, num_hidden_layers=2)
CASES = {
    "compiled": (LLAMA, make_text, "fsdp", {"outputs": "loss", "compile": "aot_eager"}),
    "tensor": (LLAMA, make_text, "tensor", {}),
    "pipeline": (LLAMA, make_text, "pipeline", {"outputs": "loss"}),
    "expert": (mixtures.Stack, make_tokens, "expert", {}),
    "skipped blocks": (partial(Network, run_selected_blocks), make_skipping_inputs, "fsdp", {}),
}


@pytest.mark.parametrize("name", CASES)
def test_gradients_are_mean_over_ranks(name):
    make_model, make_inputs, role, options = CASES[name]
    on_gpus(2, compare_gradients, make_model, make_inputs, split_as(ranks=(2, role)) | options)

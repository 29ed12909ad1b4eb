"""Stacks of experts: from files as they are published, back to those, and from `meta`."""

import json
from functools import partial
from unittest import mock

import mixtures
import pytest
import torch
import torch.distributed as dist
import zoo
from parity import assert_same, assert_same_state, split_as, twins
from pool import on_ranks
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import shardwright as sw
from shardwright.training import export, weight_sources

EXPERT = split_as(ep=(2, "expert"))
BESIDE_FSDP = split_as(dp=(2, "fsdp"), ep=(2, "expert"))
FP8 = {"quant_method": "fp8", "weight_block_size": [10, 10]}
MODELS = {"qwen": mixtures.qwen, "mixtral": zoo.MODELS["mixtral"][0], "gpt_oss": mixtures.gpt_oss}


def on_meta(make, batch, options):
    with torch.device("meta"):
        model = make()
    return sw.parallelize(model, kwargs=batch, **options)


def tensors_in(folder):
    return {k: x for file in folder.glob("*.safetensors") for k, x in load_file(file).items()}


def load_and_export(name, folder, options):
    model = sw.materialize(on_meta(MODELS[name], zoo.text(), options), folder / "in")
    with mock.patch.object(export, "_MOST_GATHERED", 0):
        sw.export(model, folder / "out", file_bytes=20_000)


@pytest.mark.parametrize(("world", "options"), [(2, EXPERT), (4, BESIDE_FSDP)], ids=["2", "2x2"])
@pytest.mark.parametrize("name", MODELS)
def test_published_weights_come_back_as_they_were(name, world, options, tmp_path):
    (twin := MODELS[name]()).save_pretrained(tmp_path / "in")
    on_ranks(world, load_and_export, name, tmp_path, options)
    torch.testing.assert_close(
        tensors_in(tmp_path / "out"), tensors_in(tmp_path / "in"), rtol=0, atol=0
    )
    again = type(twin).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(again.state_dict(), twin.state_dict(), rtol=0, atol=0)


def experts_read(folder):
    read, original = set(), weight_sources.open_tensors

    class Watched:
        def __init__(self, key, stored):
            self.key, self.stored = key, stored
            self.get_shape, self.get_dtype = stored.get_shape, stored.get_dtype

        def __getitem__(self, index):
            read.update(self.key.partition("experts.")[2][:1])
            return self.stored[index]

    def watched(*args):
        return {key: Watched(key, stored) for key, stored in original(*args).items()}

    with mock.patch.object(weight_sources, "open_tensors", watched):
        sw.materialize(on_meta(mixtures.qwen, zoo.text(), EXPERT), folder)
    return "".join(sorted(read))


def test_each_rank_reads_only_its_own_experts(tmp_path):
    mixtures.qwen().save_pretrained(tmp_path)
    assert on_ranks(2, experts_read, tmp_path) == ["012", "34"]


def loaded(folder):
    with torch.device("meta"):
        model = mixtures.qwen()
    return sw.materialize(model, folder)


def rewritten(folder, change, quantization=None):
    (twin := mixtures.qwen()).save_pretrained(folder)
    save_file(change(tensors_in(folder)), folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return twin


@pytest.mark.parametrize("lost", ["experts.3.", "experts.3.up_proj", "up_proj"])
def test_a_missing_expert_is_refused(lost, tmp_path):
    rewritten(tmp_path, lambda stored: {k: x for k, x in stored.items() if lost not in k})
    with pytest.raises(sw.ShardingError, match="experts"):
        loaded(tmp_path)


def in_eight_bits(stored, name="weight_scale_inv"):
    for key in [key for key in stored if key.endswith("proj.weight")]:
        scales = torch.rand([-(-size // 10) for size in stored[key].shape]) + 0.01
        by_element = scales.repeat_interleave(10, 0).repeat_interleave(10, 1)
        rows, columns = stored[key].shape
        stored[key] = (stored[key] / by_element[:rows, :columns]).to(torch.float8_e4m3fn)
        stored[key.removesuffix("weight") + name] = scales
    return stored


@pytest.mark.parametrize("name", ["weight_scale_inv", "scale"])
def test_weights_in_fp8_blocks_are_scaled(name, tmp_path):
    twin = rewritten(tmp_path, partial(in_eight_bits, name=name), FP8)
    for got, wanted in zip(loaded(tmp_path).parameters(), twin.parameters(), strict=True):
        assert_same(got, wanted, tolerance=0.04)  # three bits of mantissa


@pytest.mark.parametrize("quantization", [None, {"quant_method": "mxfp4"}, FP8])
def test_other_quantized_weights_are_refused(quantization, tmp_path):
    rewritten(tmp_path, partial(in_eight_bits, name="factor"), quantization)
    with pytest.raises(sw.ShardingError, match="are quantized"):
        loaded(tmp_path)


def test_a_model_may_own_its_scales_and_a_folder_another_config(tmp_path):
    def make():
        model = nn.Linear(4, 4)
        model.register_buffer("weight_scale_inv", torch.rand(1, 1))
        return model

    sw.export(twin := make(), tmp_path)
    for config in [1, 2], {"quantization_config": FP8}:
        (tmp_path / "config.json").write_text(json.dumps(config))
        torch.testing.assert_close(sw.materialize(make(), tmp_path).state_dict(), twin.state_dict())


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, nn.Parameter) for kind in types):
            return NotImplemented
        out = op(*args, **kwargs or {})
        if type(out) is torch.Tensor and not out.is_meta and out.dtype != torch.uint8:
            self.elements = max(self.elements, out.numel())
        return out


class Initialised(mixtures.Mixture):
    def __init__(self):
        super().__init__(experts=9, width=6, inner=20)
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.gate, std=0.1)
        nn.init.trunc_normal_(self.up, std=0.1)
        for matrix in self.down:
            nn.init.kaiming_uniform_(matrix)


def initialise(options):
    model, twin = on_meta(Initialised, mixtures.rows(width=6), options), Initialised()
    torch.manual_seed(1)
    with Largest() as largest:
        sw.materialize(model)
    torch.manual_seed(1)
    twin.router.reset_parameters()
    twin.reset_parameters()
    for got, wanted in zip(model.parameters(), twin.parameters(), strict=True):
        assert_same(got, wanted)
    assert largest.elements <= max(model.gate.to_local().numel(), 3 * 6 * 20) < twin.gate.numel()


@pytest.mark.parametrize(("world", "options"), [(2, EXPERT), (4, BESIDE_FSDP)], ids=["2", "2x2"])
def test_initialising_never_holds_a_whole_stack(world, options):
    on_ranks(world, initialise, options)


def views_of_a_stack():
    model, twin = twins(mixtures.Mixture, mixtures.rows(), **BESIDE_FSDP)
    for m in model, twin:
        with torch.no_grad():
            m.up[1:3, 2].mul_(-2)
            m.up[3].copy_(m.up[0])
            m.down[2].T[1].zero_()
    assert_same_state(model, twin)
    assert_same(model.up[dist.get_rank()] + 1, twin.up[dist.get_rank()] + 1)
    assert (model.down == 0).any() and not (model.down == 0).all() and (model.up != 0).all()


def test_views_of_a_stack_read_and_write_as_on_one_device():
    on_ranks(4, views_of_a_stack)

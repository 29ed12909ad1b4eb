"""What is saved from a sharded model opens in its own library."""

import importlib
import sys
import threading
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
import zoo
from huggingface_hub import PyTorchModelHubMixin
from parity import assert_same, assert_same_state, split_as, step_both, twins
from pool import on_ranks
from safetensors.torch import load_file

import shardwright as sw
from shardwright.training.checkpoint_shards import ShardWriter
from shardwright.training.export import on_first_host

FSDP = split_as(a=(2, "fsdp"))
load = hf.AutoModelForCausalLM.from_pretrained


def with_lora():
    return zoo.lora_on(zoo.llama())


def test_save_pretrained_of_transformers_and_a_dtype(tmp_path):
    def run():
        model, twin = twins(zoo.llama, zoo.text(), **FSDP)
        model.save_pretrained(tmp_path / "whole", max_shard_size="20KB")
        assert_same_state(load(tmp_path / "whole"), twin)
        sw.export(model, tmp_path / "half", dtype=torch.bfloat16)
        assert_same(load(tmp_path / "half").lm_head.weight, twin.lm_head.weight.bfloat16())
        halved = {name: x / 2 for name, x in model.state_dict().items()}
        model.save_pretrained(tmp_path / "halved", state_dict=halved)
        assert_same(load(tmp_path / "halved").lm_head.weight, twin.lm_head.weight / 2)
        with pytest.raises(sw.ShardingError, match="takes no variant"):
            model.save_pretrained(tmp_path / "other", variant="fp16")

    on_ranks(2, run)


def test_a_model_with_its_own_code_is_saved_with_it(tmp_path):
    code = "import transformers\nclass Mine(transformers.LlamaForCausalLM): ..."
    (tmp_path / "mine.py").write_text(code)

    def run():
        with mock.patch.object(sys, "path", [str(tmp_path), *sys.path]):
            kind = importlib.import_module("mine").Mine
        kind.register_for_auto_class("AutoModelForCausalLM")
        model = sw.parallelize(kind(zoo.llama().config), kwargs=zoo.text(), **FSDP)
        model.save_pretrained(tmp_path / "saved")

    on_ranks(2, run)
    assert (tmp_path / "saved/mine.py").read_text() == code
    config = hf.LlamaConfig.from_pretrained(tmp_path / "saved")
    assert config.auto_map == {"AutoModelForCausalLM": "mine.Mine"}


def test_a_tuned_prompt_is_saved(tmp_path):
    def prompted():
        config = peft.PromptEncoderConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8
        )
        return peft.get_peft_model(zoo.llama(), config)

    def run():
        model, twin = twins(prompted, zoo.text(), **FSDP)
        model.save_pretrained(tmp_path)
        saved = peft.load_peft_weights(str(tmp_path))["prompt_embeddings"]
        assert_same(saved, twin.get_prompt_embedding_to_save("default"))

    on_ranks(2, run)


def test_save_pretrained_of_another_library_writes_full_weights(tmp_path):
    class Shared(torch.nn.Linear, PyTorchModelHubMixin):
        pass

    def run():
        model = Shared(8, 8)
        expected = {name: x.clone() for name, x in model.state_dict().items()}
        sw.parallelize(model, torch.ones(4, 8), **FSDP).save_pretrained(tmp_path)
        torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), expected)

    on_ranks(2, run)


def test_an_adapter_and_then_the_merged_model(tmp_path):
    def run():
        model, twin = twins(with_lora, batch := zoo.text(), **FSDP)
        step_both(model, twin, batch)
        wanted = twin(**batch).logits
        model.save_pretrained(tmp_path / "adapter")
        state = on_first_host(model.state_dict(), not dist.get_rank())
        model.save_pretrained(tmp_path / f"rank {dist.get_rank()}", state_dict=state)
        assert not (tmp_path / "rank 1").exists()
        assert not (tmp_path / "adapter/model.safetensors").exists()
        torch.manual_seed(0)
        assert_same(
            peft.PeftModel.from_pretrained(zoo.llama(), tmp_path / "adapter")(**batch).logits,
            wanted,
        )
        merged = model.merge_and_unload()
        assert_same(merged(**batch).logits, wanted)
        merged.save_pretrained(tmp_path / "adapter")
        assert (tmp_path / "adapter/adapter_model.safetensors").exists()
        for save in merged.save_pretrained, lambda folder: sw.export(merged, folder):
            save(tmp_path / "merged")
            assert_same(load(tmp_path / "merged")(**batch).logits, wanted)

    on_ranks(2, run)


@pytest.mark.parametrize("size", ["10GB", "4KB"])
def test_save_pretrained_of_diffusers(size, tmp_path):
    def run():
        from diffusers import DiTTransformer2DModel as DiT

        def make():
            return DiT(2, 4, 2, num_layers=1, sample_size=4, num_embeds_ada_norm=4).eval()

        inputs = {"hidden_states": torch.ones(2, 2, 4, 4), "timestep": torch.arange(2)}
        model, twin = twins(make, inputs | {"class_labels": torch.arange(2)}, **FSDP)
        model.save_pretrained(tmp_path, max_shard_size=size)
        assert_same_state(DiT.from_pretrained(tmp_path), twin)

    on_ranks(2, run)


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def step(model, optimizer, batch):
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()


def save_while_training(folder, options):
    model, twin = twins(zoo.llama, batch := zoo.text(), **options)
    optimizer, twins_optimizer = optimizer_of(model), optimizer_of(twin)
    step(model, optimizer, batch), step(twin, twins_optimizer, batch)
    trained_on, write = threading.Event(), ShardWriter.write_shards

    def late(*args, **kwargs):
        assert trained_on.wait(60)
        return write(*args, **kwargs)

    with mock.patch.object(ShardWriter, "write_shards", late):
        saving = sw.save_checkpoint(folder, model, optimizer, {"step": 1}, background=True)
        step(model, optimizer, batch)
        trained_on.set()
        step(model, optimizer, batch)
        saving.result()
    with mock.patch.object(ShardWriter, "write_shards", side_effect=OSError("disk full")):
        sw.save_checkpoint(folder, model, optimizer, {"step": 3}, background=True)
        with pytest.raises(sw.ShardingError, match="disk full"):
            sw.save_checkpoint(folder, model, optimizer)
    assert sw.load_checkpoint(folder, model, optimizer) == {"step": 1}
    step(model, optimizer, batch), step(twin, twins_optimizer, batch)
    assert_same_state(model, twin)


@pytest.mark.parametrize(("world", "role"), [(2, "fsdp"), (2, "pipeline"), (1, "auto")])
def test_a_save_in_the_background_holds_its_own_step(world, role, tmp_path):
    on_ranks(world, save_while_training, tmp_path, split_as(a=(world, role)))

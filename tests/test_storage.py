"""Filling a model from `meta`, export, and a run that uses both."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers as hf
import zoo
from parity import assert_same, split_as, step_both, whole
from pool import on_ranks
from safetensors.torch import load_file
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

import shardwright as sw

MIXED = split_as(dp=(2, "fsdp"), tp=(2, "tensor"))
THREE = split_as(dp=(3, "fsdp"))


def sharded_on_meta(make, options):
    with torch.device("meta"):
        model = make()
    return sw.parallelize(model, kwargs=zoo.text(), **options)


def tied_llama():
    return zoo.llama(tie_word_embeddings=True)


def everything_in(model):
    return {
        name: whole(x).detach() for name, x in (*model.named_parameters(), *model.named_buffers())
    }


@pytest.mark.parametrize("make", [tied_llama, zoo.gpt2, zoo.t5])
def test_a_stock_model_initialises_alike_on_any_mesh(make):
    def run(options):
        model = sharded_on_meta(make, options)
        torch.manual_seed(1)
        sw.materialize(model)
        assert model.lm_head.weight is model.get_input_embeddings().weight
        assert model(**zoo.text()).loss.isfinite()
        return everything_in(model)

    wanted = run({})
    for got in (on_ranks(4, run, MIXED)[3], on_ranks(3, run, THREE)[0]):
        assert got.keys() == wanted.keys() and all(
            torch.equal(got[k], x) for k, x in wanted.items()
        )


def test_storage_that_was_never_filled_is_refused():
    def run():
        twin, model = zoo.llama(), sharded_on_meta(zoo.llama, THREE).to_empty(device="cpu")
        with pytest.raises(sw.ShardingError, match=r"embed_tokens\.weight' was allocated"):
            model(**zoo.text())
        model.load_state_dict(twin.state_dict())
        with pytest.raises(sw.ShardingError, match="inv_freq' was allocated"):
            model(**zoo.text())
        for name, buffer in twin.named_buffers():
            model.get_buffer(name).copy_(buffer)
        step_both(model, twin, zoo.text())

    on_ranks(3, run)


class Allocations(TorchDispatchMode):
    total = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        out = op(*args, **kwargs or {})
        if "empty" in str(op) and type(out) is torch.Tensor and not out.is_meta:
            self.total += out.nbytes
        return out


@pytest.mark.parametrize("make", [tied_llama, zoo.gpt2, zoo.MODELS["bert"][0]])
def test_safetensors_load_straight_into_shards_and_export_again(make, tmp_path):
    twin = make()
    twin.save_pretrained(tmp_path / "given", max_shard_size="20KB")

    def run():
        model = sharded_on_meta(make, MIXED)
        with Allocations() as allocations:
            sw.materialize(model, tmp_path / "given")
        assert allocations.total < 0.5 * sum(p.nbytes for p in twin.parameters())
        step_both(model, twin, zoo.text())
        for file_bytes in (1 << 30, 20_000):  # the second replaces the first
            sw.export(model, tmp_path / "exported", file_bytes=file_bytes)
        return everything_in(twin)

    wanted = on_ranks(4, run)[0]
    assert not (tmp_path / "exported/model.safetensors").exists()
    for name, tensor in everything_in(type(twin).from_pretrained(tmp_path / "exported")).items():
        assert_same(tensor, wanted[name], name)


def test_weights_of_another_model_are_refused(tmp_path):
    zoo.llama(hidden_size=24).save_pretrained(tmp_path)
    with torch.device("meta"):
        model = zoo.llama()
    with pytest.raises(sw.ShardingError, match=r"is stored as \[53, 24\]"):
        sw.materialize(model, tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(sw.ShardingError, match="Cannot read the weights"):
        sw.materialize(model, tmp_path)


def test_finetune_is_killed_and_resumes_on_another_mesh(tmp_path):
    from tokenizers import Tokenizer, models, pre_tokenizers

    letters = Tokenizer(models.BPE({chr(code + 70): code for code in range(zoo.VOCAB)}, []))
    letters.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(tmp_path / "model")
    zoo.llama().save_pretrained(tmp_path / "model")
    script = [Path(__file__).parents[1] / "examples/finetune.py", "--model", tmp_path / "model"]
    script += [
        "--steps=30",
        "--lr=0.003",
        "--tokens=16",
        "--save-every=3",
        "--checkpoint",
        tmp_path / "run",
    ]

    command = [sys.executable, *script, "--role=fsdp"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, start_new_session=True
    ) as run:
        assert any(line.startswith("step   6") for line in run.stdout)
        os.killpg(run.pid, signal.SIGKILL)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=3",
    ]
    command = [
        *torchrun,
        *script,
        "--role=tensor",
        "--resume",
        "--compare",
        "--export",
        tmp_path / "out",
    ]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    steps, resumed, uninterrupted = zip(
        *re.findall(r"step +(\d+) +loss (\S+) +one process (\S+)", printed), strict=True
    )
    assert 3 < int(steps[0]) < 30 and float(resumed[-1]) < float(resumed[0])
    assert list(map(float, resumed)) == pytest.approx(list(map(float, uninterrupted)), rel=1e-4)
    assert hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.vocab_size == zoo.VOCAB


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.trained, self.new = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4, device="meta")
        self.noise, self.notes = torch.nn.Buffer(torch.empty(4, device="meta")), {"seen": 0}

    def reset_parameters(self):
        self.noise.normal_()

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state

    def forward(self, x):
        return self.new(self.trained(x)) + self.noise


def test_filling_keeps_what_has_values_and_a_blank_model_replaces_no_save(tmp_path):
    def run():
        before = (model := Mixed()).trained.weight.clone()
        sw.parallelize(model, torch.ones(3, 4), **THREE)
        torch.manual_seed(dist.get_rank())
        sw.materialize(model).notes["seen"] = 5
        noise = model.noise.clone()
        sw.save_checkpoint(tmp_path, model)
        model.to_empty(device="cpu").notes = {}
        with pytest.raises(sw.ShardingError, match="never filled"):
            sw.save_checkpoint(tmp_path, model)
        sw.load_checkpoint(tmp_path, model)
        assert torch.equal(whole(model.trained.weight), before) and model.notes == {"seen": 5}
        return noise.tolist()

    first, *others = on_ranks(3, run)
    assert others == [first, first]


def test_export_states_the_dtype_that_it_wrote(tmp_path):
    model = zoo.llama()
    model.config.dtype = torch.bfloat16
    sw.export(model, tmp_path)
    assert torch.equal(type(model).from_pretrained(tmp_path).lm_head.weight, model.lm_head.weight)


def test_the_generation_config_goes_from_stored_weights_to_the_export(tmp_path, monkeypatch):
    stored = zoo.llama()
    stored.generation_config.update(do_sample=True, temperature=0.6, eos_token_id=[2, 7])
    stored.save_pretrained(tmp_path / "given")
    monkeypatch.setenv("HOME", str(tmp_path))
    model = sharded_on_meta(zoo.llama, {})
    model.generation_config.max_new_tokens = 9
    sw.export(sw.materialize(model, "~/given"), "~/out")
    got = hf.GenerationConfig.from_pretrained(tmp_path / "out")
    assert (got.temperature, got.eos_token_id, got.max_new_tokens) == (0.6, [2, 7], 9)


def test_tied_weights_that_are_stored_apart_are_refused(tmp_path):
    zoo.llama().save_pretrained(tmp_path)

    def run():
        with pytest.raises(sw.ShardingError, match=r"ties 'lm_head.*different values"):
            sw.materialize(sharded_on_meta(tied_llama, THREE), tmp_path)

    on_ranks(3, run)


@pytest.mark.parametrize("wrapped", [True, False])
def test_lora_on_meta_starts_as_the_stored_model_and_exports(wrapped, tmp_path):
    peft = pytest.importorskip("peft")
    (stored := zoo.llama()).save_pretrained(tmp_path / "given")

    def adapted(**more):
        model, config = zoo.llama(), peft.LoraConfig(r=3, target_modules=["v_proj"], **more)
        if wrapped:  # an adapter's name may be any part of a weight's
            return peft.get_peft_model(model, config, adapter_name="mlp")
        return model.add_adapter(config) or model

    def run():
        with pytest.raises(sw.ShardingError, match="not plain LoRA"):
            sw.materialize(sharded_on_meta(lambda: adapted(use_dora=True), THREE))
        model = sharded_on_meta(lambda: adapted(modules_to_save=["lm_head"]), THREE)
        loss = sw.materialize(model, tmp_path / "given")(**(batch := zoo.text())).loss
        assert_same(loss, stored(**batch).loss)
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=5).step()
        sw.export(model, tmp_path / "out")
        return batch, model(**batch).loss.detach()

    batch, trained = on_ranks(3, run)[0]
    assert_same(hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(**batch).loss, trained)


def test_adapters_inside_another_module_are_exported_as_any_weights(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=3, target_modules=["v_proj"])
    sw.export(outer := torch.nn.Sequential(peft.get_peft_model(zoo.llama(), config)), tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() == outer.state_dict().keys()
    with pytest.raises(sw.ShardingError, match="sharded model itself"):
        sw.materialize(outer.to("meta"))

"""`materialize` and the option `weights` load what `from_pretrained` and `peft` would."""

import json
import shutil
from fnmatch import fnmatch
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers as hf
import zoo
from parity import assert_same, split_as
from pool import on_ranks
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.checkpoint import state_dict as state_dict_helpers

import shardwright as sw
from shardwright.integrations import trl
from shardwright.integrations.trainer_checkpoints import broadcast_metrics
from shardwright.integrations.weights_option import WeightsOption

FSDP = split_as(dp=(2, "fsdp"))
PIPELINE = split_as(pp=(2, "pipeline")) | {"outputs": "loss"}


def build_llama(seed=0, **overrides):
    torch.manual_seed(seed)
    return zoo.llama(num_hidden_layers=2, **overrides)


def build_lora(seed=0, adapter_name="default", **overrides):
    settings = {"r": 2, "target_modules": ["v_proj"], "init_lora_weights": False} | overrides
    return peft.get_peft_model(build_llama(seed), peft.LoraConfig(**settings), adapter_name)


def build_on_meta(build=build_llama, **arguments):
    with torch.device("meta"):
        return build(**arguments)


def assert_same_weights(model, expected):
    torch.testing.assert_close(sw.gather(model.state_dict()), expected.state_dict(), rtol=0, atol=0)


def test_materialize_selects_the_files_of_from_pretrained(tmp_path):
    build_llama(1).save_pretrained(tmp_path, max_shard_size="20KB")
    expected = build_llama(2)
    save_file(expected.state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(sw.ShardingError, match="two complete sets of weights"):
        sw.materialize(build_on_meta(), tmp_path)
    for path in tmp_path.glob("model-*"):  # the stale index remains
        path.unlink()
    assert_same_weights(sw.materialize(build_on_meta(), tmp_path), expected)

    (tmp_path / "model.safetensors.index.json").unlink()
    (tmp_path / "model.safetensors").rename(tmp_path / "other.safetensors")
    torch.save(build_llama(3).state_dict(), tmp_path / "pytorch_model.bin")
    for expected_seed, entries in (3, {}), (2, {"transformers_weights": "other.safetensors"}):
        config_path = tmp_path / "config.json"
        config_path.write_text(json.dumps(json.loads(config_path.read_text()) | entries))
        model = sw.materialize(build_on_meta(), tmp_path)
        assert_same_weights(model, hf.LlamaForCausalLM.from_pretrained(tmp_path))
        assert_same_weights(model, build_llama(expected_seed))
    with pytest.raises(sw.ShardingError, match="empty string"):
        sw.materialize(build_on_meta(), "")


def test_materialize_rejects_missing_weights_except_a_new_head(tmp_path):
    (stored := build_llama()).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="score.weight.*new task head|does not use 'lm_head"):
        classifier = build_on_meta(hf.LlamaForSequenceClassification, config=stored.config)
        assert_same_weights(sw.materialize(classifier, tmp_path).model, stored.model)
    for name in "lm_head.weight", "model.norm.weight":
        state = {key: x for key, x in stored.state_dict().items() if key != name}
        save_file(state, tmp_path / "model.safetensors")
        for model in build_llama(1), build_on_meta():
            with pytest.raises(sw.ShardingError, match=f"no values for '{name}'"):
                sw.materialize(model, tmp_path)
    assert model.lm_head.weight.is_meta
    with pytest.warns(UserWarning, match="no values for"):
        assert_same_weights(sw.materialize(model, tmp_path, strict=False), stored)


def test_materialize_downloads_the_indexed_shards_of_one_revision(tmp_path):
    commit, remote, revisions = "a" * 40, tmp_path / "remote", []
    (stored := build_llama(1)).save_pretrained(remote, max_shard_size="20KB")
    index_path = remote / "model.safetensors.index.json"
    index_path.write_text(index_path.read_text().replace('"model-', '"model.safetensors-'))
    for path in remote.glob("model-*"):
        path.rename(remote / path.name.replace("model-", "model.safetensors-"))
    (remote / "consolidated.safetensors").touch()
    (tmp_path / commit).mkdir()

    def download_snapshot(name, revision, allow_patterns):
        revisions.append((name, revision))
        for path in remote.iterdir():
            if any(fnmatch(path.name, pattern) for pattern in allow_patterns):
                shutil.copy(path, tmp_path / commit)
        return tmp_path / commit

    with mock.patch("huggingface_hub.snapshot_download", download_snapshot):
        assert_same_weights(sw.materialize(build_on_meta(), "org/name@v1"), stored)
    assert revisions[0] == ("org/name", "v1") and set(revisions[1:]) == {("org/name", commit)}
    assert not (tmp_path / commit / "consolidated.safetensors").exists()


def test_materialize_compares_file_contents_across_ranks(tmp_path):
    expected = nn.Linear(256, 256)
    for name in "0", "1", "copy":
        state = {key: x.clone() for key, x in expected.state_dict().items()}
        state["weight"][128, 0] += name == "1"  # in the middle of the file
        save_file(state, tmp_path / f"{name}.safetensors")

    def run():
        model, rank = (
            sw.parallelize(nn.Linear(256, 256), torch.ones(2, 256), **FSDP),
            dist.get_rank(),
        )
        for other in tmp_path / "1.safetensors", None:
            with pytest.raises(sw.ShardingError, match="Ranks would load different files"):
                sw.materialize(model, other if rank else tmp_path / "0.safetensors")
        sw.materialize(model, tmp_path / f"{'copy' if rank else 0}.safetensors")
        assert_same_weights(model, expected)

    on_ranks(2, run)


def test_saved_names_are_the_loaded_names(tmp_path):
    stored = zoo.MODELS["mixtral"][0]()
    stored.save_pretrained(tmp_path / "in", save_original_format=False)
    model = sw.materialize(build_on_meta(zoo.MODELS["mixtral"][0]), tmp_path / "in")
    sw.export(model, tmp_path / "out")
    assert load_file(tmp_path / "out/model.safetensors").keys() == stored.state_dict().keys()


@pytest.mark.parametrize(
    "settings",
    [{"modules_to_save": ["lm_head"]}, {"use_dora": True}, {"adapter_name": "other"}],
    ids=lambda settings: next(iter(settings)),
)
def test_materialize_loads_an_exported_or_saved_adapter(settings, tmp_path):
    build_llama(1).save_pretrained(tmp_path / "base")
    expected = build_lora(1, **settings)
    for parameter in (p for p in expected.parameters() if p.requires_grad):
        parameter.detach().add_(1)
    expected.active_peft_config.base_model_name_or_path = str(tmp_path / "base")
    expected.save_pretrained(tmp_path / "adapter")
    sw.export(expected, tmp_path / "export")
    for name, base_name in ("adapter", "base"), ("export", "export"):
        model = sw.materialize(build_on_meta(build_lora, **settings), tmp_path / name)
        assert_same_weights(model, expected)
        assert model.active_peft_config.base_model_name_or_path == str(tmp_path / base_name)


def test_materialize_rejects_an_adapter_that_does_not_match(tmp_path):
    sw.export(build_lora(), tmp_path)
    for model, message in [
        (build_on_meta(), "belongs to an adapter, but the model has none"),
        (build_on_meta(build_lora, lora_alpha=3), "lora_alpha=3"),
        (build_on_meta(build_lora, target_modules=["v_proj", "q_proj"]), "no values for.*q_proj"),
        (build_on_meta(build_lora, layers_to_transform=[0]), r"does not use.*layers\.1"),
    ]:
        with pytest.raises(sw.ShardingError, match=message):
            sw.materialize(model, tmp_path)


def test_adapters_and_state_dict_helpers_in_a_pipeline(tmp_path):
    sw.export(expected := build_lora(1), tmp_path / "export")
    build_lora(1).save_pretrained(tmp_path / "adapter")

    def run():
        batch = zoo.text()
        model = sw.parallelize(build_on_meta(build_lora), kwargs=batch, **PIPELINE)
        assert_same_weights(sw.materialize(model, tmp_path / "export"), expected)
        optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad])
        model(**batch).loss.backward()
        optimizer.step()
        model.load_adapter(tmp_path / "adapter", "default", is_trainable=True)
        assert_same_weights(model, expected)
        assert_same(model(**batch).loss, expected(**batch).loss)
        check_torch_checkpoint(model, optimizer, expected, tmp_path / "dcp")

    on_ranks(2, run)


def check_torch_checkpoint(model, optimizer, expected, directory):
    model_state, optimizer_state = state_dict_helpers.get_state_dict(model, optimizer)
    state = {"model": model_state, "optimizer": optimizer_state}
    future = dcp.async_save(state, checkpoint_id=directory)
    for parameter in model.parameters():
        parameter.detach().zero_()
    future.result()
    dcp.load(state, checkpoint_id=directory)
    state_dict_helpers.set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    assert_same_weights(model, expected)
    options = state_dict_helpers.StateDictOptions(full_state_dict=True)
    full_state = state_dict_helpers.get_model_state_dict(model, options=options)
    torch.testing.assert_close(full_state, dict(expected.state_dict()))


def test_torch_checkpoint_functions_accept_a_sharded_model(tmp_path):
    def run():
        from torch.distributed._composable import replicate
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

        expected = nn.Linear(6, 5)
        model = sw.parallelize(nn.Linear(6, 5), torch.ones(4, 6), **FSDP)
        model.load_state_dict(expected.state_dict())
        check_torch_checkpoint(model, torch.optim.Adam(model.parameters()), expected, tmp_path)
        for wrap in replicate, fully_shard, FullyShardedDataParallel:
            with pytest.raises(sw.ShardingError, match="cannot be given to"):
                wrap(model)

    on_ranks(2, run)


def test_pissa_is_exported_and_converted(tmp_path):
    batch, expected = zoo.text(), build_lora(init_lora_weights="pissa")
    sw.export(expected, tmp_path / "export")
    reloaded = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "export")
    assert_same(reloaded(**batch).logits, expected(**batch).logits)
    expected.peft_config["default"].init_lora_weights = True
    expected.save_pretrained(tmp_path / "initial")

    def run():
        model = sw.parallelize(build_lora(init_lora_weights="pissa"), kwargs=batch, **FSDP)
        model(**batch).loss.backward()
        torch.optim.SGD(model.parameters(), 1.0).step()
        initial = str(tmp_path / "initial")
        model.save_pretrained(tmp_path / "lora", path_initial_model_for_weight_conversion=initial)
        converted = peft.PeftModel.from_pretrained(build_llama(), tmp_path / "lora")
        assert_same(model(**batch).logits, converted(**batch).logits)

    on_ranks(2, run)


def test_weights_option_fills_only_meta_instances_of_one_model():
    option = WeightsOption("checkpoint")
    assert option.select_weights(build_llama()) is None
    with pytest.raises(sw.ShardingError, match="fills only models on meta"):
        option.check_used()
    policy, reference, teacher = (build_on_meta() for _ in range(3))
    assert option.select_weights(policy) == option.select_weights(reference) == "checkpoint"
    option.check_used()
    teacher.name_or_path = "org/teacher"
    with pytest.raises(sw.ShardingError, match=r"another model.*org/teacher"):
        option.select_weights(teacher)
    with pytest.warns(UserWarning, match="initialised randomly"):
        assert WeightsOption(None).select_weights(teacher) is None
    for frozen in reference.requires_grad_(False), build_on_meta(build_lora):
        with pytest.raises(sw.ShardingError, match="frozen and on meta"):
            WeightsOption(None).select_weights(frozen)


def test_reference_adapter_is_copied_from_the_default():
    model = build_lora(modules_to_save=["embed_tokens"])
    model.add_adapter("ref", model.peft_config["default"])
    trl.copy_reference_adapter(model)
    expected, actual = (
        peft.get_peft_model_state_dict(model, adapter_name=name) for name in ("default", "ref")
    )
    torch.testing.assert_close(actual, expected)


def test_broadcast_metrics_gives_all_ranks_the_numbers_of_rank_0():
    def run():
        metrics = {"score": 0.0, "table": "local"} if dist.get_rank() else {"score": 0.9, "f1": 1}
        return broadcast_metrics(metrics)

    assert on_ranks(2, run)[1] == {"score": 0.9, "f1": 1, "table": "local"}

"""`generate` with its cache gives one device's tokens."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import zoo
from parity import assert_same, programs_of, split_as, twins
from pool import on_ranks

import shardwright as sw
from shardwright.runtime.param_buckets import ParamBucket

WAYS = {
    "greedy": {},
    "sampling": {"do_sample": True, "top_k": 9},
    "beams": {"num_beams": 2},
    "static": {"cache_implementation": "static"},
}


def prompts(rows=4, tokens=5):
    ids = torch.randint(3, zoo.VOCAB, (rows, tokens))
    return {
        "input_ids": ids,
        "attention_mask": (torch.arange(tokens) >= torch.arange(rows)[:, None] % 3).long(),
    }


def assert_same_tokens(model, twin, given, joined=None, **options):
    found = []
    for one, inputs, seed in (model, joined or given, dist.get_rank()), (twin, given, 0):
        torch.manual_seed(seed)
        found.append(
            one.generate(**inputs, max_new_tokens=7, min_new_tokens=7, pad_token_id=0, **options)
        )
    assert torch.equal(*found)


def lively(make):
    """With weights so large that each token depends on all before it."""
    model = make().eval()
    with torch.no_grad():
        for weight in (p for p in model.parameters() if p.ndim > 1):
            weight.normal_(std=0.3)
    return model


@pytest.mark.parametrize("role", ["data", "fsdp", "tensor", "context"])
@pytest.mark.parametrize("way", WAYS)
def test_generate(way, role):
    def run():
        model, twin = twins(lambda: lively(zoo.llama), zoo.text(), **split_as(axis=(2, role)))
        assert_same_tokens(model, twin, prompts(), **WAYS[way])
        assert len(programs_of(model)) <= 5

    on_ranks(2, run)


def with_adapter():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(zoo.llama(), config)


MODELS = {
    "sliding window": lambda: zoo.causal(zoo.hf.MistralConfig, sliding_window=4),
    "encoder-decoder": zoo.MODELS["t5"][0],
    "peft": with_adapter,
    "linear attention": zoo.linear_attention,
}


@pytest.mark.parametrize("name", MODELS)
def test_other_models_generate_from_each_ranks_own_prompts(name):
    def run():
        options = split_as(dp=(2, "fsdp"), tp=(2, "tensor"))
        model, twin = twins(lambda: lively(MODELS[name]), zoo.text(), **options)
        given, (index, count) = prompts(), sw.data_shard(model)
        joined = sw.join_batch(model, {key: x.chunk(count)[index] for key, x in given.items()})
        assert_same_tokens(model, twin, given, joined)
        assert all(len(programs_of(m)) <= 7 for m in model.modules() if "forward" in vars(m))

    on_ranks(4, run)


@pytest.mark.parametrize("role", ["fsdp", "tensor"])
def test_the_cache_stays_split_and_is_the_object_that_was_passed(role):
    @torch.no_grad()
    def run():
        model, twin = twins(lambda: lively(zoo.llama), zoo.text(), **split_as(axis=(2, role)))
        ids = prompts(tokens=9)["input_ids"]
        cache = model(ids[:, :5]).past_key_values
        for at in range(5, 9):
            out = model(ids[:, at : at + 1], past_key_values=cache)
            assert out.past_key_values is cache
        assert_same(out.logits, twin(ids).logits[:, -1:])
        for layer in cache.layers:
            assert 2 * layer.keys.to_local().numel() == layer.keys.numel() > 0
        forked = copy.deepcopy(cache)
        assert_same(
            model(ids[:, :1], past_key_values=forked).logits,
            model(ids[:, :1], past_key_values=cache).logits,
        )

    on_ranks(2, run)


def test_weights_are_gathered_once_for_all_tokens_and_anew_once_they_change():
    def run():
        model, twin = twins(lambda: lively(zoo.llama), zoo.text(), **split_as(dp=(2, "fsdp")))
        for _ in range(2):
            with mock.patch.object(
                ParamBucket, "_wait", autospec=True, side_effect=ParamBucket._wait
            ) as wait:
                assert_same_tokens(model, twin, prompts())
            weights = [id(p) for call in wait.call_args_list for p, _ in call.args[0].members]
            assert len(weights) <= 3 * len(set(weights))  # once for each program at most
            for one in model, twin:
                one.lm_head.weight.data.neg_()

    on_ranks(2, run)


def test_a_static_cache_is_written_in_place():
    @torch.no_grad()
    def run():
        model, twin = twins(lambda: lively(zoo.llama), zoo.text(), **split_as(tp=(2, "tensor")))
        ids, cache = prompts()["input_ids"], zoo.hf.StaticCache(twin.config, max_cache_len=8)
        for tokens in (ids[:, :3], ids[:, 3:4], ids[:, 4:]):
            logits = model(tokens, past_key_values=cache).logits
        assert_same(logits, twin(ids).logits[:, -1:])
        body = programs_of(model)[0].program.body.lowered.instructions.body
        return [str(one.function) for one in body if "index_copy" in str(one.function)]

    assert on_ranks(2, run)[0] == ["aten.index_copy_.default"] * 4

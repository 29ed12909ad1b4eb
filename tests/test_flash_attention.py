"""The flash attention path of transformers, against that same path in one process."""

from unittest import mock

import pytest
import reference_flash
import torch
import transformers as hf
import zoo
from parity import assert_same, assert_same_state, programs_of, split_as, step_both, twins
from pool import on_ranks
from torch import nn
from transformers.modeling_flash_attention_utils import _flash_attention_forward

import shardwright as sw
from shardwright.ir.ops import Attention, Opaque

pytestmark = pytest.mark.slow
VERSION_2 = {"attn_implementation": "flash_attention_2"}
VERSION_3 = {"attn_implementation": "flash_attention_3"}


def run_on_two_ranks(function):
    def run():
        with reference_flash.installed():
            return function()

    return on_ranks(2, run)[0]


def get_nodes(program, op_type):
    return [node for node in program.captured.graph.nodes if isinstance(node.op, op_type)]


class FlashLayer(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.query, self.key_value = nn.Linear(6, 32), nn.Linear(6, 32)
        self.output, self.options = nn.Linear(32, 6), VERSION_2 | options

    def forward(self, x, context, attention_mask=None, **kwargs):
        query = self.query(x).unflatten(2, (4, 8))
        key, value = self.key_value(context).unflatten(2, (2, 2, 8)).unbind(3)
        attended = _flash_attention_forward(
            query, key, value, attention_mask, x.shape[1], **self.options, **kwargs
        )
        return self.output(attended.reshape(*x.shape[:2], 32))


def make_inputs(batch_size=2, query_length=7, key_length=7, **others):
    x, context = torch.randn(batch_size, query_length, 6), torch.randn(batch_size, key_length, 6)
    return {"x": x, "context": context, **others}


def parse_mask(*rows):
    return {"attention_mask": torch.tensor([[digit == "1" for digit in row] for row in rows])}


def make_offsets(query_offsets, key_offsets=None):
    queries, keys = (torch.tensor(x).int() for x in (query_offsets, key_offsets or query_offsets))
    return {
        "cu_seq_lens_q": queries,
        "cu_seq_lens_k": keys,
        "max_length_q": int(queries.diff().max()),
        "max_length_k": int(keys.diff().max()),
    }


POSITIONS = torch.tensor([[0, 1, 2, 0, 0, 1, 2]])
PADDING = parse_mask("1111000", "0011111")
LAYER_INPUTS = {
    "unpadded": lambda: make_inputs(),
    "cached_keys": lambda: make_inputs(query_length=3),
    "one_query": lambda: make_inputs(query_length=1),
    "more_queries": lambda: make_inputs(key_length=5),
    "padding": lambda: make_inputs(**PADDING),
    "gaps": lambda: make_inputs(**parse_mask("1011001", "0000000")),
    "padding_cached_keys": lambda: make_inputs(query_length=4, **PADDING),
    "padding_one_query": lambda: make_inputs(query_length=1, **PADDING),
    "static_cache": lambda: make_inputs(query_length=2, key_length=10, **PADDING),
    "padding_overrides_offsets": lambda: make_inputs(**PADDING, **make_offsets([0, 2, 14])),
    "positions": lambda: make_inputs(1, position_ids=POSITIONS),
    "positions_from_two": lambda: make_inputs(1, position_ids=POSITIONS + 2),
    "positions_of_batch": lambda: make_inputs(position_ids=POSITIONS.repeat(2, 1)),
    "positions_cached_keys": lambda: make_inputs(1, 3, position_ids=torch.tensor([[4, 5, 6]])),
    "offsets": lambda: make_inputs(**make_offsets([0, 3, 7, 7, 8, 14, 14])),
    "offsets_one_row": lambda: make_inputs(1, **make_offsets([0, 2, 7])),
    "offsets_across_rows": lambda: make_inputs(**make_offsets([0, 3, 11, 14])),
    "offsets_of_keys": lambda: make_inputs(2, 4, **make_offsets([0, 3, 4, 8], [0, 2, 7, 14])),
    "offsets_as_long_as_batch": lambda: make_inputs(4, **make_offsets([0, 7, 21, 28])),
}


@pytest.mark.parametrize("window", [None, 3, (2, 1)], ids=str)
@pytest.mark.parametrize("is_causal", [True, False])
def test_layer_matches_kernel_semantics(is_causal, window):
    def make_layer():
        return FlashLayer(is_causal=is_causal, sliding_window=window, softmax_scale=0.5)

    def run():
        for name, make_batch in LAYER_INPUTS.items():
            try:
                model, reference = twins(make_layer, make_batch(), **split_as(axis=(2, "fsdp")))
                step_both(model, reference, make_batch())
                (node,) = get_nodes(*programs_of(model), Attention)
                assert not node.op.mask_is_dense
            except Exception as error:
                raise AssertionError(name) from error

    run_on_two_ranks(run)


def test_sequence_across_rows_gets_its_own_program():
    def run():
        batches = [make_inputs(**make_offsets(x)) for x in ([0, 7, 9, 14], [0, 2, 9, 14])]
        options = split_as(axis=(2, "fsdp"))
        model, reference = twins(lambda: FlashLayer(is_causal=True), batches[0], **options)
        for batch in batches * 2:
            step_both(model, reference, batch)
        assert len(programs_of(model)) == 2

    run_on_two_ranks(run)


def make_packed_text(batch_size=2, length=12):
    """A batch as TRL's collator makes it, with `cu_seqlens` padded by empty sequences."""
    positions = torch.arange(length) % torch.randint(3, length, (batch_size, 1))
    starts = (positions.flatten() == 0).nonzero().flatten().tolist()
    offsets = starts + [batch_size * length] * (32 - len(starts))
    return zoo.text(batch_size, length) | {"position_ids": positions} | make_offsets(offsets)


def make_flattened_text():
    return {k: x for k, x in make_packed_text(1).items() if not k.startswith(("cu_", "max_"))}


def make_llama():
    return zoo.llama(**VERSION_2, use_cache=False)


def make_mistral():
    return zoo.causal(hf.MistralConfig, **VERSION_3, sliding_window=4, use_cache=False)


def make_gemma():
    options = {"head_dim": 8, "sliding_window": 4, "attn_logit_softcapping": 0.05}
    return zoo.causal(hf.Gemma2Config, **VERSION_2, **options, use_cache=False)


BATCHES = {
    "unpadded": lambda: zoo.text(4, 12),
    "padded": zoo.chat,
    "left_padded": lambda: zoo.chat(left=True),
    "packed": make_packed_text,
    "flattened": make_flattened_text,
}


@pytest.mark.parametrize("role", ["fsdp", "tensor", "context"])
@pytest.mark.parametrize("batch_name", BATCHES)
@pytest.mark.parametrize("make_model", [make_llama, make_mistral])
def test_model_is_split(make_model, batch_name, role):
    def run():
        batch = BATCHES[batch_name]()
        model, reference = twins(make_model, batch, **split_as(axis=(2, role)))
        step_both(model, reference, batch)
        first, second = get_nodes(*programs_of(model), Attention)
        assert second.representative is first and first.operands[3:] == second.operands[3:]
        assert not first.op.mask_is_dense and not sw.plan_of(model).whole_ops

    run_on_two_ranks(run)


@pytest.mark.parametrize("role", ["fsdp", "pipeline"])
@pytest.mark.parametrize("batch_name", ["padded", "left_padded", "packed"])
@pytest.mark.parametrize("make_model", [make_mistral, make_gemma])
def test_unpadding_and_microbatches_keep_the_loss(make_model, batch_name, role):
    def run():
        batch = BATCHES[batch_name]()
        batch["labels"][0, 4:] = -100
        model, reference = twins(make_model, batch, **split_as(axis=(2, role)), outputs="loss")
        losses = [module(**batch).loss for module in (model, reference)]
        assert_same(*losses)
        for loss in losses:
            loss.backward()
        assert_same_state(model, reference)

    run_on_two_ranks(run)


def make_gpt_oss():
    options = {"head_dim": 8, "sliding_window": 4, "num_local_experts": 4, "num_experts_per_tok": 2}
    return zoo.causal(hf.GptOssConfig, **VERSION_3, **options, use_cache=False)


@pytest.mark.parametrize("role", ["fsdp", "tensor", "context"])
@pytest.mark.parametrize("batch_name", ["padded", "packed", "flattened"])
@pytest.mark.parametrize("make_model", [make_gemma, make_gpt_oss])
def test_softcap_and_sinks_call_the_kernel_on_shards(make_model, batch_name, role):
    def run():
        batch = BATCHES[batch_name]()
        model, reference = twins(make_model, batch, **split_as(axis=(2, role)))
        step_both(model, reference, batch)
        nodes = get_nodes(*programs_of(model), Opaque)
        assert [node.op.name for node in nodes] == ["flash_attention"] * 2
        assert not sw.plan_of(model).whole_ops

    run_on_two_ranks(run)


def test_options_that_the_kernel_lacks_are_dropped():
    def run():
        batch, options = make_inputs(), split_as(axis=(2, "fsdp"))
        layer_options = {"is_causal": True, "dropout": 0.5, **VERSION_3}
        step_both(*twins(lambda: FlashLayer(**layer_options), batch, **options), batch)
        batch["s_aux"] = torch.ones(4)
        model, reference = twins(lambda: FlashLayer(is_causal=True), batch, **options)
        step_both(model, reference, batch)
        assert get_nodes(*programs_of(model), Attention)
        model, _ = twins(lambda: FlashLayer(is_causal=True, dropout=0.5), batch, **options)
        assert get_nodes(*programs_of(model), Attention)[0].op.dropout == 0.5

    run_on_two_ranks(run)


def test_unknown_argument_takes_eager_fallback():
    def run():
        batch = make_inputs(block_table=torch.zeros(2, 1).int())
        options = split_as(axis=(2, "fsdp"))
        model, reference = twins(lambda: FlashLayer(is_causal=True), batch, **options)
        step_both(model, reference, batch)
        assert not programs_of(model)

    run_on_two_ranks(run)


@pytest.mark.parametrize("make_model", [make_llama, make_mistral, make_gemma])
def test_generation_matches(make_model):
    def run():
        batch = zoo.chat(left=True)
        models = twins(make_model, batch, **split_as(axis=(2, "tensor")))
        options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        prompt = {name: batch[name] for name in ("input_ids", "attention_mask")}
        actual, expected = (m.generate(**prompt, **options, use_cache=True) for m in models)
        assert_same(torch.stack(actual.logits), torch.stack(expected.logits))
        assert models[0].forward.programs.failure is None

    run_on_two_ranks(run)


@pytest.mark.parametrize("implementation", ["sdpa", "flash_attention_2"])
def test_packed_lengths_need_no_new_capture(implementation):
    def make_model():
        return zoo.llama(attn_implementation=implementation, use_cache=False)

    def run():
        model, reference = twins(make_model, make_packed_text(), **split_as(axis=(2, "fsdp")))
        batches = [make_packed_text(2, 12 + step % 5) for step in range(20)]
        assert len({batch["max_length_q"] for batch in batches}) > 8
        for batch in batches:
            step_both(model, reference, batch)
        assert len(programs_of(model)) <= 3

    run_on_two_ranks(run)


def make_pair_batch():
    target = zoo.padded_text(4, 7)
    return zoo.padded_text(4, 10) | {
        "decoder_input_ids": target["input_ids"],
        "decoder_attention_mask": target["attention_mask"],
        "labels": target["labels"],
    }


def make_bart():
    model = zoo.bart()
    model.config._attn_implementation = "flash_attention_2"
    return model


def make_modern_bert():
    token_ids = {f"{name}_token_id": 0 for name in ("pad", "bos", "eos", "cls", "sep")}
    sizes = {"hidden_size": 24, "intermediate_size": 40, "num_attention_heads": 3}
    config = hf.ModernBertConfig(
        **sizes, **token_ids, num_hidden_layers=3, vocab_size=zoo.VOCAB, local_attention=4
    )
    return hf.AutoModelForMaskedLM.from_config(config, **VERSION_2)


def make_checkpointed_mistral():
    model = make_mistral()
    model.gradient_checkpointing_enable()
    return model


@pytest.mark.parametrize("role", ["fsdp", "context"])
@pytest.mark.parametrize(
    ("make_model", "make_batch"),
    [
        (make_bart, make_pair_batch),
        (make_modern_bert, zoo.padded_text),
        (make_checkpointed_mistral, make_packed_text),
    ],
)
def test_encoders_and_checkpointing_match(make_model, make_batch, role):
    def run():
        model, reference = twins(make_model, make_batch(), **split_as(axis=(2, role)))
        for _ in range(2):
            step_both(model, reference, make_batch())
        assert get_nodes(programs_of(model)[0], Attention)

    run_on_two_ranks(run)


def test_autocast_casts_as_transformers_does():
    def run():
        batch = make_packed_text()
        with torch.autocast("cpu", torch.bfloat16):
            model, _ = twins(make_llama, batch, **split_as(axis=(2, "fsdp")))
        for node in get_nodes(*programs_of(model), Attention):
            assert {x.dtype for x in (*node.operands[:3], *node.results)} == {torch.bfloat16}

    run_on_two_ranks(run)


@pytest.mark.parametrize(
    ("role", "expected"),
    [("fsdp", (3, 14, 6, 8)), ("tensor", (6, 14, 3, 8)), ("context", (6, 14, 3, 8))],
)
def test_softcap_kernel_gets_only_its_shard(role, expected):
    def run():
        batch = zoo.text(6, 14)
        attend_batch, query_shapes = reference_flash.attend_batch, []

        def record_shape(query, *args):
            query_shapes.append(tuple(query.shape))
            return attend_batch(query, *args)

        with mock.patch.object(reference_flash, "attend_batch", record_shape):
            model, _ = twins(make_gemma, batch, **split_as(axis=(2, role)))
            model(**batch)
        return query_shapes

    assert run_on_two_ranks(run) == [expected] * 2


def test_plan_on_meta():
    with reference_flash.installed():
        batch = {
            k: x.to("meta") if torch.is_tensor(x) else x for k, x in make_packed_text().items()
        }
        with torch.device("meta"):
            model = make_llama()
        plan = sw.plan(model, kwargs=batch, **split_as(axis=(2, "context")), cluster="h100")
    assert not plan.whole_ops


@pytest.mark.parametrize("role", ["fsdp", "tensor"])
def test_softcap_kernel_with_an_empty_shard(role):
    def run():
        with reference_flash.installed():
            batch = zoo.padded_text(2, 9)
            step_both(*twins(make_gemma, batch, **split_as(axis=(3, role))), batch)

    on_ranks(3, run)

"""Rows that cannot reach the loss are not computed, and the numbers stay those of one device."""

import random

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
import zoo
from parity import assert_same_state, split_as, step_both, twins, world_of
from pool import on_ranks
from staging import step_on_loss
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from zoo import chat

import shardwright as sw
from shardwright.runtime.live.dealing import deal


def drawn(seed):
    draw = random.Random(seed)
    return chat([draw.randint(3, 16) for _ in range(draw.randint(1, 7))], draw.random() < 0.3)


def work_of(model, batch):
    with FlopCounterMode(display=False) as counter:
        model(**batch).loss.backward()
    model.zero_grad()
    return counter.get_total_flops()


def train(make, options, make_batch=chat):
    """This rank's arithmetic, and that for a batch without dead rows."""
    model, twin = twins(make, make_batch(), outputs="loss", **options)
    for _ in range(2):
        step_on_loss(model, twin, batch := make_batch())
    full = {"labels": batch["input_ids"], "attention_mask": torch.ones_like(batch["labels"])}
    full = {key: full.get(key, x) for key, x in batch.items()}
    step_on_loss(model, twin, full)
    return work_of(model, batch), work_of(model, full)


def share(make, options, *more):
    own, full = zip(*on_ranks(world_of(options), train, make, options, *more), strict=True)
    return max(own) / max(full)


DATA = split_as(a=(2, "data"))
LAYOUTS = {
    "fsdp": split_as(a=(3, "fsdp")),
    "tensor": split_as(a=(2, "tensor")),
    "fsdp, tensor": split_as(a=(2, "fsdp"), b=(2, "tensor")),
    "recomputed": DATA | {"recompute": "full"},
    "microbatches": split_as(a=(2, "fsdp")) | {"microbatches": 2},
    "pipeline": split_as(a=(2, "pipeline")) | {"microbatches": 4},
    "one microbatch": split_as(a=(2, "pipeline")) | {"microbatches": 1},
    "pipeline, data": split_as(a=(2, "pipeline"), b=(2, "data")) | {"microbatches": 3},
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_under_each_role(name):
    assert share(zoo.llama, LAYOUTS[name]) < 0.62


@pytest.mark.parametrize("ranks", [2, 3])
def test_with_the_tokens_split(ranks):
    def short():
        batch = chat()
        batch["labels"][:, 7:] = -100  # the last rank then has no live row
        return batch

    assert share(zoo.llama, split_as(a=(ranks, "context")), short) < 0.9


def test_the_longest_sequences_are_dealt_apart():
    assert share(zoo.llama, DATA) < 0.45  # in their order, the first rank would have two thirds


def bert():
    return hf.BertForMaskedLM(hf.BertConfig(**zoo.ENCODER, vocab_size=zoo.VOCAB))


def mixtral(**changes):
    return zoo.causal(hf.MixtralConfig, num_local_experts=4, **changes)


MODELS = {
    "gpt2": zoo.gpt2,
    "phi3": zoo.phi3,
    "bert": bert,
    "mixtral": mixtral,
    "sliding window": lambda: zoo.causal(hf.MistralConfig, sliding_window=3),
    "two masks": lambda: zoo.causal(
        hf.Qwen2Config, use_sliding_window=True, max_window_layers=1, sliding_window=4
    ),
}


@pytest.mark.parametrize("role", ["data", "tensor", "expert"])
@pytest.mark.parametrize("name", MODELS)
def test_stock_models(name, role):
    assert share(MODELS[name], split_as(a=(2, role))) < 0.7


@pytest.mark.parametrize("more", [{"left": True}, {"mask": False}, {"lengths": [14]}])
def test_other_kinds_of_padding(more):
    limit = 1 if "lengths" in more else 0.5
    assert share(zoo.llama, split_as(a=(2, "tensor")), lambda: chat(**more)) < limit


def changing_lengths(options):
    model, twin = twins(zoo.llama, drawn(0), outputs="loss", **options)
    for seed in range(12):
        step_on_loss(model, twin, drawn(seed))
    return len(model.forward.programs.compiled)


@pytest.mark.parametrize("name", ["fsdp", "tensor", "pipeline"])
def test_changing_lengths(name):
    assert max(on_ranks(world_of(LAYOUTS[name]), changing_lengths, LAYOUTS[name])) <= 5


def in_parts():
    model, twin = twins(zoo.llama, batch := chat(), outputs="loss", **DATA)
    index, count = sw.data_shard(model)
    joined = sw.join_batch(model, {key: x.chunk(count)[index] for key, x in batch.items()})
    model(**joined).loss.backward()
    twin(**batch).loss.backward()
    assert_same_state(model, twin)
    return work_of(model, joined) / work_of(twin, batch)


def test_a_batch_that_ranks_load_in_parts():
    assert max(on_ranks(2, in_parts)) < 0.25


class Stack(nn.Module):
    """Two layers, `middle`, and a head that `ending` turns into a loss."""

    def __init__(self, middle=lambda self, x, mask: x, ending=None):
        super().__init__()
        self.table, self.norm = nn.Embedding(zoo.VOCAB, 8), nn.BatchNorm1d(8)
        self.first, self.second, self.head = (
            nn.Linear(8, 64),
            nn.Linear(64, 8),
            nn.Linear(8, zoo.VOCAB),
        )
        self.by_row = nn.Parameter(torch.randn(6, 1, 8))
        self.middle, self.ending = middle, ending or by_labels

    def forward(self, input_ids, attention_mask, labels):
        x = self.middle(self, self.second(self.first(self.table(input_ids)).tanh()), attention_mask)
        return hf.modeling_outputs.CausalLMOutput(
            loss=self.ending(self.head(x), attention_mask, labels)
        )


def by_labels(logits, mask, labels):
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])


def by_mask(logits, mask, labels):
    picked = logits.log_softmax(-1).gather(2, labels.clamp(min=0)[..., None])[..., 0]
    chosen, rejected = (picked * mask).sum(1).chunk(2)
    return -F.logsigmoid(chosen - rejected).mean()


def by_rank_in_batch(logits, mask, labels):
    losses = F.cross_entropy(logits.transpose(1, 2), labels, reduction="none")
    return (losses * torch.arange(len(losses))[:, None]).mean()


def and_on_all_rows(logits, mask, labels):
    return by_labels(logits, mask, labels) + logits.square().mean()


SKIPPING = {
    "shifted": {},
    "preferences": {"ending": by_mask},
    "weights by place": {"ending": by_rank_in_batch},
    "a factor for each sequence": {
        "middle": lambda self, x, mask: x * self.table(mask.sum(1, True))
    },
    "no epsilon": {"middle": lambda self, x, mask: x / x.norm(dim=-1, keepdim=True)},
    "masked pooling": {"middle": lambda self, x, mask: x + (x * mask[..., None]).sum(1, True)},
}
PADDING_COUNTS = {
    "pooling": {"middle": lambda self, x, mask: x + x.mean(1, keepdim=True)},
    "batch norm": {"middle": lambda self, x, mask: self.norm(x.mT).mT},
    "a scan backward": {"middle": lambda self, x, mask: x.flip(1).cumsum(1).flip(1)},
    "the next sequence": {"middle": lambda self, x, mask: x + x.roll(1, 0)},
    "a parameter for each sequence": {"middle": lambda self, x, mask: x * self.by_row},
    "a penalty": {"ending": and_on_all_rows},
}


@pytest.mark.parametrize("name", SKIPPING)
def test_written_by_hand(name):
    assert share(lambda: Stack(**SKIPPING[name]), DATA) < 0.8


@pytest.mark.parametrize("name", PADDING_COUNTS)
def test_where_padding_reaches_the_loss(name):
    assert share(lambda: Stack(**PADDING_COUNTS[name]), DATA) > 0.7


@pytest.mark.parametrize("mask", [True, False])
def test_a_balancing_loss_sees_padding(mask):
    def make():
        return mixtral(output_router_logits=True, router_aux_loss_coef=1.0)

    assert share(make, split_as(a=(2, "expert")), lambda: chat(mask=mask)) <= 1


@pytest.mark.parametrize("make", [zoo.t5, zoo.bart, zoo.linear_attention])
def test_models_that_mix_rows_in_other_ways(make):
    assert share(make, DATA) <= 1


def along_features(function):
    return lambda self, x, mask: x + function(x)


ON_FEATURES = {
    "products": lambda x: x @ torch.eye(8) + torch.einsum("bsd,de->bse", x, torch.eye(8)),
    "norms": lambda x: F.layer_norm(x, [8]) + F.rms_norm(x, [8]),
    "reductions": lambda x: (
        x.amax(2, True) + x.max(2, True)[0] + x.logsumexp(2, True) + x.mean(2, True)
    ),
    "choices": lambda x: x.softmax(2).scatter(2, x.topk(2)[1], 0.0).gather(2, x.topk(8)[1]),
    "gates": lambda x: F.glu(x).repeat_interleave(2, 2).log_softmax(2),
    "complex": lambda x: torch.view_as_real(
        torch.view_as_complex(x.unflatten(2, (4, 2))) * 2j
    ).flatten(2),
    "a convolution": lambda x: F.conv1d(x.mT, torch.eye(8)[..., None]).mT,
    "pooling": lambda x: F.interpolate(F.avg_pool1d(x, 2), 8),
}


@pytest.mark.parametrize("name", ON_FEATURES)
def test_a_rank_without_a_live_row(name):
    def only_the_first():
        batch = chat()
        batch["labels"][1:] = -100
        return batch

    assert share(lambda: Stack(along_features(ON_FEATURES[name])), DATA, only_the_first) <= 1


class Twice(Stack):
    """A second loss, on inputs whose batch is not their first dim."""

    def forward(self, input_ids, attention_mask, labels, more):
        out = super().forward(input_ids, attention_mask, labels)
        out.loss = out.loss + super().forward(more[0], attention_mask, more[1]).loss
        return out


def with_more():
    other = chat((3, 14, 2, 2, 9, 12))
    return chat() | {"more": torch.stack([other["input_ids"], other["labels"]])}


def test_inputs_that_cannot_be_reordered_with_the_rest():
    assert share(Twice, DATA, with_more) <= 1


def test_a_square_mask_on_a_transposed_value():
    def ending(logits, mask, labels):
        return (logits.sum(2).T * mask).sum()

    options = DATA | {"microbatches": 2}
    assert share(lambda: Stack(ending=ending), options, lambda: chat((6, 5, 2, 2, 3, 1))) <= 1


def test_one_sequence_whose_heads_are_the_batch_of_attention():
    def middle(self, x, mask):
        heads = x.view(-1, 2, 1, 4).permute(1, 2, 0, 3)
        steps = torch.arange(x.shape[1])
        sees = steps[:, None] - steps >= -torch.arange(2).view(2, 1, 1, 1)
        return (
            F.scaled_dot_product_attention(*[heads] * 3, sees).permute(2, 0, 1, 3).reshape(x.shape)
        )

    assert share(lambda: Stack(middle), split_as(a=(2, "tensor")), lambda: chat([14])) <= 1


def test_dealing_keeps_each_sequence_and_evens_the_parts():
    generator = torch.Generator().manual_seed(0)
    for count in range(8, 40):
        lengths = torch.randint(1, 100, (count,), generator=generator).sort().values
        order = deal(lengths, parts := torch.arange(count).tensor_split(4))
        assert sorted(order.tolist()) == list(range(count))
        assert max(lengths[order[part]].sum() for part in parts) < lengths.sum() / 4 + 100


def masked_outputs(options):
    class Scored(Stack):
        def forward(self, input_ids, attention_mask, labels):
            out = self.body(input_ids, attention_mask=attention_mask).logits.log_softmax(-1)
            scores = out.gather(2, labels.clamp(min=0)[..., None])[..., 0]
            return scores.masked_fill(labels < 0, 0), (labels >= 0).sum(1)

    def make():
        model = Scored()
        model.body = zoo.llama()
        return model

    model, twin = twins(make, batch := chat(), outputs="masked", **options)
    step_both(model, twin, batch)
    work = []
    for one in model, twin:
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            one(**batch)
        work.append(counter.get_total_flops())
    return work[0] / work[1]


def test_outputs_for_each_token_come_back_in_the_order_given():
    assert max(on_ranks(2, masked_outputs, DATA)) < 0.25

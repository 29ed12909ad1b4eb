"""Runs a framework's loop on fresh ranks, and in one process without Shardwright."""

import torch
import transformers
import zoo
from fresh_ranks import LOOPBACK, on_fresh_ranks, torchrun
from parity import assert_same, whole

import shardwright as sw

WORDS = ["[PAD]", "[BOS]", "[EOS]", *(f"w{number}" for number in range(3, zoo.VOCAB))]


def on_two(function):
    meeting = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": 1}
    return on_fresh_ranks(function, [torchrun(rank, 2) | meeting for rank in range(2)])


def llama():
    torch.manual_seed(0)
    return zoo.llama(num_hidden_layers=2)


def rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 15, (count,), generator=generator).tolist()
    return [torch.randint(3, zoo.VOCAB, (n,), generator=generator).tolist() for n in lengths]


def padded(examples):
    ids = [torch.tensor(one["input_ids"]) for one in examples]
    ids = torch.nn.utils.rnn.pad_sequence(ids, batch_first=True)
    return {
        "input_ids": ids,
        "attention_mask": (ids > 0).long(),
        "labels": ids.where(ids > 0, -100),
    }


def examples(count, seed=0):
    return [{"input_ids": ids} for ids in rows(count, seed)]


def texts(count, seed=0):
    return [" ".join(WORDS[index] for index in ids) for ids in rows(count, seed)]


def tokenizer():
    import tokenizers

    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel(dict(zip(WORDS, range(99), strict=False)))
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="[PAD]", bos_token="[BOS]", eos_token="[EOS]"
    )


def weights_of(model):
    return {name: whole(x).detach().cpu().clone().numpy() for name, x in model.named_parameters()}


def assert_same_weights(got, wanted, start=None):
    """Against `start`, so that it is the steps that are compared."""
    assert got.keys() == wanted.keys()
    for name, x in wanted.items():
        before = 0 if start is None else start[name]
        assert_same(*(torch.tensor(one - before) for one in (got[name], x)), name, 2e-4, 2e-6)


def roles_of(model):
    return [*sw.plan_of(model).roles.values()]

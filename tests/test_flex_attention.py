"""FlexAttention, against the same scores written out."""

import pytest
import torch
from parity import assert_same, programs_of, split_as, step_both, twins
from pool import on_ranks
from torch import nn
from torch.nn.attention.flex_attention import (
    BlockMask,
    and_masks,
    create_block_mask,
    create_mask,
    flex_attention,
)

from shardwright.ir.ops import Attention

HEADS, TOKENS = 4, 24
SCORES = {
    "none": lambda m: None,
    "bias": lambda m: lambda s, b, h, q, k: s - m.slopes[h] * (q - k),
    "capped": lambda m: lambda s, b, h, q, k: 2 * torch.tanh(s / 2),
}


def within_documents(documents):
    return and_masks(
        lambda b, h, q, k: q >= k, lambda b, h, q, k: documents[b, q] == documents[b, k]
    )


class Attends(nn.Module):
    def __init__(self, scores):
        super().__init__()
        self.qkv, self.out, self.scores = nn.Linear(8, 64), nn.Linear(32, 8), SCORES[scores]
        self.slopes = nn.Parameter(torch.rand(HEADS) / 4)

    def forward(self, x, documents=None, mask=None, seen=None):
        q, k, v = self.qkv(x).unflatten(-1, (-1, 8)).transpose(1, 2).split([HEADS, 2, 2], 1)
        if torch.compiler.is_compiling():
            if mask is None:
                mask = create_block_mask(
                    within_documents(documents), len(x), None, x.shape[1], x.shape[1], x.device
                )
            y = flex_attention(q, k, v, self.scores(self), mask, enable_gqa=True)
        else:  # torch's own has no backward on CPUs
            y = self._written_out(q, k, v, documents, seen)
        return self.out(y.transpose(1, 2).flatten(2))

    def _written_out(self, q, k, v, documents, seen):
        k, v = (x.repeat_interleave(2, 1) for x in (k, v))
        scores, places = q @ k.mT / 8**0.5, torch.arange(q.shape[2])
        if modify := self.scores(self):
            scores = modify(
                scores, None, torch.arange(HEADS)[:, None, None], places[:, None], places
            )
        if seen is None:
            seen = create_mask(
                within_documents(documents), len(q), 1, len(places), len(places), "cpu"
            )
        return scores.masked_fill(~seen, -torch.inf).softmax(-1) @ v


def batch_of(tokens=TOKENS):
    return {"x": torch.randn(4, tokens, 8), "documents": (torch.rand(4, tokens) < 0.2).cumsum(1)}


@pytest.mark.parametrize("role", ["fsdp", "tensor", "context"])
@pytest.mark.parametrize("scores", SCORES)
def test_it_is_split_and_has_a_gradient(scores, role):
    def run():
        model, twin = twins(lambda: Attends(scores), batch_of(), **split_as(axis=(2, role)))
        for tokens in (TOKENS, 18, 21):
            step_both(model, twin, batch_of(tokens))
        assert len(programs_of(model)) == 2
        ops = [node.op for node in programs_of(model)[0].captured.graph.nodes]
        return [op.mask_is_dense for op in ops if isinstance(op, Attention)]

    assert on_ranks(2, run)[0] == ([] if scores == "capped" else [False])


def test_a_new_mask_for_each_batch_needs_no_new_program():
    def with_mask():
        batch = batch_of()
        function = within_documents(batch["documents"])
        return batch | {"mask": create_block_mask(function, 4, None, TOKENS, TOKENS, "cpu", 8)}

    def run():
        model, twin = twins(lambda: Attends("none"), with_mask(), **split_as(cp=(2, "context")))
        for batch in (with_mask(), with_mask(), with_mask()):
            assert_same(model(**batch), twin(**batch))
        (program,) = programs_of(model)
        assert not any(getattr(n.op, "mask_is_dense", False) for n in program.captured.graph.nodes)

    on_ranks(2, run)


def test_blocks_that_were_listed_by_hand_count():
    def run():
        counts, indices = (
            torch.tensor([[[1, 1, 2]]]),
            torch.tensor([[[[0, 1, 2], [1, 0, 2], [0, 2, 1]]]]),
        )
        mask = BlockMask.from_kv_blocks(
            counts.int(), indices.int(), BLOCK_SIZE=8, mask_mod=lambda b, h, q, k: q >= k
        )
        seen = mask.to_dense()[0, 0].bool().repeat_interleave(8, 0).repeat_interleave(8, 1).tril()
        batch = {"x": torch.randn(4, TOKENS, 8), "mask": mask, "seen": seen}
        model, twin = twins(lambda: Attends("none"), batch, **split_as(cp=(2, "context")))
        assert_same(model(**batch), twin(**batch))

    on_ranks(2, run)

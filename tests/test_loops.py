"""Functions that loop over the tokens, and models whose sizes follow from their images."""

import gc
import inspect

import pytest
import torch
import zoo
from parity import Around, programs_of, split_as, step_both, twins
from pool import on_ranks

import shardwright as sw
from shardwright.ir.ops import Opaque

FSDP = split_as(dp=(2, "fsdp"))


def scan(h):
    state, out = torch.zeros_like(h[:, 0]), torch.zeros_like(h)
    for at in range(h.shape[1]):
        out[:, at] = state = (state + h[:, at]).tanh()
    return out


def scan_with_stack(h):
    states = [h[:, 0]]
    for at in range(1, h.shape[1]):
        states.append((states[-1] + h[:, at]).tanh())
    return torch.stack(states, 1)


def mixes_samples(h):
    state, out = torch.zeros_like(h[:, 0]), torch.zeros_like(h)
    for at in range(h.shape[1]):
        out[:, at] = state = (state.mean(0) + h[:, at]).tanh()
    return out


def counts_samples(h):
    out = torch.zeros_like(h)
    for at in range(h.shape[1]):
        out[:, at] = h[:, at].softmax(-1) / h.shape[0] + torch.arange(h.shape[0])[:, None]
    return out


def branches_on_the_length(h):
    out = torch.zeros_like(h)
    for at in range(h.shape[1]):
        out[:, at] = h[:, at] - h[:, at].mean(0) if h.shape[1] > 9 else h[:, at]
    return out


@pytest.mark.parametrize(
    ("function", "programs"),
    [
        (scan, 2),
        (scan_with_stack, 5),
        (mixes_samples, 2),
        (counts_samples, 5),
        (branches_on_the_length, 4),
    ],
)
def test_a_loop_is_one_node_that_is_split_only_where_that_is_right(function, programs):
    def run():
        make = lambda: Around(lambda m, h: function(h))  # noqa: E731
        model, twin = twins(make, {"x": torch.randn(5, 7, 6)}, **FSDP)
        for tokens in (9, 4, 11, 13):
            step_both(model, twin, {"x": torch.randn(5, tokens, 6)})
        return len(programs_of(model))

    assert on_ranks(2, run)[0] == programs


@pytest.mark.parametrize("role", ["fsdp", "tensor"])
@pytest.mark.parametrize("make", [zoo.linear_attention, zoo.state_space])
def test_recurrent_models_need_no_program_for_each_length(make, role):
    def run():
        model, twin = twins(make, zoo.text(2, 70), **split_as(axis=(2, role)))
        for tokens in (90, 141, 203, 262, 75):
            step_both(model, twin, zoo.text(2, tokens), 1e-4)
        assert len(programs_of(model)) == 2
        nodes = programs_of(model)[0].captured.graph.nodes
        return [node.op.factors[0] for node in nodes if isinstance(node.op, Opaque)]

    for batch, tokens, heads, width in on_ranks(2, run)[0]:
        assert batch and heads and not tokens and not width


def test_linear_attention_plans_at_any_length():
    with torch.device("meta"):
        model, ids = zoo.linear_attention(), torch.zeros(2, 1 << 20, dtype=torch.long)
    plan = sw.plan(model, kwargs={"input_ids": ids, "labels": ids}, mesh={"dp": 2}, cluster="h100")
    assert not plan.whole_ops


@pytest.mark.parametrize("role", ["fsdp", "tensor"])
def test_other_images_in_each_batch_need_no_new_plan(role):
    def run():
        model, twin = twins(zoo.vision_language, zoo.pictures(), **split_as(axis=(2, role)))
        counts = []
        for _ in range(8):
            step_both(model, twin, zoo.pictures(), 1e-4)
            counts.append(sum(len(programs_of(m)) for m in model.modules() if "forward" in vars(m)))
        assert counts[4] == counts[-1]

    on_ranks(2, run)


def test_rows_that_are_scattered_among_tokens_are_split():
    def step(m, h, rows, where):
        return h.masked_scatter(where[..., None].expand_as(h), m.first(rows))

    def run():
        where = torch.rand(5, 7) < 0.4
        batch = {
            "x": torch.randn(5, 7, 6),
            "rows": torch.randn(int(where.sum()), 6),
            "where": where,
        }
        model, twin = twins(lambda: Around(step), batch, **FSDP)
        step_both(model, twin, batch)
        assert not sw.plan_of(model).whole_ops
        with pytest.raises(RuntimeError, match="too few rows"):
            model(**batch | {"where": torch.ones_like(where)})

    on_ranks(2, run)


def test_a_loop_is_found_again_after_an_earlier_capture():
    """Ranks list the functions that share a code object in different orders."""
    for _ in range(2):
        model = Around(lambda m, h: scan(h))
        sw.plan(model, kwargs={"x": torch.randn(5, 200, 6)}, mesh={"dp": 2})
        assert [f for f in gc.get_referrers(scan.__code__) if inspect.isfunction(f)] == [scan]

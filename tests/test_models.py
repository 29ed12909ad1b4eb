"""Stock models under each role, and under plans drawn at random."""

import random
from unittest import mock

import pytest
import torch
import zoo
from parity import assert_same, check_parity, programs_of, split_as, step_both, train_both, twins
from pool import on_ranks
from torch.distributed.tensor import DTensor

import shardwright as sw
from shardwright.planner.solve import elimination, proposals
from shardwright.planner.spmd_program import BlockPolicy

SPLITS = {
    "fsdp2-tensor2": split_as(dp=(2, "fsdp"), tp=(2, "tensor")),
    "context3": split_as(cp=(3, "context")),
}


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", zoo.MODELS)
def test_roles_give_the_same_numbers(name, split):
    check_parity(*zoo.MODELS[name], SPLITS[split])


@pytest.mark.parametrize(
    "options",
    [
        split_as(tp=(4, "tensor")),  # more ranks than KV heads
        split_as(dp=(4, "data")),  # more ranks than samples
        split_as(a=(1, "fsdp"), b=(2, "context"), c=(1, "tensor"), d=(2, "context")),
    ],
    ids=["tensor4", "data4", "four-axes"],
)
def test_awkward_meshes(options):
    check_parity(zoo.llama, zoo.padded_text, options)


def train_under_random_plan(name, mesh, seed):
    draw = random.Random(seed)

    def any_plan(sizes, tables):
        return elimination.Solution([draw.randrange(size) for size in sizes], False)

    def any_keeping(account, request):
        return {block: draw.choice(list(BlockPolicy)) for _, block in account.sequence if block}

    steered = mock.patch.multiple(proposals, recipes=lambda *_: (), choose_policies=any_keeping)
    with mock.patch.object(elimination, "minimize", any_plan), steered:
        return train_both(*zoo.MODELS[name], {"mesh": mesh}).comm_bytes


@pytest.mark.parametrize(
    ("world", "mesh"), [(3, {"a": 3}), (4, {"a": 2, "b": 2})], ids=["3", "2x2"]
)
@pytest.mark.parametrize("name", zoo.MODELS)
def test_any_plan_is_right(name, world, mesh):
    seed = list(zoo.MODELS).index(name)
    assert all(on_ranks(world, train_under_random_plan, name, mesh, seed))


def test_outputs_keep_their_type_and_only_the_loss_is_gathered():
    def run():
        batch = zoo.text()
        model, twin = twins(zoo.llama, batch, **split_as(tp=(2, "tensor")))
        assert twin.config.use_cache
        out = model(**batch)
        assert type(out.loss) is torch.Tensor and out.past_key_values is None
        assert (
            isinstance(out.logits, DTensor) and out.logits.to_local().numel() < out.logits.numel()
        )
        alone = model(batch["input_ids"], output_hidden_states=True)
        wanted = twin(batch["input_ids"], output_hidden_states=True)
        assert type(alone.logits) is torch.Tensor and type(model) is type(twin)
        assert_same(alone.hidden_states[1], wanted.hidden_states[1])

    on_ranks(2, run)


@pytest.mark.parametrize("name", ["llama", "gpt2", "t5"])
def test_new_shapes_share_one_symbolic_program(name):
    def run():
        make_model = zoo.MODELS[name][0]
        model, twin = twins(make_model, zoo.padded_text(), **SPLITS["fsdp2-tensor2"])
        stored = [parameter.placements for parameter in model.parameters()]
        step_both(model, twin, zoo.padded_text(4, 9))
        with mock.patch("shardwright.capture.Tracer.capture", side_effect=AssertionError):
            for shape in [(2, 17), (5, 6), (3, 3)]:
                step_both(model, twin, zoo.padded_text(*shape))
        step_both(model, twin, zoo.text(1, 5))
        assert stored == [parameter.placements for parameter in model.parameters()]

    on_ranks(4, run)


def test_new_modes():
    def run():
        batch = zoo.text()
        model, twin = twins(
            lambda: zoo.llama(attention_dropout=0.5), batch, **split_as(cp=(2, "context"))
        )
        for m in (model, twin):
            m.eval()
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                loss = model(**batch).loss
                assert not loss.requires_grad
                assert_same(loss, twin(**batch).loss)
        for m in (model, twin):
            m.lm_head.weight.requires_grad_(False)
        step_both(model, twin, batch)
        assert model.train()(**batch).loss != twin(**batch).loss

    on_ranks(2, run)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_with_an_empty_shard(reentrant):
    def make():
        model = zoo.llama()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    check_parity(make, lambda: zoo.text(batch=2), split_as(dp=(3, "fsdp")))


def test_a_repeated_block_is_lowered_once():
    def run():
        model = sw.parallelize(
            zoo.llama(num_hidden_layers=5), kwargs=zoo.text(), **SPLITS["context3"]
        )
        program = programs_of(model)[0].program.body.lowered.module
        calls = [node for node in program.graph.nodes if node.op == "call_method"]
        return len(calls), len(list(program.children()))

    calls, functions = on_ranks(3, run)[0]
    assert calls == 5 and functions <= 2  # the first may be handed its input in another layout


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (torch.nn.Parameter(torch.randn(3, 16, 16) / 4) for _ in range(2))

    def forward(self, x):
        ends = torch.tensor([3, 3, 8], dtype=torch.int32)
        hidden = torch.nn.functional.grouped_mm(x, self.up.mT, offs=ends).tanh()
        return torch.nn.functional.grouped_mm(hidden, self.down, offs=ends)


@pytest.mark.parametrize("role", ["fsdp", "tensor"])
def test_experts_in_bfloat16_are_split_where_pieces_are_not_aligned(role):
    plan = check_parity(
        lambda: Experts().bfloat16(),
        lambda: {"x": torch.randn(8, 16).bfloat16()},
        split_as(axis=(3, role)),
        tolerance=2e-2,
    )
    assert plan.modules and all("replicated" not in one.by_axis[0] for one in plan.modules)

"""Microbatches and stages, beside one process on the whole batch."""

import json
import runpy
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import mixtures
import pytest
import torch
import torch.nn.functional as F
import transformers
import zoo
from parity import (
    Around,
    assert_same,
    assert_same_state,
    small_batch,
    split_as,
    step_both,
    twins,
    world_of,
)
from pool import on_ranks
from staging import step_on_loss, train_at_random
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

import shardwright as sw
import shardwright_cli
from shardwright.torch_private import peak_cpu_bytes

STAGES = split_as(pp=(2, "pipeline"))
LOSS = STAGES | {"outputs": "loss", "microbatches": 3}
DEEP = partial(zoo.llama, num_hidden_layers=5)
TIED = partial(DEEP, tie_word_embeddings=True)


def balanced(rows):
    return zoo.padded_text(rows) | {"output_router_logits": True}


DRAWS = [
    (DEEP, zoo.padded_text, STAGES),
    (TIED, zoo.padded_text, split_as(pp=(3, "pipeline"))),
    (zoo.t5, zoo.padded_text, STAGES),
    (TIED, zoo.padded_text, split_as(pp=(2, "pipeline"), dp=(2, "fsdp"))),
    (zoo.gpt2, zoo.text, split_as(dp=(2, "data"), pp=(2, "pipeline"))),
    (DEEP, zoo.padded_text, split_as(pp=(2, "pipeline"), tp=(2, "tensor"))),
    (mixtures.qwen, balanced, split_as(pp=(2, "pipeline"), ep=(2, "expert"))),
]


@pytest.mark.parametrize("seed", range(3 * len(DRAWS)))
def test_random_cuts_schedules_and_counts(seed):
    make_model, make_batch, options = DRAWS[seed % len(DRAWS)]
    on_ranks(world_of(options), train_at_random, seed, make_model, make_batch, options)


def test_shapes_change_and_evaluation_and_generation_work():
    def run():
        model, twin = twins(DEEP, zoo.padded_text(6), **LOSS)
        for shape in (6, 11), (4, 9), (2, 13), (1, 5), (7, 11):
            step_on_loss(model, twin, zoo.padded_text(*shape))
        batch = zoo.text(5)
        with torch.no_grad():
            assert_same(model.eval()(**batch).loss, twin.eval()(**batch).loss)
        made = (one.generate(batch["input_ids"], max_new_tokens=3) for one in (model, twin))
        assert torch.equal(*made)

    on_ranks(2, run)


def test_a_frozen_stage_gets_no_gradient():
    def frozen():
        model = DEEP().requires_grad_(False)
        model.model.layers[-1].requires_grad_()
        return model

    on_ranks(2, lambda: step_on_loss(*twins(frozen, zoo.text(6), **LOSS), zoo.text(6)))


def test_two_calls_before_one_backward_and_a_loss_used_twice():
    def run():
        pair, batches = twins(DEEP, zoo.text(6), **LOSS), (zoo.text(6), zoo.padded_text(6))
        for one in pair:
            first, second = (one(**batch).loss for batch in batches)
            (first * second + first.exp()).backward()
        assert_same_state(*pair)

    on_ranks(2, run)


@pytest.mark.parametrize("outputs", ["loss", "all"])
def test_compiled_chunks(outputs):
    def run():
        model, twin = twins(DEEP, zoo.text(6), **LOSS | {"outputs": outputs})
        model.compile(backend="aot_eager")
        step_on_loss(model, twin, zoo.text(6))

    on_ranks(2, run)


def test_a_scaled_loss_in_float16_keeps_small_gradients():
    def run():
        with torch.autocast("cpu", torch.float16):
            pair, batch = twins(DEEP, zoo.text(6), **LOSS), zoo.text(6)
        for one in pair:
            scaler, optimizer = torch.GradScaler("cpu", 1024.0), torch.optim.SGD(one.parameters())
            with torch.autocast("cpu", torch.float16):
                loss = one(**batch).loss
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
        assert_same_state(*pair, tolerance=5e-3)  # some steps of float16's 1e-3

    on_ranks(2, run)


def test_dropout_differs_between_microbatches():
    def run():
        x = torch.ones(4, 50, 6)
        model = Around(lambda _, hidden: F.dropout(hidden))
        out = sw.gather(sw.parallelize(model, x, microbatches=4, **STAGES)(x))
        assert len(out.flatten(1).unique(dim=0)) == 4

    on_ranks(2, run)


def test_what_mixes_rows_in_the_middle_is_refused_or_right():
    def run():
        def normed():
            return Around(lambda self, h: self.more(h - h.mean(0)), more=nn.Linear(8, 8))

        batch = {"x": torch.arange(36.0).view(6, 6).sin()}
        with pytest.raises(sw.ShardingError, match=r"cannot be split into 2 microbatches.*sub in"):
            twins(normed, batch, microbatches=2, **STAGES)
        step_both(*twins(normed, batch, **STAGES), batch)

    on_ranks(2, run)


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.clamp(-0.01, 0.01)


class WithLoss(Around):
    def __init__(self, step):
        super().__init__(step, **{name: nn.Parameter(torch.randn(7, 8)) for name in "pq"})

    def forward(self, x):
        return CausalLMOutput(loss=super().forward(x).square().mean())


def hooked(_, hidden):
    hidden.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return hidden


def one_mask_twice(self, hidden):
    drawn = F.dropout(self.p.expand(len(hidden), 7, 8))
    return hidden + drawn - drawn.flip(0).flip(0)


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(
    ("step", "may_refuse"),
    [
        (lambda self, h: h + self.p[None] + self.q[None], False),
        (lambda self, h: h + (self.p[None] + self.q[None]), False),
        (lambda self, h: h * Clip.apply(self.p), True),
        (lambda _, h: Clip.apply(h), True),
        (hooked, True),
        (one_mask_twice, True),
    ],
)
def test_shared_gradients_and_what_must_run_once(step, may_refuse, count):
    def run():
        batch = {"x": torch.arange(168.0).view(4, 7, 6).sin()}
        refusals = [sw.ShardingError] * (may_refuse and count > 1)
        with suppress(*refusals):
            pair = twins(lambda: WithLoss(step), batch, **LOSS | {"microbatches": count})
            step_on_loss(*pair, batch, scale=0.25)

    on_ranks(2, run)


def test_autocast_may_be_switched_after_planning():
    def run():
        x, layers = torch.ones(4, 8), (nn.Linear(8, width) for width in (8, 8, 8, 3))
        model, twin = twins(lambda: nn.Sequential(*layers), {"input": x}, microbatches=2, **STAGES)
        with torch.autocast("cpu"):
            assert_same(model(input=x), twin(x))

    on_ranks(2, run)


def test_an_empty_batch():
    def run():
        model, _ = twins(lambda: Around(lambda _, h: h), small_batch(), microbatches=2, **STAGES)
        assert model(x=torch.ones(0, 7, 6)).shape == (0, 7, 4)

    on_ranks(2, run)


def test_a_run_from_meta_through_other_stages_to_export(tmp_path):
    def train(model, optimizer, seed):
        torch.manual_seed(seed)
        model(**zoo.padded_text(6)).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()

    def run(number, options):
        with torch.device("meta"):
            model = TIED()
        sw.parallelize(model, kwargs=zoo.padded_text(6), outputs="loss", **options)
        sw.materialize(model, None if number else tmp_path / "start")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        if number:
            sw.load_checkpoint(tmp_path / "run", model, optimizer)
        train(model, optimizer, number)
        sw.save_checkpoint(tmp_path / "run", model, optimizer)
        sw.export(model, tmp_path / f"after-{number}")

    (twin := TIED()).save_pretrained(tmp_path / "start")
    optimizer = torch.optim.SGD(twin.parameters(), lr=0.1, momentum=0.9)
    meshes = STAGES, split_as(pp=(3, "pipeline")), split_as(dp=(2, "fsdp")), DRAWS[3][2]
    for number, options in enumerate(meshes):
        on_ranks(world_of(options), run, number, options)
        train(twin, optimizer, number)
        found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / f"after-{number}")
        for name, weight in found.named_parameters():
            assert_same(weight, twin.get_parameter(name), name)


def test_a_saved_plan_runs_as_it_was_made(tmp_path):
    def run():
        model, twin = twins(DEEP, zoo.text(6), plan=tmp_path / "plan.json")
        step_on_loss(model, twin, zoo.text(6))
        return sw.plan_of(model)

    made = sw.plan(DEEP(), kwargs=zoo.text(6), **LOSS)
    made.save(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["microbatches"] == 3
    assert sw.Plan.load(tmp_path / "plan.json") == made
    ran = on_ranks(2, run)[0]
    assert (ran.placements, ran.microbatches) == (made.placements, 3)
    assert made.schedule.timeline[1] in str(made)
    assert made.schedule.timeline[1] in made.to_html()


def test_verify_passes():
    assert sw.verify(DEEP(), kwargs=zoo.padded_text(6), **LOSS).ok


@pytest.mark.parametrize("count", [4, 16])
def test_the_peak_is_as_planned_and_does_not_grow_with_the_count(count):
    def run():
        measure = runpy.run_path(Path(__file__).parents[1] / "benchmarks/measure.py")
        peaks = []
        for n in (count, 2 * count):
            batch, model = zoo.text(2 * n, 64), DEEP(hidden_size=96, intermediate_size=256)
            sw.parallelize(model, kwargs=batch, **LOSS | {"microbatches": n})
            step, stored = measure["stepper"](model, batch)
            peaks.append((stored + peak_cpu_bytes(step), sw.plan_of(model).peak_memory))
        return peaks

    (few, planned), (many, _) = torch.tensor(on_ranks(2, run)).amax(0).tolist()
    assert planned == pytest.approx(few, rel=0.1)
    assert many <= 1.1 * few


def test_a_batch_that_is_too_large_fits_in_microbatches():
    batch = zoo.text(64, 32)
    options = split_as(dp=(2, "fsdp")) | {"recompute": "none", "outputs": "loss"}
    whole = sw.plan(DEEP(), kwargs=batch, microbatches=1, **options)
    plan = sw.plan(DEEP(), kwargs=batch, memory=whole.peak_memory // 4, **options)
    assert plan.microbatches >= 4
    assert plan.peak_memory <= whole.peak_memory // 4


def test_a_slow_network_gets_a_pipeline_if_only_the_loss_is_needed():
    cluster = replace(sw.Cluster.load("h100"), devices_per_node=1, network_bandwidth=1e8)
    with torch.device("meta"):
        model = zoo.llama(hidden_size=3072, intermediate_size=8192, num_hidden_layers=4)
        options = {"kwargs": zoo.text(16, 256), "mesh": 2, "cluster": cluster}
    without, plan = sw.plan(model, **options), sw.plan(model, outputs="loss", **options)
    assert without.schedule is None
    assert 'outputs="loss"' in str(without)
    assert [*plan.roles.values()] == ["pipeline"]
    assert plan.step_time < without.step_time / 2


def test_the_command_line(tmp_path, capsys):
    DEEP().config.save_pretrained(tmp_path)
    given = "--mesh pp=2 --roles pp=pipeline --batch 8 --seq 16 --microbatches 4 --outputs loss"
    shardwright_cli.main(["plan", str(tmp_path), "--cluster", "h100", *given.split()])
    assert "4 microbatches" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"microbatches": 0}, "microbatches must be 'auto' or a positive number"),
        ({"outputs": "los"}, "Unknown value for outputs"),
        (split_as(a=(2, "pipeline"), b=(2, "pipeline")), "Only one axis"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sw.ShardingError, match=message):
        sw.plan(nn.Linear(4, 4), torch.ones(4, 4), **{"mesh": 2} | options)

"""What each release wrote with `released/write.py` must open, whole, in this one."""

import json
import re
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as hf
from frameworks import assert_same_weights, on_two, weights_of
from parity import assert_same, assert_same_state, split_as
from pool import on_ranks
from released import write_frameworks
from released.write import Model, batch, optimizer_of, step

import shardwright as sw
from shardwright.planner.solve import elimination

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("released/*/plan.json"))
each_release = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


@each_release
def test_a_plan_keeps_all_that_it_held(folder):
    text = (folder / "plan.json").read_text()
    renamed = text.replace("rows (summed)", "rows (partial)")
    now = json.loads(sw.Plan.load(folder / "plan.json").to_json())
    wanted = json.loads(renamed) | {"format": 2, "axes": ["dp", "tp"]}
    assert {key: now[key] for key in wanted} == wanted


@each_release
def test_a_plan_runs_as_it_was_decided(folder):
    def run():
        with mock.patch.object(elimination, "minimize", side_effect=AssertionError):
            model, twin = sw.parallelize(Model(), batch(), plan=folder / "plan.json"), Model()
        for one in model, twin:
            step(one, optimizer_of(one))
        assert_same_state(model, twin)
        return sw.plan_of(model)

    running, saved = on_ranks(4, run)[0], sw.Plan.load(folder / "plan.json")
    assert running.recomputed_blocks == saved.recomputed_blocks == 2
    assert (running.decisions, running.placements) == (saved.decisions, saved.placements)


@each_release
def test_a_profile_keeps_all_that_it_held(folder):
    cluster = sw.Cluster.load(folder / "cluster.toml")
    numbers = re.findall(r"^(\w+) = ([\d.e+-]+)$", (folder / "cluster.toml").read_text(), re.M)
    assert {key: float(text) for key, text in numbers} | {
        "name": "cluster",
        "peak_flops": 0.0,
        "device": "cpu",
    } == vars(cluster)
    assert sw.plan(Model(), batch(), mesh=2, cluster=cluster).cluster == "cluster"


def resume(folder, options):
    model, twin = Model(), Model()
    model = sw.parallelize(model, batch(), **options) if options else model
    optimizer, twins_optimizer = optimizer_of(model), optimizer_of(twin)
    extra = sw.load_checkpoint(folder / "checkpoint", model, optimizer)
    step(twin, twins_optimizer)
    assert extra["step"] == 1
    assert_same(extra["average"], twin.blocks[0].q.weight * 2)
    for pair in (model, optimizer), (twin, twins_optimizer):  # which needs the saved momentum
        step(*pair)
    assert_same_state(model, twin)


@each_release
def test_a_checkpoint_resumes_on_another_mesh_and_in_one_process(folder):
    on_ranks(3, resume, folder, split_as(tp=(3, "tensor")))
    with torch.random.fork_rng([]):
        resume(folder, None)


@pytest.mark.parametrize(
    "path", sorted(Path(__file__).parent.glob("released/*/trainer")), ids=lambda x: x.parent.name
)
def test_framework_checkpoints_resume(path, tmp_path):
    path = shutil.copytree(path.parent, tmp_path / "release") / path.name  # a load adds a lock file

    def run():
        import accelerate

        from shardwright.integrations.accelerate import Accelerator
        from shardwright.integrations.transformers import sharded

        build_trainer = write_frameworks.build_trainer
        stock, resumed = (build_trainer(x, tmp_path) for x in (hf.Trainer, sharded(hf.Trainer)))
        stock.train()
        resumed.train(str(path))
        start = weights_of(write_frameworks.build_model())
        assert_same_weights(weights_of(resumed.model), weights_of(stock.model), start)

        weights = []
        for accelerator in accelerate.Accelerator(cpu=True), Accelerator(cpu=True):
            model, optimizer = write_frameworks.prepare_training(accelerator)
            if weights:
                accelerator.load_state(path.with_name("accelerate"))
            for _ in range(1 if weights else 2):
                write_frameworks.run_step(accelerator, model, optimizer)
            weights.append(weights_of(accelerator.unwrap_model(model)))
        assert_same_weights(*weights, start)

    on_two(run)

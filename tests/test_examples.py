import csv
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from parity import assert_same, assert_same_state
from pool import on_ranks

import shardwright as sw

EXAMPLES = Path(__file__).parents[1] / "examples"


def run_example(name, *arguments):
    example = runpy.run_path(str(EXAMPLES / f"{name}.py"))
    return example["run"](example["parse"](list(map(str, arguments))))


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_long_context_matches_one_device(optimizer, tmp_path):
    table, picture = tmp_path / "losses.csv", tmp_path / "losses.png"
    arguments = "--optimizer", optimizer, "--steps", 8, "--csv", table, "--plot", picture
    on_ranks(3, run_example, "long_context", *arguments)
    header, *rows = csv.reader(table.read_text().splitlines())
    split, alone = ([float(row[column]) for row in rows] for column in (0, 1))
    assert header == ["split", "one device"] and split == pytest.approx(alone, rel=1e-6)
    assert split[-1] < 0.9 * split[0] and picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("world", "cp"), [(4, 2), (3, 3)])
def test_video_matches_one_device(world, cp):
    assert max(on_ranks(world, run_example, "video", "--cp", cp)) < 2e-5


def test_megatron_mlp_learns_with_an_optimizer_built_first():
    losses, wanted, plan = on_ranks(2, run_example, "megatron_mlp")[0]
    assert losses == pytest.approx(wanted, rel=1e-5) and losses[-1] < losses[0] / 2
    assert [(one.kind, one.calls, one.backward) for one in plan.collectives] == [
        ("all-reduce", 1, False)
    ]


@pytest.mark.parametrize("role", ["fsdp", "tensor"])
def test_grpo_samples_and_trains_as_one_process_does(role):
    arguments = "grpo", "--role", role, "--steps", 8
    (rewards, head), (wanted, wanted_head) = (
        on_ranks(n, run_example, *arguments)[0] for n in (2, 1)
    )
    assert rewards == wanted and rewards[-1] > rewards[0] + 0.1
    assert_same(head, wanted_head)


def test_tensor_parallel_suite():
    plans = on_ranks(4, run_example, "tensor_parallel_suite")[0]
    assert len(plans) == 6
    assert [module.by_axis for module in plans["fused attention"].modules] == [
        ("columns",),
        ("heads",),
        ("rows (partial)",),
    ]
    assert ("replicated",) not in [module.by_axis for module in plans["stock attention"].modules]


def test_regions_under_the_fake_group():
    command = [sys.executable, EXAMPLES / "regions.py", "--eager"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "['inside_checkpoint', 'inside_local_map', 'outside_checkpoint']" in printed
    assert "output is (8, 16, 256)" in printed


def regions_against_a_reference():
    example = runpy.run_path(str(EXAMPLES / "regions.py"))
    mesh = sw.init_mesh(dp=2, tp=2, cp=2)

    def within_each_half(*qkv):
        halves = zip(*(x.chunk(2, 2) for x in qkv), strict=True)
        return torch.cat([F.scaled_dot_product_attention(*half) for half in halves], 2)

    model, reference = (
        example["Block"](16, 4, *attend).double() for attend in ([], [within_each_half])
    )
    reference.load_state_dict(model.state_dict())
    sharded, _ = example["shard"](model, (4, 6, 16), mesh)
    assert sum(p.to_local().numel() for p in sharded.parameters()) * 8 == sum(
        p.numel() for p in model.parameters()
    )
    x, grad = 0.1 * torch.randn(2, 4, 6, 16).double()
    rows = slice(2 * mesh["dp"].get_local_rank(), 2 * mesh["dp"].get_local_rank() + 2)
    for run in (sharded, torch.compile(sharded, backend="aot_eager", fullgraph=True)):
        got, want = run(x[rows]), reference(x)
        assert_same(got, want[rows])
        got.backward(grad[rows])
        want.backward(grad)
        assert_same_state(sharded, reference)


def test_regions_on_eight_real_ranks():
    on_ranks(8, regions_against_a_reference)

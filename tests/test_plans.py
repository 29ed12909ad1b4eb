"""Saved plans, reports, and the command line."""

import json
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from unittest import mock

import pytest
import torch
import zoo
from parity import split_as, step_both, twins
from pool import on_ranks
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

import shardwright as sw
from shardwright.planner.solve import elimination
from shardwright.utils.units import parse_bytes, parse_count
from shardwright_cli import main
from shardwright_cli.calibrate import measure_cluster


@pytest.fixture(scope="module")
def plan():
    options = split_as(cp=(2, "context"), tp=(2, "auto"))
    return sw.plan(zoo.llama(), kwargs=zoo.text(), recompute="full", cluster="h100", **options)


def ungrouped_llama():
    """A GPU would repeat grouped float32 KV heads, and so need more memory than these ranks."""
    return zoo.llama(num_key_value_heads=6)


def test_a_saved_plan_runs_without_a_search(tmp_path):
    options = split_as(cp=(2, "context"), tp=(2, "auto")) | {"recompute": "full", "cluster": "h100"}
    plan = sw.plan(ungrouped_llama(), kwargs=zoo.text(), **options)
    plan.save(file := tmp_path / "plan.json")
    assert sw.Plan.load(file) == plan and [path.name for path in tmp_path.iterdir()] == [
        "plan.json"
    ]

    def run():
        with mock.patch.object(elimination, "minimize", side_effect=AssertionError):
            model, twin = twins(ungrouped_llama, zoo.text(), plan=file)
            step_both(model, twin, zoo.text())
        step_both(model, twin, zoo.text(2, 5))
        for make, options, message in [
            (
                lambda: zoo.llama(num_key_value_heads=6, intermediate_size=8),
                {},
                r"gate_proj.weight' is \(56, 48\) there, and \(8, 48\) here",
            ),
            (ungrouped_llama, {"recompute": "none"}, "conflicts with the plan"),
            (
                ungrouped_llama,
                {"mesh": {"dp": 4}},
                "for the mesh {'cp': 2, 'tp': 2}, not {'dp': 4}",
            ),
        ]:
            with pytest.raises(sw.ShardingError, match=message):
                sw.parallelize(make(), kwargs=zoo.text(), plan=plan, **options)
        return sw.plan_of(model)

    assert on_ranks(4, run)[1] == plan


def test_without_a_mesh_the_shape_is_searched_on_real_ranks():
    def run():
        model, twin = twins(zoo.llama, zoo.text())
        step_both(model, twin, zoo.text())
        return sw.plan_of(model)

    assert {len(one.mesh) for one in on_ranks(4, run)[0].alternatives} == {1, 2}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_on_windows_reads_the_same(plan, encoding, tmp_path):
    (file := tmp_path / "plan.json").write_bytes(
        plan.to_json().replace("\n", "\r\n").encode(encoding)
    )
    assert sw.Plan.load(file) == plan


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:300], "Cannot read the plan"),
        (lambda text: text.replace('"format": 2', '"format": 3'), "newer shardwright"),
        (lambda text: text.replace('"blocks": 2', '"blokcs": 2'), "key 'blo"),
        (lambda text: text.replace('"blocks": 2', '"blocks": -2'), "blocks cannot be -2"),
    ],
)
def test_a_damaged_plan_gets_one_line(plan, damage, message, tmp_path):
    (file := tmp_path / "plan.json").write_text(damage(plan.to_json()))
    with pytest.raises(sw.ShardingError, match=message) as refused:
        sw.Plan.load(file)
    assert "\n" not in str(refused.value)


def test_a_plan_with_its_keys_sorted_is_the_same_plan(tmp_path):
    options = split_as(tp=(2, "tensor"), dp=(2, "fsdp"))
    plan = sw.plan(zoo.llama(), kwargs=zoo.text(), **options)
    entries, file = json.loads(plan.to_json()), tmp_path / "plan.json"
    older = {key: item for key, item in entries.items() if key != "axes"} | {"format": 1}
    for one in entries, older:
        file.write_text(json.dumps(one, sort_keys=True))
        loaded = sw.Plan.load(file)
        assert loaded == plan and list(loaded.mesh) == list(loaded.roles) == ["tp", "dp"]
    file.write_text(json.dumps(older | {"batch_axes": []}, sort_keys=True))
    with pytest.raises(sw.ShardingError, match="needs the key 'axes'"):
        sw.Plan.load(file)


def test_names_stay_text_in_the_report():
    model = nn.Sequential()
    model.add_module(name := '<script src="//x">alert(1)</script>', nn.Linear(4, 4))
    tags, texts = [], []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda *tag: tags.append(tag), texts.append
    found = sw.plan(model, torch.ones(2, 4), mesh={"<i>": 2})
    parser.feed(found.to_html())
    assert name in texts and not {"script", "i", "link", "img"} & {tag for tag, _ in tags}
    assert "\x1b" not in str(sw.plan(model, torch.ones(2, 4), mesh={"\x1b[2J": 2}))
    parser.feed(found._repr_html_())
    assert tags[-1][0] == "iframe" and dict(tags[-1][1])["srcdoc"] == found.to_html()


def test_two_plans_are_compared(plan):
    mine = sw.plan(zoo.llama(), kwargs=zoo.text(), cluster="h100", **split_as(dp=(4, "data")))
    text = plan.compare(mine)
    assert f"{mine.step_time / plan.step_time:.2f} times" in text and "lm_head" in text


def test_sizes_as_people_type_them():
    typed = ["80GB", "80 GiB", "80g", " 1.5 gb", 5]
    assert [parse_bytes(size, "") for size in typed] == [80e9, 80 << 30, 80 << 30, 1.5e9, 5]
    assert [parse_bytes(size, "") for size in (".5TB", "8e+10", "5e-1kb")] == [5e11, 8e10, 500]
    assert [parse_count(count, "") for count in ("128k", "1M", "8192")] == [131072, 1 << 20, 8192]


@pytest.fixture
def config(tmp_path):
    zoo.llama().config.save_pretrained(tmp_path)
    file = tmp_path / "config.json"
    file.write_bytes(file.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    return str(file)


@pytest.mark.parametrize(
    ("arguments", "mesh"),
    [
        ("--mesh 2x4", {"outer": 2, "inner": 4}),
        ("--mesh dp=2,tp=2 --roles FSDP,tp=tensor", {"dp": 2, "tp": 2}),
        ("--devices 3", {"ranks": 3}),
        ("--devices 8 --mesh dp=-1,tp=2 --cluster A100 --batch 1,024", {"dp": 4, "tp": 2}),
    ],
)
def test_plan_command(arguments, mesh, config, tmp_path, capsys):
    files = ["--save", str(tmp_path / "p.json"), "--html", str(tmp_path / "p.html")]
    job = ["--cluster", "H100", "--seq", "1k", "--memory", "80 GiB", "--json"]
    assert main(["plan", config, *job, *arguments.split(), *files]) == 0
    assert (
        json.loads(capsys.readouterr().out)["mesh"]
        == sw.Plan.load(tmp_path / "p.json").mesh
        == mesh
    )
    assert "Where time goes" in (tmp_path / "p.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "--devices or --mesh"),
        ("--devices=-4", "'-4'"),
        ("--devices 8 --mesh 2x2", "not the 8"),
        ("--devices 4M", "limit of 1,048,576"),
        ("--mesh 2x2x2x2x2", "1 to 4 axes"),
        ("--devices 2 --memory 80", "needs a unit"),
        ("--devices 2 --memory 1MB", "No plan fits"),
        ("--devices 2 --memory 1MB --roles data", "'data' keeps whole weights"),
        ("--devices 2 --memory 1,500GB", "'1,500GB'"),
        ("--devices 2 --memory 80_GB", "'80_GB'"),
        ("--devices 4 --roles fsdp,tensor", "needs a --mesh of 2 axes"),
        ("--devices 2 --save=", "it is a folder"),
        ("--devices 2 --save /no/such/folder/p.json", "Cannot write"),
    ],
)
def test_bad_arguments_get_one_line(arguments, message, config, capsys):
    assert main(["plan", config, *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"model_type": "t5", "num_decoder_layers": 10**7}, "limit is 2048 layers"),
        ({"model_type": "llama", "attention_dropout": -0.1}, "attention_dropout=-0.1"),
        ({"model_type": "gpt2", "n_positions": 64, "n_layer": 1}, "has 64 positions"),
    ],
)
def test_impossible_configs_get_one_line(entries, message, tmp_path, capsys):
    (file := tmp_path / "config.json").write_text(json.dumps(entries))
    assert main(["plan", str(file), "--devices", "2", "--seq", "65"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_a_profile_saved_on_windows_reads_the_same(encoding, tmp_path):
    text = (Path(sw.__file__).parent / "planner/profiles/h100.toml").read_text() + "# 5 \xb5s\n"
    (file := tmp_path / "h100.toml").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert sw.Cluster.load(file) == sw.Cluster.load("h100")
    file.write_text(text, "utf-16")
    with pytest.raises(sw.ShardingError, match="as UTF-8 TOML"):
        sw.Cluster.load(file)
    file.write_text(text[: text.index("60e-6") + 2])
    with pytest.raises(sw.ShardingError, match="network_latency cannot be 60"):
        sw.Cluster.load(file)


def test_a_plan_says_what_it_is_for_and_brings_its_optimizer():
    job = {"optimizer": "sgd", "accumulate": True, **split_as(dp=(2, "fsdp"))}
    policy = MixedPrecisionPolicy(torch.bfloat16)
    mixed = sw.plan(zoo.llama(), kwargs=zoo.text(4, 8), mp_policy=policy, **job)
    assert "input_ids [4, 8], labels [4, 8]; float32 weights, used in bfloat16; sgd" in str(mixed)

    def run():
        with pytest.warns(UserWarning, match="made for float32 weights, used in bfloat16"):
            return sw.plan_of(sw.parallelize(zoo.llama(), kwargs=zoo.text(4, 8), plan=mixed))

    running = on_ranks(2, run)[0]
    job["memory"] = mixed.memory_budget
    assert running.memory == sw.plan(zoo.llama(), kwargs=zoo.text(4, 8), **job).memory
    assert "different jobs:\n  precision" in running.compare(mixed)


def factory():
    print("Building...")
    return nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2)), torch.ones(6, 4)


def test_factories_and_the_verify_command(config, capsys):
    command = ["plan", "test_plans:factory", "--devices", "2"]
    assert main([*command, "--precision", "bf16", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["precision"] == "bfloat16 weights"
    assert main([*command, "--batch", "2"]) == 2
    assert main(["verify", config, "--mesh", "cp=2", "--roles", "context"]) == 0
    assert "Equal to one process" in capsys.readouterr().out


def test_help_loads_no_torch():
    code = (
        "import sys, shardwright_cli as c; c._parser().format_help(); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_calibration_writes_a_profile_that_loads(tmp_path):
    (file := tmp_path / "here.toml").write_text(on_ranks(2, measure_cluster)[0])
    cluster = sw.Cluster.load(file)
    assert (cluster.name, cluster.devices_per_node) == ("here", 2)
    assert cluster.node_bandwidth != sw.Cluster.load("cpu").node_bandwidth

"""`shardwright run` shards the trainer of a script that does not import Shardwright."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from frameworks import on_two

from shardwright_cli import main
from shardwright_cli.run import convert_options, read_config

TRAINER_SCRIPT = """
import sys, transformers, frameworks
class CustomTrainer(transformers.Trainer):
    pass
arguments = transformers.TrainingArguments(sys.argv[1], max_steps=1, use_cpu=True, report_to="none")
trainer = CustomTrainer(frameworks.llama(), arguments, frameworks.padded, frameworks.examples(16))
trainer.train()
assert sys.argv[2:] == ["--roles", "of the script"]
assert all(weight.placements[0].is_shard() for weight in trainer.model.parameters())
"""
ACCELERATE_SCRIPT = """
import accelerate, torch
accelerator = accelerate.Accelerator(cpu=True)
model = accelerator.prepare(torch.nn.Linear(4, 4))
accelerator.backward(model(torch.full((1, 4), 2.0 * accelerator.process_index)).sum())
assert model.weight.placements[0].is_shard() and model.weight.grad.full_tensor().eq(1).all()
"""
LIGHTNING_SCRIPT = """
import lightning, torch
class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = torch.nn.Linear(4, 4)
    def training_step(self, batch):
        return self.network(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_steps=1, **quiet)
trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.eye(4)))
assert module.network.weight.placements[0].is_shard()
"""


@pytest.mark.parametrize(
    "script", [TRAINER_SCRIPT, ACCELERATE_SCRIPT], ids=["Trainer", "accelerate"]
)
def test_script_is_sharded_under_launcher(script, tmp_path):
    (path := tmp_path / "train.py").write_text(script)
    (config := tmp_path / "sharding.yaml").write_text("roles: data\nmemory: 1GiB\n")
    arguments = ["run", "--config", config, "--roles", "fsdp", path, tmp_path]
    arguments += ["--roles", "of the script"]
    assert on_two(partial(main, list(map(str, arguments)))) == [0, 0]


def test_ranks_that_lightning_starts_are_sharded(tmp_path):
    (path := tmp_path / "train.py").write_text(LIGHTNING_SCRIPT)
    command = [sys.executable, "-m", "shardwright_cli", "run", "--roles", "fsdp", path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=170, cwd=tmp_path)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_is_read_as_editors_save_it(encoding, tmp_path):
    lines = ["# café", "mesh: 2x4", "roles: [fsdp, tensor]", "compile: no", "plan:", "mp_policy:"]
    content = "\r\n".join([*lines, "  param_dtype: bfloat16"])
    (path := tmp_path / "sharding.yaml").write_bytes(content.encode(encoding))
    options = convert_options(read_config(path))
    assert options.pop("mp_policy").param_dtype == torch.bfloat16
    assert options == {
        "mesh": {"outer": 2, "inner": 4},
        "roles": {"outer": "fsdp", "inner": "tensor"},
        "compile": False,
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("role: fsdp", "Did you mean 'roles'"),
        ("memory: 1GiB\nmemory: 2GiB", "'memory' twice"),
        ("- fsdp", "must map option names"),
        ("roles: {", "Cannot read --config"),
        ("mp_policy: {param_dtype: bf8}", "unknown dtype"),
    ],
)
def test_bad_config_is_rejected_before_script_runs(content, message, tmp_path, capsys):
    (config := tmp_path / "sharding.yaml").write_text(content)
    (script := tmp_path / "train.py").write_text("raise AssertionError")
    assert main(["run", "--config", str(config), str(script)]) == 2
    assert message in capsys.readouterr().err


def test_script_without_trainer_is_reported(tmp_path):
    (script := tmp_path / "train.py").write_text("pass")
    assert on_two(partial(main, ["run", str(script)])) == [2, 2]

"""`verify` passes what is right, and finds faults that are planted."""

import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import zoo
from parity import Around, small_batch, split_as
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import shardwright as sw
from shardwright.comm import launch
from shardwright.comm.groups import Group, Pending

DATA = split_as(dp=(2, "data"))


def test_a_right_model_passes_with_its_dropout_on():
    model = zoo.llama(attention_dropout=0.5)
    report = sw.verify(
        model, kwargs=zoo.padded_text(), **split_as(dp=(2, "fsdp"), cp=(2, "context"))
    )
    assert report.ok and report.culprit is None and "Equal to one process" in str(report)
    assert "gradient of 'lm_head.weight'" in report.errors and model.lm_head.weight.grad is None


def test_a_dropped_reduction_in_a_region():
    region = sw.local_map(
        lambda h, w: h * w, [Shard(0)], ([Shard(0)], [Replicate()]), ([Shard(0)], [Replicate()])
    )
    inner = Around(lambda m, h: region(h, m.scale), scale=nn.Parameter(torch.ones(8)))
    report = sw.verify(nn.Sequential(inner), small_batch()["x"], **DATA)
    assert not report and report.culprit == "the gradient of the region '<lambda>' in '0'"
    assert [name for name, error in report.errors.items() if error > 0.01] == [
        "gradient of '0.scale'"
    ]


@pytest.mark.skipif(
    torch.backends.cuda.is_built(), reason="ranks inherit the fault only by forking"
)
def test_a_dropped_reduction_in_the_engine():
    with mock.patch.object(Group, "_sum_of_pair", lambda self, own, *_: Pending(int, own.clone)):
        report = sw.verify(Around(lambda m, h: h.relu()), kwargs=small_batch(), **DATA)
    assert report.culprit == "the gradient of the exchange before linear in 'first'"


def test_spawned_ranks_lack_only_the_rules_of_unused_ops(monkeypatch):
    def define():
        torch.library.define("tests::local", "(Tensor x) -> Tensor")

    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(launch, "USER_RULES", [("tests.local.default", "... -> ...", "")])
    assert sw.verify(Around(lambda m, h: h.relu()), kwargs=small_batch(), **DATA)
    with pytest.raises(sw.ShardingError, match="too late for its rule"):
        launch.launch_on_cpu(define, 1, ())


class Centre(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x - x.mean(0)

    @staticmethod
    def backward(ctx, grad):
        return grad - grad.mean(0)


def test_a_wrong_rule():
    sw.register_rule(Centre, "b t d -> b t d")
    report = sw.verify(Around(lambda m, h: Centre.apply(h)), kwargs=small_batch(), **DATA)
    assert report.culprit == "the result of Centre in 'the model'" and "NOT equal" in str(report)
    sw.register_rule(Centre, "b t d -> b t d", whole="b")
    assert sw.verify(Around(lambda m, h: Centre.apply(h)), kwargs=small_batch(), **DATA).ok


class WrongBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    backward = Centre.backward


class WithSideLoss(nn.Linear):
    def forward(self, x):
        return WrongBackward.apply(x @ self.weight), self.bias.square().mean()


def test_outputs_beside_a_scalar_are_checked_and_nan_is_no_proof():
    sw.register_rule(WrongBackward, "b d -> b d")
    with torch.no_grad():
        assert "WrongBackward" in sw.verify(WithSideLoss(4, 4), torch.randn(4, 4), **DATA).culprit
    with pytest.raises(sw.ShardingError, match=r"^The model fails in one process too: IndexError"):
        sw.verify(nn.Embedding(4, 4), torch.full((4,), 9), **DATA)
    with pytest.raises(sw.ShardingError, match="output 0 is NaN"):
        sw.verify(nn.Linear(4, 4), torch.full((4, 4), torch.nan), **DATA)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_saved_plan_for_a_compiled_model_with_recurrent_dropout(tmp_path):
    recurrent = nn.GRU(8, 8, 2, dropout=0.5, batch_first=True)
    model = Around(lambda m, h: m.recurrent(h)[0], recurrent=recurrent)
    nn.utils.weight_norm(model.last)
    sw.plan(model, kwargs=small_batch(), **DATA).save(tmp_path / "plan.json")
    assert sw.verify(torch.compile(model), kwargs=small_batch(), plan=tmp_path / "plan.json").ok


class Leak(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, amount):
        return x - amount * x.mean(0)

    @staticmethod
    def backward(ctx, grad):
        return grad, None


@pytest.mark.parametrize("leak", [0.0, 1e-5])
def test_magnified_rounding_is_told_from_a_fault_as_small(leak):
    def magnify(m, h):
        h = Leak.apply(h + h.mean(0), leak)
        return (3000 * h.float()).sin()

    sw.register_rule(Leak, "b t d -> b t d")
    torch.manual_seed(0)
    report = sw.verify(Around(magnify), torch.randn(16, 7, 6) * 10, **DATA)
    if leak:
        assert not report.ok and report.rounding is None
    else:
        assert report.ok and report.tolerance == 1e-7 and report.rounding > 2e-4
        assert "in float64" in str(report)


def test_attention_that_sees_only_its_own_tokens():
    block = runpy.run_path(str(Path(__file__).parents[1] / "examples/regions.py"))["Block"]
    x, mesh = 0.1 * torch.randn(2, 6, 16), {"dp": 1, "tp": 2, "cp": 2}
    assert "the region 'attend_to_own_tokens'" in sw.verify(block(16, 4), x, mesh=mesh).culprit
    exact = block(16, 4, torch.nn.functional.scaled_dot_product_attention)
    assert sw.verify(exact, x, mesh=mesh).ok


def test_from_a_script_without_a_main_guard_where_forking_is_unsafe(tmp_path):
    (tmp_path / "script.py").write_text(
        "import torch, shardwright as sw\n"
        "class Own(torch.nn.Linear): pass\n"
        "sw.init_mesh()\n"
        "print(sw.verify(Own(4, 4), torch.ones(2, 4), mesh=2).ok)\n"
    )
    assert subprocess.check_output([sys.executable, tmp_path / "script.py"], text=True) == "True\n"

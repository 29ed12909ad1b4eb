"""Options, stored parameters, and bad input."""

import copy
import inspect
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import zoo
from parity import (
    Around,
    assert_same,
    assert_same_state,
    loss_of,
    small_batch,
    split_as,
    step_both,
    twins,
)
from pool import on_ranks
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import shardwright as sw

FSDP = split_as(dp=(2, "fsdp"))


def mlp():
    return Around(lambda m, h: h.relu())


def test_a_world_of_one_leaves_the_model_alone():
    model = mlp()
    parameters = list(model.parameters())
    assert sw.parallelize(model, kwargs=small_batch()) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert "forward" not in vars(model) and not dist.is_initialized()
    assert sw.plan_of(model).comm_bytes == 0


def test_the_first_ranks_weights_win():
    def make():
        table = [torch.randn(8)]
        return Around(
            lambda m, h: h * table[0] + m.shift * m.scale,
            shift=nn.Buffer(torch.randn(8)),
            scale=torch.randn(8),
        )

    def run():
        twin, batch = make(), small_batch()
        torch.manual_seed(dist.get_rank())
        model = sw.parallelize(make(), kwargs=batch)
        assert sw.plan_of(model).mesh == {"ranks": 2}
        assert list(inspect.signature(model.forward).parameters) == ["x", "inputs"]
        step_both(model, twin, batch)

    on_ranks(2, run)


def test_old_references_to_parameters_keep_working():
    def make():
        model = Around(lambda m, h: h * m.listed[0], scale=nn.Parameter(torch.randn(8)))
        model.listed = [model.scale]
        return model

    def run():
        model, batches = make(), [small_batch(), {"x": torch.randn(3, 2, 6)}, small_batch()]
        twin = copy.deepcopy(model)
        optimizers = [torch.optim.SGD(m.parameters(), lr=0.1, momentum=0.9) for m in (model, twin)]
        for step, batch in enumerate(batches):
            for m, optimizer in zip((model, twin), optimizers, strict=True):
                optimizer.zero_grad()
                loss_of(m(**batch)).backward()
                optimizer.step()
            if step == 0:
                sw.parallelize(model, kwargs=batch, **FSDP)
            assert_same_state(model, twin)

    on_ranks(2, run)


def test_pins_and_split_inputs_and_outputs():
    def run():
        mesh = sw.init_mesh(dp=-1, tp=2)
        pin = {"first.*": [Shard(0), Shard(0)], "last.weight": {"tp": Shard(-1)}}
        model, twin = twins(
            mlp, small_batch(), mesh=mesh, pin=pin, out_placements=[Shard(1), Replicate()]
        )
        assert model.first.bias.placements == (Shard(0), Shard(0))
        assert model.last.weight.placements == (Replicate(), Shard(1))
        x = torch.randn(5, 7, 6)
        out = model(distribute_tensor(x, mesh["dp"], [Shard(0)]))
        assert out.placements == (Shard(1), Replicate())
        assert_same(out, twin(x))

    on_ranks(4, run)


def test_gradients_reach_inputs():
    def run():
        model, twin = twins(mlp, small_batch(), **FSDP)
        x = torch.randn(5, 7, 6, requires_grad=True)
        assert_same(*(torch.autograd.grad(loss_of(m(x)), x)[0] for m in (model, twin)))

    on_ranks(2, run)


def test_mixed_precision():
    def run():
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
        x = torch.randn(2, 7, 6)
        model, twin = twins(mlp, {"x": x}, mp_policy=policy, **FSDP)
        out = model(x)
        out.sum().backward()
        summed = torch.zeros(8, 6)
        for row in range(2):  # each rank's gradient is rounded to bfloat16, and their sum is not
            half = copy.deepcopy(twin).bfloat16()
            wanted = half(x[row : row + 1].bfloat16()).float()
            wanted.sum().backward()
            summed += half.first.weight.grad
            assert_same(out[row : row + 1], wanted)
        assert model.first.weight.dtype == torch.float32
        assert_same(model.first.weight.grad, summed)

    on_ranks(2, run)


@pytest.mark.parametrize("name", ["gpt2", "phi3"])
def test_fused_weights_survive_a_checkpoint_onto_another_mesh(name, tmp_path):
    make = zoo.MODELS[name][0]

    def save():
        model, twin = twins(make, zoo.text(), **split_as(dp=(2, "fsdp"), tp=(2, "tensor")))
        step_both(model, twin, zoo.text())
        dcp.save(model.state_dict(), checkpoint_id=tmp_path)
        return twin.state_dict()

    def load(state):
        model, twin = twins(make, zoo.text(), **split_as(tp=(3, "tensor")))
        twin.load_state_dict(state)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
        step_both(model, twin, zoo.text())

    on_ranks(3, load, on_ranks(4, save)[0])


def fails_on_rank_one(m, h):
    return h if dist.get_rank() == 0 else h.view(11)


BAD = {
    "mesh size": ({"mesh": {"dp": 3}}, "needs 3 ranks, but the world has 2"),
    "mesh remainder": ({"mesh": {"dp": -1, "cp": 4}}, "a multiple of 4 ranks"),
    "mesh type": ({"mesh": "2"}, "mesh must be"),
    "five axes": ({"mesh": dict(zip("abcde", (2, 1, 1, 1, 1), strict=True))}, "1 to 4 axes"),
    "role": ({"mesh": {"dp": 2}, "roles": {"dp": "fdsp"}}, "'fdsp'. Did you mean 'fsdp'"),
    "axis": ({"mesh": {"dp": 2}, "roles": {"tp": "tensor"}}, "unknown axis 'tp'"),
    "option": ({"role": {}}, "Unknown option 'role'. Did you mean 'roles'"),
    "pin": ({"pin": {"frist.weight": [Shard(0)]}}, "'frist.weight'. Did you mean 'first.weight'"),
    "pin dim": ({"pin": {"first.*": [Shard(1)]}}, "'first.bias'.* has 1 dims"),
    "pin length": ({"pin": {"*": [Shard(0), Shard(0)]}}, "2 placements"),
    "pins clash": (
        {"pin": {"*": [Shard(0)], "last.*": [Replicate()]}},
        "disagree on 'last.weight'",
    ),
    "dims input": ({"dims": {"y": {"batch": 1}}}, "unknown input 'y'"),
    "dims range": ({"dims": {0: {"batch": 3}}}, "has 3 dims"),
    "cluster": ({"cluster": "h1000"}, "Unknown cluster 'h1000'"),
    "outputs": ({"out_placements": [Shard(5)]}, "has 3 dims"),
}


def refused(make_model, options, message):
    model = make_model()
    before = dict(model.named_parameters())
    with pytest.raises(sw.ShardingError, match=message):
        sw.parallelize(model, kwargs=small_batch(), **options)
    assert all(
        p is before[name] and not isinstance(p, DTensor) for name, p in model.named_parameters()
    )
    assert "forward" not in vars(model)


@pytest.mark.parametrize("name", BAD)
def test_bad_options_are_refused_on_every_rank(name):
    on_ranks(2, refused, mlp, *BAD[name])


def test_a_fault_on_one_rank_is_an_error_on_all():
    on_ranks(2, refused, lambda: Around(fails_on_rank_one), {}, r"test_parallelize.py:\d+")


def test_ranks_with_different_models_or_meshes():
    on_ranks(2, refused, lambda: Around(lambda m, h: h * (2 + dist.get_rank())), {}, "the ops")
    extra = lambda: Around(lambda m, h: h, extra=nn.Linear(1, 1 + dist.get_rank()))  # noqa: E731
    on_ranks(2, refused, extra, {}, r"'extra.weight': rank 0 has \(\[1, 1\]")
    on_ranks(2, lambda: refused(mlp, {"mesh": {"ab"[dist.get_rank()]: 2}}, "differ in the mesh"))


def test_ranks_that_call_differently_get_an_error_and_can_go_on():
    def run():
        rank, batch = dist.get_rank(), small_batch()
        model, twin = twins(mlp, batch, **FSDP)
        for _ in range(2):  # on the first call, and once the program has run
            with pytest.raises(sw.ShardingError, match=r"values of 'x'.*same on every rank"):
                model(x=batch["x"] + rank)
            with pytest.raises(
                sw.ShardingError, match=r"'x': rank 0 has torch.float32 \[5, 7, 6\]"
            ):
                model(x=batch["x"][: 5 - rank])
            with (
                pytest.raises(sw.ShardingError, match="grad mode"),
                torch.set_grad_enabled(not rank),
            ):
                model(**batch)
            step_both(model, twin, batch)

    on_ranks(2, run)


def test_sharding_twice_is_refused_and_a_new_layer_takes_the_first_ranks_weights():
    def run():
        model, twin = twins(mlp, batch := small_batch(), **FSDP)
        with pytest.raises(sw.ShardingError, match="already sharded"):
            sw.parallelize(model, kwargs=batch)
        for one, seed in (model, dist.get_rank()), (twin, 0):
            torch.manual_seed(seed)
            one.last = nn.Linear(8, 4)
        step_both(model, twin, batch)

    on_ranks(2, run)


def test_a_profile_saved_on_windows_reads_the_same(tmp_path):
    text = (Path(sw.__file__).parent / "planner/profiles/h100.toml").read_text()
    file = tmp_path / "h100.toml"
    file.write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert sw.Cluster.load(file) == sw.Cluster.load("H100")
    for bad, message in [
        ("memory = -1", "memory cannot be -1"),
        ("memroy = 1", "unknown key 'memroy'"),
    ]:
        file.write_text(text.replace("memory = 85.0e9", bad))
        with pytest.raises(sw.ShardingError, match=message):
            sw.Cluster.load(file)

"""Regions, constraints, styles and `torch.compile`."""

import copy

import pytest
import torch
import torch.distributed as dist
import zoo
from parity import Around, assert_same, loss_of, small_batch, split_as, step_both, twins, whole
from pool import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import local_map
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from shardwright import collectives as c

R, S0, S1 = [Replicate()], [Shard(0)], [Shard(1)]


class Weighted(nn.Module):
    def __init__(self, region):
        super().__init__()
        self.w, self.bias, self.region = (
            nn.Parameter(torch.ones(())),
            nn.Parameter(torch.ones(())),
            region,
        )

    def forward(self, x):
        return self.region(x, self.w, self.bias)


def gradients_of(make_region, x=(1.0, 2.0, 3.0, 4.0)):
    mesh, x = sw.init_mesh(dp=-1), torch.tensor(x)
    model = sw.parallelize(Weighted(make_region(mesh)), x, mesh=mesh)
    (out := model(x)).sum().backward()
    return out.sum().item(), *(
        p.grad if p.grad is None else whole(p.grad).item() for p in (model.w, model.bias)
    )


def raw_all_reduce(x, w, bias):
    total = (w * x).sum()
    dist.all_reduce(total.detach())
    return total + bias


REGIONS = {
    "a weight with split data": (
        lambda m: local_map(lambda x, w, b: w * x, S0, (S0, R, R)),
        (10, 10, None),
    ),
    "a pending sum": (
        lambda m: sw.local_map(lambda x, w, b: (w * x).sum(), [Partial()], (S0, R, R)),
        (10, 10, None),
    ),
    "a bias after the all-reduce": (
        lambda m: sw.local_map(lambda x, w, b: c.reduce((w * x).sum(), m) + b, R, (S0, R, R)),
        (11, 10, 1),
    ),
    "one weight before and after": (
        lambda m: sw.local_map(lambda x, w, b: c.reduce((w * x).sum(), m) * w + b, R, (S0, R, R)),
        (11, 20, 1),
    ),
    "a sum that meets split data": (
        lambda m: sw.local_map(lambda x, w, b: x * c.reduce((w * x).sum(), m) + b, S0, (S0, R, R)),
        (104, 100, 4),
    ),
    "an explicit replicate": (
        lambda m: sw.local_map(
            lambda x, w, b: c.gather(c.replicate(w, m) * x, 0, m) + b, R, (S0, R, R)
        ),
        (14, 10, 4),
    ),
    "stated gradients": (
        lambda m: sw.local_map(raw_all_reduce, R, (S0, R, R), (S0, [Partial()], R)),
        (11, 10, 1),
    ),
}


@pytest.mark.parametrize("world", [2, 3])  # three ranks hold 2, 2 and 0 elements
@pytest.mark.parametrize("name", REGIONS)
def test_a_regions_gradients_are_right_by_default(name, world):
    make_region, wanted = REGIONS[name]
    assert on_ranks(world, gradients_of, make_region) == [wanted] * world


@pytest.mark.parametrize(
    ("make_region", "message"),
    [
        (lambda m: sw.local_map(raw_all_reduce, R, (S0, R, R)), "Give in_grad_placements"),
        (
            lambda m: sw.local_map(lambda x, w, b: (w * x).sum(), R, (S0, R, R)),
            "differs along the axis 'dp'",
        ),
        (lambda m: sw.local_map(lambda x, w, b: x, S0, (S0, R)), "needs 3 entries, and has 2"),
        (lambda m: sw.local_map(lambda x, w, b: x, S0, (S0 * 2, R, R)), "has 2 placements"),
    ],
)
def test_regions_that_cannot_be_right_are_refused(make_region, message):
    def run():
        with pytest.raises(sw.ShardingError, match=message):
            gradients_of(make_region)

    on_ranks(2, run)


def test_a_constraint_and_an_uneven_region_on_part_of_the_mesh():
    def run():
        mesh = sw.init_mesh(dp=2, tp=2)
        scaled = sw.local_map(
            lambda h, by, power: h**power * by, S1, (S1, None), device_mesh=mesh["tp"]
        )

        def step(m, h):
            return sw.with_sharding_constraint(scaled(h, 3.0, power=2), [Shard(2), Shard(0)])

        model, twin = twins(lambda: Around(step), small_batch(), mesh=mesh)
        step_both(model, twin, small_batch())
        return {one.axis for one in sw.plan_of(model).collectives}

    assert on_ranks(4, run)[0] == {"dp", "tp"}


def test_styles_by_pattern():
    def run():
        twin = zoo.llama()
        columns, rows = sw.ColwiseParallel(), sw.RowwiseParallel()
        plan = {
            "model.layers.*.self_attn.[qkv]_proj": columns,
            "model.layers.*.self_attn.o_proj": rows,
        }
        model = sw.parallelize_module(
            copy.deepcopy(twin), sw.init_mesh(tp=2), plan | {"model.embed_tokens": rows}
        )
        assert model.model.layers[1].self_attn.k_proj.weight.placements == (Shard(0),)
        assert model.lm_head.weight.placements == (Replicate(),)
        step_both(model, twin, zoo.text())

    on_ranks(2, run)


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8))


def test_bad_styles_are_refused():
    def run():
        mesh = sw.init_mesh(tp=2)
        for plan, message in [
            ({"3": sw.ColwiseParallel()}, "No module matches the pattern '3'"),
            ({"1": sw.ColwiseParallel()}, "nothing to split in the ReLU"),
            ({"0": sw.ColwiseParallel(), "[02]": sw.RowwiseParallel()}, "disagree on '0.weight'"),
            ("colwise", "not one of shardwright's styles"),
        ]:
            with pytest.raises(sw.ShardingError, match=message):
                sw.parallelize_module(model := mlp(), mesh, plan)
            assert not any(isinstance(p, DTensor) for p in model.parameters())

    on_ranks(2, run)


def saved_bytes(run):
    """What autograd holds between forward and backward."""
    storages = {}

    def note(x):
        if not isinstance(x, DTensor):  # the stored weights are there anyway
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        out = run()
    assert out.requires_grad
    return sum(storages.values())


def test_checkpointing_saves_memory_and_the_plan_knows():
    def run():
        batch, found = zoo.text(4, 32), []
        for recompute in (False, True):
            model = zoo.llama(num_hidden_layers=4)
            if recompute:
                model.gradient_checkpointing_enable()
            sw.parallelize(model, kwargs=batch, **split_as(dp=(2, "fsdp")))
            found.append((saved_bytes(lambda m=model: m(**batch).loss), sw.plan_of(model)))
        return found

    (kept, plain), (recomputed, saving) = on_ranks(2, run)[0]
    assert recomputed < kept / 4
    assert (
        saving.memory["activations"] < plain.memory["activations"] / 4
        and saving.step_time > plain.step_time
    )


def test_input_reshard_keeps_only_a_chunk():
    class Recomputed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=False)

    def run():
        twin = Recomputed(*mlp())
        model = sw.input_reshard(copy.deepcopy(twin), sw.init_mesh(tp=2), 0)
        x = torch.randn(5, 8) * torch.ones((), requires_grad=True)
        wanted, storage = (
            twin(x.detach().clone()),
            torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage()),
        )
        out = model(x)
        del x
        assert storage.expired()
        for result in (out, wanted):
            loss_of(result).backward()
        assert_same(model[0].weight.grad, twin[0].weight.grad)
        with pytest.raises(sw.ShardingError, match="same inputs"):
            model(torch.randn(5, 8) + dist.get_rank())

    on_ranks(2, run)


def test_autoparallel_constraints():
    def run():
        mesh, model = sw.init_mesh(dp=2, tp=2), mlp()

        def start():
            return sw.AutoParallel(model, lambda: torch.rand(6, 8), mesh)

        autop = start()
        autop.add_parameter_memory_constraint(low=0.3, high=0.6)
        sharded = autop.apply_placement(plan := autop.optimize_placement())
        held = sum(p.to_local().numel() for p in sharded.parameters()) / sum(
            p.numel() for p in model.parameters()
        )
        assert isinstance(plan, sw.Plan) and 0.3 <= held <= 0.6
        assert not any(isinstance(p, DTensor) for p in model.parameters())
        x = torch.rand(6, 8)
        own = x.chunk(2)[mesh["dp"].get_local_rank()]
        assert_same(sharded(own), model(own))
        with pytest.raises(sw.ShardingError, match=r"global shape \(6, 8\).*local shape \(3, 8\)"):
            sharded(x if dist.get_rank() == 3 else own)

        autop = start()
        autop.add_parameter_memory_constraint()
        autop.add_parameter_constraint("0.weight", R * 2)
        with pytest.raises(
            sw.ShardingError, match=r"memory constraint .* conflicts with .* 0\.weight"
        ):
            autop.optimize_placement()
        autop.add_input_constraints([S0 + R])
        with pytest.raises(sw.ShardingError, match="on input 0 conflict"):
            autop.add_input_constraints([R + R])
        with pytest.raises(sw.ShardingError, match="has 1 placements"):
            start().add_input_constraints([S0])

    on_ranks(4, run)


def test_compile_has_no_graph_breaks_and_takes_a_repeated_block_once():
    def run(layers):
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph)
            return graph.forward

        torch.compiler.reset()
        options = split_as(dp=(2, "fsdp"), tp=(2, "tensor"))
        model, twin = twins(lambda: zoo.llama(num_hidden_layers=layers), zoo.text(), **options)
        model.compile(backend=backend, fullgraph=True)
        for _ in range(2):
            step_both(model, twin, zoo.text())
        return len(graphs)

    few, many = (on_ranks(4, run, layers)[0] for layers in (3, 6))
    assert 0 < few == many


def test_compile_with_inductor():
    def run():
        model, twin = twins(
            lambda: Around(lambda m, h: h.sin() * h), small_batch(), **split_as(dp=(2, "fsdp"))
        )
        compiled, batch = (
            torch.compile(model, backend=sw.autoparallel_backend(), fullgraph=True),
            small_batch(),
        )
        outs = compiled(**batch), twin(**batch)
        assert_same(*outs)
        for out in outs:
            loss_of(out).backward()
        assert_same(model.first.weight.grad, twin.first.weight.grad)

    on_ranks(2, run)

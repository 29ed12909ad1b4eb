"""Mixtures of experts on real ranks, beside one process."""

import copy
import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import mixtures
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers as hf
import zoo
from mixtures import Mixture, Stack, how_experts_are_split, rows, swiglu
from parity import (
    assert_same,
    assert_same_state,
    check_parity,
    programs_of,
    split_as,
    step_both,
    twins,
)
from pool import on_ranks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import shardwright as sw
from shardwright.comm.groups import Group
from shardwright.planner.cost import experts as costs
from shardwright.runtime.experts.mixture import _Mixture, start_mixture
from shardwright.runtime.experts.routes import Peers
from shardwright.runtime.local_op import run_local
from shardwright.torch_private import peak_cpu_bytes

DISPATCHED = "experts (tokens dispatched)"
EXPERT = split_as(ep=(2, "expert"))
TWO_HOPS = split_as(nodes=(2, "expert"), local=(2, "expert"))
OVERLAPPING = replace(sw.Cluster.load("cpu"), overlap=0.9)


def spy(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@pytest.mark.parametrize(
    "options",
    [
        split_as(ep=(3, "expert")),
        TWO_HOPS,
        split_as(dp=(2, "fsdp"), ep=(2, "expert")),
        split_as(ep=(2, "expert"), tp=(2, "tensor")),
        split_as(cp=(2, "context"), ep=(2, "expert")),
    ],
    ids=lambda options: " ".join(options["roles"].values()),
)
def test_experts_combine_with_other_roles(options):
    make = partial(mixtures.qwen, router_aux_loss_coef=0.5)
    plan = check_parity(make, mixtures.balanced_text, options)
    for axis, (name, role) in enumerate(options["roles"].items()):
        assert (how_experts_are_split(plan)[axis] == DISPATCHED) or role != "expert"
        assert role != "fsdp" or not any(
            one.axis == name and one.kind == "dispatch" for one in plan.collectives
        )


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize("name", ["with_shared_experts", "deepseek", "gpt_oss"])
def test_other_kinds_of_mixture(name, recompute):
    options = EXPERT | {"recompute": recompute}
    plan = check_parity(getattr(mixtures, name), zoo.padded_text, options)
    assert how_experts_are_split(plan) == (DISPATCHED,)


def test_the_eager_implementation_is_dispatched_too():
    plan = check_parity(partial(mixtures.qwen, experts_implementation="eager"), zoo.text, EXPERT)
    assert how_experts_are_split(plan) == (DISPATCHED,)


def with_an_implementation_of_its_own():
    from transformers.integrations import moe

    def doubled(module, *routed):
        return 2 * moe.batched_mm_experts_forward(module, *routed)

    with mock.patch.dict(moe.ALL_EXPERTS_FUNCTIONS._global_mapping, grouped_mm=doubled):
        model, twin = twins(
            partial(mixtures.qwen, experts_implementation="grouped_mm"), zoo.text(), **EXPERT
        )
        step_both(model, twin, zoo.text())


def test_a_replaced_implementation_is_not_taken_for_the_stock_one():
    on_ranks(2, with_an_implementation_of_its_own)


@pytest.mark.parametrize("role", ["data", "fsdp"])
def test_tokens_stay_under_data_and_fsdp(role):
    def sent(tokens):
        batch = zoo.text(4, tokens) | {"output_router_logits": True}
        plan = sw.plan(mixtures.qwen(), kwargs=batch, **split_as(dp=(4, role)))
        return sum(one.bytes for one in plan.collectives if one.of == "activations")

    assert sent(8) == sent(64)


def test_without_experts_the_role_is_fsdp():
    make, batch = zoo.MODELS["llama"]
    plans = [sw.plan(make(), kwargs=batch(), **split_as(a=(2, r))) for r in ("expert", "fsdp")]
    assert plans[0].placements == plans[1].placements
    assert plans[0].collectives == plans[1].collectives
    assert plans[0].imbalance is None


def scaled_by_a_closure(scale):
    return lambda x, gate, up, down: swiglu(x, gate, up, down) * scale


EXPERTS = {  # and whether ranks may run it on other rows than one device does
    "matmul": (lambda x, a, b, c: (x @ a.T).relu() * (x @ (2 * b).t()) @ c.T, True),
    "einsum": (lambda x, a, b, c: torch.einsum("ri,oi->ro", (x @ a.T) * (x @ b.T), c), True),
    "low rank": (lambda x, a, b, c: x @ (c @ (a + b)), True),
    "closure": (scaled_by_a_closure(torch.arange(8.0)), True),
    "mixes rows": (lambda x, *w: swiglu(x - x.sum(0) / 20, *w), False),
    "counts rows": (lambda x, *w: swiglu(x, *w) / max(len(x), 1), False),
    "counts into a tensor": (lambda x, *w: swiglu(x, *w) / torch.tensor(len(x) + 1.0), False),
    "numbers rows": (lambda x, *w: swiglu(x, *w) * torch.arange(len(x))[:, None].cos(), False),
    "branches": (lambda x, *w: swiglu(x if x.sum() > 0 else -x, *w), False),
}


@pytest.mark.parametrize("name", EXPERTS)
def test_a_users_own_mixture(name):
    expert, is_row_wise = EXPERTS[name]
    plan = check_parity(partial(Stack, expert), rows, EXPERT)
    assert how_experts_are_split(plan) == ((DISPATCHED,) if is_row_wise else None)


class Watched(Mixture):
    def __init__(self):
        super().__init__(self.watching)
        self.register_buffer("seen", torch.zeros(8))

    def watching(self, x, *slices):
        self.seen += slices[0].detach().sum(0)
        return swiglu(x, *slices)


def test_an_expert_that_writes_outside_itself_stays_right():
    check_parity(partial(Stack, kind=Watched), rows, EXPERT)


class Counting(Mixture):
    def __init__(self):
        super().__init__(self.counting)
        self.rows = []

    def counting(self, x, *slices):
        self.rows.append(len(x))
        return swiglu(x, *slices)


def one_odd_layer():
    def make():
        model = Stack()
        model.layers.append(Counting())
        return model

    model, twin = twins(make, rows(), **EXPERT)
    step_both(model, twin, rows())
    assert model.layers[2].rows == twin.layers[2].rows
    return sw.plan_of(model)


def test_an_expert_that_changes_python_state_runs_as_written_alone():
    plan = on_ranks(2, one_odd_layer)[0]
    assert how_experts_are_split(plan) == (DISPATCHED,)
    assert "Its expert changes layers.2.rows" in str(plan)


def test_mix_experts_on_one_device():
    torch.manual_seed(0)
    x, weights, stack = torch.randn(2, 3, 4), torch.randn(2, 3, 2), torch.randn(3, 5, 4)
    index = torch.randint(-2, 3, (2, 3, 2))
    each = torch.einsum("bti,btkoi->btko", x, stack[index.clamp(0, 2)])
    wanted = (each * (weights * (index >= 0))[..., None]).sum(2)
    assert_same(sw.mix_experts(F.linear, x, index, weights, stack), wanted)


@pytest.mark.parametrize(
    ("index", "stacks", "cause"),
    [
        (torch.zeros(3, 2), [(4, 2, 2)], "must hold integers"),
        (torch.zeros(4, 2, dtype=torch.long), [(4, 2, 2)], "needs shapes"),
        (torch.zeros(3, 2, dtype=torch.long), [(4, 2, 2), (3, 2)], "one slice for each"),
        (torch.zeros(3, 2, dtype=torch.long), [], "one slice for each"),
    ],
)
def test_mix_experts_names_what_is_wrong(index, stacks, cause):
    with pytest.raises(sw.ShardingError, match=cause):
        sw.mix_experts(
            F.linear, torch.ones(3, 2), index, torch.ones(3, 2), *map(torch.ones, stacks)
        )


def in_chunks(options, recompute):
    with mock.patch.object(costs, "_CHUNKS", [4]):
        options = options | {"cluster": OVERLAPPING, "recompute": recompute}
        model, twin = twins(partial(Stack, experts=7, top_k=3), rows(), **options)
        with spy(_Mixture, "start") as start:
            for batch in rows(), rows(), rows(1, 2):
                step_both(model, twin, batch)
    assert len(start.call_args_list[0].args[-1].each) == 4


@pytest.mark.parametrize("recompute", ["none", "full"])
@pytest.mark.parametrize(("world", "options"), [(2, EXPERT), (4, TWO_HOPS)], ids=["2", "2x2"])
def test_chunks_of_tokens(world, options, recompute):
    on_ranks(world, in_chunks, options, recompute)


def all_to_one_rank(options):
    make = partial(Stack, experts=8, favoured=2)
    model, twin = twins(make, rows(4, 200), imbalance=1, **options)
    with spy(_Mixture, "_in_rounds") as in_rounds:
        step_both(model, twin, rows(4, 200))
        with torch.no_grad():
            assert_same(model(**(batch := rows(4, 200))), twin(**batch))
    return in_rounds.called


@pytest.mark.parametrize(
    ("world", "options"),
    [
        (3, split_as(ep=(3, "expert"))),
        (4, TWO_HOPS),
        (4, TWO_HOPS | {"recompute": "full"}),
        (
            2,
            split_as(tp=(2, "tensor"))
            | {
                "pin": {"*.[gud]*": [torch.distributed.tensor.Shard(0)]},
                "cluster": replace(OVERLAPPING, node_bandwidth=1e6),
                "recompute": "full",
            },
        ),
    ],
    ids=["3", "2x2", "recomputed", "gathered"],
)
def test_past_the_imbalance_experts_run_in_rounds(world, options):
    assert on_ranks(world, all_to_one_rank, options)[0]


def peak_and_plan(favoured):
    make = partial(Stack, experts=8, favoured=favoured, width=32, inner=128, layers=3)
    options = split_as(ep=(4, "expert")) | {"imbalance": 1.5, "optimizer": "sgd"}
    model, _ = twins(make, batch := rows(4, 1024, 32), **options)
    model(**batch).backward()
    model.zero_grad()
    return peak_cpu_bytes(lambda: model(**batch).backward()), sw.plan_of(model).peak_memory


@pytest.mark.parametrize("favoured", [0, 2])
def test_the_plans_memory_holds_whatever_the_routing(favoured):
    peaks, planned = zip(*on_ranks(4, peak_and_plan, favoured), strict=True)
    assert 0.6 * planned[0] < max(peaks) <= planned[0]


def rows_sent():
    model, twin = twins(partial(Stack, experts=8, top_k=4, layers=1), batch := rows(2, 9), **EXPERT)
    with spy(Group, "all_to_all_rows") as send:
        model(**batch)
    owners = twin.layers[0].route(batch["x"][dist.get_rank()])[1] // 4
    assert send.call_args_list[0].args[2] == [(owners == n).any(1).sum() for n in range(2)]


def test_a_token_goes_once_to_each_rank_that_it_needs():
    on_ranks(2, rows_sent)


_NOISE = itertools.count()


@torch.library.custom_op("tests::drifting", mutates_args=())
def drifting(x: torch.Tensor) -> torch.Tensor:
    """As a kernel that rounds differently at each call."""
    generator = torch.Generator().manual_seed(next(_NOISE))
    return x + 1e-6 * torch.randn(x.shape, generator=generator)


drifting.register_fake(torch.empty_like)
drifting.register_autograd(lambda ctx, grad: grad)
sw.register_rule(torch.ops.tests.drifting, "... -> ...")


class Tied(Mixture):
    def route(self, x):
        scores = self.router(x)
        return torch.ops.tests.drifting(scores - scores.detach()).softmax(-1).topk(self.top_k)


def gradients_with_ties(recompute):
    import test_experts

    torch.manual_seed(0)
    model, batch = Stack(kind=Tied), rows()
    sw.parallelize(model, kwargs=batch, recompute=recompute, **EXPERT)
    test_experts._NOISE = itertools.count()
    with spy(Peers, "routes") as routes:
        model(**batch).backward()
    assert routes.call_count == 2
    return [sw.gather(p.grad) for p in model.parameters()]


def test_recomputation_routes_as_forward_did_and_does_not_wait_again():
    kept, recomputed = (on_ranks(2, gradients_with_ties, how)[0] for how in ("none", "full"))
    for got, wanted in zip(recomputed, kept, strict=True):
        assert_same(got, wanted, tolerance=1e-4)


class Selective(Mixture):
    def forward(self, x):
        saves_products = lambda _, op, *args, **kwargs: "mm" in str(op) or "topk" in str(op)  # noqa: E731
        contexts = partial(create_selective_checkpoint_contexts, saves_products)
        if not self.recomputes:
            return super().forward(x)
        return checkpoint(super().forward, x, use_reentrant=False, context_fn=contexts)


def selectively():
    twin = Stack(kind=Selective)
    model = copy.deepcopy(twin)
    for layer, other in zip(model.layers, twin.layers, strict=True):
        layer.recomputes, other.recomputes = True, False
    sw.parallelize(model, kwargs=rows(), **EXPERT)
    step_both(model, twin, rows())


def test_a_selective_checkpoint():
    on_ranks(2, selectively)


def second_derivatives():
    model, twin = twins(Stack, batch := rows(), **EXPERT)
    for m in model, twin:
        x = batch["x"].clone().requires_grad_()
        (slope,) = torch.autograd.grad(m(x), x, create_graph=True)
        slope.square().sum().backward()
    assert_same_state(model, twin, 1e-4)


def test_second_derivatives():
    on_ranks(2, second_derivatives)


def under_autocast():
    for make, batch in (Stack, rows()), (mixtures.qwen, zoo.text()):
        with torch.autocast("cpu", torch.bfloat16):
            model, twin = twins(make, batch, **EXPERT)
            losses = [out if make is Stack else out.loss for out in (model(**batch), twin(**batch))]
        assert_same(*losses, tolerance=1e-2)
        assert how_experts_are_split(sw.plan_of(model)) == (DISPATCHED,)
        losses[0].backward()
        assert all(p.grad.dtype == torch.float32 for p in model.parameters())


def test_autocast():
    on_ranks(2, under_autocast)


def frozen_experts():
    def make():
        model = mixtures.qwen()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_("experts" not in name)
        return model

    model, twin = twins(make, zoo.text(), **EXPERT)
    step_both(model, twin, zoo.text())
    prompt = {"input_ids": zoo.text()["input_ids"], "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.eval().generate(**prompt), twin.eval().generate(**prompt))


def test_frozen_experts_and_generation():
    on_ranks(2, frozen_experts)


def with_dropout():
    expert = lambda x, *w: F.dropout(swiglu(x, *w), 0.5)  # noqa: E731
    model, _ = twins(partial(Stack, expert), batch := rows(), **EXPERT)
    losses = [model(**batch).item() for _ in range(2)]
    assert losses[0] != losses[1]
    return how_experts_are_split(sw.plan_of(model)), losses


def test_dropout_inside_an_expert():
    first, second = on_ranks(2, with_dropout)
    assert first == second and first[0] == (DISPATCHED,)


def order_of_work(name):
    model, _ = twins(getattr(mixtures, name), zoo.text(), **EXPERT)
    body = programs_of(model)[0].program.body.lowered.instructions.body
    start = next(i for i, one in enumerate(body) if one.function is start_mixture)
    between = itertools.takewhile(lambda one: one.function is not run_local, body[start + 1 :])
    return {one.step.node.module.split(".")[-1] for one in between if one.step.node.flops}


@pytest.mark.parametrize("name", ["with_shared_experts", "deepseek"])
def test_shared_experts_run_while_tokens_travel(name):
    assert {"gate_proj", "up_proj", "down_proj"} <= on_ranks(2, order_of_work, name)[0]


def test_a_plan_states_its_imbalance_and_recipes(tmp_path):
    with torch.device("meta"):
        model = hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(num_hidden_layers=2)).bfloat16()
        batch = zoo.text(8, 1024)
    plan = sw.plan(model, kwargs=batch, mesh={"dp": 8}, cluster="h100", imbalance=3)
    assert how_experts_are_split(plan) and 1 < plan.imbalance.typical < plan.imbalance.most == 3
    assert "The memory holds 3x" in str(plan)
    times = {one.name: one.step_time for one in plan.alternatives}
    assert times["FSDP with experts"] < times["FSDP"]
    plan.save(tmp_path / "plan.json")
    assert sw.Plan.load(tmp_path / "plan.json") == plan
    with pytest.raises(sw.ShardingError, match="imbalance must be a number of at least 1"):
        sw.plan(model, kwargs=batch, mesh=2, imbalance=0.5)


def from_a_plan(plan):
    model, twin = twins(mixtures.qwen, zoo.text(), plan=plan)
    step_both(model, twin, zoo.text())
    assert sw.plan_of(model).imbalance == plan.imbalance
    return how_experts_are_split(sw.plan_of(model))


def test_a_saved_plan_runs():
    plan = sw.plan(mixtures.qwen(), kwargs=zoo.text(), imbalance=1.25, **EXPERT)
    assert on_ranks(2, from_a_plan, plan)[0] == (DISPATCHED,)


def test_capture_leaves_no_patch_in_transformers_outside_site_packages(monkeypatch):
    """As in an editable install, where its state is tracked like the user's own."""
    from transformers.integrations.moe import ExpertsInterface

    from shardwright.capture import state_walker

    package = Path(hf.__file__).parent
    other_packages = [str(path) for path in package.parent.iterdir() if path != package]
    libraries = [path for path in state_walker._LIBRARY_PATHS if "site-packages" not in path]
    monkeypatch.setattr(state_walker, "_is_user_module", lambda x: x.startswith("transformers"))
    monkeypatch.setattr(state_walker, "_LIBRARY_PATHS", (*libraries, *other_packages))
    original = ExpertsInterface.get_interface
    sw.plan(mixtures.qwen(), kwargs=zoo.text(), mesh=2)
    assert ExpertsInterface.get_interface is original

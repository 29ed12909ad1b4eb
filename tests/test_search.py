"""What the search finds untold, and that it is the optimum."""

import itertools
import os
import random
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
import transformers as hf
import zoo
from parity import capture
from pool import on_ranks
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import shardwright as sw
from shardwright.comm.mesh_context import MeshContext
from shardwright.lower.program_body import DirectBody
from shardwright.planner.request import Request
from shardwright.planner.search import Search
from shardwright.planner.solve import elimination

H100 = sw.Cluster.load("h100")


def mlp_plan(rows, width, hidden, mesh=8, cluster=H100, **options):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))
        return sw.plan(model, torch.empty(rows, width), mesh=mesh, cluster=cluster, **options)


def traffic(plan):
    return {(one.kind, one.of, one.backward): one.calls for one in plan.collectives}


def test_finds_ddp_for_small_weights_and_many_rows():
    plan = mlp_plan(1 << 20, 64, 64, out_placements=[Shard(0)])
    assert set(plan.placements.values()) == {(Replicate(),)}
    assert traffic(plan) == {("all-reduce", "weights", True): 1}


def test_finds_fsdp_for_large_weights_and_many_rows():
    plan = mlp_plan(1 << 20, 8192, 8192, out_placements=[Shard(0)])
    assert all(plan.placements[name][0].is_shard() for name in ("0.weight", "2.weight"))
    assert {kind for kind, _, _ in traffic(plan)} >= {"all-gather", "reduce-scatter"}
    assert {of for _, of, _ in traffic(plan)} == {"weights"}


def test_finds_megatron_for_large_weights_and_few_rows():
    plan = mlp_plan(64, 4096, 16384)
    assert (plan.placements["0.weight"], plan.placements["2.weight"]) == ((Shard(0),), (Shard(1),))
    bias = {("all-gather", "weights", True): 1}  # its replicas must stay bit-equal
    assert traffic(plan) == {("all-reduce", "activations", False): 1} | bias


def test_runs_whole_when_links_are_too_slow_to_pay():
    slow = replace(H100, node_latency=1.0)
    assert not mlp_plan(64, 64, 64, cluster=replace(slow, device="cpu")).collectives
    assert sum(traffic(mlp_plan(64, 64, 64, cluster=slow)).values()) == 1  # GPUs need one


def test_puts_the_chatty_split_inside_the_node():
    plan = mlp_plan(
        16384, 8192, 32768, mesh={"across": 4, "inside": 8}, out_placements=[Shard(0)] * 2
    )
    sent = {axis: sum(c.bytes for c in plan.collectives if c.axis == axis) for axis in plan.mesh}
    assert sent["across"] < sent["inside"]


def test_queries_keys_and_values_share_one_reduction():
    plan = sw.plan(
        zoo.llama(num_hidden_layers=4), kwargs=zoo.text(), mesh={"tp": 2}, roles={"tp": "tensor"}
    )
    backward = [one for one in plan.collectives if one.backward and one.of == "activations"]
    assert sum(one.calls for one in backward) <= 2 * 4 + 2  # two a block, the head, the embedding


def brute_force(sizes, tables):
    return min(elimination.total(tables, s) for s in itertools.product(*map(range, sizes)))


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(2048, 2048, bias=False), nn.Linear(2048, 2048, bias=False)

    def forward(self, x):
        return (self.a(x).relu() * self.b(x)).sum()


@pytest.mark.parametrize("rows", [8, 4096, 1 << 18])
def test_the_plan_is_the_optimum_by_brute_force(rows):
    spy = mock.patch.object(elimination, "minimize", wraps=elimination.minimize)
    with spy as solver, torch.device("meta"):
        plan = sw.plan(
            Residual(), torch.empty(rows, 2048), mesh={"a": 4}, cluster=replace(H100, overlap=0)
        )
    sizes, tables = solver.call_args_list[0].args
    assert plan.is_optimal and 100 < np.prod(sizes) < 50_000
    found = elimination.total(tables, elimination.minimize(sizes, tables).states)
    assert found == pytest.approx(brute_force(sizes, tables), rel=1e-12)
    assert plan.step_time == pytest.approx(found, rel=0.1)


def random_tables(seed):
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    sizes = [draw.randint(1, 4) for _ in range(7)]
    scopes = [tuple(sorted(draw.sample(range(7), draw.randint(1, 2)))) for _ in range(30)]
    return sizes, {scope: numbers.random([sizes[v] for v in scope]) for scope in scopes}


@pytest.mark.parametrize("seed", range(20))
def test_elimination_is_exact(seed):
    sizes, tables = random_tables(seed)
    states, is_optimal = elimination.minimize(sizes, tables)
    assert is_optimal and elimination.total(tables, states) == pytest.approx(
        brute_force(sizes, tables)
    )


def test_a_graph_too_wide_gets_a_good_answer_and_says_so():
    with mock.patch.object(elimination, "MOST_WORK", 4):
        solved = [(t, elimination.minimize(*t)) for t in map(random_tables, range(10))]
    assert not all(solution.is_optimal for _, solution in solved)
    assert all(elimination.total(t[1], s.states) < 1.25 * brute_force(*t) for t, s in solved)


def test_the_plan_does_not_depend_on_the_hash_seed():
    code = "import zoo, shardwright as sw; print(sw.plan(zoo.t5(), kwargs=zoo.text(), mesh=dict(a=2, b=2), roles=dict(a='tensor')).placements)"  # noqa: E501
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", code],
            env=os.environ | {"PYTHONHASHSEED": seed},
            stdout=subprocess.PIPE,
        )
        for seed in "12"
    ]
    first, second = (run.communicate()[0] for run in runs)
    assert first == second and b"Shard" in first


@pytest.fixture(scope="module")
def llama_8b():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=32, num_key_value_heads=8)
    with torch.device("meta"):
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def plan_for(model, batch, tokens, **options):
    ids = torch.empty(batch, tokens, dtype=torch.long, device="meta")
    return sw.plan(model, kwargs={"input_ids": ids, "labels": ids}, cluster="h100", **options)


def test_the_printed_plan_fits_a_screen(llama_8b):
    plan = plan_for(
        llama_8b, 16, 8192, mesh={"dp": 8, "tp": 8}, roles={"dp": "fsdp", "tp": "tensor"}
    )
    text = str(plan)
    assert len(text.splitlines()) <= 40 and max(map(len, text.splitlines())) <= 120
    for words in (
        "dp=8 (fsdp)",
        "layers.*.mlp.down_proj x32",
        "heads",
        "reduce-scatter",
        "activations",
    ):
        assert words in text
    assert not plan.whole_ops and all(p.is_meta for p in llama_8b.parameters())
    assert plan.memory["activations"] > 10 * plan.memory["weights"]


def test_a_very_long_sequence_is_split_unforced(llama_8b):
    tokens = 512 * 1024
    plan = plan_for(llama_8b, 1, tokens, mesh={"nodes": 8, "gpus": 8})
    (attention,) = [module for module in plan.modules if module.name.endswith("self_attn")]
    assert any(how.startswith("tokens") for how in attention.by_axis)
    assert plan.largest_tensor < tokens * tokens / 64  # a rank's share of a one-byte mask


def test_batch_dim_can_be_stated():
    model, x = nn.TransformerEncoderLayer(8, 2, 16), torch.empty(5, 4, 8)
    options = {"mesh": {"dp": 2}, "roles": {"dp": "data"}, "out_placements": [Shard(1)]}
    stated = sw.plan(model, x, dims={"src": {"batch": 1, "tokens": 0}}, **options)
    assert {one.of for one in stated.collectives} == {"weights"}
    assert "activations" in {one.of for one in sw.plan(model, x, **options).collectives}


def test_search_and_lowering_leave_their_inputs_as_they_were():
    def run():
        model = zoo.llama()
        graph = capture(model, model.forward, (), zoo.text()).graph
        nodes = [(node, node.args, node.operands, node.representative) for node in graph.nodes]
        mesh = {"axes": ("a",), "mesh": (2,), "roles": ("tensor",)}
        request = Request(**mesh, cluster=H100, outputs=(None, None), recompute="full")
        result = Search(graph, request).on_its_mesh()
        assert nodes == [(n, n.args, n.operands, n.representative) for n in graph.nodes]
        assert Search(graph, request).on_its_mesh().plan == result.plan

        spmd = result.spmd()
        steps = [(step, step.scopes) for step in spmd.steps]
        assert DirectBody(spmd, MeshContext(sw.init_mesh(a=2)), None).lowered.instructions.body
        assert steps == [(step, step.scopes) for step in spmd.steps]

    on_ranks(2, run)

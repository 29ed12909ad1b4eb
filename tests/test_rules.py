"""Every strategy of every rule, on uneven shapes, against the whole op in both directions."""

import itertools
from functools import partial

import pytest
import reference_flash
import torch
import torch.nn.functional as F
from parity import assert_same, capture
from pool import on_ranks
from torch import nn
from transformers.modeling_flash_attention_utils import _flash_attention_forward

import shardwright as sw
from shardwright.comm.mesh_context import MeshContext
from shardwright.layout.placements import REPLICATE
from shardwright.lower.program import RankProgram
from shardwright.lower.program_body import DirectBody
from shardwright.planner.cluster import Cluster
from shardwright.planner.request import Request
from shardwright.planner.space.choices import Choices
from shardwright.planner.space.search_graph import SearchGraph
from shardwright.planner.spmd_program import build_spmd_program
from shardwright.rules.registry import BUILDERS, builder_for
from shardwright.rules.rule import Cut
from shardwright.rules.strategies import run_replicated, strategy

sdpa = F.scaled_dot_product_attention


def ids(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(1))


def overwritten(x):
    y = x * 2
    with torch.no_grad():
        y.clamp_(-1, 1)
    return y


def written_in_part(x, y):
    x = x.clone()
    x[:, 1:3], x[1] = y, 0.5 * x[0]
    return x


def batch_norm(x, weight, bias):
    mean, variance = torch.zeros(5), torch.ones(5)
    return F.batch_norm(x, mean, variance, weight, bias, training=True), mean, variance


def grouped_product(x, weight, ends):
    """torch's own op takes only bfloat16 without data, so `test_models` has that one."""
    import transformers.integrations.moe  # noqa: F401

    return torch.ops.transformers.grouped_mm_fallback(x, weight, ends)


def gated(x, up, down, bias=None):
    gate, value = F.linear(x, up).chunk(2, -1)
    return F.linear(F.silu(gate) * value, down, bias)


def normed(x, matrix, scale):
    return F.layer_norm(x @ matrix, (4,), scale).view(-1, 2, 2).softmax(-1).flatten(1)


def mixture(expert, experts, *shapes, tokens=7):
    """Some tokens choose an expert twice, or none."""
    index = ids(experts + 1, tokens, 3) - 1
    stacks = [(experts, *shape) for shape in shapes]
    return partial(sw.mix_experts, expert), (tokens, 4), index, (tokens, 3), *stacks


def attend_with_softcap(query, key, value):
    options = {"is_causal": True, "softcap": 2.0, "attn_implementation": "flash_attention_2"}
    return _flash_attention_forward(query, key, value, None, query.shape[1], **options)


def window(tokens):
    steps = torch.arange(tokens)
    return (steps[:, None] >= steps) & (steps[:, None] - steps < 3)


# A function, and for each argument a tensor or the shape of a random one.
def long_loop(x, groups):
    for _ in range(64):
        x = (x + groups.repeat_interleave(2, 1)).sin()
    return x


SAMPLES = {
    "flash kernel": (attend_with_softcap, (4, 5, 8, 8), (4, 5, 4, 8), (4, 5, 4, 8)),
    "loop": (long_loop, (3, 4, 5), (3, 2, 5)),
    "broadcast": (lambda x, y: torch.where(x > 0, x * y, y.exp()), (4, 1, 5), (2, 5)),
    "activations": (lambda x: F.gelu(x) + F.silu(x).double() + F.softplus(x), (4, 5)),
    "overwrite": (overwritten, (4, 5)),
    "losses": (lambda x, y: F.mse_loss(x, y) + F.smooth_l1_loss(x, y), (4, 5), (4, 5)),
    "factories": (lambda x: x + torch.full((4, 5), 2.0) + torch.arange(5), (4, 5)),
    "dropout of all": (lambda x: F.dropout(x, 1.0) + F.dropout2d(x, 1.0) + x, (2, 4, 2, 2)),
    "redraw": (lambda x: x + torch.empty(4, 5).uniform_(1, 1), (4, 5)),
    "reshape": (lambda x: x.reshape(20, 2, 2), (4, 5, 4)),
    "reshape across rows": (lambda x: x.reshape(2, 4, 6, 5), (2, 6, 4, 5)),
    "permute and expand": (lambda x: x.permute(2, 0, 1).expand(2, 5, 4, 4), (4, 1, 5)),
    "split": (lambda x: (*x.chunk(3, 1), *x.split([1, 3])), (4, 15)),
    "select and write": (written_in_part, (4, 5, 2), (4, 2, 2)),
    "complex": (lambda x: torch.view_as_real(torch.view_as_complex(x) * 1j), (4, 5, 2)),
    "one_hot": (lambda i: F.one_hot(i, 6), ids(6, 4, 5)),
    "along a dim": (lambda x: (x.softmax(1), x.cumsum(0), x.flip(2), *x.topk(2, 1)), (4, 5, 2)),
    "gather": (lambda x, i: (x.gather(1, i), x.scatter_add(1, i, x)), (4, 5, 2), ids(5, 4, 5, 2)),
    "cat and pad": (lambda x, y: F.pad(torch.cat([x, y], 1), (0, 0, 1, 2)), (4, 2, 5), (4, 3, 5)),
    "triangle": (lambda x: x.tril(1), (4, 5, 5)),
    "repeat": (lambda x: x.repeat(2, 1, 3), (4, 5)),
    "pool 1d": (lambda x: F.avg_pool1d(x, 2), (4, 5, 6)),
    "pool 2d": (lambda x: F.max_pool2d(x, 2), (4, 2, 4, 4)),
    "pool 3d": (lambda x: F.adaptive_avg_pool3d(x, 1), (4, 2, 2, 2, 2)),
    "upsample 1d": (lambda x: F.interpolate(x, scale_factor=2), (4, 2, 3)),
    "upsample 2d": (lambda x: F.interpolate(x, (3, 5), mode="bilinear"), (4, 2, 2, 2)),
    "upsample 3d": (lambda x: F.interpolate(x, scale_factor=2), (4, 2, 2, 2, 2)),
    "pixel shuffle": (lambda x: F.pixel_unshuffle(x, 2), (4, 2, 2, 4)),
    "sums": (lambda x: (x.sum(), x.sum(1), x.mean(), x.mean((0, 2), True)), (4, 5, 2)),
    "reductions": (lambda x: (x.amax(1), x.var(0), x.logsumexp(2), *x.max(1)), (4, 5, 2)),
    "linear": (F.linear, (2, 4, 5), (7, 5), (7,)),
    "matmul": (torch.matmul, (4, 1, 2, 5), (2, 5, 4)),
    "vectors": (lambda a, v: (a @ v, v @ a.T, v @ v), (4, 5), (5,)),
    "addmm": (lambda c, a, b: torch.addmm(c, a, b, beta=2, alpha=3), (7,), (4, 5), (5, 7)),
    "einsum": (lambda a, b: torch.einsum("...ij,jkk->...ik", a, b), (2, 4, 5), (5, 2, 2)),
    "grouped product": (
        grouped_product,
        (7, 4),
        (4, 4, 5),
        torch.tensor([2, 2, 6, 7], dtype=torch.int32),
    ),
    "experts": mixture(gated, 5, (10, 4), (6, 5)),
    "experts with a bias": mixture(gated, 2, (4, 4), (3, 2), (3,)),
    "experts one by one": mixture(normed, 2, (4, 4), (4,), tokens=2),
    "counts": (
        lambda x, i, w: (x.scatter_add(0, i, w), i.float().histc(5, 0, 5)),
        *((5,), ids(5, 7), (7,)),
    ),
    "conv": (lambda x, w, b: F.conv1d(x, w, b, padding=1), (4, 2, 5), (5, 2, 3), (5,)),
    "depthwise": (
        lambda x, w, b: F.conv1d(x, w, b, padding=2, groups=4),
        (2, 4, 5),
        (4, 1, 3),
        (4,),
    ),
    "solve": (
        lambda a, b: torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True),
        (3, 1, 4, 4),
        (3, 2, 4, 5),
    ),
    "halos": (
        lambda x, w, b: F.conv2d(x, w, b, (2, 1), (3, 2), (1, 2)),
        *((1, 2, 8, 5), (2, 2, 7, 3), (2,)),
    ),
    "strided without a halo": (lambda x, w: F.conv1d(x, w, stride=2), (2, 2, 10), (3, 2, 1)),
    "head": (
        lambda x, w, b, y: F.cross_entropy(F.linear(x, w, b), y, label_smoothing=0.1),
        *((5, 2), (4, 2), (4,), ids(4, 5)),
    ),
    "patches": (lambda x, w, b: F.conv2d(x, w, b, stride=2), (2, 2, 8, 4), (5, 2, 2, 2), (5,)),
    "grouped conv": (lambda x, w: F.conv1d(x, w, groups=2), (4, 4, 5), (6, 2, 3)),
    "transposed conv": (F.conv_transpose1d, (4, 2, 5), (2, 5, 3), (5,)),
    "embedding": (lambda w, i: F.embedding(i, w, padding_idx=3), (4, 5), ids(4, 2, 7)),
    "cross-entropy": (F.cross_entropy, (5, 4, 2), ids(4, 5, 2)),
    "smoothed cross-entropy": (
        lambda x, i: F.cross_entropy(
            x, i, torch.arange(1.0, 8), ignore_index=2, label_smoothing=0.2
        ),
        (5, 7),
        ids(7, 5),
    ),
    "ruled-out classes": (
        lambda x, i: F.cross_entropy(x.masked_fill(torch.arange(7) > 2, -torch.inf), i),
        (5, 7),
        ids(3, 5),
    ),
    "soft labels": (lambda x, y: F.cross_entropy(x, y.softmax(1)), (5, 4), (5, 4)),
    "nll": (F.nll_loss, (5, 4), ids(4, 5)),
    "index": (lambda x, i: (x[:, i], x[i, :, i[:1]]), (4, 4, 5), ids(4, 2, 5)),
    "index_select": (lambda x, i: x.index_select(1, i), (4, 5), ids(5, 7)),
    "index_add": (lambda x, i, y: x.index_add(1, i, y), (4, 5), ids(5, 2), (4, 2)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (4, 5), w, b), (2, 4, 5), (4, 5), (4, 5)),
    "rms norm": (lambda x, w: F.rms_norm(x, (4,), w), (5, 4), (4,)),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), (2, 4, 5, 2), (4,), (4,)),
    "batch norm": (batch_norm, (4, 5, 2), (5,), (5,)),
    "instance norm": (F.instance_norm, (4, 2, 5)),
    "attention": (sdpa, (2, 4, 5, 4), (2, 4, 7, 4), (2, 4, 7, 6)),
    "causal grouped attention": (
        lambda q, k, v: sdpa(q, k, v, is_causal=True, enable_gqa=True),
        *[(2, heads, 7, 4) for heads in (6, 2, 2)],
    ),
    "one KV head": (lambda q, k: sdpa(q, k, k, enable_gqa=True), (1, 4, 2, 4), (1, 1, 2, 4)),
    "windowed attention": (lambda q, k: sdpa(q, k, k, window(7)), (2, 2, 7, 4), (2, 2, 7, 4)),
    "biased attention": (lambda q, k, b: sdpa(q, k, k, b), (2, 2, 5, 4), (2, 2, 4, 4), (2, 5, 4)),
}


def arguments(name):
    torch.manual_seed(0)
    given = SAMPLES[name][1:]
    return [torch.randn(x, requires_grad=True) if isinstance(x, tuple) else x for x in given]


@reference_flash.installed()
def captured(name):
    function = SAMPLES[name][0]
    forward = lambda *tensors: function(*tensors)  # noqa: E731  (builtins have no signature)
    return capture(nn.Module(), forward, arguments(name))


def results_and_gradients(outputs, inputs):
    generator = torch.Generator().manual_seed(2)
    tracked = [x for x in outputs if x.requires_grad]
    if not tracked:
        return outputs
    weights = [torch.randn(x.shape, generator=generator, dtype=x.dtype) for x in tracked]
    return [
        *outputs,
        *torch.autograd.grad(tracked, [x for x in inputs if x.requires_grad], weights),
    ]


@reference_flash.installed()
def try_every_strategy(name, axes):
    ranks, graph, inputs = MeshContext(sw.init_mesh(**axes)), captured(name).graph, arguments(name)
    wanted = SAMPLES[name][0](*inputs)
    wanted = results_and_gradients(list(wanted) if isinstance(wanted, tuple) else [wanted], inputs)
    mesh, whole = ranks.shape, (REPLICATE,) * len(axes)
    request = Request(
        axes=tuple(axes), mesh=mesh, roles=("auto",) * len(axes), cluster=Cluster.load("cpu")
    )
    search_graph = SearchGraph(graph, request)
    graph = search_graph.graph
    search_graph.followers.clear()  # so that every node takes the strategy it is given
    tried = 0
    for node, rule in search_graph.rules.items():
        options = [REPLICATE, *rule.choices([*map(Cut, rule.splittable())])] if rule else []
        for choices in list(itertools.product(options, repeat=len(mesh)))[1:]:
            if (chosen := strategy(node, rule, choices, mesh)) is None:
                continue
            strategies = {other: run_replicated(other, mesh) for other in graph.nodes} | {
                node: chosen
            }
            plan = Choices(strategies, dict.fromkeys(search_graph.exits, whole), True)
            body = DirectBody(build_spmd_program(search_graph, plan, request), ranks, None)
            program = RankProgram(graph, body, ranks)
            given = dict(zip(graph.inputs, inputs, strict=True))
            sources = [given[v] if v in given else v.node.source.read() for v in program.sources]
            got = results_and_gradients(program.run(sources, {}, 0), inputs)
            for one, other in zip(got, wanted, strict=True):
                assert_same(one, other, f"{node.op} split as {choices}")
            tried += 1
    return tried


@pytest.mark.parametrize(
    ("world", "axes"), [(3, {"a": 3}), (4, {"a": 2, "b": 2})], ids=["3", "2x2"]
)
@pytest.mark.parametrize("name", SAMPLES)
def test_every_strategy(name, world, axes):
    assert all(on_ranks(world, try_every_strategy, name, axes))


def test_every_rule_has_a_sample():
    sampled = {builder_for(node) for name in SAMPLES for node in captured(name).graph.nodes}
    ours = {b for b in BUILDERS.values() if b.__module__ != "shardwright.rules.notation"}
    assert not {f"{b.__module__}.{b.__name__}" for b in ours - sampled}

"""Distributed attention against one process, by hand and under the context role."""

from math import prod
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import zoo
from attention_cases import Masked, check_drawn_cases
from parity import assert_same, check_parity, split_as, step_both, twins
from pool import on_ranks
from torch import nn
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import shardwright as sw
from shardwright.runtime.attention import backends, block_mask, tiles
from shardwright.runtime.attention.token_layout import TokenLayout

METHODS = ["ring", "ulysses", "gather"]


def own(x, dim=2):
    chunks = x.chunk(dist.get_world_size(), dim)
    return chunks[dist.get_rank()] if dist.get_rank() < len(chunks) else x.narrow(dim, 0, 0)


def by_hand(method, q, k, v, mask=None, axes=None, **options):
    """Checks output and gradients, and returns this rank's output."""
    wholes = [x.clone().requires_grad_() for x in (q, k, v)]
    parts = [own(x).clone().requires_grad_() for x in (q, k, v)]
    want = sdpa(*wholes, mask, **options)
    with sw.context_parallel(sw.init_mesh(**axes or {"cp": -1}), method=method):
        got = sdpa(*parts, mask, **options)
    grad = torch.randn_like(want)
    learned = [mask] if mask is not None and mask.requires_grad else []
    wanted, found = (
        torch.autograd.grad(want, wholes + learned, grad),
        torch.autograd.grad(got, parts + learned, own(grad)),
    )
    assert_same(got, own(want), "output")
    for name, one, other in zip("qkv", found, wanted, strict=False):
        assert_same(one, own(other), f"grad of {name}", floor=2e-5)
    if learned:
        dist.all_reduce(total := found[3].contiguous())
        assert_same(total, wanted[3], "grad of the bias")
    return got


def causal(steps):
    return steps[:, None] >= steps


def documents(*lengths):
    owner = torch.repeat_interleave(torch.tensor(lengths))
    return (owner[:, None] == owner) & causal(torch.arange(len(owner)))


def window(tokens, width):
    steps = torch.arange(tokens)
    return causal(steps) & (steps[:, None] - steps < width)


@pytest.mark.parametrize("method", METHODS)
def test_known_values(method):
    def run():
        zeros, steps, ones = (
            torch.zeros(1, 1, 8, 1),
            torch.arange(8.0).view(1, 1, 8, 1),
            torch.ones(1, 1, 7, 1),
        )
        outs = [
            by_hand(method, zeros, zeros, steps, mask) for mask in (window(8, 2), documents(3, 5))
        ]
        return [out.flatten().tolist() for out in (*outs, by_hand(method, ones, ones, ones))]

    windowed, packed, plain = (a + b for a, b in zip(*on_ranks(2, run), strict=True))
    assert windowed[4] == pytest.approx(3.5)
    assert (packed[3], packed[7]) == pytest.approx((3, 5))
    assert plain == pytest.approx([1] * 7)


def qkv(tokens=11, keys=None, heads=(6, 6), dtype=torch.float32):
    lengths = (tokens, keys or tokens, keys or tokens)
    return [
        torch.randn(2, n, length, 8, dtype=dtype)
        for n, length in zip((*heads, heads[1]), lengths, strict=True)
    ]


def far_apart():
    q, k, v = torch.ones(1, 2, 8, 1), torch.zeros(1, 2, 8, 1), torch.randn(1, 2, 8, 1)
    k[:, 0, :3], k[:, 1, 6:] = 200, 200
    return (q.double(), k.double(), v.double()), {}


def nothing_to_see():
    mask = documents(4, 7)
    mask[5] = False
    return (*qkv(), mask), {}


CASES = {
    "plain": lambda: (qkv(), {}),
    "causal": lambda: (qkv(), {"is_causal": True, "scale": 0.3}),
    "cross": lambda: (qkv(5, 9), {}),
    "causal cross": lambda: (qkv(9, 6), {"is_causal": True}),
    "grouped": lambda: (qkv(heads=(6, 2)), {"is_causal": True, "enable_gqa": True}),
    "one head": lambda: (qkv(heads=(1, 1)), {"is_causal": True}),
    "a rank without tokens": lambda: (qkv(2), {"is_causal": True}),
    "window": lambda: ((*qkv(), window(11, 3)), {}),
    "long window": lambda: ((*qkv(1700, heads=(1, 1)), window(1700, 700)), {}),
    "padding": lambda: (
        (*qkv(), (torch.arange(11) < torch.tensor([[11], [2]]))[:, None, None]),
        {},
    ),
    "masked blocks and rows": nothing_to_see,
    "bias": lambda: ((*qkv(), torch.randn(6, 11, 11, requires_grad=True)), {}),
    "log-sum-exp 200 apart": far_apart,
}


def run_case(name, method, axes=None):
    args, options = CASES[name]()
    by_hand(method, *args, axes=axes, **options)


@pytest.mark.parametrize("name", CASES)
def test_every_method_gives_the_reference(name):
    for method in METHODS:
        on_ranks(3, run_case, name, method)
    on_ranks(4, run_case, name, "auto", {"ring": 2, "ulysses": 2})


@pytest.mark.parametrize("shape", [(2,), (3,), (4,), (2, 2)], ids=str)
def test_drawn_heads_lengths_masks_and_methods(shape):
    on_ranks(prod(shape), check_drawn_cases, "cpu", shape, 80)


def test_float32_blocks_far_apart_and_rows_that_a_bias_swallows():
    def run():
        lowest = torch.zeros(11, 11).masked_fill(~window(11, 3), torch.finfo(torch.float32).min)
        lowest[4] = lowest.min()
        for *tensors, mask in ([*(x.float() for x in far_apart()[0]), None], [*qkv(), lowest]):
            with sw.context_parallel(sw.init_mesh(cp=3), method="ring"):
                got = sdpa(*map(own, tensors), mask)
            assert_same(got, own(sdpa(*tensors, mask)))

    on_ranks(3, run)


@pytest.mark.parametrize("is_causal", [False, True])
def test_bfloat16_is_as_close_to_float64_as_on_one_rank(is_causal):
    def run():
        halves, grad = qkv(256, dtype=torch.bfloat16), torch.randn(2, 6, 256, 8).bfloat16()

        def results(tensors, grad):
            tensors = [x.clone().requires_grad_() for x in tensors]
            out = sdpa(*tensors, is_causal=is_causal)
            return [out, *torch.autograd.grad(out, tensors, grad)]

        exact, alone = results([x.double() for x in halves], grad.double()), results(halves, grad)
        with sw.context_parallel(sw.init_mesh(cp=4), method="ring"):
            split = results(map(own, halves), own(grad))
        for right, one, four in zip(exact, alone, split, strict=True):
            assert (four - own(right)).norm() <= 2 * own(one - right).norm()

    on_ranks(4, run)


@pytest.mark.parametrize("method", METHODS)
def test_dropout_is_unbiased_and_backward_uses_the_same_draw(method):
    def run():
        zeros = torch.zeros(1, 2, 32, 64)
        values = own(torch.eye(64).expand(1, 2, 64, 64)).clone().requires_grad_()
        with sw.context_parallel(sw.init_mesh(cp=2), method=method):
            weights = sdpa(zeros, zeros, values, dropout_p=0.25)
        weights.sum().backward()
        dist.all_reduce(by_key := weights.detach().sum(2))
        assert_same(values.grad[..., 0], own(by_key))
        return weights.detach(), torch.rand(())

    (first, after), (second, also_after) = on_ranks(2, run)
    assert (
        not torch.equal(first, second)
        and not torch.equal(first[:, 0], first[:, 1])
        and after == also_after
    )
    assert (first == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert first.sum(-1).mean() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("ranks", [2, 3, 8])
def test_causal_work_is_balanced_at_every_turn(ranks):
    chunks = [(range(part[0], part[-1] + 1),) for part in torch.arange(4001).chunk(ranks)]
    ranges = TokenLayout(None, tuple(range(ranks)), tuple(chunks)).balanced.ranges
    work = [sum(piece.work for piece in tiles.causal_tiles(q, k)) for q in ranges for k in ranges]
    assert sum(work) == 4001 * 4002 / 2 and max(work) < 1.05 * min(work)


@pytest.mark.parametrize("reentrant", [False, True])
def test_buffers_and_a_checkpoint_whose_backward_runs_after_the_block(reentrant):
    def run():
        mesh, layer = sw.init_mesh(cp=3), nn.Linear(8, 8)
        x, rotary, mask = torch.randn(2, 2, 13, 8), torch.randn(13, 8), window(13, 5)

        def block(h):
            h = sdpa(h * rotary, h, h, is_causal=True)
            return sdpa(h, h, h, mask)

        want = block(layer(x))
        (wanted,) = torch.autograd.grad(want.square().sum(), layer.weight)
        buffers = {
            "buffers": [x, rotary, mask],
            "buffer_seq_dims": [2, 0, 0],
            "no_restore_buffers": {x},
        }
        with sw.context_parallel(mesh, method="ring", **buffers):
            got = checkpoint(block, layer(x), use_reentrant=reentrant)
        assert len(rotary) == 13 and x.shape[2] in (4, 5)
        (whole,) = sw.context_parallel_unshard(mesh, [got], [2])
        assert_same(whole, want)
        whole.square().sum().backward()
        dist.all_reduce(layer.weight.grad)
        assert_same(layer.weight.grad, wanted)

    on_ranks(3, run)


def test_stock_layers_with_padding_split_like_the_tokens():
    def run():
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        x, padding = torch.randn(2, 7, 8), torch.arange(7) >= torch.tensor([[7], [3]])
        with sw.context_parallel(sw.init_mesh(cp=2)):
            got = layer(own(x, 1), src_key_padding_mask=own(padding, 1))
        assert_same(got, own(layer(x, src_key_padding_mask=padding), 1))

    on_ranks(2, run)


class Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return sdpa(x, x, x)


def test_bad_arguments_are_named_on_every_rank():
    def run():
        mesh, rank, x = sw.init_mesh(cp=2), dist.get_rank(), torch.ones(1, 4, 3, 8)
        for options, message in [
            ({"method": "rnig"}, "'rnig'. Did you mean 'ring'"),
            ({"method": METHODS[rank]}, "differ in method"),
            ({"buffers": [x], "buffer_seq_dims": [4 * rank]}, "buffer_seq_dims has 4"),
        ]:
            with (
                pytest.raises(sw.ShardingError, match=message),
                sw.context_parallel(mesh, **options),
            ):
                pass
        for call, message in [
            (lambda: sdpa(x, x[:, :3], x[:, :3], enable_gqa=True), "4 query heads do not match 3"),
            (lambda: sdpa(*[x[:, : 2 + rank]] * 3), "differ in attention's query"),
            (lambda: sdpa(x, x, x, is_causal=bool(rank)), "differ in is_causal"),
            (lambda: sdpa(x, x, x, window(3, 2)), "of all 6 keys"),
            (lambda: nn.MultiheadAttention(8, 2)(*[x[0]] * 3), "need_weights=False"),
            (lambda: Recomputing.apply(x), "torch.utils.checkpoint"),
        ]:
            with pytest.raises(sw.ShardingError, match=message), sw.context_parallel(mesh):
                call()

    on_ranks(2, run)


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.largest, self.scores = set(), 0, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        if "flash_attention_for_cpu.default" in str(op):
            is_causal = len(args) > 4 and args[4]
            self.calls.add((is_causal, kwargs.get("attn_mask") is not None, args[1].shape[1]))
            self.scores += args[0].shape[2] * args[1].shape[2]
        if isinstance(out, torch.Tensor):
            self.largest = max(self.largest, out.untyped_storage().nbytes())
        return out


@pytest.mark.parametrize("role", ["data", "tensor", "context"])
def test_a_stock_causal_mask_reaches_the_causal_kernel(role):
    def run():
        batch = zoo.text(2, 12)
        model = sw.parallelize(zoo.llama(), kwargs=batch, **split_as(axis=(2, role)))
        for mask in ({}, {"attention_mask": torch.ones(2, 12, dtype=torch.long)}):
            with Kernels() as kernels:
                model(**batch, **mask)
            assert any(is_causal for is_causal, _, _ in kernels.calls)
            assert all(not masked and kv_heads <= 2 for _, masked, kv_heads in kernels.calls)

    on_ranks(2, run)


def test_a_long_window_is_never_built_and_its_empty_blocks_are_skipped():
    def make():
        sizes = {
            "hidden_size": 8,
            "intermediate_size": 8,
            "num_attention_heads": 1,
            "num_key_value_heads": 1,
        }
        return zoo.causal(zoo.hf.MistralConfig, **sizes, num_hidden_layers=1, sliding_window=300)

    def run():
        batch = zoo.padded_text(1, 6000)
        model, twin = twins(make, batch, **split_as(cp=(2, "context")))
        with Kernels() as kernels:
            model(**batch)
        assert kernels.largest < 6000 * 6000 / 8 and kernels.scores < 6000 * 6000 / 8
        step_both(model, twin, batch)

    on_ranks(2, run)


def from_shapes(model, x, kept):
    return window(x.shape[1], 3)


def from_an_input(model, x, kept):
    return causal(torch.arange(x.shape[1])) & kept[:, None, None]


def from_a_buffer(model, x, kept):
    return model.table[: x.shape[1], : x.shape[1]]


def from_an_array(model, x, kept):
    return causal(torch.arange(x.shape[1])) & torch.from_numpy(model.array)[: x.shape[1]]


def from_activations(model, x, kept):
    return causal(torch.arange(x.shape[1])) & (x[:, None, None, :, 0] > -0.5)


@pytest.mark.parametrize("role", ["data", "context"])
@pytest.mark.parametrize(
    ("make", "surveys"),
    [
        (from_shapes, 0),
        (from_an_input, 1),
        (from_a_buffer, 1),
        (from_an_array, 2),
        (from_activations, 2),
    ],
)
def test_layers_share_a_survey_and_only_shapes_let_it_outlive_the_call(make, surveys, role):
    def make_model():
        model = Masked(make)
        model.register_buffer("table", causal(torch.arange(12)))
        model.array = torch.ones(12, dtype=torch.bool).numpy()
        return model

    def run():
        batch = {"x": torch.randn(2, 12, 16), "given": torch.ones(2, 12, dtype=torch.bool)}
        dims = {name: {"batch": 0, "tokens": 1} for name in batch}
        options = split_as(axis=(2, role)) | {"recompute": "full", "dims": dims}
        model, twin = twins(make_model, batch, **options)
        model(**batch)
        for edited in (batch["given"], model.table, twin.table):
            edited.numpy()[..., 4:] = False  # which no version counter sees
        model.array[4:] = twin.array[4:] = False
        assert_same(model(**batch), twin(**batch))
        with mock.patch.object(block_mask, "_scan", side_effect=block_mask._scan) as scan:
            step_both(model, twin, batch)
        assert scan.call_count == surveys
        for tokens in (7, 9, 12):
            step_both(model, twin, {name: x[:, :tokens].clone() for name, x in batch.items()})

    on_ranks(2, run)


def test_context_parallel_sees_a_mask_that_was_edited_through_numpy():
    def run():
        tensors, mask = qkv(), torch.ones(2, 1, 1, 11, dtype=torch.bool)
        by_hand("ring", *tensors, mask)
        mask.numpy()[..., 4:] = False
        by_hand("ring", *tensors, mask)

    on_ranks(2, run)


class Video(nn.Module):
    def __init__(self):
        super().__init__()
        self.space, self.time = nn.Linear(8, 24), nn.Linear(8, 24)

    def forward(self, x):
        for layer in (self.space, self.time):
            x = (x + sdpa(*layer(x).chunk(3, -1))).transpose(1, 2)
        return x.square().mean()


def test_the_search_finds_the_switch_between_space_and_time():
    plan = check_parity(Video, lambda: {"x": torch.randn(1, 6, 10, 8)}, split_as(cp=(2, "context")))
    between = {one.kind for one in plan.collectives if one.of == "activations" and one.bytes > 8}
    assert between == {"all-to-all"}


NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[1:]),
    "rms": lambda x: F.rms_norm(x, x.shape[1:]),
    "group": lambda x: F.group_norm(x, 2),
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
}


@pytest.mark.parametrize("name", NORMS)
def test_norms_over_a_split_dim_keep_their_digits_far_from_zero(name):
    class Norm(nn.Module):
        def forward(self, x):
            return NORMS[name](x)

    def run():
        mesh, shard = sw.init_mesh(cp=3), [torch.distributed.tensor.Shard(2)]
        x, grad = (torch.randn(2, 4, 100) + 1e4).double().requires_grad_(), torch.randn(2, 4, 100)
        split = torch.distributed.tensor.distribute_tensor(
            x.detach().float(), mesh, shard
        ).requires_grad_()
        options = {"roles": {"cp": "context"}, "dims": {0: {"tokens": 2}}, "out_placements": shard}
        model = sw.parallelize(Norm(), split, mesh=mesh, **options)
        assert 0 < sw.plan_of(model).comm_bytes < x.numel()
        got, want = model(split), NORMS[name](x)
        got.to_local().backward(own(grad))
        want.backward(grad.double())
        assert_same(got, want.float())
        assert_same(split.grad, x.grad.float())

    on_ranks(3, run)


@pytest.mark.parametrize(
    ("key_count", "causal", "needs_grad", "expected"),
    [
        (192, False, True, backends.Flash),
        (256, False, True, backends.Cudnn),
        (192, True, True, backends.Cudnn),
        (192, False, False, backends.Cudnn),
    ],
)
def test_choose_kernel_respects_backward_limits(key_count, causal, needs_grad, expected):
    def list_backends(query, *_):
        assert (query.requires_grad and torch.is_grad_enabled()) == needs_grad
        return [backends.SDPBackend.CUDNN_ATTENTION, backends.SDPBackend.FLASH_ATTENTION]

    x = torch.empty(1, 1, key_count, 8)
    with (
        mock.patch.object(backends, "usable_backends", list_backends),
        mock.patch.object(torch.Tensor, "is_cuda", True),
        torch.no_grad(),
    ):
        kernel = backends.choose_kernel(backends.Block(x, x, x, None, causal, 1), False, needs_grad)
    assert type(kernel) is expected

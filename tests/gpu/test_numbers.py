"""What only CUDA and NCCL can get wrong."""

import copy
from collections import OrderedDict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import zoo
from on_gpu import gpu_mesh, simulated_only, to_gpu
from parity import Around, assert_same, assert_same_state, small_batch, step_both, twins
from pool import on_gpus
from torch import nn
from torch.distributed.tensor import Replicate, Shard

import shardwright as sw
from shardwright import collectives

ROLES = ["data", "fsdp", "tensor", "context"]


def twins_on_gpu(make_model, batch, role, **options):
    options |= {"mesh": gpu_mesh(a=dist.get_world_size()), "roles": {"a": role}}
    return twins(lambda: make_model().cuda(), batch, **options)


def overflow_in_one_shard(fused):
    pin = {"first.*": [Replicate()], "last.weight": [Shard(0)]}
    batch = to_gpu(small_batch())
    models = twins_on_gpu(lambda: Around(lambda _, h: h.relu()), batch, "auto", pin=pin)
    scales = []
    for model in models:
        optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
        scaler = torch.amp.GradScaler("cuda", init_scale=16.0)
        for overflows in (False, True, False):
            optimizer.zero_grad()
            scaler.scale(model(**batch).square().mean()).backward()
            if overflows:
                model.last.weight.grad[-1, 0] = torch.inf
            scaler.step(optimizer)
            scaler.update()
        scales.append(scaler.get_scale())
    assert scales == [8.0, 8.0]
    assert_same_state(*models)


@pytest.mark.parametrize("fused", [None, True])
def test_an_overflow_in_one_shard_skips_the_step_on_all_ranks(fused):
    on_gpus(2, overflow_in_one_shard, fused)


def one_batch_differs(sizes_depend_on_values):
    def step(module, h):
        h = module.norm(h.mT).mT
        return h + h[h > 0].mean() if sizes_depend_on_values else h

    batch = to_gpu(small_batch())
    model, twin = twins_on_gpu(lambda: Around(step, norm=nn.BatchNorm1d(8)), batch, "fsdp")
    for _ in range(2):
        step_both(model, twin, batch)
    with pytest.raises(sw.ShardingError, match="Ranks differ in the values of 'x'"):
        model(x=batch["x"] + dist.get_rank())
    step_both(model, twin, batch)  # which also finds the running averages untouched


@pytest.mark.parametrize("sizes_depend_on_values", [False, True])
def test_one_batch_that_differs_is_refused_in_its_own_call(sizes_depend_on_values):
    on_gpus(2, one_batch_differs, sizes_depend_on_values)


def replicas_load_different_parts():
    mesh, roles = gpu_mesh(a=2, b=2), {"a": "fsdp", "b": "tensor"}
    model = sw.parallelize(zoo.llama(), kwargs=zoo.text(4), mesh=mesh, roles=roles)
    torch.manual_seed(dist.get_rank())
    with pytest.raises(sw.ShardingError, match="loaded different data"):
        sw.join_batch(model, to_gpu(zoo.text(2)))


def test_parts_on_gpus_are_compared_among_replicas():
    on_gpus(4, replicas_load_different_parts)


class RoundsByRank(torch.autograd.Function):
    """Stands for a kernel that adds in an order of its own on each GPU."""

    @staticmethod
    def forward(ctx, x):
        return x * (1 + 1e-6 * dist.get_rank())

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 + 1e-6 * dist.get_rank())


def replicas_after_training(roles):
    def step(module, h):
        h = RoundsByRank.apply(h * module.gain)
        module.average.lerp_(h.detach().mean((0, 1)), 0.5)
        return h

    def make_model():
        gain, average = nn.Parameter(torch.tensor(1.5)), nn.Buffer(torch.zeros(8))
        return Around(step, gain=gain, average=average).cuda()

    mesh = gpu_mesh(**dict.fromkeys(roles, 2))
    model, twin = twins(make_model, small_batch(), mesh=mesh, roles=roles)
    for _ in range(3):
        step_both(model, twin, to_gpu(small_batch()))
    return [x.tolist() for x in sw.gather(model.state_dict()).values()]


@pytest.mark.parametrize(
    "roles", [{"a": "auto"}, {"a": "tensor"}, {"a": "fsdp", "b": "auto"}], ids=str
)
def test_replicas_stay_bit_equal(roles):
    first, *others = on_gpus(2 ** len(roles), replicas_after_training, roles)
    assert all(other == first for other in others)


def train_recurrent(kind):
    def step(module, h):
        module.rnn.flatten_parameters()
        return module.rnn(h)[0]

    # The simulator has no cuDNN, but torch's layers then take the path that they take with it.
    cudnn = torch.backends.cudnn
    before, cudnn.enabled = cudnn.enabled, True
    with mock.patch("torch.backends.cudnn.m.is_acceptable", lambda _: cudnn.enabled):
        rnn = getattr(nn, kind)(8, 8, 2, batch_first=True)
        model, twin = twins_on_gpu(lambda: Around(step, rnn=rnn), small_batch(), "fsdp")
        assert cudnn.enabled
        for batch in small_batch(), {"x": torch.randn(4, 5, 6)}:
            step_both(model, twin, to_gpu(batch))
    cudnn.enabled = before


@pytest.mark.parametrize("kind", ["RNN", "GRU", "LSTM"])
def test_recurrent_layers(kind):
    on_gpus(2, train_recurrent, kind)


class PartlyOnHost(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 8)

    def forward(self, x):
        h = self.first(x)
        on_host = (h.cpu() @ self.last.weight.cpu()).softmax(0)
        h = self.last(h[:, torch.arange(7).flip(0)]) * on_host.std()
        return (h + on_host.to(h.device)).square().mean(), on_host.detach()


def train_partly_on_host(role):
    model, twin = twins_on_gpu(PartlyOnHost, small_batch(), role)
    with torch.autograd.set_multithreading_enabled(True):
        step_both(model, twin, to_gpu(small_batch()))
        assert not torch.autograd.is_multithreading_enabled()
        assert model(**small_batch())[1].is_cpu


@pytest.mark.parametrize("role", ROLES)
def test_values_that_forward_moves_to_the_cpu(role):
    on_gpus(2, train_partly_on_host, role)


def train_with_a_mask_from_the_host(role):
    def step(module, h):
        mask = nn.Transformer.generate_square_subsequent_mask(h.shape[1]).to(h.device)
        return module.layer(h, mask, is_causal=False)

    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    model, twin = twins_on_gpu(lambda: Around(step, layer=layer), small_batch(), role)
    step_both(model, twin, to_gpu(small_batch()))


@pytest.mark.parametrize("role", ROLES)
def test_a_mask_made_on_the_cpu(role):
    on_gpus(2, train_with_a_mask_from_the_host, role)


def train_complex(role):
    def step(module, h):
        return module.mix(torch.complex(h, h.cos()).conj()).abs()

    def make_model():
        return Around(step, mix=nn.Linear(8, 8, dtype=torch.complex64))

    model, twin = twins_on_gpu(make_model, small_batch(), role)
    step_both(model, twin, to_gpu(small_batch()))


@pytest.mark.parametrize("role", ROLES)
def test_complex_weights(role):
    on_gpus(2, train_complex, role)


def move_every_dtype():
    mesh, rank = gpu_mesh(a=2), dist.get_rank()
    for dtype in torch.bool, torch.int16, torch.uint16, torch.bfloat16, torch.complex128:
        x = torch.arange(15).view(3, 5).to(dtype).cuda()
        x = (x * 1j).conj() if dtype.is_complex else x
        own = collectives.split(x, 0, mesh)
        assert collectives.gather(own, 0, mesh).equal(x)
        assert collectives.all_to_all(own, 1, 0, mesh).equal(x.chunk(2, 1)[rank])
        assert collectives.broadcast(x, mesh).equal(x)
        assert collectives.reduce(torch.zeros_like(x) if rank else x, mesh).equal(x)


def test_collectives_take_dtypes_that_nccl_lacks():
    on_gpus(2, move_every_dtype)


def waits_in_a_steady_step(role, padded, on_gpu):
    from simulated_gpu import counting

    batches = [(zoo.padded_text if padded else zoo.text)(4, 12) for _ in range(3)]
    batches = [to_gpu(batch) if on_gpu else batch for batch in batches]
    model, _ = twins_on_gpu(zoo.llama, batches[0], role)
    optimizer = torch.optim.AdamW(model.parameters())
    for batch in batches:
        with counting() as counts:
            model(**batch).loss.backward()
        with counting() as update_counts:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    # For the loss's gradient, whose event precedes all of backward in the device's queue.
    assert update_counts.syncs == {"Event.synchronize": 1}
    return counts.syncs


@simulated_only
@pytest.mark.parametrize("on_gpu", [False, True])
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("role", ROLES)
def test_forward_and_backward_wait_for_the_device_once_at_most(role, padded, on_gpu):
    for waits in on_gpus(2, waits_in_a_steady_step, role, padded, on_gpu):
        assert waits.total() <= (padded or on_gpu), waits


def overwrite_a_pinned_batch():
    batch = small_batch()
    model, twin = twins_on_gpu(lambda: Around(lambda _, h: h), batch, "data")
    wanted, pinned = twin(**to_gpu(batch)), copy.deepcopy(batch)["x"].pin_memory()
    out = model(x=pinned)
    pinned.zero_()
    assert_same(out, wanted)


def test_a_batch_may_be_overwritten_straight_after_the_call():
    on_gpus(2, overwrite_a_pinned_batch)


def test_one_gpu_gets_nested_inputs_in_their_own_types():
    class Model(nn.Linear):
        def forward(self, batch, named):
            return super().forward(batch["parts"][0]), named

    call = {"parts": [torch.ones(2, 4)]}, OrderedDict(size=torch.Size([2]))
    out, named = sw.parallelize(Model(4, 4), call)(*call)
    assert out.is_cuda and named is call[1]

"""Checks the simulation itself."""

import copy
import io
import multiprocessing
import os
import subprocess
import sys
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from simulated_gpu import counting
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

# torch refuses to run backward in a fork of a process that has, so ranks come from a clean one.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch._dynamo", "torch.distributed.fsdp", "pytest"])
SOON = timedelta(seconds=2)


def rank_main(work, rank, world, store, backend, eager):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    torch.cuda.set_device(rank)
    place = {"init_method": f"file://{store}", "rank": rank, "world_size": world}
    dist.init_process_group(backend, device_id=rank if eager else None, **place)
    work(rank)
    dist.barrier(device_ids=[rank])
    os._exit(0)


def on_ranks(work, world=2, backend="nccl", eager=False):
    with tempfile.TemporaryDirectory() as folder:
        shared = world, f"{folder}/store", backend, eager
        ranks = [CONTEXT.Process(target=rank_main, args=(work, r, *shared)) for r in range(world)]
        for rank in ranks:
            rank.start()
        for rank in ranks:
            rank.join(60)
            rank.kill()
        assert [rank.exitcode for rank in ranks] == [0] * world


def ones(size=4, **options):
    return torch.ones(size, device="cuda", **options)


def test_what_cuda_refuses():
    assert (ones() + torch.tensor(1.0)).device == torch.device("cuda:0")
    for other in (torch.ones(4), ones().to("cuda:1")):
        with pytest.raises(RuntimeError, match="same device"):
            ones() + other
    with pytest.raises(TypeError, match="can't convert cuda"):
        ones().numpy()
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(4, device="cuda", generator=torch.Generator())
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.cuda.set_device(torch.cuda.device_count())
    with pytest.raises(RuntimeError, match="not implemented for Long"):
        ones((2, 2)).long() @ ones((2, 2)).long()
    freed = ones()
    freed.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        freed.sum()


def test_a_gpu_has_its_own_generator():
    torch.manual_seed(1)
    on_host, on_gpu = torch.get_rng_state(), torch.cuda.get_rng_state()
    first = F.dropout(torch.rand(99, device="cuda"))
    assert torch.get_rng_state().equal(on_host)
    assert not F.dropout(torch.rand(99, device="cuda")).equal(first)
    torch.cuda.set_rng_state(on_gpu)
    assert F.dropout(torch.rand(99, device="cuda")).equal(first)


def test_autocast_copying_and_saving():
    with torch.autocast("cuda", torch.bfloat16):
        assert nn.Linear(4, 4).cuda()(ones()).dtype == torch.bfloat16
    torch.save(ones().to("cuda:1"), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert_close(copy.deepcopy(loaded), torch.ones(4).pin_memory().cuda(1))


@pytest.mark.parametrize("kind", ["flash", "cudnn", "efficient"])
def test_fused_attention(kind):
    def results(*qkv):
        qkv = [x.requires_grad_() for x in qkv]
        out = F.scaled_dot_product_attention(*qkv, is_causal=True)
        return [x.cpu().float() for x in (out, *torch.autograd.grad(out.sum(), qkv))]

    qkv = torch.randn(3, 2, 2, 5, 16).half()
    with sdpa_kernel(getattr(SDPBackend, f"{kind.upper()}_ATTENTION")):
        with counting() as counts:
            fused = results(*qkv.cuda())
        with pytest.raises(RuntimeError, match="not correctly aligned"):
            results(*qkv.cuda()[..., 1:9])
    assert counts.launches[f"_scaled_dot_product_{kind}_attention_backward"] == 1
    assert_close(fused, results(*qkv.float()), atol=1e-2, rtol=1e-2)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_cells(kind):
    def results(layer, x):
        out = layer(x)[0]
        return out, torch.autograd.grad(out.square().sum(), list(layer.parameters()))

    layer, x = kind(3, 4), torch.randn(5, 2, 3)
    on_gpu = results(copy.deepcopy(layer).cuda(), x.cuda())
    assert_close(on_gpu, results(layer, x), check_device=False)


def test_counts_of_launches_and_syncs():
    x = ones()
    with counting() as counts:
        (x + x).view(2, 2).t()
    assert (counts.launches, counts.syncs) == ({"add": 1}, {})
    for read in (x[0].item, x.cpu, x.tolist, x.nonzero, lambda: x.equal(x), lambda: x[x > 0]):
        with counting() as counts:
            read()
        assert counts.syncs.total() == 1


def test_a_new_interpreter_sees_the_gpu():
    program = "import torch; assert torch.ones(1).cuda().is_cuda"
    subprocess.run([sys.executable, "-c", program], check=True)


def train_beside_one_process(rank, wrap):
    single = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3))
    model = wrap(copy.deepcopy(single).cuda())
    optimizers = [torch.optim.AdamW(m.parameters(), lr=0.01) for m in (single, model)]
    for batch in torch.randn(3, 8, 6):
        single(batch).square().mean().backward()
        model(batch.chunk(2)[rank].cuda()).square().mean().backward()
        for got, want in zip(model.parameters(), single.parameters(), strict=True):
            assert_close(getattr(got.grad, "full_tensor", got.grad.clone)().cpu(), want.grad)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def ddp(rank):
    train_beside_one_process(rank, nn.parallel.DistributedDataParallel)


def fsdp2(rank):
    def shard(model):
        fully_shard(model[0])
        return fully_shard(model)

    train_beside_one_process(rank, shard)


def refusals(rank):
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(4))
    with pytest.raises(ValueError, match="must be contiguous"):
        dist.all_reduce(ones()[::2])
    with pytest.raises(TypeError, match="data type is not supported"):
        dist.broadcast(ones(dtype=torch.int16), 0)
    with pytest.raises(ValueError, match="BOR with NCCL"):
        dist.all_reduce(ones(dtype=torch.int32), dist.ReduceOp.BOR)
    with pytest.raises(RuntimeError, match="gloo cannot send"):
        dist.send(ones(), 1 - rank, dist.new_group(backend="gloo"))
    with pytest.raises(dist.DistBackendError, match="hang or corrupt"):
        dist.all_reduce(ones(4 + rank), group=dist.new_group())
    with pytest.raises(dist.DistBackendError, match="Duplicate GPU"):
        dist.all_reduce(ones().to("cuda:0"), group=dist.new_group())


def sends_wait_for_receives(rank):
    group, landing = dist.new_group(timeout=SOON), ones()
    pair = (dist.isend, ones() * rank), (dist.irecv, landing)
    for work in dist.batch_isend_irecv([dist.P2POp(op, x, 1 - rank) for op, x in pair]):
        work.wait()
    assert landing.tolist() == [1 - rank] * 4
    works = [op(x, 1 - rank, group) for op, x in pair]  # each receive is queued behind a send
    with pytest.raises(dist.DistBackendError, match="would deadlock: send to"):
        works[1].wait()


def outputs_come_at_wait(rank):
    gathered, scattered = ones(8), ones()
    with counting() as counts:
        dist.all_gather_single(gathered, ones() * rank, async_op=True)
        assert gathered.isnan().all()
        work = dist.reduce_scatter_single(scattered, gathered, async_op=True)
    assert scattered.isnan().all()
    work.wait()
    assert scattered.tolist() == [2 * rank] * 4
    assert counts.collectives == {"all_gather": 1, "reduce_scatter": 1}
    assert counts.collective_bytes == {"all_gather": 32, "reduce_scatter": 32}


def other_collectives(rank):
    names = [None, None]
    dist.all_gather_object(names, "a" * (rank + 1))
    assert names == ["a", "aa"]
    dist.gather_object(rank, names if rank else None, dst=1)
    dist.scatter_object_list(own := [None], names, src=1)
    assert own == [rank]
    landing = ones(2 * rank + 2)
    dist.all_to_all_single(landing, ones(3) * rank, [rank + 1] * 2, [1, 2])
    assert landing.tolist() == [[0, 1], [0, 0, 1, 1]][rank]
    dist.reduce(total := ones(), 1)
    assert total.tolist() == [rank + 1] * 4


@pytest.mark.parametrize(
    "work", [ddp, fsdp2, refusals, sends_wait_for_receives, outputs_come_at_wait, other_collectives]
)
def test_on_nccl(work):
    on_ranks(work)


def no_backend_named(rank):
    assert (dist.get_backend(), dist.get_backend_config()) == ("undefined", "cuda:nccl")
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        dist.all_reduce(torch.ones(4))


def a_backend_per_device(rank):
    assert dist.get_backend_config(dist.new_group()) == "cpu:gloo,cuda:nccl"
    with counting() as counts:
        for tensor in (torch.ones(4), ones()):
            dist.all_reduce(tensor)
            assert tensor.tolist() == [2] * 4
    assert counts.collectives == {"all_reduce": 1}


def mesh_of_four(rank):
    group = init_device_mesh("cuda", (2, 2)).get_group(0)
    dist.all_reduce(total := ones(1) * rank, group=group)
    assert (dist.get_backend(group), total.item()) == ("nccl", [2, 4][rank % 2])


def test_ways_to_start():
    on_ranks(no_backend_named, backend=None)
    on_ranks(a_backend_per_device, backend="cpu:gloo,cuda:nccl")
    on_ranks(ddp, backend="gloo")
    on_ranks(mesh_of_four, world=4)
    on_ranks(mesh_of_four, world=4, eager=True)

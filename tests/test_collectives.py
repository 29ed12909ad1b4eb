import pytest
import torch
import torch.distributed as dist
from parity import assert_same
from pool import on_ranks

import shardwright as sw
from shardwright import collectives as c


def chunk_of(x, dim, group):
    chunks, index = x.chunk(dist.get_world_size(group), dim), dist.get_rank(group)
    return chunks[index] if index < len(chunks) else x.narrow(dim, 0, 0)


def check_each(mesh):
    group, x, grad = mesh.get_group(), torch.randn(2, 5, 6), torch.randn(2, 5, 6)
    size, index = mesh.size(), mesh.get_local_rank()

    def check(function, given, wanted, grad_given, grad_wanted):
        given = given.clone().requires_grad_()
        assert_same(out := function(given), wanted)
        assert_same(torch.autograd.grad(out, given, grad_given)[0], grad_wanted)

    for dim, handle in ((0, mesh), (-2, group)):
        own, own_grad = chunk_of(x, dim, group), chunk_of(grad, dim, group)
        check(lambda t, d=dim, h=handle: c.split(t, d, h), x, own, own_grad, grad)
        check(lambda t, d=dim, h=handle: c.gather(t, d, h), own, x, grad, own_grad)
        moved = [chunk_of(t, 2, group) for t in (x, grad)]
        check(lambda t, d=dim, h=handle: c.all_to_all(t, 2, d, h), own, *moved, own_grad)
    frames = [chunk_of(t, 1, group).flatten(0, 1) for t in (x, grad)]
    check(
        lambda t: c.gather(t, 0, mesh, frames=2),
        frames[0],
        x.flatten(0, 1),
        grad.flatten(0, 1),
        frames[1],
    )
    total = size * (size + 1) / 2
    check(lambda t: c.reduce(t, mesh), x * (index + 1), x * total, grad, grad)
    check(lambda t: c.replicate(t, mesh), x, x, grad * (index + 1), grad * total)
    assert_same(c.broadcast(x + index, mesh, src=1), x + 1)
    assert c.broadcast_object({"from": index}, group, src=1) == {"from": 1}


def test_forward_and_backward_of_each():
    on_ranks(3, lambda: check_each(sw.init_mesh(cp=3)))
    on_ranks(4, lambda: check_each(sw.init_mesh(dp=-1, cp=2)["cp"]))


@pytest.mark.parametrize("average", [False, True])
def test_a_weight_before_between_and_after(average):
    def run():
        mesh, x = sw.init_mesh(cp=3), torch.randn(7, 4)
        weights = [torch.randn(4, 4, requires_grad=True) for _ in range(3)]
        before, between, after = weights
        wanted = torch.autograd.grad(
            (((x @ before) @ between).tanh() @ after).square().sum(), weights
        )
        part = (c.split(x @ before, 0, mesh, average=average) @ between).tanh()
        (c.gather(part, 0, mesh, average=average) @ after).square().sum().backward()
        for weight in weights if average else [between]:
            dist.all_reduce(weight.grad)
            weight.grad /= 3 if average else 1
        for weight, grad in zip(weights, wanted, strict=True):
            assert_same(weight.grad, grad)

    on_ranks(3, run)


def test_bad_arguments_are_named_on_every_rank():
    def run():
        mesh, rank, x = sw.init_mesh(cp=2), dist.get_rank(), torch.ones(4, 4)
        for call, message in [
            (lambda: c.split(x, 2 * rank, mesh), "dim 2 is out of range"),
            (lambda: c.split(x, rank, mesh), "differ in split's dim"),
            (lambda: c.gather(x[: 1 + rank], 0, mesh), r"chunks of \[1, 2\]"),
            (lambda: c.gather(x, 0, mesh, frames=3), "as 3 frames"),
            (lambda: c.reduce(x[: 1 + rank], mesh), "differ in reduce's tensor"),
            (lambda: (c.reduce, c.replicate)[rank](x, mesh), "differ in the collective"),
            (lambda: c.broadcast(x, mesh, src=2), "src=2"),
            (lambda: c.reduce(x, sw.init_mesh(a=1, b=2)), "one axis"),
        ]:
            with pytest.raises(sw.ShardingError, match=message):
                call()

    on_ranks(2, run)

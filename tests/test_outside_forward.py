"""What a loop does around the model gives one device's numbers, or an error."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
import zoo
from parity import Around, assert_same, assert_same_state, loss_of, small_batch, split_as, twins
from pool import on_ranks
from torch import nn
from torch.distributed.tensor import Shard

import shardwright as sw

FSDP = split_as(dp=(2, "fsdp"))
each_role = pytest.mark.parametrize("role", ["data", "fsdp", "tensor"])


def mlp():
    return Around(lambda m, h: h.tanh())


def test_references_from_before_sharding_reach_the_sharded_parameters():
    def run():
        torch.manual_seed(0)
        batch = small_batch()
        twin = copy.deepcopy(model := mlp())
        norms = []
        for one in model, twin:
            one.first.bias.requires_grad = False
            old = list(one.parameters())
            handle = one.last.weight.register_hook(lambda grad: grad * 0)
            old[0].register_hook(lambda grad, p=old[0]: grad * (p > 0) + 0.1 * p.data)
            if one is model:
                sw.parallelize(model, kwargs=batch, **FSDP)
            handle.remove()
            for parameter in old:
                parameter.requires_grad = True
                parameter.data = parameter.data * 0.5
            old[0].data.add_(0.25)
            loss_of(one(**batch)).backward()
            norms.append(nn.utils.clip_grad_norm_(old, 0.01))
        assert_same(*norms)
        assert_same_state(model, twin)

    on_ranks(2, run)


def test_a_frozen_weight_that_another_model_holds_stays_whole_there():
    def run():
        model, other, x = mlp(), nn.Linear(6, 8), torch.ones(2, 6)
        other.weight = model.first.weight.requires_grad_(False)
        other.register_buffer("held", model.first.bias.requires_grad_(False))
        vars(other)["gone"] = weakref.proxy(set())  # which raises when asked for its class
        wanted = other(x) + other.held
        sw.parallelize(model, kwargs=small_batch(), **FSDP)
        assert_same(other(x) + other.held, wanted)

    on_ranks(2, run)


def test_gradients_accumulate_in_the_dtype_that_was_set():
    def run():
        model, x = nn.Linear(4, 4, bias=False).bfloat16(), torch.ones(2, 4).bfloat16()
        model.weight.grad_dtype = torch.float32
        sw.parallelize(model, x, **FSDP)
        for factor in (256, 1, 1):
            (model(x).sum() * factor).backward()
        assert_same(model.weight.grad, torch.full((4, 4), 516.0))

    on_ranks(2, run)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_assigned_weights_are_laid_out_again(is_sharded):
    def run():
        x, mesh = torch.ones(2, 4), sw.init_mesh(dp=-1)
        model = sw.parallelize(nn.Linear(4, 4), x, mesh=mesh, pin={"weight": [Shard(0)]})
        source = nn.Linear(4, 4)
        wanted = source(x)
        if is_sharded:
            sw.parallelize(source, x, mesh=mesh, pin={"weight": [Shard(1)]})
        model.load_state_dict(source.state_dict(), assign=True)
        assert model.weight.placements == (Shard(0),)
        assert_same(model(x), wanted)

    on_ranks(2, run)


@each_role
def test_a_step_between_forward_and_backward_raises_where_one_device_does(role):
    def run():
        batch = small_batch()
        model, twin = twins(mlp, batch, **split_as(dp=(2, role)))
        for one in model, twin:
            loss = loss_of(one(**batch))
            with torch.no_grad():
                one.last.bias.add_(1)  # which backward does not read
            loss.backward()
            loss = loss_of(one(**batch))
            torch.optim.SGD(one.parameters(), 0.1).step()
            with pytest.raises((RuntimeError, sw.ShardingError), match=r"modified|changed"):
                loss.backward()
            one.zero_grad()
            loss_of(one(**batch)).backward()
        assert_same_state(model, twin)

    on_ranks(2, run)


class TwoHeads(nn.ModuleList):
    def forward(self, x):
        return [head(x) for head in self]


def test_one_head_may_be_stepped_before_the_others_backward():
    def run():
        batch = {"x": torch.randn(4, 6, requires_grad=True)}
        models = twins(lambda: TwoHeads([nn.Linear(6, 3), nn.Linear(6, 1)]), batch, **FSDP)
        for one in models:
            first, second = one(**batch)
            first.sum().backward(retain_graph=True)
            torch.optim.SGD(one[0].parameters(), 0.1).step()
            second.sum().backward()
        assert_same_state(*models)

    on_ranks(2, run)


@pytest.mark.parametrize("role", ["data", "fsdp", "tensor", "context"])
def test_a_hessian_vector_product_is_one_devices(role):
    def run():
        make, batch = lambda: zoo.llama(attn_implementation="eager"), zoo.text()
        products = []
        for one in twins(make, batch, **split_as(dp=(2, role))):
            weights = list(one.parameters())
            grads = torch.autograd.grad(one(**batch).loss, weights, create_graph=True)
            products.append(torch.autograd.grad(sum(g.square().sum() for g in grads), weights))
        for got, wanted in zip(*products, strict=True):
            assert_same(got, wanted, tolerance=1e-4)

    on_ranks(2, run)


def test_a_second_derivative_through_ring_attention_is_refused():
    def run():
        q = torch.randn(1, 2, 8, 4, requires_grad=True)
        with sw.context_parallel(sw.init_mesh(cp=-1), method="ring"):
            out = F.scaled_dot_product_attention(q, q, q)
            (slope,) = torch.autograd.grad(out.sum(), q, create_graph=True)
            with pytest.raises(sw.ShardingError, match="no second derivative"):
                torch.autograd.grad(slope.square().sum() + q.sum(), q)

    on_ranks(2, run)


class WithScalar(nn.Linear):
    def forward(self, x):
        return (y := super().forward(x)), y.mean()


ON_SPLIT_OUTPUTS = {
    "mse": F.mse_loss,
    "summed mse": lambda y, x: F.mse_loss(y, x, reduction="sum"),
    "mse of each": lambda y, x: F.mse_loss(y, x, reduction="none").square().sum(),
    "l1": F.l1_loss,
    "smooth l1": F.smooth_l1_loss,
    "huber": F.huber_loss,
    "soft margin": F.soft_margin_loss,
    "bce": lambda y, x: F.binary_cross_entropy(y.sigmoid(), x.sigmoid()),
    "bce with logits": lambda y, x: F.binary_cross_entropy_with_logits(y, x.sigmoid()),
    "scatter": lambda y, x: y.scatter(0, (x > 0).long()[:1], x).square().sum(),
    "scatter_add": lambda y, x: x.scatter_add(0, (x > 0).long(), y).square().sum(),
    "amin": lambda y, x: y.amin(0).square().sum(),
}


@pytest.mark.parametrize("rows", [6, 5])
def test_losses_of_a_split_output_and_a_joined_batch(rows):
    def run():
        torch.manual_seed(0)
        x, twin = torch.randn(rows, 4), WithScalar(4, 4)
        model = sw.parallelize(copy.deepcopy(twin), x, **split_as(dp=(2, "data")))
        index, count = sw.data_shard(model)
        batch = sw.join_batch(model, x.chunk(count)[index])
        for name, loss in ON_SPLIT_OUTPUTS.items():
            got, wanted = loss(model(batch)[0], batch), loss(twin(x)[0], x)
            assert_same(got, wanted, name)
            pair = (
                torch.autograd.grad(*one)[0] for one in ((got, model.weight), (wanted, twin.weight))
            )
            assert_same(*pair, name)

    on_ranks(2, run)

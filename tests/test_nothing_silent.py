"""What forward can tell of its surroundings, and what it leaves behind, is as on one device."""

import copy
import math
import numbers
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from parity import (
    Around,
    assert_same,
    assert_same_state,
    programs_of,
    small_batch,
    split_as,
    step_both,
    twins,
)
from pool import on_ranks
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Replicate

import shardwright as sw
from shardwright.model import audit

DATA, FSDP = split_as(dp=(2, "data")), split_as(dp=(2, "fsdp"))
USES_OF_A_SIZE = {
    "isinstance": lambda n: 2 if isinstance(n, int) and isinstance(n, numbers.Integral) else 1,
    "rounding": lambda n: math.ceil(n * 0.1 * 3),
    "key": lambda n: {"10": 2}.get(f"{n}", 1) + {"9": 2}.get(str(n), 1),
    "message": lambda n: len([f"a batch of {n} rows"]),
}


@pytest.mark.parametrize("name", USES_OF_A_SIZE)
def test_a_symbolic_size_is_the_integer_that_it_stands_for(name):
    def run():
        use = USES_OF_A_SIZE[name]
        model, twin = twins(lambda: Around(lambda m, h: h * use(h.shape[0])), small_batch(), **DATA)
        for rows in (8, 10, 9):
            step_both(model, twin, {"x": torch.randn(rows, 7, 6)})
        return len(programs_of(model))

    assert on_ranks(2, run)[0] == (2 if name in ("isinstance", "message") else 4)


def test_code_that_asks_for_the_type_of_a_size_gets_plain_ones():
    def run():
        make = lambda: Around(lambda m, h: h * (2 if type(h.shape[0]) is int else 1))  # noqa: E731
        model, twin = twins(make, small_batch(), **DATA)
        step_both(model, twin, {"x": torch.randn(8, 7, 6)})

    on_ranks(2, run)


def test_a_number_from_a_tensor_is_a_float_and_reads_as_one():
    def step(m, h):
        total = h.detach().gt(0).float().sum().item()
        m.note = f"positive ones: {total}"
        return h * isinstance(total, float)

    def run():
        model, twin = twins(lambda: Around(step), small_batch(), **DATA)
        step_both(model, twin, small_batch())
        assert model.note == twin.note

    on_ranks(2, run)


class Tagged(torch.Tensor):
    pass


class Inspects(nn.Linear):
    def forward(self, x):
        factor = getattr(x, "scale", 1) * getattr(self.weight, "scale", 1)
        factor *= (1 + isinstance(x, Tagged)) * (1 + torch.is_inference_mode_enabled())
        return F.linear(x, self.weight).relu() * factor


class Tanh(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (torch.tanh if func is torch.Tensor.relu else func)(*args, **kwargs or {})


def test_attributes_subclasses_and_modes_reach_forward():
    def run():
        x, twin = torch.randn(4, 6), Inspects(6, 6)
        twin.weight.scale = 1
        model = copy.deepcopy(twin)
        model.weight.scale = 1
        sw.parallelize(model, x, **FSDP)
        model.weight.scale = twin.weight.scale = 3
        tagged = x.clone()
        tagged.scale = 5
        for given in (x, tagged, x.as_subclass(Tagged)):
            assert_same(model(given), twin(given))
        for mode in (torch.inference_mode(), Tanh()):
            with mode:
                got, wanted = model(x), twin(x)
            assert_same(got, wanted)

    on_ranks(2, run)


def test_a_hook_on_all_modules_that_is_added_later_runs():
    def run():
        model, twin = twins(lambda: Around(lambda m, h: h), small_batch(), **FSDP)
        with nn.modules.module.register_module_forward_hook(lambda m, args, out: out.tanh()):
            step_both(model, twin, small_batch())
        step_both(model, twin, small_batch())

    on_ranks(2, run)


class Counts(torch.autograd.Function):
    calls = 0

    @staticmethod
    def forward(ctx, x):
        Counts.calls += 1
        return x.clone()


def test_changes_at_any_depth_are_made_once_for_each_call():
    def step(m, h):
        m.a.b.c.d.e.count += 1
        return Counts.apply(h)

    def run():
        Counts.calls, inner = 0, SimpleNamespace(count=0)
        a = SimpleNamespace(b=SimpleNamespace(c=SimpleNamespace(d=SimpleNamespace(e=inner))))
        model = sw.parallelize(Around(step, a=a), kwargs=small_batch(), **DATA)
        for calls in range(3):
            assert inner.count == Counts.calls == calls
            model(**small_batch())

    on_ranks(2, run)


class Shares(nn.Linear):
    def forward(self, x):
        self.last = self.count.add_(1)
        y = F.linear(x.contiguous().mul_(2), self.weight)
        return y, y[:, :2], x


def test_results_share_memory_as_on_one_device():
    def run():
        model, x = Shares(4, 4), torch.ones(6, 4)
        model.register_buffer("count", torch.zeros(4))
        sw.parallelize(model, x, **DATA)
        with torch.no_grad():
            whole, part, given = model(x)
        assert given is x and model.last is model.count and x.eq(2).all()
        assert part.any() and not whole.zero_().any() and not part.any()
        model(strided := torch.ones(4, 6).t())
        assert strided.eq(1).all()

    on_ranks(2, run)


def test_the_first_ranks_buffer_wins_and_an_attribute_that_differs_is_refused():
    def run():
        parts = {"noise": nn.Buffer(torch.ones(8)), "plain": torch.ones(8)}
        make = lambda: Around(lambda m, h: h * m.noise * m.plain, **parts)  # noqa: E731
        model, twin = twins(make, batch := small_batch(), **DATA)
        step_both(model, twin, batch)
        model.noise.fill_(2 + dist.get_rank())
        twin.noise.fill_(2)
        step_both(model, twin, batch)
        model.plain = model.plain * dist.get_rank()
        with pytest.raises(sw.ShardingError, match="values of 'plain'"):
            model(**batch)

    on_ranks(2, run)


def test_what_depends_on_the_rank_is_refused():
    def run():
        region = sw.local_map(lambda h: h + dist.get_rank(), [Replicate()], ([Replicate()],))
        steps = {
            "it depends on the rank": lambda m, h: region(h),
            "must not depend on the rank": lambda m, h: h + torch.tensor([dist.get_rank()]),
        }
        for message, step in steps.items():
            with pytest.raises(sw.ShardingError, match=message):
                sw.parallelize(Around(step), kwargs=small_batch(), mesh={"dp": 2})

    on_ranks(2, run)


def test_a_sum_of_halves_does_not_overflow_in_its_parts():
    class Sums(nn.Linear):
        def forward(self, x):
            return (x * self.weight).sum()

    def run():
        model, x = Sums(1, 1).half(), torch.tensor([[4e4], [4e4], [-4e4], [-4e4]]).half()
        nn.init.ones_(model.weight)
        assert sw.parallelize(model, x, **DATA)(x).item() == 0

    on_ranks(2, run)


def test_audit_detects_unguarded_state_at_a_fixed_call_count():
    def run():
        make = lambda: Around(lambda m, h: h * torch.get_num_threads())  # noqa: E731
        with mock.patch.object(audit, "FIRST_AUDIT_CALL", 2):
            model, twin = twins(make, batch := small_batch(), **DATA)
        step_both(model, twin, batch)
        torch.set_num_threads(2)
        try:
            model(**batch)
            with pytest.raises(sw.ShardingError, match="no guard covers"):
                model(**batch)
        finally:
            torch.set_num_threads(1)

    on_ranks(2, run)


def test_a_copy_trains_on_its_own():
    def run():
        model, twin = twins(lambda: Around(lambda m, h: h.tanh()), batch := small_batch(), **FSDP)
        before, (copied, copied_twin) = twin(**batch), map(copy.deepcopy, (model, twin))
        step_both(copied, copied_twin, batch)
        assert_same(model(**batch), before)
        assert sw.data_shard(copied) == sw.data_shard(model)
        assert_same(copy.deepcopy(model.first)(batch["x"]), twin.first(batch["x"]))

    on_ranks(2, run)


class Zeroes(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4))
        nn.init.zeros_(self[0].weight)


class ZeroesData(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4))
        self.apply(self._zero)

    def _zero(self, module):
        self[0].weight.data.zero_()


class Resets(Zeroes):
    def reset_parameters(self):
        nn.init.zeros_(self[0].weight)


@pytest.mark.parametrize("make", [Zeroes, ZeroesData, Resets])
def test_initialisation_on_meta_is_repeated_or_refused(make):
    def run():
        with torch.device("meta"):
            model = make()
        sw.parallelize(model, torch.ones(6, 4), **FSDP)
        if make is Resets:
            assert not sw.gather(sw.materialize(model)[0].weight).any()
            return
        with pytest.raises(sw.ShardingError, match="__init__ initialised"):
            sw.materialize(model)
        with pytest.raises(sw.ShardingError, match="never filled"):
            model(torch.ones(6, 4))

    on_ranks(2, run)


def blocks():
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(6, 9), nn.GELU(), nn.Linear(9, 6)) for _ in "abc")
    )


def test_one_rank_honours_a_precision_policy():
    model, x = blocks(), torch.randn(4, 6)
    twin = copy.deepcopy(model).bfloat16()
    sw.parallelize(model, x, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    got, wanted = model(x), twin(x.bfloat16())
    assert torch.equal(got, wanted) and type(model[0][0].weight) is nn.Parameter
    (got.sum() + wanted.sum()).backward()
    assert_same(model[0][0].weight.grad, twin[0][0].weight.grad.float())


def test_one_rank_recomputes():
    model, x, saved = blocks(), torch.randn(4, 6, requires_grad=True), []
    twin = copy.deepcopy(model)
    sw.parallelize(model, x, recompute="full")
    for one in model, twin:
        saved.append(shapes := [])
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, shapes=shapes: shapes.append(x.shape) or x, lambda x: x
        ):
            one(x).square().sum().backward()
    assert_same_state(model, twin)
    assert saved[0].count((4, 9)) < saved[1].count((4, 9)) / 2

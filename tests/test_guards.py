"""What would otherwise run and differ, or hang."""

import argparse
import copy
import dataclasses
import logging

import pytest
import torch
import torch.distributed as dist
import zoo
from parity import Around, assert_same, check_parity, small_batch, split_as, step_both, twins
from pool import on_ranks
from torch import nn

import shardwright as sw

DATA = split_as(dp=(2, "data"))


@dataclasses.dataclass(slots=True)
class Slotted:
    scale: float = 1.0


def test_settings_in_any_object_are_followed():
    def run():
        settings = argparse.Namespace(inner=argparse.Namespace(scale=1.0), slotted=Slotted())
        teacher = nn.Dropout(1.0)

        def step(m, h):
            return h * settings.inner.scale * settings.slotted.scale + teacher(h)

        model, twin = twins(lambda: Around(step), small_batch(), **DATA)
        for change in (
            teacher.eval,
            lambda: setattr(settings.inner, "scale", 2.0),
            lambda: setattr(settings.slotted, "scale", 3.0),
        ):
            step_both(model, twin, small_batch())
            change()
        step_both(model, twin, small_batch())

    on_ranks(2, run)


class WithTeacher(nn.Linear):
    def forward(self, x, teacher):
        return super().forward(x) + teacher(x)


def test_a_module_among_the_arguments_is_followed():
    def run():
        batch = {"x": torch.ones(4, 6), "teacher": nn.Dropout(1.0)}
        model, twin = twins(lambda: WithTeacher(6, 6), batch, **DATA)
        for mode in (True, False):
            batch["teacher"].train(mode)
            assert_same(model(**batch), twin(**batch))

    on_ranks(2, run)


def test_state_that_starts_as_a_buffer_advances():
    def step(m, h):
        m.state = m.state + 1
        return h * m.state

    def make():
        model = Around(step, start=nn.Buffer(torch.zeros(8)))
        vars(model)["state"] = model.start
        return model

    def run():
        model, twin = twins(make, small_batch(), **DATA)
        for _ in range(3):
            step_both(model, twin, small_batch())

    on_ranks(2, run)


def test_a_buffer_added_later_is_iterated():
    def run():
        make = lambda: Around(lambda m, h: h * sum(m.buffers()), a=nn.Buffer(torch.ones(8)))  # noqa: E731
        model, twin = twins(make, small_batch(), **DATA)
        for one in model, twin:
            one.register_buffer("b", torch.ones(8))
        step_both(model, twin, small_batch())

    on_ranks(2, run)


class Largest(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone(), float(x.abs().max())


def test_a_number_that_a_function_takes_from_values_is_refused():
    def run():
        model = Around(lambda m, h: torch.mul(*Largest.apply(h)))
        with pytest.raises(sw.ShardingError, match="Largest returns a Python number"):
            sw.parallelize(model, kwargs=(batch := small_batch()), **DATA)(**batch)

    on_ranks(2, run)


def swaps_data(m, h):
    before = m.memory.data
    m.memory.data = h.detach().mean((0, 1))
    return h + before


def test_assigning_to_data_leaves_earlier_views_alone():
    check_parity(lambda: Around(swaps_data, memory=nn.Buffer(torch.ones(8))), small_batch, DATA)


def test_a_generator_that_the_model_owns_gives_the_one_device_numbers():
    def make():
        def step(m, h):
            return (
                h
                + torch.randn(h.shape, generator=m.generator)
                + 0 * h.new_empty(5).bernoulli_(0.5).sum()
            )

        return Around(step, generator=torch.Generator().manual_seed(3))

    def run():
        twin, batch = make(), small_batch()
        torch.manual_seed(0)
        model = sw.parallelize(make(), kwargs=batch, **DATA)
        for _ in range(2):
            step_both(model, twin, batch)

    on_ranks(2, run)


def quantizes_in_place(m, h):
    out, m.first.weight.data = h, m.first.weight.data.sign()
    m.last.weight.data = m.last.weight.data.half()
    return out


def with_view_of_weight():
    model = Around(lambda m, h: h[..., :4] @ m.transposed.T)
    model.transposed = model.last.weight.t()
    return model


def freezes(m, h):
    m.last.weight.requires_grad = False
    return h


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Around(quantizes_in_place), r"\.data"),
        (with_view_of_weight, "'transposed' shares memory with 'last.weight'"),
        (lambda: Around(freezes), "changes requires_grad"),
    ],
)
def test_refused(make, message):
    with pytest.raises(sw.ShardingError, match=message):
        sw.plan(make(), kwargs=small_batch(), mesh=2)


def test_a_log_line_that_cannot_be_formatted_refuses_nothing(monkeypatch):
    logger = logging.Logger("forward")
    logger.addHandler(logging.StreamHandler())
    monkeypatch.setattr(logging, "raiseExceptions", False)
    model = Around(lambda m, h: logger.info("mean %.3f", h.mean()) or h)
    assert sw.plan(model, kwargs=small_batch(), mesh=2).step_time > 0


def test_a_lazy_module_is_named():
    def run():
        with pytest.raises(sw.ShardingError, match="'weight' has no shape yet"):
            sw.parallelize(nn.LazyLinear(4), torch.ones(2, 4), **DATA)

    on_ranks(2, run)


def test_a_sharded_model_says_what_it_cannot_do():
    def run():
        batch = zoo.text(4, 5)
        model, twin = twins(zoo.llama, batch, **DATA)
        with pytest.raises(sw.ShardingError, match="register_hook inside forward"):
            model(**batch).logits.retain_grad()
        bad = copy.deepcopy(batch)
        bad["input_ids"][3, 0] = zoo.VOCAB
        with pytest.raises(sw.ShardingError, match="the id 53"):
            model(**bad)
        step_both(model, twin, batch)
        tied = zoo.llama(tie_word_embeddings=True)
        with pytest.raises(sw.ShardingError, match="tied to a Linear outside"):
            sw.parallelize(tied.model, batch["input_ids"], **DATA)

    on_ranks(2, run)


def test_hand_written_communication_in_the_wrong_place():
    def run():
        mesh, x = sw.init_mesh(cp=2), torch.ones(1, 2, 3, 4)
        with (
            pytest.raises(sw.ShardingError, match="attends in another way"),
            sw.context_parallel(mesh),
        ):
            (x @ x.mT).softmax(-1)
        for step in (lambda m, h: sw.collectives.reduce(h, mesh), lambda m, h: dist.all_reduce(h)):
            with pytest.raises(sw.ShardingError, match="local_map region"):
                sw.parallelize(Around(step), kwargs=small_batch(), mesh=mesh)

    on_ranks(2, run)


def test_the_quick_adam_gives_way_to_hooks_and_closures():
    def run():
        model, twin = twins(
            lambda: Around(lambda m, h: h.tanh()),
            batch := small_batch(),
            **split_as(dp=(2, "fsdp")),
        )
        for m in (model, twin):
            optimizer = torch.optim.AdamW(m.parameters(), lr=0.01)
            schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
            for step in range(4):
                if step == 3:
                    optimizer.register_step_pre_hook(
                        lambda *_, m=m: m.first.zero_grad(set_to_none=False)
                    )
                backward = lambda m=m: m(**batch).square().sum().backward()  # noqa: E731
                optimizer.step(backward) if step == 1 else (backward(), optimizer.step())
                optimizer.zero_grad()
                schedule.step()
        assert_same(model.first.weight, twin.first.weight)

    on_ranks(2, run)

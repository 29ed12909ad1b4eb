"""A change to Python state that forward reads is noticed, however it is reached."""

import multiprocessing
import os
import sys
import sysconfig
import types
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from parity import assert_same, programs_of, split_as
from pool import on_ranks
from torch import nn

import shardwright as sw

DATA = split_as(dp=(2, "data"))


class Scaled(nn.Linear):
    def __init__(self, read, held=None):
        super().__init__(4, 4)
        self.read, self.held = read, held

    def forward(self, x):
        return super().forward(x) * self.read(self.held)


class Trainer:
    scale = 1.0


# Each returns a model, and a change that doubles its output.
def deep():
    held = inner = SimpleNamespace(scale=1.0)
    for _ in range(6):
        held = SimpleNamespace(a=held)
    return Scaled(lambda x: x.a.a.a.a.a.a.scale, held), lambda: setattr(inner, "scale", 2.0)


def by_a_string():
    class Settings(SimpleNamespace):
        def __getitem__(self, key):
            return getattr(self, key)

    held = Settings(a=Settings(b=Settings(scale=1.0)))
    return Scaled(lambda x: x["a"]["b"]["scale"], held), lambda: setattr(held.a.b, "scale", 2.0)


def behind_a_weak_reference():
    trainer = SimpleNamespace(state=Trainer())
    held = weakref.proxy(trainer.state)
    return Scaled(lambda x: x.scale, held), lambda: setattr(trainer.state, "scale", 2.0)


def in_a_distribution():
    held = torch.distributions.Normal(0.0, 1.0)
    return Scaled(lambda x: x.stddev, held), lambda: setattr(held, "scale", torch.tensor(2.0))


def in_a_long_dict():
    held = {i: {"scale": 1.0} for i in range(1000)}
    return Scaled(lambda x: x[999]["scale"], held), lambda: held[999].update(scale=2.0)


def in_shared_memory():
    held = multiprocessing.Value("d", 1.0)
    return Scaled(lambda x: x.value, held), lambda: setattr(held, "value", 2.0)


def in_the_environment():
    model = Scaled(lambda x: float(x.get("A_SCALE", 1)), os.environ)
    return model, lambda: os.environ.update(A_SCALE="2")


def imported_on_the_spot():
    def read(_):
        from some_settings import SCALE

        return SCALE

    settings = sys.modules["some_settings"] = types.ModuleType("some_settings")
    settings.SCALE = 1.0
    return Scaled(read), lambda: setattr(settings, "SCALE", 2.0)


def in_an_installed_package():
    scope, file = {"SCALE": 1.0}, os.path.join(sysconfig.get_path("purelib"), "mine.py")
    exec(compile("def read(_): return SCALE", file, "exec"), scope)
    return Scaled(scope["read"]), lambda: scope.update(SCALE=2.0)


def on_the_class():
    class Model(nn.Linear):
        scale = 1.0

        def forward(self, x):
            return super().forward(x) * type(self).scale

    return Model(4, 4), lambda: setattr(Model, "scale", 2.0)


def through_vars():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x) * vars(self)["scale"]

    (model := Model(4, 4)).scale = 1.0
    return model, lambda: setattr(model, "scale", 2.0)


def a_new_forward():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x)

    doubled = lambda self, x: 2 * nn.Linear.forward(self, x)  # noqa: E731
    return Model(4, 4), lambda: setattr(Model, "forward", doubled)


def a_new_class():
    class Doubling(nn.Module):
        def forward(self, x):
            return 2 * x

    model = nn.Sequential(nn.Linear(4, 4), nn.Identity())
    return model, lambda: setattr(model[1], "__class__", Doubling)


def a_new_function_in_torch():
    model = nn.Sequential(nn.Linear(4, 4), nn.Softsign())
    return model, mock.patch.object(F, "softsign", lambda x: 2 * x / (1 + x.abs())).start


@pytest.mark.parametrize(
    "make",
    [
        deep,
        by_a_string,
        behind_a_weak_reference,
        in_a_distribution,
        in_a_long_dict,
        in_shared_memory,
        in_the_environment,
        imported_on_the_spot,
        in_an_installed_package,
        on_the_class,
        through_vars,
        a_new_forward,
        a_new_class,
        a_new_function_in_torch,
    ],
)
def test_a_change_is_noticed(make):
    def run():
        with mock.patch.dict(os.environ):
            (model, change), x = make(), torch.ones(4, 4)
            before = sw.parallelize(model, x, **DATA)(x)
            change()
            try:
                assert_same(model(x), 2 * before)
            finally:
                mock.patch.stopall()

    on_ranks(2, run)


def test_a_method_that_never_runs_and_a_key_of_the_result_guard_nothing():
    def run():
        progress, trainer, x = {"step": 0}, Trainer(), torch.ones(4, 4)

        class Model(Scaled):
            def forward(self, x):
                return {"loss": (x @ self.weight).exp().log() * self.held.scale}

            def log(self):
                return progress

        trainer.loss = 0
        model = sw.parallelize(Model(lambda x: x.scale, weakref.proxy(trainer)), x, **DATA)
        for step in range(3):
            progress["step"] = trainer.loss = step
            model(x)
        assert len(programs_of(model)) == 1

    on_ranks(2, run)


def test_what_no_code_names_may_change_freely():
    def run():
        inner, x = SimpleNamespace(scale=1.0, steps_taken=0), torch.ones(4, 4)
        held = SimpleNamespace(a=SimpleNamespace(a=inner))
        model = sw.parallelize(Scaled(lambda x: x.a.a.scale, held), x, **DATA)
        for inner.steps_taken in range(3):
            model(x)
        assert len(programs_of(model)) == 1

    on_ranks(2, run)

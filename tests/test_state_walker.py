"""Python state of any kind is guarded, or selects the eager fallback."""

import array
import collections
import dataclasses
import datetime
import functools
import importlib
import os
import queue
import sys
import threading
import time
from types import MappingProxyType, ModuleType, SimpleNamespace

import mixtures
import numpy as np
import pytest
import torch
import zoo
from parity import assert_same, capture, programs_of, split_as
from pool import on_ranks
from torch import nn

import shardwright as sw
from shardwright.capture.failures import Uncapturable

INPUT = torch.ones(4, 4)


class Scaled(nn.Linear):
    def __init__(self, get_scale, state=None):
        super().__init__(4, 4)
        self.get_scale, self.state = get_scale, state

    def forward(self, x):
        return super().forward(x) * self.get_scale(self.state)


def nest_state(state):
    return SimpleNamespace(outer=SimpleNamespace(inner=state))


# Each returns a model, and a function that changes the scale which the model reads.
def build_module_subclass_attribute():
    class Base(nn.Linear):
        scale = 1.0

        def forward(self, x):
            return super().forward(x) * self.scale

    child = type("Child", (Base,), {})
    return child(4, 4), lambda: setattr(child, "scale", 2.0)


def build_object_subclass_attribute():
    child = type("Child", (type("Base", (), {"scale": 1.0}),), {})
    return Scaled(lambda state: state.scale, child()), lambda: setattr(child, "scale", 2.0)


def build_missing_attribute():
    class Model(nn.Linear):
        def forward(self, x):
            return super().forward(x) * getattr(self, "scale", 1.0)

    model = Model(4, 4)
    return model, lambda: setattr(model, "scale", nn.Parameter(torch.tensor(2.0)))


def build_base_method_global():
    scales = [1.0]

    class Base(nn.Linear):
        def get_scale(self):
            return scales[0]

    class Model(Base):
        def forward(self, x):
            return super().forward(x) * super().get_scale()

    return Model(4, 4), lambda: scales.insert(0, 2.0)


def build_function_attribute():
    def get_scale(_):
        return get_scale.scale

    get_scale.scale = 1.0
    return Scaled(get_scale), lambda: setattr(get_scale, "scale", 2.0)


def build_function_default():
    def get_scale(_, *, scale=1.0):
        return scale

    return Scaled(get_scale), lambda: get_scale.__kwdefaults__.update(scale=2.0)


def build_cached_function():
    scales = {"value": 1.0}
    get_scale = functools.lru_cache(maxsize=0)(lambda _: scales["value"])
    return Scaled(get_scale), lambda: scales.update(value=2.0)


def build_computed_attribute_name():
    inner, suffix = SimpleNamespace(scale_0=1.0), 0
    model = Scaled(lambda state: getattr(state.outer.inner, f"scale_{suffix}"), nest_state(inner))
    return model, lambda: setattr(inner, "scale_0", 2.0)


def build_dataclass_as_dict():
    inner = dataclasses.make_dataclass("Settings", ["factor"])(1.0)
    model = Scaled(lambda x: sum(dataclasses.asdict(x.outer.inner).values()), nest_state(inner))
    return model, lambda: setattr(inner, "factor", 2.0)


def build_special_method():
    class Scale:
        def __float__(self):
            return self.number

    (inner := Scale()).number = 1.0
    model = Scaled(lambda state: float(state.outer.inner), nest_state(inner))
    return model, lambda: setattr(inner, "number", 2.0)


def build_long_list():
    records = [{"scale": 1.0} for _ in range(6000)]
    return Scaled(lambda x: x[5999]["scale"], records), lambda: records[-1].update(scale=2.0)


def build_thread_local():
    (state := threading.local()).scale = 1.0
    return Scaled(lambda x: x.scale, state), lambda: setattr(state, "scale", 2.0)


def build_function_class_attribute():
    function = type("Scale", (torch.autograd.Function,), {"scale": 1.0})
    return Scaled(lambda _: function.scale), lambda: setattr(function, "scale", 2.0)


def build_metaclass_attribute():
    metaclass = type("Meta", (type,), {"scale": 1.0})
    model = Scaled(lambda cls: cls.scale, metaclass("Settings", (), {}))
    return model, lambda: setattr(metaclass, "scale", 2.0)


def build_tensor_attribute():
    (tensor := torch.ones(1)).scale = 1.0
    return Scaled(lambda _: tensor.scale), lambda: setattr(tensor, "scale", 2.0)


def build_format_field():
    state = nest_state(inner := type("Settings", (), {})())
    inner.scale = 1.0
    model = Scaled(lambda x: float("{.outer.inner.scale}".format(x)), state)  # noqa: UP032
    return model, lambda: setattr(inner, "scale", 2.0)


def build_namespace_comparison():
    state = nest_state(inner := SimpleNamespace(mode=1))
    model = Scaled(lambda x: 1 + (x.outer.inner == SimpleNamespace(mode=1)), state)
    return model, lambda: setattr(inner, "mode", 2)


def build_comparison_of_stored_namespaces():
    first, second = SimpleNamespace(mode=1), SimpleNamespace(mode=1)
    state = nest_state(SimpleNamespace(first=first, second=second))
    model = Scaled(lambda x: 1 + (x.outer.inner.first == x.outer.inner.second), state)
    return model, lambda: setattr(first, "mode", 2)


def build_indexable(create, wrap=lambda x: x):
    values = create([1])
    return Scaled(lambda x: float(x[0]), wrap(values)), lambda: values.__setitem__(0, 2)


def enumerate_items(values):
    return dict(enumerate(values))


GUARDED_STATE = {name: item for name, item in globals().items() if name.startswith("build_")} | {
    "build_indexable": functools.partial(build_indexable, functools.partial(array.array, "f")),
    "bytearray": functools.partial(build_indexable, bytearray),
    "memoryview": functools.partial(build_indexable, bytearray, memoryview),
    "ndarray": functools.partial(build_indexable, np.array),
    "mapping_proxy": functools.partial(build_indexable, enumerate_items, MappingProxyType),
    "chain_map": functools.partial(build_indexable, enumerate_items, collections.ChainMap),
}


@pytest.mark.parametrize("name", GUARDED_STATE)
def test_guards_detect_change(name):
    model, change_state = GUARDED_STATE[name]()
    guards = capture(model, model.forward, [INPUT]).guards
    assert guards.find_change() is None
    change_state()
    assert guards.find_change()


def read_clock_after_local_import(_):
    from time import perf_counter

    return perf_counter()


@pytest.mark.parametrize(
    ("get_scale", "state", "cause"),
    [
        (lambda _: time.time(), None, "time.time"),
        (read_clock_after_local_import, None, "outside Python"),
        (lambda _: os.path.getsize(__file__), None, "getsize"),
        (lambda _: importlib.import_module("math").pi, None, "computed name"),
        (lambda _: __import__("math").pi, None, "computed name"),
        (lambda load: load("math").pi, importlib.import_module, "computed name"),
        (lambda clock: clock(), time.monotonic, "outside Python"),
        (lambda _: np.random.default_rng().uniform(), None, "seed a generator"),
        (lambda x: x.qsize(), queue.SimpleQueue(), "SimpleQueue whose state is not visible"),
        (lambda x: x[0], np.array([1.0], dtype=object), "ndarray whose state is not visible"),
        (lambda x: x[0], [1.0] * 500_001, "items to guard"),
        (lambda _: len(np.fromfile(__file__, np.uint8)), None, "audit event 'open'"),
    ],
)
def test_unguardable_state_is_not_captured(get_scale, state, cause):
    model = Scaled(get_scale, state)
    with pytest.raises(Uncapturable, match=cause):
        capture(model, model.forward, [INPUT])


def test_unnamed_state_and_a_cached_file_read_do_not_prevent_capture():
    @functools.cache
    def load_scale():
        return len(np.fromfile(__file__, np.uint8))

    state = SimpleNamespace(scale=1.0, requests=queue.SimpleQueue(), samples=[0] * 500_001)
    model = Scaled(lambda x: x.scale * load_scale(), state)
    guards = capture(model, model.forward, [INPUT]).guards
    state.unnamed_attribute = 1
    assert guards.find_change() is None


def test_attribute_names_are_not_resolved_as_modules_or_globals(monkeypatch):
    class Model(nn.Module):
        def forward(self, x):
            if x.ndim != 2:
                print(x.shape, file=sys.stderr)
            return self.time(x).select(1, 0).mean() * self.config["scale"]

    model = Model()
    model.config = {"scale": 2.0, "timeout": datetime.timedelta(minutes=1)}
    model.time = nn.Linear(4, 4)
    monkeypatch.setitem(globals(), "mean", 1.0)
    guards = capture(model, model.forward, [INPUT]).guards
    monkeypatch.setitem(globals(), "mean", 2.0)
    assert guards.find_change() is None


@pytest.mark.parametrize(
    ("statement", "expression"),
    [
        ("from ..settings import scale", "scale"),
        ("from .. import settings", "settings.scale"),
        ("import local_imports.layers", "local_imports.settings.scale"),
    ],
)
def test_guards_follow_local_imports(statement, expression, monkeypatch):
    names = "local_imports", "local_imports.layers", "local_imports.settings"
    package, layers, settings = modules = list(map(ModuleType, names))
    for module in modules:
        monkeypatch.setitem(sys.modules, module.__name__, module)
    package.settings, settings.scale = settings, 1.0
    layers.__package__ = layers.__name__
    exec(f"def get_scale(_):\n  {statement}\n  return {expression}", vars(layers))
    model = Scaled(layers.get_scale)
    guards = capture(model, model.forward, [INPUT]).guards
    assert guards.find_change() is None
    settings.scale = 2.0
    assert guards.find_change() == "local_imports.settings.scale"


class RecordGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, sums):
        ctx.sums = sums
        sums["calls"] += 1
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        ctx.sums["gradient"] = float(grad.sum())
        return grad, None


def test_file_reads_and_writes_to_state_match_one_process(tmp_path):
    class Model(nn.Sequential):
        def forward(self, x):
            self.records[-1]["calls"] += 1
            return RecordGradient.apply(self[0](x), self.sums)

    def run():
        options = split_as(dp=(2, "data"))
        (path := tmp_path / str(torch.distributed.get_rank())).write_text("1")
        model = sw.parallelize(Scaled(lambda x: int(x.read_text()), path), INPUT, **options)
        expected = 3 * model(INPUT)
        path.write_text("3")
        assert_same(model(INPUT), expected)
        assert not programs_of(model)

        model = Model(nn.Linear(4, 4))
        model.records, model.sums = [{"calls": 0} for _ in range(1000)], {"calls": 0}
        sw.parallelize(model, INPUT, **options)
        for _ in range(2):
            model(INPUT).sum().backward()
        assert model.records[-1] == {"calls": 2} and model.sums == {"calls": 2, "gradient": 16}

    on_ranks(2, run)


def test_stock_model_is_not_recaptured_for_an_unrelated_environment_variable(monkeypatch):
    model = mixtures.qwen()
    guards = capture(model, model.forward, kwargs=zoo.text()).guards
    monkeypatch.setenv("UNRELATED_CACHE_DIRECTORY", "cache")
    assert guards.find_change() is None


def test_code_that_never_runs_and_a_lazy_mapping_do_not_prevent_capture():
    class LazyMapping(dict):
        def items(self):
            raise AssertionError("the walker ran a method of the model's state")

        __iter__ = __len__ = values = items

    def read_clock():
        return time.time()

    state = LazyMapping(scale=1.0)
    model = Scaled(lambda x: x["scale"] or read_clock(), state)
    guards = capture(model, model.forward, [INPUT]).guards
    assert guards.find_change() is None
    state["scale"] = 0.0
    assert guards.find_change()


def test_guards_cover_module_that_forward_imports_first(tmp_path, monkeypatch):
    def get_scale(_):
        from late_settings import scale

        return scale

    (tmp_path / "late_settings.py").write_text("scale = 1.0")
    monkeypatch.syspath_prepend(tmp_path)
    model = Scaled(get_scale)
    guards = capture(model, model.forward, [INPUT]).guards
    assert guards.find_change() is None
    sys.modules.pop("late_settings").scale = 2.0
    assert guards.find_change() == "late_settings.scale"

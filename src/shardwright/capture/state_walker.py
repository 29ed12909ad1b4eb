"""Finds the Python state that forward may read or write, by the names in its code.

The walk runs none of the model's code. It follows all items of a container, and an attribute or a
global once a function on the way names it, so a dataset that the model only points at costs little.
An object of a kind that it does not know is reported in `unguardable`.
"""

import _thread
import datetime
import decimal
import enum
import gc
import importlib
import inspect
import logging
import os
import random
import re
import sys
import sysconfig
import threading
import types
import weakref
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture.code_names import (
    computes_attribute_names,
    get_code_names,
    get_global_names,
    list_imported_modules,
    uses_named_lookups,
)
from shardwright.capture.guards import (
    CONTAINER_TYPES,
    SCALAR_TYPES,
    Items,
    Missing,
    Namespace,
    StateRef,
    get_cell_contents,
    get_container_base,
    get_items,
)
from shardwright.capture.native_state import (
    NativeState,
    find_native_state,
    has_native_fields,
    list_slots,
)


class Access(enum.IntEnum):
    """The evidence that forward uses an object, from weakest to strongest."""

    LIBRARY = 0  # a global of an installed package: guarded, but a cache fill is not undone
    POSSIBLE = 1  # no code of the model names it: skipped if it cannot be guarded
    NAMED = 2  # the model's code names each attribute on the path to it
    DIRECT = 3  # a module's attribute, a global or a variable: all its attributes are POSSIBLE


class WritableNamespace(NamedTuple):
    """A `__dict__` to which forward may add keys, with a copy of its initial entries."""

    label: str
    entries: dict[str, Any]
    initial: dict[str, Any]
    owner: object  # the class whose `__dict__` it is, or None


# Container items that are guarded, for access below NAMED and for the rest.
_MAX_ITEM_COUNTS = (50_000, 500_000)
_LIBRARY_PATHS = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(path for path in sys.path if path.endswith(("site-packages", "dist-packages"))),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    os.path.dirname(torch.__file__) + os.sep,  # also where it is built from source
    "<frozen",
)
# Their functions are guarded against replacement, and their globals are not followed.
_CORE_PACKAGES = frozenset({"torch", "numpy", "sympy", "shardwright", *sys.stdlib_module_names})
# The rest of the standard library may read a clock, a file or the operating system's state.
_PURE_MODULES = frozenset(
    """abc argparse array ast bisect builtins cmath collections collections_abc concurrent
    contextlib contextvars copy dataclasses decimal enum fractions functools hashlib heapq
    importlib inspect itertools json logging math numbers operator pickle pprint queue random re
    statistics string struct textwrap thread threading traceback types typing warnings weakref zlib
    """.split()  # noqa: SIM905
)
# Like `print`, these have no effect on forward's result.
_OUTPUT_MEMBERS = frozenset({"sys.stdout", "sys.stderr", "sys.exit"})
_ENTROPY_SOURCES = (
    random.Random,
    random.SystemRandom,
    np.random.default_rng,
    np.random.RandomState,
)
_CONSTANT_TYPES = (
    *SCALAR_TYPES,
    *(type(None), type(...), type(NotImplemented), range, slice, re.Pattern, decimal.Decimal),
    *(types.CodeType, types.GenericAlias, types.UnionType, types.GetSetDescriptorType),
    *(inspect.Signature, datetime.timedelta),
    *(types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(Tensor, torch.dtype, torch.device, np.generic, np.dtype, np.ufunc),
    *(logging.Logger, logging.LoggerAdapter, _thread.LockType, type(threading.RLock())),
)
_MUTABLE_CONTAINERS = (list, set, dict, deque)
_CODE_TYPES = (types.FunctionType, types.ModuleType, type, staticmethod, classmethod, property)
# Each of these is its referents and nothing else.
_WRAPPER_TYPES: tuple[type, ...] = (
    *(types.MethodType, types.MethodWrapperType, staticmethod, classmethod, property, partial),
    *(types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items())),
)
_ENVIRONMENT = vars(os.environ)["_data"]
_CACHE_WRAPPER = type(lru_cache(print))
# Special methods run without being named. Only these are followed in installed packages.
_COMMON_SPECIAL_METHODS = ("__call__", "__getitem__", "__getattr__")
_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
# Prefixes of the names that need more evidence than an attribute does.
_METHOD = "method "  # of an `nn.Module`: forward has accessed it
_MEMBER = "member "  # code or a library's data in a Python module: no computed name counts
_KEY = "key "  # a string constant, which `__getitem__` or `get` may use as an attribute's name
_READS_EXTERNAL_STATE = "which may read state outside Python"
_IMPORTS_BY_NAME = "which imports a module by a computed name"
_Callback = Callable[[Access], None]


def _get_package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _is_impure_module(module_name: object) -> bool:
    package = _get_package(module_name)
    return package in sys.stdlib_module_names and package.lstrip("_") not in _PURE_MODULES


def _is_impure_module_object(obj: Any) -> bool:
    return type(obj) is types.ModuleType and _is_impure_module(obj.__name__)


@cache
def _is_user_module(module_name: str) -> bool:
    file = getattr(sys.modules.get(module_name), "__file__", None)
    if file is None:
        return _get_package(module_name) not in _CORE_PACKAGES
    return not file.startswith(_LIBRARY_PATHS)


def _may_call_unbound_methods(names: frozenset[str], scope: dict[str, Any]) -> bool:
    """`super().method()` and `Base.method(self)` access no attribute of the module itself."""
    classes = (x for name in names if isinstance(x := scope.get(name), type))
    is_indirect = not names.isdisjoint(("super", "type", "__class__"))
    return is_indirect or any(issubclass(cls, nn.Module) for cls in classes)


def _set_entry(owner: object, key: str, value: object) -> None:
    """`owner` is a dict or a class."""
    if isinstance(owner, dict):
        owner.pop(key, None) if value is Missing else owner.__setitem__(key, value)
    else:
        delattr(owner, key) if value is Missing else setattr(owner, key, value)


def _set_items(container: Any, items: Items) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _get_slot(slot: types.MemberDescriptorType, obj: object) -> object:
    try:
        return slot.__get__(obj)
    except AttributeError:
        return Missing


def _set_slot(slot: types.MemberDescriptorType, obj: object, value: object) -> None:
    slot.__delete__(obj) if value is Missing else slot.__set__(obj, value)


def create_entry_ref(
    label: str, entries: dict[str, Any], key: str, owner: object = None
) -> StateRef:
    """`owner` is the class whose `__dict__` is `entries`, if there is one."""
    write = partial(_set_entry, entries if owner is None else owner, key)
    return StateRef(label, dict.get, (entries, key, Missing), write)


class StateWalker:
    """Collects references to state, with the values that they had before forward changed them."""

    def __init__(
        self,
        register_module: Callable[[str, nn.Module], bool],
        executed_code: Container[types.CodeType] | None,
    ) -> None:
        """`register_module` returns True for a module whose attribute accesses are observed.

        `executed_code` has the code that an earlier run of forward executed, if that is known.
        """
        self._executed_code = executed_code
        self.guarded: dict[Hashable, StateRef] = {}
        self.writable: dict[Hashable, tuple[StateRef, object]] = {}  # with the initial value
        self.native: list[tuple[str, Any, NativeState, object]] = []  # with the initial state
        self.namespaces: dict[int, Namespace] = {}
        self.writable_namespaces: dict[int, WritableNamespace] = {}
        self.visited: dict[int, object] = {}  # the objects that a replayed write must not copy
        self.unguardable: str | None = None
        self.missing_imports: set[str] = set()  # local imports that have not run yet
        self.names: dict[str, Access] = dict.fromkeys(_COMMON_SPECIAL_METHODS, Access.NAMED)
        self.computes_names = False  # whether the model's code may access any attribute
        self._register_module, self._uses_environment = register_module, False
        self._queue: list[tuple[str, Any, Access]] = []
        self._library_data: list[tuple[str, Any, Access]] | None = []
        self._accesses: dict[Hashable, tuple[Access, object]] = {}
        self._callbacks: dict[str, list[tuple[_Callback, Access]]] = defaultdict(list)
        self._item_counts: Counter[bool] = Counter()
        self._namespace_ids: dict[frozenset[str], int] = {}  # of a `SimpleNamespace`, by its keys

    def walk(self, label: str, obj: object, access: Access = Access.DIRECT) -> None:
        self._queue.append((label, obj, access))
        while self._queue:
            label, obj, access = item = self._queue.pop()
            has_attributes = type(obj) is Tensor and access >= Access.NAMED and vars(obj)
            if has_attributes and self._raise_access(id(obj), obj, access):
                self._visit_namespace(label, vars(obj), Access.NAMED)
            if issubclass(type(obj), _CONSTANT_TYPES) or obj is Missing:
                continue
            is_library_data = access is Access.LIBRARY and not issubclass(type(obj), _CODE_TYPES)
            if is_library_data and self._library_data is not None:
                self._library_data.append(item)
            elif self._raise_access(id(obj), obj, access):
                self._visit(label, obj, access)

    def walk_library_data(self) -> None:
        """Runs after forward, since a library may keep traced tensors in its globals until then."""
        self._queue, self._library_data = self._library_data or [], None
        self.walk("", None)
        # Other variables may change: a compiler sets some in its first call.
        for name in self.names if self._uses_environment else ():
            if name.startswith(_KEY) and (variable := name.removeprefix(_KEY)).isupper():
                key = vars(os.environ)["encodekey"](variable)
                ref = create_entry_ref(f"the environment variable {variable}", _ENVIRONMENT, key)
                self.guarded[id(_ENVIRONMENT), key] = ref

    def walk_method(self, cls: type, name: str) -> None:
        """Follows an attribute of a module's class that forward has accessed."""
        self._visit_class(cls, Access.NAMED)
        for base in cls.__mro__:
            method = vars(base).get(name) if base is not nn.Module else None
            method = method.fget if isinstance(method, property) else method
            while isinstance(method, types.FunctionType):
                if self._raise_access((id(method), "called"), method, Access.DIRECT):
                    self._visit_function(method, Access.DIRECT, is_called=True)
                method = vars(method).get("__wrapped__")
        self._add_names([name, _METHOD + name], Access.NAMED)
        self.walk("", None)

    def add_ref(
        self, key: Hashable, ref: StateRef, initial: object, access: Access, is_guarded: bool = True
    ) -> None:
        if is_guarded:
            self.guarded.setdefault(key, ref)
        is_counter = type(initial) in (int, float)
        if (access > Access.LIBRARY or is_counter) and not torch_private.is_interceptor(initial):
            self.writable.setdefault(key, (ref, initial))

    def call_when_named(self, name: str, callback: _Callback, access: Access) -> None:
        """Calls `callback` when code names `name`, and again if the evidence becomes stronger."""
        access = min(access, Access.NAMED)
        named = self.names.get(name)
        if named is None and self.computes_names and name.isidentifier():
            named = Access.POSSIBLE
        if named is not None:
            callback(min(access, named))
        if named is None or named < access:
            self._callbacks[name].append((callback, access))

    def _add_names(self, names: Iterable[str], access: Access) -> None:
        for name in names:
            if self.names.get(name, -1) < access:
                self.names[name] = access
                for callback, limit in self._callbacks.pop(name, ()):
                    self.call_when_named(name, callback, limit)

    def _raise_access(self, key: Hashable, obj: object, access: Access) -> bool:
        """Returns False if `obj` was already visited with this access or a stronger one."""
        if key in self._accesses and self._accesses[key][0] >= access:
            return False
        self._accesses[key] = access, obj
        return True

    def _reject(self, label: str, reason: str, access: Access) -> None:
        if access >= Access.NAMED:
            self.unguardable = self.unguardable or f"{label}, {reason}"

    def _follow_ref(self, key: Hashable, ref: StateRef, initial: object, access: Access) -> None:
        self.add_ref(key, ref, initial, access)
        self._queue.append((ref.label, initial, access))

    def _visit(self, label: str, obj: Any, access: Access) -> None:
        cls = type(obj)
        if access > Access.LIBRARY:
            self.visited[id(obj)] = obj
        if obj is os.environ or obj is os.getenv:
            self._uses_environment = True
            if access >= Access.NAMED:
                self._queue.append(("the environment", _ENVIRONMENT, Access.LIBRARY))
        elif any(obj is source for source in _ENTROPY_SOURCES):
            self._reject(label, "which may seed a generator from the operating system", access)
        elif obj is importlib.import_module:
            self._reject(label, _IMPORTS_BY_NAME, access)
        elif cls is types.FunctionType or issubclass(cls, type):
            if _is_impure_module(obj.__module__):
                self._reject(label, _READS_EXTERNAL_STATE, access)
            if cls is types.FunctionType:
                self._visit_function(obj, access)
            else:
                self._visit_class(obj, access, is_constructed=not issubclass(obj, nn.Module))
        elif issubclass(cls, types.BuiltinFunctionType):
            self._visit_builtin(label, obj, access)
        elif issubclass(cls, types.ModuleType):
            self._visit_module(vars(obj), access)
        elif cls in _WRAPPER_TYPES:
            self._queue += [(label, x, access) for x in gc.get_referents(obj) if x is not cls]
        elif issubclass(cls, weakref.ref):
            self._queue.append((label, obj(), min(access, Access.NAMED)))
        elif cls in weakref.ProxyTypes:
            with suppress(ReferenceError):  # a bound method is the only way to the referent
                self._queue.append((label, obj.__repr__.__self__, min(access, Access.NAMED)))
        elif cls is ContextVar:
            ref = StateRef(label, ContextVar.get, (obj, Missing))
            self._follow_ref(id(obj), ref, ref.read(), access)
        elif _get_package(cls.__module__) == "shardwright":
            if hasattr(cls, "unsharded"):  # a sharded module's forward, which passes the call on
                self._queue.append((label, obj.unsharded, access))
        elif issubclass(cls, nn.Module) and self._register_module(label, obj):
            self._visit_class(cls, min(access, Access.NAMED))
        else:
            self._visit_instance(label, obj, access)

    def _visit_builtin(self, label: str, function: Any, access: Access) -> None:
        owner = function.__self__
        is_method = not isinstance(owner, (types.ModuleType, type(None)))
        module_name = function.__module__ or getattr(owner, "__name__", "builtins")
        if is_method and not function.__module__:
            self._queue.append((label, owner, access))
        elif _is_impure_module(module_name) or _get_package(module_name) not in _CORE_PACKAGES:
            self._reject(label, _READS_EXTERNAL_STATE, access)

    def _visit_instance(self, label: str, obj: Any, access: Access) -> None:
        cls: Any = type(obj)
        is_local = issubclass(cls, threading.local)
        if issubclass(cls, CONTAINER_TYPES):
            self._visit_container(label, obj, access)
        elif has_native_fields(cls) and not is_local and cls is not _CACHE_WRAPPER:
            self._visit_native(label, obj, access)
        if cls.__module__ == "builtins" or cls in (deque, OrderedDict, defaultdict):
            return
        self._visit_class(cls, min(access, Access.NAMED))
        for slot in list_slots(cls):
            name, write = slot.__name__, partial(_set_slot, slot, obj)
            ref = StateRef(f"{label}.{name}", _get_slot, (slot, obj), write)
            self._follow_attribute(name, (id(obj), name), ref, ref.read(), access)
        with suppress(AttributeError):
            entries = (threading.local if is_local else object).__getattribute__(obj, "__dict__")
            self._visit_namespace(label, entries, access)
            if issubclass(cls, types.SimpleNamespace):
                self._follow_comparisons(entries, access)
            for name in list(entries) if hasattr(cls, "__getitem__") or hasattr(cls, "get") else ():
                self.call_when_named(f"{_KEY}{name}", partial(self._add_names, [name]), access)

    def _follow_comparisons(self, entries: dict[str, Any], access: Access) -> None:
        """`==` between two `SimpleNamespace`s with the same keys reads all attributes, in C."""
        add_names = partial(self._add_names, [*entries])
        self.call_when_named("SimpleNamespace", add_names, access)  # forward may construct one
        if access >= Access.NAMED:
            first_id = self._namespace_ids.setdefault(frozenset(entries), id(entries))
            if first_id != id(entries):
                add_names(Access.NAMED)

    def _visit_container(self, label: str, container: Any, access: Access) -> None:
        is_named = access >= Access.NAMED
        item_count = get_container_base(container).__len__(container)
        if self._item_counts[is_named] + item_count > _MAX_ITEM_COUNTS[is_named]:
            self._reject(label, f"with over {_MAX_ITEM_COUNTS[True]:,} items to guard", access)
            return
        self._item_counts[is_named] += item_count
        key = id(container)
        items: Any = self.writable[key][1] if key in self.writable else get_items(container)
        if isinstance(container, _MUTABLE_CONTAINERS):
            ref = StateRef(label, get_items, (container,), partial(_set_items, container))
            self.add_ref(key, ref, items, access)
        self._queue += [(label, x, access) for x in items if type(x) not in SCALAR_TYPES]

    def _visit_native(self, label: str, obj: Any, access: Access) -> None:
        if access is Access.LIBRARY and not isinstance(obj, np.ndarray):
            return
        if (state := find_native_state(obj)) is None:
            if _get_package(type(obj).__module__) != "torch":  # a handle, such as a process group
                self._reject(label, f"a {type(obj).__name__} whose state is not visible", access)
            return
        if state.is_guarded:
            self.guarded.setdefault(id(obj), StateRef(label, state.read, (obj,)))
        if access > Access.LIBRARY and all(obj is not known for _, known, *_ in self.native):
            self.native.append((label, obj, state, state.read(obj)))

    def _follow_attribute(
        self, name: str, key: Hashable, ref: StateRef, initial: object, access: Access
    ) -> None:
        follow = partial(self._follow_ref, key, ref, initial)
        if access is Access.DIRECT:
            follow(Access.POSSIBLE)
        self.call_when_named(name, follow, access)

    def _add_namespace(
        self, label: str, entries: dict[str, Any], access: Access, owner: object = None
    ) -> dict[str, Any]:
        """Guards `entries` against new keys, and returns its initial contents."""
        self.namespaces.setdefault(id(entries), Namespace(label, entries))
        if access is Access.LIBRARY:
            return entries.copy()
        return self._track_writes(label, entries, owner)

    def _track_writes(self, label: str, entries: dict[str, Any], owner: object) -> dict[str, Any]:
        if id(entries) not in self.writable_namespaces:
            namespace = WritableNamespace(label, entries, entries.copy(), owner)
            self.writable_namespaces[id(entries)] = namespace
        return self.writable_namespaces[id(entries)].initial

    def _visit_namespace(self, label: str, entries: dict[str, Any], access: Access) -> None:
        for name, initial in self._add_namespace(label, entries, access).items():
            if name == "__wrapped__":
                self._queue.append((label, initial, access))
            elif not str(name).startswith("__"):
                ref = create_entry_ref(f"{label}.{name}", entries, name)
                self._follow_attribute(str(name), (id(entries), name), ref, initial, access)

    def _follow_entry(
        self, label: str, entries: dict[str, Any], name: str, owner: object, access: Access
    ) -> None:
        """For an entry of a class or module, whose value is a root of the walk like a global."""
        ref = create_entry_ref(f"{label}{name}", entries, name, owner)
        namespace = self.writable_namespaces.get(id(entries))
        initial = (namespace.initial if namespace else entries).get(name, Missing)
        if namespace and access is Access.NAMED:
            access = Access.DIRECT
        state_access = access if namespace else Access.LIBRARY
        self.add_ref((id(entries), name), ref, initial, state_access)
        is_code = issubclass(type(initial), _CODE_TYPES)
        if _is_impure_module_object(initial):  # `_visit_function` checks how it is used
            access = min(access, Access.POSSIBLE)
        self._queue.append((ref.label, initial, access if is_code else state_access))

    def _visit_class(self, cls: type, access: Access, is_constructed: bool = False) -> None:
        if _is_user_module(str(type(cls).__module__)):
            self._queue.append((cls.__name__, type(cls), access))
        is_function = issubclass(cls, torch.autograd.Function)
        method_prefix = _METHOD if issubclass(cls, nn.Module) else ""
        for base in cls.__mro__:
            is_user = _is_user_module(str(base.__module__))
            is_fixed = base is nn.Module or base.__module__ == "builtins"
            is_fixed |= not is_user and (is_function or issubclass(cls, Tensor))
            if is_fixed or not self._raise_access((id(base), is_constructed), base, access):
                continue
            (entries,) = gc.get_referents(vars(base))  # `dict.get` does not take the proxy
            state_access = access if is_user else Access.LIBRARY
            members = self._add_namespace(base.__name__, entries, state_access, base)
            for name, member in members.items():
                follow = partial(self._follow_entry, f"{base.__name__}.", entries, name, base)
                is_method = issubclass(type(member), (types.FunctionType, property))
                if is_function and hasattr(torch.autograd.Function, name):
                    continue  # a Function runs in each call, and reads its state then
                if not name.startswith("__"):
                    self.call_when_named(method_prefix * is_method + name, follow, access)
                elif name in _COMMON_SPECIAL_METHODS or (
                    is_user and is_method and (is_constructed or name not in _CONSTRUCTORS)
                ):
                    is_text = name in ("__repr__", "__str__")
                    follow(min(access, Access.POSSIBLE if is_text else Access.NAMED))

    def _visit_module(self, scope: dict[str, Any], access: Access) -> None:
        module_name = str(scope.get("__name__"))
        is_user = _is_user_module(module_name)
        is_core = _get_package(module_name) in _CORE_PACKAGES and not is_user
        if is_user:
            self._add_namespace(module_name, scope, access)
        for name in [name for name in scope if not name.startswith("__")]:
            if is_core:
                follow = partial(self._follow_core_member, scope, name)
            else:
                follow = partial(self._follow_entry, f"{module_name}.", scope, name, None)
            is_data = is_user and not issubclass(type(scope[name]), _CODE_TYPES)
            self.call_when_named(name if is_data else _MEMBER + name, follow, access)

    def _follow_core_member(self, scope: dict[str, Any], name: str, access: Access) -> None:
        module_name, member = scope["__name__"], scope.get(name, Missing)
        label = f"{module_name}.{name}"
        is_inert = label in _OUTPUT_MEMBERS or issubclass(type(member), (*_CONSTANT_TYPES, tuple))
        if type(member) in (types.FunctionType, types.BuiltinFunctionType):
            self.guarded.setdefault((id(scope), name), create_entry_ref(label, scope, name))
        if issubclass(type(member), types.ModuleType):
            if member.__name__.startswith(f"{module_name}."):
                self._queue.append((label, member, access))
        elif any(member is x for x in (os.environ, os.getenv, *_ENTROPY_SOURCES)):
            self._queue.append((label, member, access))
        elif _is_impure_module(module_name) and not is_inert:
            self._reject(label, _READS_EXTERNAL_STATE, access)

    def _visit_function(self, function: Any, access: Access, is_called: bool = False) -> None:
        """`is_called` is True for a module's method that forward has accessed."""
        code, scope = torch_private.get_unpatched_code(function), function.__globals__
        is_user = not code.co_filename.startswith(_LIBRARY_PATHS)
        is_core = _get_package(scope.get("__name__")) in _CORE_PACKAGES and not is_user
        is_named = access is not Access.POSSIBLE and (is_user or (is_called and not is_core))
        is_named = is_named and (self._executed_code is None or code in self._executed_code)
        self._add_code_names(code, scope, Access.NAMED if is_named else Access.POSSIBLE, is_user)
        self._queue.append((function.__name__, vars(function).get("__wrapped__"), access))
        if is_user:
            self._follow_variables(function, code, Access.DIRECT if is_named else Access.POSSIBLE)
        elif is_called or not is_core:
            self._follow_variables(function, code, Access.LIBRARY)
        if is_named or is_user:
            self._follow_modules(code, scope, Access.NAMED if is_named else Access.POSSIBLE)

    def _follow_modules(self, code: types.CodeType, scope: dict[str, Any], access: Access) -> None:
        """Finds a local import, and a clock that an installed model's forward reads."""
        imported = list_imported_modules(code, scope.get("__package__") or "")
        self.missing_imports.update(name for name in imported if name not in sys.modules)
        variables = [(name, scope.get(name)) for name in get_global_names(code).variables]
        for name, module in (*((name, sys.modules.get(name)) for name in imported), *variables):
            if access is Access.NAMED and _is_impure_module_object(module):
                # Only this function's names count: `replace` elsewhere is not `os.replace`.
                for members in map(vars, (module, os.path) if module is os else (module,)):
                    for member_name in get_code_names(code).names & members.keys():
                        self._follow_core_member(members, member_name, access)
            elif issubclass(type(module), (types.ModuleType, types.BuiltinFunctionType)):
                self._queue.append((name, module, access))

    def _add_code_names(
        self, code: types.CodeType, scope: dict[str, Any], access: Access, is_user: bool
    ) -> None:
        names, strings = get_code_names(code)
        attributes = names | strings if uses_named_lookups(code) else names
        self._add_names([*attributes, *(_MEMBER + name for name in attributes)], access)
        self._add_names((_KEY + name for name in strings), access)
        for name in names & {"import_module", "__import__"} if is_user else ():
            self._reject(name, _IMPORTS_BY_NAME, access)
        if is_user and _may_call_unbound_methods(names, scope):
            self._add_names((_METHOD + name for name in names), access)
        is_computed = is_user and access is Access.NAMED and computes_attribute_names(code)
        if is_computed and not self.computes_names:
            self.computes_names = True
            self._add_names(list(filter(str.isidentifier, self._callbacks)), Access.POSSIBLE)

    def _follow_variables(self, function: Any, code: types.CodeType, access: Access) -> None:
        """Follows the globals, closure, defaults and attributes of `function`."""
        label, scope, is_user = function.__name__, function.__globals__, access > Access.LIBRARY
        names, strings = get_code_names(code)
        if is_user or any(not name.startswith("__") for name in vars(function)):
            self._visit_namespace(label, vars(function), min(access, Access.NAMED))
        for attribute in ("__code__", "__defaults__", "__kwdefaults__"):
            ref = StateRef(f"{label}.{attribute}", getattr, (function, attribute))
            if is_user:
                self.guarded.setdefault((id(function), attribute), ref)
            self._queue.append((label, ref.read(), access))
        if is_user:
            self._track_writes("the globals", scope, None)
            if "globals" in names:
                self._visit_module(scope, access)
        variables = names | strings if "globals" in names else get_global_names(code).variables
        for name in scope.keys() & variables:
            self._follow_entry("the global ", scope, name, None, access)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            write = partial(setattr, cell, "cell_contents")
            ref = StateRef(f"the variable {name}", get_cell_contents, (cell,), write)
            initial = self.writable[id(cell)][1] if id(cell) in self.writable else ref.read()
            self._follow_ref(id(cell), ref, initial, access)

"""Tracks the Python state that one run of forward reads and writes.

A graph is valid while the state that forward read is unchanged, and each call of it replays
forward's writes. Accesses to modules' attributes are observed, and `StateWalker` finds the rest.
"""

import inspect
import sys
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, ModuleType
from typing import Any

from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture.guards import Guards, Items, Missing, StateRef, get_items, is_same_value
from shardwright.capture.module_tensors import Slot
from shardwright.capture.state_walker import Access, StateWalker, create_entry_ref
from shardwright.errors import ShardingError
from shardwright.utils.frames import is_users
from shardwright.utils.host_rng import HostRng

_BUILT_IN_ATTRIBUTES = frozenset({*vars(nn.Module()), "forward"})


def _get_tensor_attributes(holder: dict[str, Any], key: str) -> Items:
    """Looks the tensor up in `holder`, since sharding replaces it."""
    attributes = getattr(holder.get(key), "__dict__", {})
    return get_items({name: item for name, item in attributes.items() if name[0] != "_"})


def _is_tied(slot: Slot, first: Slot) -> bool:
    return slot.holder.get(slot.key) is first.holder.get(first.key)


class StateTracker:
    """Follows one run of forward, and undoes its writes afterwards."""

    def __init__(
        self,
        model: nn.Module,
        forward: Callable[..., object],
        arguments: Iterable[object],
        executed_code: Container[CodeType] | None = None,
    ) -> None:
        """`arguments` has the modules, functions and other references that forward is passed."""
        self.changes: list[tuple[StateRef, object]] = []
        self.unrepeatable: str | None = None  # a generator or an array that forward changed
        self._module_names = {id(module): name for name, module in model.named_modules()}
        self._external_modules: set[int] = set()  # not part of `model`, such as a teacher
        self._accessed: set[tuple[int, str]] = set()
        self._is_walking = self._has_finished = False
        self._host_rng = HostRng.now()
        self._walker = StateWalker(self._register_module, executed_code)
        self.visited = self._walker.visited
        self._walk_method(model, "forward")
        self._walker.walk("forward", forward)
        for argument in arguments:
            self._walker.walk(f"the {type(argument).__name__} among the arguments", argument)

    @property
    def unguardable(self) -> str | None:
        """The description of an object that forward may read, and that no guard can check."""
        return self._walker.unguardable

    def has_unwalked_import(self) -> bool:
        """Returns whether forward was the first to import a module, which the walk then missed."""
        return any(name in sys.modules for name in self._walker.missing_imports)

    @contextmanager
    def track_forward(self) -> Iterator[None]:
        try:
            with torch_private.watch_attributes(self._record_access):
                yield
        except BaseException:
            self.undo_changes()
            self.changes.clear()  # ends any generator that forward left open, while that is safe
            raise
        self.undo_changes()
        self._has_finished = True
        self._walker.walk_library_data()
        for ref, _ in self.changes:
            if ref.write is None:
                raise ShardingError(
                    f"Forward changes {ref.label}, which capture cannot undo. Do this outside "
                    "forward, and pass the result as an argument."
                )

    def _list_writable_refs(self) -> list[tuple[Hashable, StateRef, object]]:
        """Returns each reference with its key and initial value, and those of new attributes."""
        walker = self._walker
        for key, (label, entries, initial, owner) in walker.writable_namespaces.items():
            for name in [name for name in entries if name not in initial]:
                is_named = walker.computes_names or name in walker.names
                if is_named and name[:2] != "__" and not isinstance(entries[name], ModuleType):
                    ref = create_entry_ref(f"{label}.{name}", entries, name, owner)
                    walker.add_ref((key, name), ref, Missing, Access.NAMED, is_guarded=False)
        for label, obj, state, initial_state in walker.native:
            if state.restore is None:
                ref = StateRef(label, state.read, (obj,))
                walker.add_ref(id(obj), ref, initial_state, Access.NAMED, is_guarded=False)
        return [(key, ref, initial) for key, (ref, initial) in walker.writable.items()]

    def take_snapshot(self) -> dict[Hashable, object]:
        return {key: ref.read() for key, ref, _ in self._list_writable_refs()}

    def find_changed_state(self, snapshot: dict[Hashable, object]) -> str | None:
        """Returns the label of the first tracked value that differs from `snapshot`, or None."""
        for key, ref, initial in self._list_writable_refs():
            if not is_same_value(ref.read(), snapshot.get(key, initial)):
                return ref.label
        return None

    def undo_changes(self) -> None:
        self.unrepeatable = self.undo_unrepeatable()
        for _, ref, initial in self._list_writable_refs():
            if not is_same_value(current := ref.read(), initial):
                self.changes.append((ref, current))
                if ref.write:
                    ref.write(initial)

    def undo_unrepeatable(self) -> str | None:
        """Restores generators and arrays, and returns the label of one that had changed."""
        changed = None
        if HostRng.now() != self._host_rng:
            self._host_rng.restore()
            changed = "Python's or NumPy's generator"
        for label, obj, state, initial in self._walker.native:
            if state.restore and state.read(obj) != initial:
                state.restore()
                changed = label
        return changed

    def build_guards(self) -> Guards:
        """Call it after capture, when torch is no longer patched."""
        walker = self._walker
        names = None if walker.computes_names else frozenset(walker.names)
        return Guards(walker.guarded.values(), [*walker.namespaces.values()], names)

    def track_tensor_slot(self, slot: Slot) -> None:
        """Call it before forward, since `functional_call` swaps tensors without an access."""
        self._add_entry(slot.path, slot.holder, slot.key, is_guarded=False)

    def guard_tie(self, slot: Slot, first: Slot) -> None:
        """The program reads both through `first`, which is valid while they are one tensor."""
        self._add_guard(f"the tie of {slot.path} to {first.path}", _is_tied, slot, first)

    def _add_guard(self, label: str, getter: Callable[..., object], *args: object) -> None:
        self._walker.guarded[(getter, *map(id, args))] = StateRef(label, getter, args)

    def _add_entry(
        self, label: str, holder: dict[str, Any], name: str, is_guarded: bool = True
    ) -> None:
        ref = create_entry_ref(label, holder, name)
        self._walker.add_ref((id(holder), name), ref, ref.read(), Access.DIRECT, is_guarded)

    def _register_module(self, label: str, module: nn.Module) -> bool:
        if id(module) not in self._module_names and not self._has_finished:
            for name, submodule in module.named_modules(prefix=label):
                if id(submodule) not in self._module_names:
                    self._module_names[id(submodule)] = name
                    self._external_modules.add(id(submodule))
        return id(module) in self._module_names

    def _record_access(self, module: nn.Module, name: str) -> None:
        key = id(module), name
        if self._is_walking or key in self._accessed or id(module) not in self._module_names:
            return
        if name == "__dict__" and not is_users(sys._getframe(2).f_code.co_filename):
            return
        self._accessed.add(key)
        self._is_walking = True
        try:
            with torch_private.no_function_modes():
                if name == "__dict__":  # later reads of its entries are not observed
                    for entry in vars(module).keys() - _BUILT_IN_ATTRIBUTES:
                        follow = partial(self._walk_attribute, module, entry)
                        self._walker.call_when_named(entry, follow, Access.NAMED)
                elif not name.startswith("__"):
                    self._walk_attribute(module, name)
        finally:
            self._is_walking = False

    def _walk_method(self, module: nn.Module, name: str) -> None:
        if name == "forward":
            module_name = self._module_names[id(module)] or "the model"
            self._add_guard(f"the class of {module_name}", type, module)
        if (id(type(module)), name) not in self._accessed:
            self._accessed.add((id(type(module)), name))
            self._walker.walk_method(type(module), name)

    def _walk_attribute(self, module: nn.Module, name: str, access: Access = Access.DIRECT) -> None:
        if torch_private.is_unused_hook_table(module, name):
            return
        label = f"{self._module_names[id(module)]}.{name}".lstrip(".")
        tensors = torch_private.own_parameters(module), torch_private.own_buffers(module)
        registries = *tensors, torch_private.own_modules(module)
        holder = next((registry for registry in registries if name in registry), vars(module))
        value = holder.get(name, Missing)
        if any(value is registry for registry in tensors):  # as `self.buffers()` reads it
            self._add_guard(label, len, value)
            return
        if value is registries[-1]:  # writes to it are tracked by name, and may precede this read
            self._add_entry(label, holder, name)
            self._add_guard(label, get_items, value)
            return
        if value is Missing or hasattr(type(value), "unsharded"):
            self._walk_method(module, name)
            if hasattr(nn.Module, name) and name != "forward":
                return
            for registry in () if hasattr(type(module), name) else registries:
                self._add_entry(label, registry, name)  # it may be registered later
        # The program reads the model's own tensors anew in each call.
        is_own_tensor = isinstance(value, Tensor) and id(module) not in self._external_modules
        self._add_entry(label, holder, name, is_guarded=not is_own_tensor)
        if isinstance(value, Tensor) and _get_tensor_attributes(holder, name):
            self._add_guard(f"the attributes of {label}", _get_tensor_attributes, holder, name)
        self._walker.walk(label, value, access)


@contextmanager
def undo_function_changes(function: type, arguments: Iterable[object]) -> Iterator[None]:
    """Wraps the dry run of an `autograd.Function`, whose real runs make its changes."""
    initial = dict(vars(function))
    forward = inspect.unwrap(function.forward)  # type: ignore[attr-defined]
    containers = [x for x in initial.values() if isinstance(x, (list, dict))]
    tracker = StateTracker(nn.Module(), forward, [*containers, *arguments])
    try:
        yield
    finally:
        tracker.undo_changes()
        for name, current in list(vars(function).items()):
            if name not in initial:
                delattr(function, name)
            elif initial[name] is not current:
                setattr(function, name, initial[name])

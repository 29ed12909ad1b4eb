"""What a call of forward leaves behind: its result, and its changes to Python objects."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from shardwright import torch_private
from shardwright.capture.arguments import Arguments, WatchedArguments, contents, fill
from shardwright.capture.failures import Uncapturable
from shardwright.capture.guards import Items, StateRef
from shardwright.capture.kv_cache import cached_tensors
from shardwright.capture.output_views import OutputView, find_views
from shardwright.capture.recorder import Recorder
from shardwright.capture.state_tracker import StateTracker
from shardwright.capture.symbolic_numbers import UNKNOWN
from shardwright.ir.graph import Value
from shardwright.ir.ops import by_position_or_name
from shardwright.layout.sizes import Size, substitute
from shardwright.utils.trees import TreeSpec, flatten


class _Existing(NamedTuple):
    """Stands for an argument, an input or a tensor of the model, which keeps its identity."""

    find: Callable[[Mapping[int | str, object], Sequence[Tensor]], object]


@dataclass
class Effects:
    """How to rebuild forward's result, and repeat its changes, from the graph's outputs."""

    spec: TreeSpec  # of the result, the new value of each reference, changed arguments and checks
    refs: list[StateRef]
    numbers: dict[int, Size]  # the spec's items that are not outputs of the graph
    names: list[int | str | None]  # of the first outputs, which are returned: the key or position
    cached: list[int]  # the outputs that lie in a key-value cache
    views: list[OutputView]

    def apply(
        self,
        outputs: Sequence[Tensor],
        symbols: Mapping[Size, float],
        arguments: Arguments,
        inputs: Sequence[Tensor],
    ) -> Any:
        """Makes the changes, and returns forward's result."""
        items, given = list(outputs), by_position_or_name(*arguments)
        for position, number in self.numbers.items():
            items.insert(position, substitute(number, symbols))
        references = tuple(
            x.find(given, inputs) if type(x) is _Existing else x for x in self.spec.references
        )
        spec = self.spec._replace(references=references)
        result, stored, changed, validations = spec.unflatten(items)
        for invalid_count, message in validations:
            if invalid_count:
                raise ValueError(message)
        for ref, (kept, new) in zip(self.refs, stored, strict=True):
            assert ref.write is not None
            ref.write(new if kept is None else (*ref.read()[:kept], *new))
        for key, new in changed.items():
            fill(given[key], new)
        return result


def result_keys(result: object, tensors: Iterable[Tensor]) -> list[int | str | None]:
    """The key or position of each tensor in a result."""
    keyed: Iterable[tuple[int | str, object]] = ()
    if isinstance(result, Mapping):
        keyed = result.items()
    elif isinstance(result, (tuple, list)):
        keyed = enumerate(result)
    names = {id(item): key for key, item in keyed}
    return [names.get(id(x)) for x in tensors]


def separate_results(
    result: object,
    watched: WatchedArguments,
    inputs: Sequence[Tensor],
    tracker: StateTracker,
    recorder: Recorder,
    validations: list[tuple[Tensor, str]],
) -> tuple[list[Value], Effects]:
    """The graph's outputs, and how to build everything else from them."""
    arguments, changed = watched.by_key, {}
    for key in filter(watched.has_changed, arguments):
        if (held := contents(arguments[key])) is None:
            raise Uncapturable(f"It changes what its argument {key!r} holds.")
        changed[key] = list(held) if isinstance(held, list) else dict(held)
    objects = {
        id(x): _Existing(lambda given, _, key=key: given[key])  # type: ignore[misc]
        for key, x in arguments.items()
        if hasattr(x, "__dict__") and not isinstance(x, Tensor)
    }

    def by_reference(obj: object) -> object:
        if isinstance(obj, Tensor):
            return NotImplemented if isinstance(obj, torch_private.FakeTensor) else obj
        return obj if id(obj) in tracker.visited else objects.get(id(obj), NotImplemented)

    with torch_private.no_modes():
        # A tensor of the model that forward returns untouched is an output like any other.
        items, spec = flatten(result, lambda x: x if id(x) in objects else NotImplemented)
        result = spec.unflatten(list(map(recorder.stand_in, items)))
        returned = [x for x in flatten(result, by_reference)[0] if isinstance(x, Tensor)]
        objects |= _existing_tensors(inputs, recorder, returned)
        refs, stored = _stored(tracker, recorder)
        whole = result, stored, changed, validations
        items, spec = flatten(whole, lambda x: objects.get(id(x)) or by_reference(x))
        tensors = [x for x in items if isinstance(x, Tensor)]
        outputs = list(map(recorder.read, tensors))
    if UNKNOWN.encode() in spec.pickled:
        raise Uncapturable("It keeps a text with a number that only running it can tell.")
    numbers = {i: x for i, x in enumerate(items) if not isinstance(x, Tensor)}
    in_caches = set(map(id, cached_tensors((result, list(arguments.values())))))
    cached = [i for i, x in enumerate(tensors) if id(x) in in_caches]
    views = find_views(tensors, inputs, recorder)
    return outputs, Effects(spec, refs, numbers, result_keys(result, returned), cached, views)


def _existing_tensors(
    inputs: Sequence[Tensor], recorder: Recorder, returned: list[Tensor]
) -> dict[int, _Existing]:
    found = {id(x): _Existing(lambda _, given, i=i: given[i]) for i, x in enumerate(inputs)}  # type: ignore[misc]
    for source, stand_in in recorder.held.items():
        found[id(stand_in)] = _Existing(lambda *_, source=source: source.tensor())
    for x in returned:
        found.pop(id(x), None)
    return found


def _stored(
    tracker: StateTracker, recorder: Recorder
) -> tuple[list[StateRef], list[tuple[int | None, object]]]:
    """Returns the changed references, each with its new value or a kept prefix and new items."""
    real = {id(stand_in): tensor for tensor, stand_in in recorder.stand_ins.values()}
    refs = []
    stored: list[tuple[int | None, object]] = []
    for ref, new in tracker.changes:
        old = ref.read()
        if real.get(id(new), NotImplemented) is old:
            continue  # `self.count += 1` wrote in place, and then assigned the same tensor
        refs.append(ref)
        if isinstance(new, Items):
            pairs = enumerate(zip(old, new, strict=False))
            kept = next((i for i, (a, b) in pairs if a is not b), min(len(old), len(new)))
            stored.append((kept, tuple(new[kept:])))
        else:
            stored.append((None, recorder.stand_ins.get(id(new), (None, new))[1]))
    return refs, stored

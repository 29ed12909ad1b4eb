"""Between a `transformers` model's own tensors and those that are published for it.

The library lists the changes. Those that stack experts are made here, lazily, so that a rank reads
only its own.
"""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardwright.errors import ShardingError
from shardwright.training.hf_weights import is_pretrained_model
from shardwright.training.stored_tensors import (
    Concatenated,
    Index,
    StoredTensor,
    Transposed,
    Unsqueezed,
    read_all,
)

Shapes = Mapping[str, torch.Size]
Sources = dict[str, list[StoredTensor]]  # by the pattern that their keys match


class _Shape:
    """Stands for a stored tensor."""

    def __init__(self, shape: torch.Size) -> None:
        self._shape = shape

    def get_shape(self) -> list[int]:
        return list(self._shape)


class NameMatch(NamedTuple):
    """How the keys of a checkpoint map to the names of a model's tensors."""

    groups: list[dict[str, StoredTensor]]  # each is computed from the same stored tensors
    unused_keys: list[str]
    conversions: list[Any]  # those of `transformers` that matched a key


def match_names(model: nn.Module, shapes: Shapes, stored: Mapping[str, Any]) -> NameMatch:
    """Maps `stored` to the names in `shapes`. Its keys may lack a prefix or be outdated."""
    if not is_pretrained_model(model):
        unmatched_keys = [key for key in stored if key not in shapes]
        return NameMatch(
            [{key: stored[key]} for key in stored if key in shapes], unmatched_keys, []
        )
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    changes, prefix = get_model_conversion_mapping(model), f"{model.base_model_prefix}."
    renamings = [one for one in changes if isinstance(one, loading.WeightRenaming)]
    converters = [one for one in changes if one not in renamings]

    def own(*names: str) -> str | None:
        forms = (form for x in names for form in (x, prefix + x, x.removeprefix(prefix)))
        return next((form for form in forms if form in shapes), None)

    groups, unused_keys = [], []
    converted: dict[str, tuple[Any, Sources]] = {}
    for key in sorted(stored, key=loading.dot_natural_key):
        renamed = key
        for renaming in renamings:
            renamed = renaming.rename_source_key(renamed)[0]
        matches = ((one, *one.rename_source_key(renamed)) for one in converters)
        converter, target, pattern = next((m for m in matches if m[2]), (None, "", None))
        if converter and pattern and (name := own(target, target.replace("*", "0"))):
            sources = converted.setdefault(name, (converter, {}))[1]
            sources.setdefault(pattern, []).append(stored[key])
        elif name := own(renamed, key):
            groups.append({name: stored[key]})
        else:
            unused_keys.append(key)
    for name, (converter, sources) in converted.items():
        lazy = _lazily(converter, sources, name, shapes[name])
        groups.append({name: lazy} if lazy else _Conversion(model, converter, sources, name).made())
    return NameMatch(groups, unused_keys, [change for change in changes if change.was_used()])


def _lazily(converter: Any, sources: Sources, name: str, shape: torch.Size) -> StoredTensor | None:
    """None unless it only stacks, joins and transposes."""
    from transformers import core_model_loading as loading

    lists = [sources[pattern] for pattern in converter.source_patterns if pattern in sources]
    for step in converter.operations:
        if type(step) is loading.MergeModulelist and step.dim >= 0:
            slices = ([Unsqueezed(part, step.dim) for part in parts] for parts in lists)
            lists = [[Concatenated(parts, step.dim, name)] for parts in slices]
        elif type(step) is loading.Concatenate:
            lists = [[Concatenated([part for parts in lists for part in parts], step.dim, name)]]
        elif type(step) is loading.Transpose and [*map(len, lists)] == [1]:
            if not (getattr(step, "check_dims", False) and lists[0][0].get_shape() == list(shape)):
                lists = [[Transposed(lists[0][0], (step.dim0, step.dim1))]]
        else:
            return None
    return lists[0][0] if [*map(len, lists)] == [1] == [len(converter.target_patterns)] else None


class _Conversion:
    """Any other change is the library's to make, on whole tensors, when a result is read."""

    def __init__(self, model: Any, converter: Any, sources: Sources, name: str) -> None:
        self._model, self._converter, self._sources, self._name = model, converter, sources, name

    def run(self, on_meta: bool) -> dict[str, Tensor]:
        converter = copy.deepcopy(self._converter)
        for pattern, parts in self._sources.items():
            for part in parts:
                x = torch.empty(part.get_shape(), device="meta") if on_meta else read_all(part)
                converter.add_tensor(self._name, self._name, pattern, x)
        try:
            made = converter.convert(self._name, model=self._model, config=self._model.config)
        except Exception as error:
            raise ShardingError(
                f"Cannot make '{self._name}' from its stored parts: {error!r}"
            ) from error
        return {name: x[0] if isinstance(x, list) else x for name, x in made.items()}

    def made(self) -> dict[str, StoredTensor]:
        return {name: _Converted(self, name, x.shape) for name, x in self.run(on_meta=True).items()}


class _Converted(_Shape):
    def __init__(self, conversion: _Conversion, name: str, shape: torch.Size) -> None:
        super().__init__(shape)
        self._conversion, self._name = conversion, name

    def __getitem__(self, index: Index) -> Tensor:
        return self._conversion.run(on_meta=False)[self._name][index]


def as_published(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """As `save_pretrained` writes them. They must be whole groups from `published_groups`."""
    from transformers.core_model_loading import revert_weight_conversion

    return {key: x.contiguous() for key, x in revert_weight_conversion(model, tensors).items()}


def published_groups(model: nn.Module, shapes: Shapes) -> list[list[str]] | None:
    """The tensors that must be converted together. None if they are to keep their own names,
    as where the library would not read back all that it writes."""
    if not is_pretrained_model(model):
        return None
    configs = (module.config for module in model.modules() if is_pretrained_model(module))
    if any(config.model_type != type(config).model_type for config in configs):
        return None  # its config will be written with the class's type, which has other names
    empty = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    try:
        stored = {key: _Shape(x.shape) for key, x in as_published(model, empty).items()}
        groups = match_names(model, shapes, stored).groups
    except Exception:  # some of its changes have no reverse
        return None
    found = {name: torch.Size(x.get_shape()) for group in groups for name, x in group.items()}
    return list(map(list, groups)) if found == shapes else None

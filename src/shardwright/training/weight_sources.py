"""Assigns a stored tensor to each of a model's tensors, and reports what does not match."""

import os
from collections.abc import Collection
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.errors import ShardingError
from shardwright.training import hf_conversions, hf_weights, peft_adapters, peft_loading
from shardwright.training.stored_tensors import InMemory, StoredTensor, read_all, read_shard
from shardwright.training.weight_files import WeightFiles, open_tensors

_MAX_LISTED_NAMES = 5


@dataclass
class WeightSources:
    """The result of matching a checkpoint to a model. Creating it does not modify the model."""

    tensors: dict[str, StoredTensor] = field(default_factory=dict)  # by name in the state dict
    conversions: list[Any] = field(default_factory=list)  # of `transformers`, that were applied
    problems: list[str] = field(default_factory=list)  # errors, unless `strict=False`
    warnings: list[str] = field(default_factory=list)  # as `from_pretrained` logs them


def match_sources(
    model: nn.Module, files: WeightFiles, uninitialized_names: Collection[str], stack: ExitStack
) -> WeightSources:
    """`uninitialized_names` are the names in the state dict whose tensors have no values yet."""
    sources = WeightSources(problems=list(files.problems))
    state = {k: x for k, x in model.state_dict(keep_vars=True).items() if isinstance(x, Tensor)}
    if files.base_paths:
        _match_base_weights(model, state, files, sources, stack)
    for adapter_name in files.adapters:
        _match_adapter(model, state, adapter_name, files, sources, stack)
    _check_shapes_and_ties(state, sources.tensors)
    if files.base_paths:  # a model that has all its values is reloaded, so it needs all again
        _report_missing(model, state, uninitialized_names or state, files, sources)
    return sources


def _match_base_weights(
    model: nn.Module,
    state: dict[str, Tensor],
    files: WeightFiles,
    sources: WeightSources,
    stack: ExitStack,
) -> None:
    base, directory = peft_adapters.base_of(model), files.base_paths[0].parent
    stored: dict[str, Any] = {}
    for path in files.base_paths:
        tensors = open_tensors(path, stack)
        if duplicates := stored.keys() & tensors.keys():
            sources.problems.append(f"{path} and another file both hold {min(duplicates)!r}.")
        stored |= tensors
    stored = hf_weights.dequantized(stored, directory, state)
    base_names = {name: peft_adapters.base_name(model, name) for name in state}
    shapes = {key: x.shape for name, x in state.items() for key in (name, base_names[name])}
    groups, unused_keys, sources.conversions = hf_conversions.match_names(base, shapes, stored)
    named = {name: source for group in groups for name, source in group.items()}
    sources.tensors = {
        name: named[key] for name in state for key in (base_names[name], name) if key in named
    }
    if not sources.tensors:
        raise ShardingError(
            f"None of the stored tensors, such as {next(iter(stored), '')!r}, is the model's."
        )
    if unused_keys := [key for key in unused_keys if not hf_weights.may_be_unused(base, key)]:
        message = f"The model does not use {_format_names(unused_keys)} from {directory}."
        has_adapter_keys = any(".lora_" in key for key in unused_keys)
        (sources.problems if has_adapter_keys else sources.warnings).append(message)


def _match_adapter(
    model: nn.Module,
    state: dict[str, Tensor],
    adapter_name: str,
    files: WeightFiles,
    sources: WeightSources,
    stack: ExitStack,
) -> None:
    config_path, path = files.adapters[adapter_name]
    peft_loading.check_config(model, adapter_name, config_path, bool(files.base_paths))
    stored = {key: read_all(source) for key, source in open_tensors(path, stack).items()}
    converted = peft_loading.convert_names(model, adapter_name, stored)
    if unused_keys := [key for key in converted if key not in state]:
        sources.problems.append(f"The model does not use {_format_names(unused_keys)} from {path}.")
    loaded_ids = {id(state[name]) for name in converted if name in state}
    if missing := [
        name
        for name, tensor in state.items()
        if id(tensor) not in loaded_ids
        and adapter_name in peft_adapters.list_adapter_parts(model, name)
    ]:
        sources.problems.append(f"{path} has no values for {_format_names(missing)}.")
    # An adapter may store base weights, such as embeddings, which then replace those of the base.
    sources.tensors = {k: x for k, x in sources.tensors.items() if id(state[k]) not in loaded_ids}
    sources.tensors |= {name: InMemory(x) for name, x in converted.items() if name in state}


def _check_shapes_and_ties(state: dict[str, Tensor], sources: dict[str, StoredTensor]) -> None:
    first_names: dict[int, str] = {}
    for name, source in sources.items():
        if list(source.get_shape()) != list(state[name].shape):
            raise ShardingError(
                f"'{name}' is stored as {source.get_shape()}, not {list(state[name].shape)}."
            )
        first = first_names.setdefault(id(state[name]), name)
        if first != name and not torch.equal(
            *(read_shard(state[n], sources[n]) for n in (first, name))
        ):
            raise ShardingError(
                f"The model ties '{name}' to '{first}', but they are stored with different values."
            )


def _report_missing(
    model: nn.Module,
    state: dict[str, Tensor],
    required_names: Collection[str],
    files: WeightFiles,
    sources: WeightSources,
) -> None:
    base, directory = peft_adapters.base_of(model), files.base_paths[0].parent
    loaded_ids = {id(state[name]) for name in sources.tensors}
    missing = [
        peft_adapters.base_name(model, name)
        for name in required_names
        if id(state[name]) not in loaded_ids and not peft_adapters.is_adapter(model, name)
    ]
    missing = [name for name in missing if not hf_weights.may_be_missing(base, name)]
    if missing:
        location: os.PathLike[str] = directory if files.repository else files.base_paths[0]
        message = f"{location} has no values for {_format_names(missing)}."
        if hf_weights.is_new_task_head(base, missing, directory):
            sources.warnings.append(f"{message} They are a new task head, which needs training.")
        else:
            sources.problems.append(message)


def _format_names(names: list[str]) -> str:
    remaining_count = len(names) - _MAX_LISTED_NAMES
    suffix = f" and {remaining_count} more" if remaining_count > 0 else ""
    return ", ".join(map(repr, names[:_MAX_LISTED_NAMES])) + suffix

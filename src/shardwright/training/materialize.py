"""Gives a model that was sharded on `meta` its storage and its values."""

import os
import warnings
from collections.abc import Collection
from contextlib import ExitStack

from torch import Tensor, nn

from shardwright import torch_private
from shardwright.comm.control import SyncPoint
from shardwright.comm.gpus import has_gpu
from shardwright.comm.mesh_context import local_device
from shardwright.errors import ShardingError
from shardwright.model.parallelize import owner_of, sync_ranks
from shardwright.params import meta_init, uninitialized
from shardwright.training import hf_weights, peft_adapters
from shardwright.training.file_comparison import check_same_files
from shardwright.training.stored_tensors import read_shard
from shardwright.training.weight_files import WeightFiles, resolve_files
from shardwright.training.weight_sources import WeightSources, match_sources


def materialize(
    model: nn.Module, weights: str | os.PathLike[str] | None = None, *, strict: bool = True
) -> nn.Module:
    """Allocates this rank's shards and fills them. No rank ever holds the whole model.

    `weights` is a safetensors file, a directory, or `name[@revision]` on the Hugging Face Hub. The
    files are those that `from_pretrained` reads, `peft` adapters included. Without `weights`,
    values come from the model's `init_weights`, or else from each module's `reset_parameters`.
    Tensors that already have values keep them, unless they are loaded.

    A weight that has no stored value, or a weights file that would be ignored, raises
    `ShardingError` and leaves the model unchanged. With `strict=False` it is a warning.
    """
    module, control = torch_private.uncompiled(model), sync_ranks(model, SyncPoint.FILL)
    sharded = owner_of(module)
    lacks_values = control.largest(
        [int(x.is_meta or uninitialized.is_uninitialized(x)) for x in _list_tensors(module)]
    )
    uninitialized_ids = {
        id(x) for x, lacks in zip(_list_tensors(module), lacks_values, strict=True) if lacks
    }
    state = module.state_dict(keep_vars=True)
    uninitialized_names = [name for name, x in state.items() if id(x) in uninitialized_ids]
    needs_base = not all(peft_adapters.is_adapter(module, name) for name in uninitialized_names)
    files = control.raise_on_all(
        lambda: WeightFiles() if weights is None else resolve_files(module, weights, needs_base)
    )
    check_same_files(files.list_paths(), control, f"weights={weights and os.fspath(weights)!r}")
    if uninitialized_ids:
        peft_adapters.check_initializable(module, files.adapters)

    def prepare_sources() -> WeightSources:
        sources = match_sources(module, files, uninitialized_names, stack)
        if strict and sources.problems:
            raise ShardingError(
                f"materialize: {' '.join(sources.problems)} To load the rest, pass strict=False."
            )
        if files.repository:
            base = peft_adapters.base_of(module)
            hf_weights.load_generation_config(base, files.repository.directory)
        return sources

    def load_shards() -> None:
        targets = module.state_dict(keep_vars=True)
        for name, source in sources.tensors.items():
            torch_private.piece_of(targets[name]).detach().copy_(read_shard(targets[name], source))

    with ExitStack() as stack:
        sources = control.raise_on_all(prepare_sources)
        for message in (*sources.problems, *sources.warnings):
            warnings.warn(message, stacklevel=2)
        _allocate_and_initialize(module, lacks_values, sources.tensors, files.adapters)
        control.raise_on_all(load_shards)
    if files.base_paths and needs_base:
        hf_weights.record_conversions(peft_adapters.base_of(module), sources.conversions)
        if files.repository:
            _record_name(module, files.repository.name)
    if sharded:
        sharded.may_be_uninitialized = True
        sharded.settle_filling()
    else:
        uninitialized.refuse_uninitialized(module)
    return model


def _list_tensors(model: nn.Module) -> list[Tensor]:
    return [*model.parameters(), *model.buffers()]


def _record_name(model: nn.Module, name: str) -> None:
    """Sets the name that a saved adapter gives as its base model, as `from_pretrained` does."""
    if hf_weights.is_pretrained_model(base := peft_adapters.base_of(model)):
        base.name_or_path = base.config.name_or_path = name
        for config in peft_adapters.get_configs(model).values():
            config.base_model_name_or_path = name


def _allocate_and_initialize(
    model: nn.Module,
    lacks_values: list[int],
    loaded_names: Collection[str],
    loaded_adapters: Collection[str],
) -> None:
    """Initialises the tensors that `lacks_values` flags, except for those in `loaded_names`."""
    sharded = owner_of(model)
    device = sharded.mesh_ctx.device if sharded else local_device("cuda" if has_gpu() else "cpu")
    write_counts = {p: meta_init.writes_on_meta(p) for p in model.parameters() if p.is_meta}
    uninitialized.allocate(model, device)
    state, tensors = model.state_dict(keep_vars=True), _list_tensors(model)
    new_ids = {id(x) for x, lacks in zip(tensors, lacks_values, strict=True) if lacks}
    copies_needed = [x for x in tensors if id(x) not in new_ids]
    new_ids -= {id(state[name]) for name in loaded_names}
    if not new_ids:
        return
    hf_weights.mark_initialized(peft_adapters.base_of(model), set(map(id, tensors)) - new_ids)
    copies = [(x, x.detach().clone()) for x in copies_needed]
    expected_versions = {
        p: torch_private.version(p) + count  # type: ignore[operator]
        for p, count in write_counts.items()
        if id(p) in new_ids
    }
    _initialize(model)
    peft_adapters.initialize(model, loaded_adapters)
    for tensor, values in copies:
        tensor.detach().copy_(values)
    if error := meta_init.lost_initialisation(model, expected_versions):
        for parameter in expected_versions:
            uninitialized.mark(parameter)
        if sharded:
            sharded.note_uninitialized()
        raise error


def _initialize(model: nn.Module) -> None:
    if callable(initialize := getattr(model, "init_weights", None)):
        initialize()
        return
    for child in model.children():
        _initialize(child)
    if reset := torch_private.reset_function(model):
        reset()

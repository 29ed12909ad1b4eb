"""Saves and resumes a run through `torch.distributed.checkpoint`, on any mesh."""

import hashlib
import os
import pickle
import random
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.optim import Optimizer

from shardwright import torch_private
from shardwright.comm.control import ControlGroup, SyncPoint
from shardwright.errors import ShardingError
from shardwright.model.parallelize import owner_of, refuse_unfilled, sync_ranks
from shardwright.training import checkpoint_extra, checkpoint_folder, checkpoint_optimizer
from shardwright.training.background import wait_for_saves
from shardwright.training.checkpoint_coverage import check_save_complete
from shardwright.training.checkpoint_extra import Sharded, Stored
from shardwright.training.checkpoint_writer import CheckpointWriter
from shardwright.training.data import data_shard

_EXTRA = "extra-{}.pt"
_DataShard = tuple[int, ...] | None  # None for a module with styles that has not been called


class _RandomState(TypedDict, total=False):
    cpu: Tensor
    cuda: Tensor | None
    python: tuple[object, ...]
    numpy: dict[str, Any]  # absent in older checkpoints


class _RankState(NamedTuple):
    """What one rank tells the first as it saves."""

    random: _RandomState
    data_shard: _DataShard
    extra_digest: bytes | None
    tensors_digest: bytes


class _Rest(TypedDict, total=False):
    """All that `torch.distributed.checkpoint` does not store."""

    model: dict[str, object]
    optimizer: checkpoint_optimizer.OptimizerState | None
    sharded: Sharded
    random: list[_RandomState]  # by rank, as are the next two
    data_shards: list[_DataShard]
    extra_of: list[int]  # the rank whose file holds it
    extra: object  # format 1 has this in place of the last two


def save_checkpoint(
    folder: str | os.PathLike[str],
    model: nn.Module,
    optimizer: Optimizer | None = None,
    extra: object = None,
    *,
    background: bool = False,
) -> Future[None] | None:
    """Saves the model, the optimizer, random state and `extra`, in place of the folder's last save.

    Every rank calls this. `extra`, such as the step or a data loader's `state_dict()`, may hold
    numbers, strings, tensors (sharded ones too) and containers of them. Each rank gets its own
    back, or the first rank's if it passed none.

    With `background`, it returns a future once this rank's shards are copied to the host.
    The save then needs no process group. If it fails, the next save or load raises its error, and
    a process that makes neither call exits with status 1.
    """
    model = torch_private.uncompiled(model)
    parameters = dict[str, Tensor](model.named_parameters())
    writer = _create_writer(folder, model, _model_state(model), parameters, optimizer, extra)
    if background:
        return writer.save_in_background()
    writer.save()
    return None


def save_optimizer(directory: Path, models: Sequence[nn.Module], optimizer: Optimizer) -> None:
    """Saves the state of an optimizer for `models`, without their weights."""
    parameters = checkpoint_optimizer.name_all_parameters(models, optimizer)
    _create_writer(directory, models[0], ({}, {}), parameters, optimizer, None).save()


def load_optimizer(directory: Path, models: Sequence[nn.Module], optimizer: Optimizer) -> None:
    """Loads only the optimizer, from what `save_optimizer` or `save_checkpoint` wrote."""
    control = sync_ranks(models[0], SyncPoint.LOAD)
    reader = checkpoint_folder.open_latest_save(directory, control)

    def load() -> None:
        metadata, rest = _open(reader.directory)
        parameters = checkpoint_optimizer.name_all_parameters(models, optimizer)
        stored, tensors = cast(Stored, metadata.state_dict_metadata), dict[str, Tensor]()
        state = checkpoint_optimizer.assemble(
            parameters, optimizer, rest["optimizer"], stored, tensors
        )
        for target, values in reader.plan_copies(tensors, metadata):
            target.copy_(values)
        optimizer.load_state_dict(state)

    control.raise_on_all(load)


def _create_writer(
    folder: str | os.PathLike[str],
    model: nn.Module,
    model_state: tuple[dict[str, Tensor], dict[str, object]],
    parameters: dict[str, Tensor],
    optimizer: Optimizer | None,
    extra: object,
) -> CheckpointWriter:
    _check_process_group(model, "save_checkpoint")
    control, root = sync_ranks(model, SyncPoint.SAVE), Path(folder).expanduser()
    control.raise_on_all(wait_for_saves)
    refuse_unfilled(model)
    tensors, others = model_state
    rest: _Rest = {"model": others, "optimizer": None}

    def prepare() -> tuple[bytes, _RankState]:
        if optimizer is not None:
            rest["optimizer"] = checkpoint_optimizer.split(parameters, optimizer, tensors)
        plain, rest["sharded"] = checkpoint_extra.set_aside(extra, model, tensors)
        content = checkpoint_extra.serialised(plain)
        return content, _RankState(
            _random_state(),
            _data_shard(model),
            None if extra is None and not control.is_first else hashlib.sha256(content).digest(),
            hashlib.sha256(repr(sorted(tensors)).encode()).digest(),
        )

    own_extra, own_state = control.raise_on_all(prepare)
    states = control.gather(own_state)
    if len({state.tensors_digest for state in states}) > 1:
        control.require_same(
            {f"having '{key}' to save": "it" for key in tensors},
            "Pass the same optimizer, and the same sharded tensors in `extra`.",
        )
    writers: dict[bytes | None, int] = {None: 0}
    rest["extra_of"] = [writers.setdefault(x.extra_digest, rank) for rank, x in enumerate(states)]
    rest["random"] = [state.random for state in states]
    rest["data_shards"] = [state.data_shard for state in states]
    small = control.raise_on_all(
        lambda: checkpoint_extra.serialised(rest) if control.is_first else b""
    )
    files = {checkpoint_folder.REST: small} if control.is_first else {}
    if rest["extra_of"][control.index] == control.index:
        files[_EXTRA.format(control.index)] = own_extra
    return CheckpointWriter(root, tensors, files, control)


def load_checkpoint(
    folder: str | os.PathLike[str], model: nn.Module, optimizer: Optimizer | None = None
) -> Any:
    """Restores what `save_checkpoint` saved, on any mesh or in one process, and returns `extra`.

    If it raises, the model and the optimizer are as they were.
    """
    model = torch_private.uncompiled(model)
    _check_process_group(model, "load_checkpoint")
    control, root = sync_ranks(model, SyncPoint.LOAD), Path(folder).expanduser()
    control.raise_on_all(wait_for_saves)
    reader = checkpoint_folder.open_latest_save(root, control)
    source = reader.directory
    copies: list[tuple[Tensor, Tensor]] = []
    tensors: dict[str, Tensor] = {}

    def prepare() -> tuple[_Rest, dict[str, object], list[object]]:
        tensors.update(_model_state(model)[0])
        metadata, rest = _open(source)
        stored = cast(Stored, metadata.state_dict_metadata)
        _require_same_tensors(tensors, stored, root)
        optimizer_state = {}
        if optimizer is not None:
            optimizer_state = checkpoint_optimizer.assemble(
                dict(model.named_parameters()), optimizer, rest["optimizer"], stored, tensors
            )
        versions = _extra_versions(source, rest, shards, control)
        extras = checkpoint_extra.put_back(versions, rest["sharded"], model, stored, tensors)
        copies.extend(reader.plan_copies(tensors, metadata))
        return rest, optimizer_state, extras

    def apply() -> None:
        for target, values in copies:
            target.copy_(values)
        _load_model_state(model, tensors, rest["model"])
        if optimizer is not None:
            optimizer.load_state_dict(optimizer_state)

    shards = control.gather(_data_shard(model))
    rest, optimizer_state, extras = control.raise_on_all(prepare)
    with _undone_on_error(model, optimizer, control):
        control.raise_on_all(apply)
    states = rest["random"]
    _set_random_state(states[control.index if len(states) == control.size else 0])
    return checkpoint_extra.merged(extras)


def _check_process_group(model: nn.Module, function_name: str) -> None:
    sharded = owner_of(model)
    if sharded and len(sharded.control.members) > 1 and not dist.is_initialized():
        raise ShardingError(
            f"{function_name}: `model` is sharded over a process group that has been destroyed. "
            f"Call {function_name} before destroy_process_group()."
        )


@contextmanager
def _undone_on_error(
    model: nn.Module, optimizer: Optimizer | None, control: ControlGroup
) -> Iterator[None]:
    """Keeps this rank's weights on the host meanwhile, since a GPU may have no room for a copy."""
    tensors, others = _model_state(model)
    pieces = list(map(torch_private.piece_of, tensors.values()))
    copies = control.raise_on_all(lambda: [piece.to("cpu", copy=True) for piece in pieces])
    # Loading replaces an optimizer's state and groups, and so leaves these as they are.
    state, groups = (optimizer.state, optimizer.param_groups) if optimizer else ({}, [])
    try:
        yield
    except BaseException:
        for piece, copy in zip(pieces, copies, strict=True):
            piece.copy_(copy)
        if optimizer is not None:
            vars(optimizer).update(state=state, param_groups=groups)
        _load_model_state(model, tensors, others)
        raise


def _data_shard(model: nn.Module) -> _DataShard:
    sharded = owner_of(model)
    root = sharded.root if sharded else model
    return None if sharded and not (sharded.plan or sharded.local) else tuple(data_shard(root))


def _extra_versions(
    source: Path, rest: _Rest, shards: list[_DataShard], control: ControlGroup
) -> list[object]:
    """This rank's own `extra`, or every rank's if the data is no longer divided as it was."""
    if "extra" in rest:
        return [rest["extra"]]
    writers = rest["extra_of"]
    if len(writers) == len(shards) and all(
        then is None or now is None or then == now
        for then, now in zip(rest["data_shards"], shards, strict=True)
    ):
        writers = [writers[control.index]]
    read = {rank: _read(source / _EXTRA.format(rank)) for rank in set(writers)}
    return [read[rank] for rank in writers]


def _require_same_tensors(tensors: dict[str, Tensor], stored: Stored, root: Path) -> None:
    if odd := sorted(tensors.keys() ^ {key for key in stored if key.startswith("model.")}):
        raise ShardingError(
            f"Only one of the model and {root} has '{odd[0].removeprefix('model.')}'. "
            "The checkpoint is incomplete, or was saved from a different model."
        )
    for key, tensor in tensors.items():
        if tensor.is_meta:
            raise ShardingError("The model is on meta. Call shardwright.materialize(model) first.")
        if tensor.shape != stored[key].size:
            name = key.removeprefix("model.")
            raise ShardingError(
                f"'{name}' is {list(stored[key].size)} in {root}, not {list(tensor.shape)}."
            )


def _load_model_state(
    model: nn.Module, tensors: dict[str, Tensor], others: dict[str, object]
) -> None:
    """Also for tensors that were filled in place: a `state_dict` hook may hand out copies."""
    own = {k.removeprefix("model."): x for k, x in tensors.items() if k.startswith("model.")}
    model.load_state_dict(own | others)


def _model_state(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, object]]:
    """Its tensors, and what modules add as extra state."""
    state = model.state_dict()
    tensors = {f"model.{name}": x for name, x in state.items() if isinstance(x, Tensor)}
    return tensors, {name: x for name, x in state.items() if not isinstance(x, Tensor)}


def _open(source: Path) -> tuple[dcp.Metadata, _Rest]:
    """Reads the index files of the save in `source`, and raises if the save is incomplete."""
    with _readable(source):
        metadata = dcp.FileSystemReader(source).read_metadata()
    rest: _Rest = _read(source / checkpoint_folder.REST)
    required_keys = [f"extra.{index}" for index in rest["sharded"]]
    if optimizer_state := rest["optimizer"]:
        required_keys += [f"optimizer.{name}.{key}" for name, key in optimizer_state["large"]]
    check_save_complete(source, metadata, required_keys)
    return metadata, rest


def _read(file: Path) -> Any:
    with _readable(file.parent):
        return torch.load(file, map_location="cpu", weights_only=True)


@contextmanager
def _readable(source: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, KeyError, EOFError, RuntimeError, pickle.PickleError) as error:
        raise ShardingError(f"{source.parent} holds no complete checkpoint: {error!r}") from error


def _random_state() -> _RandomState:
    on_gpu = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return {
        "cpu": torch.get_rng_state(),
        "cuda": on_gpu,
        "python": random.getstate(),
        "numpy": _convert_arrays(np.random.get_state(legacy=False)),
    }


def _convert_arrays(state: Any) -> Any:
    """Replaces the arrays in a NumPy generator's state with lists, which load without pickle."""
    if isinstance(state, dict):
        return {key: _convert_arrays(item) for key, item in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def _set_random_state(state: _RandomState) -> None:
    torch.set_rng_state(state["cpu"])
    random.setstate(state["python"])
    if numpy_state := state.get("numpy"):
        generators: Any = np.random  # its stubs lack the next two functions
        if (name := numpy_state["bit_generator"]) != type(generators.get_bit_generator()).__name__:
            generators.set_bit_generator(getattr(generators, name)())
        generators.set_state(numpy_state)
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])

"""Selects the files that `from_pretrained` would read from a path or a Hub name, and opens them."""

import glob
import json
import os
import pickle
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from shardwright.errors import ShardingError
from shardwright.training import hf_weights, peft_adapters
from shardwright.training.stored_tensors import InMemory

_INDEX_SUFFIX = ".index.json"
_TRANSFORMERS_NAMES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_DIFFUSERS_NAMES = (  # unlike transformers, diffusers prefers the index
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.bin.index.json",
    "diffusion_pytorch_model.bin",
)
_COMMIT_HASH = re.compile(r"[0-9a-f]{40}")
_SHARD_SUFFIX = re.compile(r"-\d+-of-\d+")


class Repository:
    """A local directory, or one commit on the Hugging Face Hub given as `name[@revision]`."""

    def __init__(self, source: str) -> None:
        self.directory = Path(source).expanduser()
        self.is_local = self.directory.exists()
        self.name, self._revision = str(self.directory), ""
        if not self.is_local:
            self.name, _, self._revision = source.partition("@")
            self._download([hf_weights.CONFIG_NAME, hf_weights.GENERATION_CONFIG_NAME])

    def find_files(self, names: Sequence[str]) -> list[Path]:
        """Returns the paths of those of `names` that exist, downloading them if necessary."""
        for name in names:
            if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
                raise ShardingError(f"{self.name} names the file {name!r}, which is outside it.")
        if names and not self.is_local:
            self._download(names)
        return [path for name in names if (path := self.directory / name).is_file()]

    def _download(self, names: Sequence[str]) -> None:
        try:
            import huggingface_hub

            patterns = list(map(glob.escape, names))
            self.directory = Path(
                huggingface_hub.snapshot_download(
                    self.name, revision=self._revision or None, allow_patterns=patterns
                )
            )
        except (ImportError, OSError, ValueError) as error:
            raise ShardingError(
                f"{self.name!r} is neither an existing path nor a model on the Hub: {error}"
            ) from error
        if _COMMIT_HASH.fullmatch(self.directory.name):  # a branch may move between downloads
            self._revision = self.directory.name


@dataclass
class WeightFiles:
    """The files that one value of `weights` resolves to."""

    base_paths: list[Path] = field(default_factory=list)
    repository: Repository | None = None  # of `base_paths`, unless `weights` is a file
    adapters: dict[str, tuple[Path, Path]] = field(default_factory=dict)  # config and tensors
    problems: list[str] = field(default_factory=list)  # errors, unless `strict=False`

    def list_paths(self) -> list[Path]:
        """Returns every file whose contents affect the loaded model."""
        config_names = hf_weights.CONFIG_NAME, hf_weights.GENERATION_CONFIG_NAME
        configs = [path.with_name(name) for path in self.base_paths[:1] for name in config_names]
        adapter_paths = [path for paths in self.adapters.values() for path in paths]
        return [*self.base_paths, *filter(Path.is_file, configs), *adapter_paths]


def resolve_files(
    model: nn.Module, weights: str | os.PathLike[str], needs_base_weights: bool
) -> WeightFiles:
    """With `needs_base_weights`, an adapter without base weights leads to the model it names."""
    if not os.fspath(weights):
        raise ShardingError("weights is an empty string. Pass a path, a Hub name or None.")
    if (path := Path(weights).expanduser()).is_file():
        return WeightFiles([path])
    repository, files = Repository(os.fspath(weights)), WeightFiles()
    _find_adapters(model, repository, files)
    adapter_configs = [read_json(config_path) for config_path, _ in files.adapters.values()]
    adapter_config = adapter_configs[0] if adapter_configs else {}
    base_name = adapter_config.get("base_model_name_or_path")
    if repository.is_local or not base_name:
        _find_base_weights(model, repository, files)
    if not files.base_paths and base_name and needs_base_weights:
        revision = None if Path(base_name).exists() else adapter_config.get("revision")
        repository = Repository(f"{base_name}@{revision}" if revision else base_name)
        _find_base_weights(model, repository, files)
    if not files.base_paths and (needs_base_weights or not files.adapters):
        details = " ".join(files.problems)
        raise ShardingError(
            f"{repository.name} has no model weights, such as model.safetensors. {details}".strip()
        )
    return files


def _find_adapters(model: nn.Module, repository: Repository, files: WeightFiles) -> None:
    """`peft` saves the adapter "default" at the top level, and any other in a subdirectory."""
    names = list(peft_adapters.get_configs(model))
    for subdirectory in (*(name for name in names if name != "default"), ""):
        file_names = [str(PurePath(subdirectory, name)) for name in peft_adapters.FILE_NAMES]
        paths = repository.find_files(file_names[:2])
        paths = paths if len(paths) != 1 else repository.find_files(file_names)
        if not paths:
            continue
        unassigned = [name for name in names if name not in files.adapters]
        is_default = "default" in unassigned
        if not subdirectory and not is_default and len(unassigned) != 1:
            files.problems.append(
                f"{paths[0]} belongs to an adapter, but the model has "
                f"{f'the adapters {names}' if names else 'none'}. Add the adapter before sharding."
            )
        elif len(paths) < 2 or paths[0].suffix != ".json":
            raise ShardingError(f"{paths[0]} is only part of an adapter: expected {file_names}.")
        else:
            name = subdirectory or ("default" if is_default else unassigned[0])
            files.adapters[name] = paths[0], paths[1]


def _find_base_weights(model: nn.Module, repository: Repository, files: WeightFiles) -> None:
    base = peft_adapters.base_of(model)
    names: Sequence[str] = (*_TRANSFORMERS_NAMES, *_DIFFUSERS_NAMES)
    if hf_weights.is_diffusion_model(base):
        names = _DIFFUSERS_NAMES
    elif hf_weights.is_pretrained_model(base):
        explicit_name = hf_weights.read_config(repository.directory).get("transformers_weights")
        names = [explicit_name] if explicit_name else _TRANSFORMERS_NAMES
    entry = next((path for name in names for path in repository.find_files([name])), None)
    if entry:
        paths = _expand_index(repository, entry)
        if missing := [path for path in paths if not path.is_file()]:
            raise ShardingError(f"{entry} names {missing[0].name}, which does not exist.")
        if repository.is_local and (alternative := _find_alternative(repository, entry, paths)):
            files.problems.append(
                f"{repository.directory} holds two complete sets of weights, {entry.name} and "
                f"{alternative.name}, of which from_pretrained reads the first. Delete one."
            )
    else:
        all_paths = sorted(repository.directory.glob("*.safetensors"))
        paths = [path for path in all_paths if path.name not in peft_adapters.FILE_NAMES]
        if shards := [path for path in paths if _SHARD_SUFFIX.search(path.name)]:
            files.problems.append(f"{shards[0]} is a shard of a checkpoint that has no index.")
    if paths:
        extra_names = getattr(type(getattr(base, "config", None)), "extra_files", ())
        files.base_paths = list(dict.fromkeys([*paths, *repository.find_files(extra_names)]))
        files.repository = repository


def _find_alternative(repository: Repository, entry: Path, paths: list[Path]) -> Path | None:
    """Returns the index beside a single file, or the reverse, if it is other complete weights."""
    name = entry.name.removesuffix(_INDEX_SUFFIX)
    alternative = entry.with_name(name + _INDEX_SUFFIX if name == entry.name else name)
    if not alternative.is_file():
        return None
    other_paths = _expand_index(repository, alternative)
    is_complete = all(map(Path.is_file, other_paths))
    return alternative if is_complete and set(paths).isdisjoint(other_paths) else None


def _expand_index(repository: Repository, entry: Path) -> list[Path]:
    if not entry.name.endswith(_INDEX_SUFFIX):
        return [entry]
    names = read_shard_names(entry)
    repository.find_files(names)
    return [repository.directory / name for name in names]


def read_shard_names(index_path: Path) -> list[str]:
    with _convert_read_errors(index_path):
        return sorted(set(map(os.fspath, read_json(index_path)["weight_map"].values())))


def read_json(path: Path) -> dict[str, Any]:
    with _convert_read_errors(path):
        return dict(json.loads(path.read_bytes()))


def open_tensors(path: Path, stack: ExitStack) -> dict[str, Any]:
    """Returns a lazy slice of each tensor in a safetensors or `torch.save` file."""
    with _convert_read_errors(path):
        if path.suffix == ".bin":
            state = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
            return {key: InMemory(x) for key, x in state.items() if isinstance(x, Tensor)}
        file = stack.enter_context(safetensors.safe_open(path, "pt"))
        return {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118


@contextmanager
def _convert_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        AttributeError,
        EOFError,
        KeyError,
        OSError,
        RuntimeError,
        TypeError,
        ValueError,
        pickle.PickleError,
        safetensors.SafetensorError,
    ) as error:
        if isinstance(error, ShardingError):
            raise
        raise ShardingError(f"Cannot read the weights in {path}: {error!r}") from error

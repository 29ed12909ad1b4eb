"""Writes a sharded model's weights as ordinary safetensors."""

import os
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.comm.control import SyncPoint
from shardwright.errors import ShardingError
from shardwright.model.parallelize import refuse_unfilled, sync_ranks
from shardwright.runtime.tensor.sharded import ShardedTensor
from shardwright.runtime.tensor.slabs import is_stack, read_slab, slabs_of
from shardwright.training import export_directory, hf_conversions, hf_weights, peft_adapters
from shardwright.training.data import gather
from shardwright.utils.trees import map_tensors

T = TypeVar("T")
FILE_BYTES = 2 << 30
_MOST_GATHERED = 1 << 28  # bytes


def export(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    file_bytes: int = FILE_BYTES,
) -> None:
    """Writes a folder that `from_pretrained`, or `materialize`, opens. Every rank calls this.

    The first rank holds about `file_bytes` of weights at a time. With `dtype`, floating-point
    weights are stored in that. Earlier weights under the same file names, and an earlier export's
    adapter, are replaced. No other file is deleted.
    """
    write_folder(model, folder, dtype, file_bytes, keeps_adapter=False)


def write_folder(
    model: nn.Module,
    folder: str | os.PathLike[str],
    dtype: torch.dtype | None,
    file_bytes: int,
    keeps_adapter: bool,
    state: Mapping[str, Tensor] | None = None,
) -> None:
    """`keeps_adapter` is for one that is in the folder already. `state` has values to write in
    place of the model's own."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    model = torch_private.uncompiled(model)
    control = sync_ranks(model, SyncPoint.EXPORT)
    refuse_unfilled(model)
    if not (dtype is None or (isinstance(dtype, torch.dtype) and dtype.is_floating_point)):
        raise ShardingError(f"dtype must be a floating-point torch.dtype, not {dtype!r}.")
    peft_adapters.refuse_unless_exportable(model)
    target = Path(folder).expanduser()
    base, weights = peft_adapters.base_of(model), {}
    adapter: dict[str, Tensor] = {}
    seen: set[int] = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if peft_adapters.is_adapter(model, name):
            adapter[name] = tensor
        elif isinstance(tensor, Tensor) and id(tensor) not in seen:  # a tied weight is stored once
            seen.add(id(tensor))
            weights[peft_adapters.base_name(model, name)] = state[name] if state else tensor
    groups = hf_conversions.published_groups(base, {name: x.shape for name, x in weights.items()})
    files = _into_files(weights, groups or [[name] for name in weights], file_bytes)
    stem = hf_weights.file_stem(base)
    names = export_directory.get_file_names(stem, len(files))
    removes_adapter = not (keeps_adapter or adapter)

    def on_first(work: Callable[..., object], *args: object) -> None:
        def guarded() -> None:
            try:
                work(*args) if control.is_first else None
            except (OSError, SafetensorError) as error:
                raise ShardingError(f"Cannot export to {target}: {error}") from error

        control.raise_on_all(guarded)

    def gathered(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return {
            key: _on_host(
                x.detach(), control.is_first, dtype if isinstance(x, nn.Parameter) else None
            )
            for key, x in tensors.items()
        }

    def write(tensors: dict[str, Tensor], name: str) -> None:
        tensors = hf_conversions.as_published(base, tensors) if groups else tensors
        index.update(dict.fromkeys(tensors, name))
        save_file(tensors, staging[0] / name, export_directory.FILE_METADATA)

    def create_staging_directory() -> None:
        if removes_adapter:
            export_directory.check_no_foreign_adapter(target)
        staging.append(stack.enter_context(export_directory.create_staging_directory(target)))

    def publish() -> None:
        peft_adapters.save(model, adapter, staging[0], export_directory.FILE_METADATA)
        hf_weights.save_config(base, staging[0], dtype)
        export_directory.publish_files(staging[0], stem, index, removes_adapter)
        stack.close()

    staging: list[Path] = []  # on the first rank, as is the index
    index: dict[str, str] = {}
    with ExitStack() as stack:
        on_first(create_staging_directory)
        for name, tensors in zip(names, files, strict=True):
            on_first(write, gathered(tensors), name)
        adapter = gathered(adapter)
        on_first(publish)


def _into_files(
    weights: dict[str, Tensor], groups: list[list[str]], file_bytes: int
) -> list[dict[str, Tensor]]:
    files: list[dict[str, Tensor]] = [{}]
    room = file_bytes
    for group in groups:
        size = sum(weights[name].nbytes for name in group)
        if files[-1] and size > room:
            files.append({})
            room = file_bytes
        files[-1].update((name, weights[name]) for name in group)
        room -= size
    return files


def on_first_host(item: T, is_first: bool, spill_directory: Path | None = None) -> T:
    """With each sharded tensor whole on the first rank's host, and empty on the others'.

    With `spill_directory`, those tensors are memory-mapped from files in it.
    """

    made: dict[int, Tensor] = {}  # so that tied weights stay one

    def whole(x: Tensor) -> Tensor:
        if id(x) not in made:
            path = spill_directory and spill_directory / str(len(made))
            is_sharded = isinstance(x, DTensor)
            made[id(x)] = _on_host(x.detach(), is_first, path=path) if is_sharded else x.detach()
        return made[id(x)]

    return map_tensors(whole, item, lambda x: not isinstance(x, (Tensor, dict, list, tuple)))


def _on_host(
    x: Tensor, keeps: bool, dtype: torch.dtype | None = None, path: Path | None = None
) -> Tensor:
    """Empty unless this rank `keeps` it. A large stack of experts is never whole on a device."""
    dtype = dtype if dtype and x.is_floating_point() else x.dtype
    if path and keeps and x.numel():
        whole = torch.from_file(str(path), True, x.numel(), dtype=dtype, device="cpu").view(x.shape)
    else:
        whole = torch.empty(x.shape if keeps else 0, dtype=dtype, device="cpu")
    in_slabs = isinstance(x, ShardedTensor) and is_stack(x) and x.nbytes > _MOST_GATHERED
    for slab in slabs_of(x) if in_slabs else [None]:
        part = gather(x) if slab is None else read_slab(x, slab)  # type: ignore[arg-type]
        if keeps:
            (whole if slab is None else whole[slab.start : slab.stop]).copy_(part)
    return whole

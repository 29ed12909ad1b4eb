"""Megatron's styles: each fixes how some weights are stored, and the search does the rest."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard

from shardwright.comm.mesh_context import MeshContext
from shardwright.comm.meshes import describe_mesh
from shardwright.compat.local_inputs import rows_of_each_rank
from shardwright.errors import ShardingError, unknown
from shardwright.layout.placements import REPLICATE, DTensorDims
from shardwright.model.options import Options
from shardwright.model.parallelize import parse_for_sharding
from shardwright.model.sharded_model import ShardedModel
from shardwright.params.shard import named_parameters

SplitDims = Iterator[tuple[nn.Parameter | None, int]]


class ParallelStyle:
    """Says along which dims a module's weights are stored split."""

    def split_dims(self, module: nn.Module) -> SplitDims:
        """Parameters of `module`, each with the dim along which to store it split."""
        raise NotImplementedError


class ColwiseParallel(ParallelStyle):
    """Splits a linear layer or an embedding by its output features."""

    def split_dims(self, module: nn.Module) -> SplitDims:
        if isinstance(module, nn.Linear):
            yield from ((module.weight, 0), (module.bias, 0))  # type: ignore[misc]
        elif isinstance(module, nn.Embedding):
            yield module.weight, 1  # type: ignore[misc]


class RowwiseParallel(ParallelStyle):
    """Splits a linear layer by its input features, or an embedding by its vocabulary."""

    def split_dims(self, module: nn.Module) -> SplitDims:
        if isinstance(module, (nn.Linear, nn.Embedding)):
            yield module.weight, int(isinstance(module, nn.Linear))  # type: ignore[misc]


class PairwiseParallel(ParallelStyle):
    """Splits linear layers in turn by columns and by rows, and attention by heads."""

    def split_dims(self, module: nn.Module) -> SplitDims:
        if isinstance(module, nn.MultiheadAttention):
            for name, parameter in module.named_parameters(recurse=False):
                yield parameter, 2 if name in ("bias_k", "bias_v") else 0
            yield from RowwiseParallel().split_dims(module.out_proj)
            return
        layers = [child for child in module.children() if isinstance(child, nn.Linear)]
        for first, second in zip(layers[::2], layers[1::2], strict=False):
            yield from ColwiseParallel().split_dims(first)
            yield from RowwiseParallel().split_dims(second)
        for child in module.children():
            yield from self.split_dims(child)


class SequenceParallel(PairwiseParallel):
    """As `PairwiseParallel`, but each rank passes, and gets back, its own rows of dim 0."""


def parallelize_module(
    module: nn.Module,
    device_mesh: DeviceMesh,
    parallelize_plan: ParallelStyle | Mapping[str, ParallelStyle],
) -> nn.Module:
    """Shards `module` in place along a mesh of one axis, and returns it.

    `parallelize_plan` is a style, or a dict from globs over submodule names to styles. Parameters
    are `DTensor`s at once; forward is captured at its first call.
    """
    mesh_ctx, axes = MeshContext.of(device_mesh), describe_mesh(device_mesh)
    mesh_ctx.settle_device()
    by_rows = isinstance(parallelize_plan, SequenceParallel)

    def check() -> Options:
        if len(axes) != 1:
            raise ShardingError(f"Styles need a mesh of one axis, not {axes}. Pick one by name.")
        given = {"out_placements": [Shard(0)] if by_rows else None}
        parsed = parse_for_sharding(module, mesh_ctx, given)
        stored = _stored(module, parallelize_plan)
        return replace(parsed, roles=dict.fromkeys(axes, "styled"), stored=stored)

    options = mesh_ctx.control.raise_on_all(check)
    shapes = {f"'{n}'": (list(p.shape), options.stored[n]) for n, p in named_parameters(module)}
    mesh_ctx.control.require_same(shapes, "Build the same module, with the same styles, on all.")
    from_parts = partial(rows_of_each_rank, mesh_ctx) if by_rows else None
    ShardedModel(module, mesh_ctx, options, from_parts=from_parts).install(example=None)
    return module


def _stored(
    module: nn.Module, plan: ParallelStyle | Mapping[str, ParallelStyle]
) -> dict[str, DTensorDims]:
    modules = dict(module.named_modules(remove_duplicate=False))
    names = {id(parameter): name for name, parameter in named_parameters(module)}
    chosen: dict[str, tuple[str, int]] = {}
    for pattern, style in (plan if isinstance(plan, Mapping) else {"": plan}).items():
        if not isinstance(style, ParallelStyle):
            raise ShardingError(
                f"{style!r} is not one of shardwright's styles, such as ColwiseParallel()."
            )
        if pattern and isinstance(style, SequenceParallel):
            raise ShardingError("SequenceParallel changes what the module takes: pass it alone.")
        # As in torch, a `*` stays within one part of the path.
        matches = [
            n
            for n in modules
            if n.count(".") == pattern.count(".")
            and fnmatchcase(n, pattern)
            and bool(n) == bool(pattern)
        ]
        if not matches:
            raise unknown("No module matches the pattern", pattern, filter(None, modules))
        for match in matches:
            found = [
                (names[id(p)], dim) for p, dim in style.split_dims(modules[match]) if p is not None
            ]
            if not found:
                kind = type(modules[match]).__name__
                raise ShardingError(
                    f"{type(style).__name__} finds nothing to split in the {kind} '{match}'."
                )
            for name, dim in found:
                other, earlier = chosen.setdefault(name, (pattern, dim))
                if earlier != dim:
                    raise ShardingError(
                        f"The styles for {other!r} and {pattern!r} disagree on '{name}'."
                    )
    return {name: (chosen[name][1] if name in chosen else REPLICATE,) for name in names.values()}

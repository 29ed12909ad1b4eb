"""Refuses tensors that share memory in a way that sharding would silently undo."""

from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.errors import ShardingError
from shardwright.ir.graph import Graph
from shardwright.ir.ops import Source


def _span(tensor: Tensor) -> range:
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    first = int(tensor.storage_offset())
    return range(first * tensor.itemsize, (first + last + 1) * tensor.itemsize)


def refuse_overlap(
    tensors: Mapping[str, Tensor], changing: Collection[str], read: Collection[str]
) -> None:
    """A tensor that is `read` must not lie in the memory of another that is `changing`."""
    by_storage: dict[int, list[str]] = defaultdict(list)
    for name, x in tensors.items():
        if not isinstance(x, DTensor) and x.layout == torch.strided and x.numel():
            by_storage[torch_private.storage_id(x)].append(name)
    for names in (names for names in by_storage.values() if len(names) > 1):
        spans = {name: _span(tensors[name]) for name in names}
        for one in (name for name in names if name in changing):
            for other in (name for name in names if name in read and name != one):
                if max(spans[one].start, spans[other].start) < min(
                    spans[one].stop, spans[other].stop
                ):
                    raise ShardingError(
                        f"'{other}' shares memory with '{one}', and would stop following it once "
                        "sharded. Take the view inside forward; to tie weights, assign the "
                        "parameter itself and not its data."
                    )


def refuse_shared_state(graph: Graph) -> None:
    sources = [node for node in graph.nodes if isinstance(node.op, Source) and node.op.read]
    names = {node.results[0]: node.source.name for node in sources}
    used = {value for node in graph.nodes for value in node.operands} | set(graph.outputs)
    written = {source for source, _ in graph.writes}
    changing = {
        name
        for v, name in names.items()
        if v in written or (v.node.is_parameter and v.node.source.tensor().requires_grad)
    }
    tensors = {name: value.node.source.tensor() for value, name in names.items()}
    refuse_overlap(tensors, changing, {name for value, name in names.items() if value in used})

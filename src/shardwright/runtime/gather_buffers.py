"""Which gathered weights of a `ParameterGroup` share an allocation."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from math import prod
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.layout.redistribute import Move

if TYPE_CHECKING:
    from shardwright.runtime.parameter_group import ParameterSpec

_MAX_POOLED_BYTES = 1 << 20  # of one weight; larger ones are freed on their own
_ALIGNMENT_BYTES = 16  # that Inductor's kernels assume of their inputs


class GatherBuffers:
    """Merged weights lie side by side. Small ones share one buffer, which saves host time."""

    def __init__(
        self, specs: Sequence["ParameterSpec"], stored_dtypes: Sequence[torch.dtype]
    ) -> None:
        self.cast_indices = [i for i, x in enumerate(specs) if x.compute_dtype != stored_dtypes[i]]
        matrices: dict[int, list[int]] = defaultdict(list)
        for index, spec in enumerate(specs):
            matrices[index if spec.merge_index is None else spec.merge_index].append(index)
        buffers: dict[Hashable, list[int]] = defaultdict(list)
        for first, members in matrices.items():
            spec = specs[first]
            is_copied = any(specs[index].is_copied(stored_dtypes[index]) for index in members)
            if all(_is_poolable(specs[index]) for index in members):
                buffers[spec.compute_dtype, spec.is_saved] += members
            elif (
                is_copied and len(members) > 1 and all(prod(specs[i].local_shape) for i in members)
            ):
                buffers[first] = members
        self._weight_count = len(specs)
        self._buffers = []
        for members in buffers.values():
            templates = [torch.empty(specs[i].local_shape, device="meta") for i in members]
            length = sum(template.numel() for template in templates)
            self._buffers.append((members, templates, length, specs[members[0]].compute_dtype))

    def allocate_outputs(self, device: torch.device) -> list[Tensor | None]:
        """Returns the memory of each weight, or None where the gather allocates it."""
        outputs: list[Tensor | None] = [None] * self._weight_count
        for members, templates, length, dtype in self._buffers:
            buffer = torch.empty(length, dtype=dtype, device=device)
            for index, x in zip(members, torch_private.split_flat(buffer, templates), strict=True):
                outputs[index] = x
        return outputs


def _is_poolable(spec: "ParameterSpec") -> bool:
    """Whether the weight is small, and an all-gather writes it directly to its output."""
    steps = spec.redistribution.forward
    byte_count = prod(spec.local_shape) * spec.compute_dtype.itemsize
    is_direct = bool(steps) and steps[-1].move is Move.ALL_GATHER and steps[-1].in_order
    return is_direct and 0 < byte_count <= _MAX_POOLED_BYTES and not byte_count % _ALIGNMENT_BYTES

"""One model's parameters and buffers by index, so that ranks can name them in a message."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.layout.placements import REPLICATE_PARTIAL_GRAD
from shardwright.runtime.parameter_group import ParameterGroup, ParameterSpec
from shardwright.runtime.tensor.gradient_forms import conform_gradient
from shardwright.runtime.tensor.sharded import ShardedTensor
from shardwright.runtime.tensor.sharding import Sharding, plan_local_use

_GROUP_CACHE_SIZE = 256


class ParameterTable:
    """The tensors that `root` had at the last `refresh`. Every rank has them in one order."""

    def __init__(self, root: nn.Module, mesh_ctx: MeshContext) -> None:
        self._root, self._mesh_ctx = root, mesh_ctx
        self.model_id: int | None = None  # set by the `Coordinator`
        self.parameters: list[Tensor] = []
        self.is_replicated = False
        self._indices: dict[int, int] = {}
        self._buffer_slots: list[tuple[dict[str, Tensor], str]] = []
        self._synchronized_buffers: list[tuple[Tensor, int | None]] = []
        self._get_group = lru_cache(_GROUP_CACHE_SIZE)(self._build_group)

    def refresh(self) -> None:
        """Every rank calls this. A parameter that was added later takes rank 0's values."""
        named = [
            (name, parameter)
            for name, parameter in nn.Module.named_parameters(self._root)
            if isinstance(parameter, nn.Parameter)
        ]
        self._mesh_ctx.control.require_same(
            {repr(name): (list(x.shape), x.dtype, type(x) is ShardedTensor) for name, x in named},
            "Every rank must have the same model.",
        )
        for _, parameter in named:
            if isinstance(parameter, ShardedTensor):
                if parameter.requires_grad:
                    conform_gradient(parameter)
            elif id(parameter) not in self._indices and not parameter.is_meta:
                parameter.data = self._mesh_ctx.broadcast_tensor(parameter)
        self.parameters = [parameter for _, parameter in named]
        self._indices = {id(parameter): index for index, parameter in enumerate(self.parameters)}
        self.is_replicated = all(self._get_sharding(x).is_replicated for x in self.parameters)
        holders = map(torch_private.own_buffers, nn.Module.modules(self._root))
        self._buffer_slots = [(x, key) for x in holders for key in x if x[key] is not None]
        self._synchronized_buffers = self._list_buffer_versions()

    def has_parameters(self, tensors: Iterable[Tensor]) -> bool:
        return all(id(tensor) in self._indices for tensor in tensors)

    def get_indices(self, parameters: Iterable[Tensor]) -> list[int]:
        try:
            return [self._indices[id(parameter)] for parameter in parameters]
        except KeyError:
            raise ShardingError(
                'With batch="local", every weight must be an nn.Parameter that the model has '
                "before the call. Tensors from torch.func.functional_call are not supported."
            ) from None

    def _get_sharding(self, parameter: Tensor) -> Sharding:
        is_sharded = isinstance(parameter, ShardedTensor)
        return parameter.sharding if is_sharded else Sharding.replicated(self._mesh_ctx)  # type: ignore[attr-defined]

    def get_group(
        self, parameters: Sequence[Tensor], dtypes: Sequence[torch.dtype | None]
    ) -> ParameterGroup:
        """Returns a group that gathers the full weights, and averages gradients, in `dtypes`."""
        return self._get_group(
            tuple(
                (self._get_sharding(x).dims, tuple(x.shape), dtype or x.dtype)
                for x, dtype in zip(parameters, dtypes, strict=True)
            )
        )

    def _build_group(self, members: Sequence[tuple]) -> ParameterGroup:
        layout = (REPLICATE_PARTIAL_GRAD,) * len(self._mesh_ctx.shape)
        specs = []
        for dims, shape, dtype in members:
            plan = plan_local_use(dims, shape, self._mesh_ctx)
            specs.append(ParameterSpec(plan, layout, shape, dtype, dtype, False, True))
        return ParameterGroup(specs)

    def _list_buffer_versions(self) -> list[tuple[Tensor, int | None]]:
        buffers = [holder.get(key) for holder, key in self._buffer_slots]
        return [(x, None if x is None else torch_private.version(x)) for x in buffers]  # type: ignore[misc]

    def has_changed_buffers(self) -> bool:
        pairs = zip(self._list_buffer_versions(), self._synchronized_buffers, strict=True)
        return any(new[0] is not old[0] or new[1] != old[1] for new, old in pairs)

    def broadcast_buffers(self) -> None:
        """Gives every rank rank 0's values, except of a buffer whose size differs between ranks."""
        buffers = [buffer for buffer, _ in self._list_buffer_versions()]
        sizes = [
            -1 if x is None or x.is_meta or isinstance(x, DTensor) else x.nbytes for x in buffers
        ]
        maxima = self._mesh_ctx.control.largest([*sizes, *(-size for size in sizes)])
        count = len(buffers)
        selected = [
            buffer.data
            for index, buffer in enumerate(buffers)
            if 0 < maxima[index] == -maxima[count + index]
        ]
        for dtype in dict.fromkeys(buffer.dtype for buffer in selected):
            targets = [buffer for buffer in selected if buffer.dtype == dtype]
            flat = torch.cat([x.reshape(-1).to(self._mesh_ctx.device) for x in targets])
            sources = torch_private.split_flat(self._mesh_ctx.broadcast_tensor(flat), targets)
            torch_private.copy_all(targets, sources)
        self._synchronized_buffers = self._list_buffer_versions()

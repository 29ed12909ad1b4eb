"""The head and tail of a call. They are small, and every rank runs them on whole tensors."""

from collections.abc import Sequence
from contextlib import ExitStack

import torch
from torch import Tensor

from shardwright.comm.mesh_context import MeshContext
from shardwright.ir.graph import Node, Value, fill
from shardwright.layout.placements import DTensorDims
from shardwright.layout.sizes import substitute
from shardwright.lower.instructions import Symbols
from shardwright.runtime.comm_steps import CommStep
from shardwright.runtime.redistribute import Redistribution, redistribute
from shardwright.runtime.replicas import synchronizing_steps
from shardwright.runtime.rng import seeded
from shardwright.runtime.tensor.sharded import ShardedTensor, from_local
from shardwright.runtime.tensor.sharding import Sharding
from shardwright.utils.trees import leaves, map_leaves


class Values:
    """The tensors of the whole graph during one call. Some are split, until they are read."""

    def __init__(self, mesh_ctx: MeshContext, symbols: Symbols, seed: int) -> None:
        self._mesh_ctx, self._symbols, self._seed = mesh_ctx, symbols, seed
        self.known: dict[Value, Tensor] = {}
        self._whole: dict[Value, Tensor] = {}

    def put(self, value: Value, local: Tensor, dims: DTensorDims | None) -> None:
        shape = [substitute(size, self._symbols) for size in value.shape]
        is_split = dims and not Sharding(self._mesh_ctx, dims).is_replicated
        self.known[value] = (
            from_local(local, shape, dims, self._mesh_ctx) if dims and is_split else local
        )

    def whole(self, value: Value) -> Tensor:
        if value not in self._whole:
            x = self.known[value]
            x = (x.full_tensor() if isinstance(x, ShardedTensor) else x).to(value.dtype)
            if value.node.is_parameter and x.requires_grad and x.is_cuda:
                x = redistribute(Redistribution((), self.synchronizing(x)), x)
            self._whole[value] = x
        return self._whole[value]

    def synchronizing(self, x: Tensor) -> tuple[CommStep, ...]:
        """Every rank works out whole values for itself, and a GPU may round them its own way."""
        return synchronizing_steps(x.shape, range(len(self._mesh_ctx.shape)), self._mesh_ctx)

    def run(self, nodes: Sequence[Node], salt: int) -> None:
        device = self._mesh_ctx.device
        for number, node in enumerate(nodes):
            given = fill(node, map(self.whole, node.operands))
            args, kwargs = map_leaves(lambda x: substitute(x, self._symbols), given)
            with ExitStack() as stack:
                if node.random:
                    stack.enter_context(seeded(device, self._seed, salt, number))
                if node.autocast:
                    stack.enter_context(
                        torch.autocast(device.type, node.autocast, cache_enabled=False)
                    )
                made = [
                    x for x in leaves([node.function(*args, **kwargs)]) if isinstance(x, Tensor)
                ]
            self.known.update(zip(node.results, made, strict=False))

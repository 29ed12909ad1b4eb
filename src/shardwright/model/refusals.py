"""Clear errors for what a sharded model cannot honour, where torch would be silent or obscure."""

import sys
import traceback
from collections import OrderedDict
from typing import NoReturn

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from torch.utils.module_tracker import ModuleTracker

from shardwright import torch_private
from shardwright.errors import ShardingError
from shardwright.ir.graph import Graph, Value


def refuse_resizing(model: nn.Module) -> None:
    """It would fail on one rank, with the others waiting."""
    if hasattr(type(model), "resize_token_embeddings"):
        vars(model)["resize_token_embeddings"] = _refuse_resizing


def _refuse_resizing(*args: object, **kwargs: object) -> NoReturn:
    raise ShardingError("Resize the embeddings before sharding the model.")


def intermediate_outputs(graph: Graph) -> list[int]:
    """The outputs that forward also goes on to use. What is returned of them is a side branch."""
    used = {v for n in graph.nodes if any(r.requires_grad for r in n.results) for v in n.operands}
    return [i for i, value in enumerate(graph.outputs) if value.requires_grad and value in used]


def refuse_gradient_hooks(output: Tensor) -> None:
    vars(output).update(register_hook=_refuse_hook, retain_grad=_refuse_hook)


def _refuse_hook(*_: object) -> RemovableHandle:
    """torch's `ModuleTracker`, which `FlopCounterMode` uses, reads no gradient and gets no hook."""
    stack = traceback.walk_stack(sys._getframe())
    if any(frame.f_globals.get("__name__") == ModuleTracker.__module__ for frame, _ in stack):
        return RemovableHandle(OrderedDict())
    raise ShardingError(
        "Forward went on to use this tensor, and the copy that it returned does not see those "
        "gradients. Call register_hook inside forward, or in a forward hook on the submodule."
    )


def id_limits(graph: Graph) -> dict[int, int]:
    """For each input that is looked up in an embedding, how many rows that has."""
    limits: dict[int, int] = {}
    for node in graph.nodes:
        if node.op is torch.ops.aten.embedding.default:
            ids: Value = node.operands[1]
            while ids.node.op is torch.ops.aten.reshape.default:
                ids = ids.node.operands[0]
            if ids in graph.inputs and type(rows := node.operands[0].shape[0]) is int:
                limits[graph.inputs.index(ids)] = rows
    return limits


def check_ids(name: str, ids: Tensor, rows: int) -> None:
    """Otherwise only the rank that gets the bad id would raise, in the middle of a step."""
    ids = torch_private.piece_of(ids)
    if ids.is_cpu and ids.numel():
        with torch_private.no_modes():
            for extreme in map(int, ids.aminmax()):
                if not 0 <= extreme < rows:
                    raise ShardingError(
                        f"{name!r} has the id {extreme}, but its embedding has {rows} rows."
                    )

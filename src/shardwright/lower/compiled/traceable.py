"""Which steps a compiled graph can hold. All others run eagerly, between graphs."""

from collections.abc import Callable

import sympy
import torch

from shardwright.ir.graph import Value
from shardwright.ir.ops import Attention
from shardwright.layout.placements import FactorShard
from shardwright.layout.sizes import depends_on_data
from shardwright.lower.compute_steps import LITERAL_TYPES, select_kernel
from shardwright.planner.spmd_program import Compute, Redistribute, Slot, Step
from shardwright.torch_private import OpOverload
from shardwright.utils.trees import leaves

aten = torch.ops.aten


def is_traceable(step: Step, may_be_empty: Callable[[Slot], bool]) -> bool:
    """Gives the same answer on all ranks."""
    if any(scope.is_selective for scope in step.scopes):  # its policy must see each op
        return False
    for slot in (*step.operands, *step.results):
        value = slot.value
        if value.on_host or value.dtype.is_complex or may_be_empty(slot):
            return False
        if any(map(depends_on_data, value.shape)):
            return False
    if isinstance(step, Redistribute):
        return not step.of_parameters
    node = step.node
    if step.rule is None or node.reveals or node.autocast or node.placements:
        return False
    if isinstance(node.op, Attention):
        layouts = (slot.layout for slot in step.operands[:2])
        splits_tokens = any(isinstance(p, FactorShard) and p.dim == 2 for x in layouts for p in x)
        return not node.op.dropout and not splits_tokens
    if not isinstance(node.op, OpOverload) or node.op.namespace != "aten" or select_kernel(step):
        return False
    if node.op is aten.embedding.default:  # Inductor's backward adds in float32, at twice the size
        return False
    if node.random and not is_dropout(step):
        return False
    return all(map(_is_graph_argument, leaves((node.args, node.kwargs))))


def is_dropout(step: Compute) -> bool:
    node = step.node
    if node.op is not aten.dropout.default or not node.random:
        return False
    return type(probability := node.named()["p"]) is float and probability < 1


def _is_graph_argument(item: object) -> bool:
    if isinstance(item, sympy.Basic):
        return bool(getattr(item, "is_integer", False)) and not depends_on_data(item)
    return isinstance(item, (Value, *LITERAL_TYPES))

"""Finds the rule for a node."""

from collections.abc import Callable
from typing import TypeVar

import torch

from shardwright import torch_private
from shardwright.ir import ops
from shardwright.ir.graph import Node
from shardwright.layout.sizes import depends_on_data
from shardwright.rules.rule import Rule
from shardwright.utils.trees import leaves

Builder = Callable[[Node], Rule | None]
B = TypeVar("B", bound=Builder)

# Where sizes depend on data, only these are split: they have the arithmetic, and take any size.
_AT_ANY_SIZE = (torch.ops.aten.linear.default, torch.ops.aten.matmul.default)
BUILDERS: dict[object, Builder] = {}  # by op, its name, its class, or a `torch.Tag`


def rule_of(*targets: object) -> Callable[[B], B]:
    def register(builder: B) -> B:
        BUILDERS.update(
            {op: builder for target in targets for op in torch_private.overloads(target)}
        )
        return builder

    return register


def builder_for(node: Node) -> Builder | None:
    op = node.op.op if isinstance(node.op, ops.OnCopies) else node.op
    if isinstance(op, ops.Opaque):
        return BUILDERS.get(ops.Opaque if op.factors and not op.kind else op.kind)
    if op is node.op and torch.Tag.pointwise in getattr(op, "tags", ()):
        return BUILDERS.get(op, BUILDERS[torch.Tag.pointwise])
    if op is not node.op and not getattr(BUILDERS.get(op), "knows_copies", False):
        return None
    by_name = isinstance(op, torch_private.OpOverload) and op.name()
    return BUILDERS.get(op) or BUILDERS.get(by_name or type(op))


def on_copies_too(builder: B) -> B:
    """Marks a builder that also describes the op's `ops.OnCopies` form."""
    builder.knows_copies = True  # type: ignore[attr-defined]
    return builder


def has_rule(node: Node) -> bool:
    return builder_for(node) is not None


def find_rule(node: Node) -> Rule | None:
    """None means that the node runs replicated."""
    builder = builder_for(node)
    if builder is None or node.reveals:
        return None
    if node.has_data_dependent_shape and node.op not in _AT_ANY_SIZE:
        return None
    if any(isinstance(x, torch.Generator) for x in leaves((node.args, node.kwargs))):
        return None
    found = builder(node)
    late = found and found.resize and any(map(depends_on_data, leaves((node.args, node.kwargs))))
    return None if late else found

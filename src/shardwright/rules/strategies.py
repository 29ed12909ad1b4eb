"""A strategy gives each mesh axis one cut of an op, or none. Layouts follow from it."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from shardwright.ir.graph import Node
from shardwright.layout.placements import (
    PARTIAL,
    REPLICATE,
    REPLICATE_PARTIAL_GRAD,
    FactorShard,
    Layout,
    MeshShape,
    Placement,
    Unsharded,
    canonical,
    replicated,
)
from shardwright.layout.sizes import product, quotient
from shardwright.rules.rule import Cut, Rule

# REPLICATE runs the op alike on all ranks. So does REPLICATE_PARTIAL_GRAD, but it leaves the
# gradient's reduction to whatever made the operands, where it can share a collective.
Choice: TypeAlias = tuple[Cut, ...] | Unsharded


class Strategy(NamedTuple):
    """A choice for each axis, and the layouts that an op's tensors then have."""

    choices: tuple[Choice, ...]
    operands: tuple[Layout, ...]
    results: tuple[Layout, ...]

    def factors(self) -> set[str]:
        return {
            cut.factor for choice in self.choices if isinstance(choice, tuple) for cut in choice
        }


def run_replicated(node: Node, mesh: MeshShape) -> Strategy:
    layout = replicated(mesh)
    return Strategy(
        (REPLICATE,) * len(mesh), (layout,) * len(node.operands), (layout,) * len(node.results)
    )


def holding(layout: Layout, node: Node) -> Strategy:
    """For a node that only brings in or hands on a tensor."""
    choices = (REPLICATE,) * len(layout)
    return Strategy(choices, (layout,) * len(node.operands), (layout,) * len(node.results))


def split_of(rule: Rule, tensor: int, cut: Cut) -> FactorShard | None:
    place = rule.tensors[tensor].get(cut.factor)
    if place is None or cut.outer == cut.inner == 1:
        return place
    return FactorShard(
        place.dim, product((place.outer, cut.outer)), product((place.inner, cut.inner))
    )


def cut_of(rule: Rule, tensor: int, split: FactorShard) -> Cut | None:
    """The cut that splits the tensor so, if it lies within a factor that may be split."""
    for factor, place in rule.tensors[tensor].items():
        if place.dim == split.dim and factor not in rule.whole:
            outer, inner = quotient(split.outer, place.outer), quotient(split.inner, place.inner)
            if outer and inner and (factor not in rule.unbroken or outer == inner == 1):
                return Cut(factor, outer, inner)
    return None


def strategy(node: Node, rule: Rule, choices: Sequence[Choice], mesh: MeshShape) -> Strategy | None:
    """None if the choices do not go together."""
    if rule.accepts and not rule.accepts(choices):
        return None
    layouts = []
    count = len(node.operands)
    for tensor, value in enumerate((*node.operands, *node.results)):
        placements = [_placement(rule, tensor, tensor < count, choice) for choice in choices]
        if not value.requires_grad:
            placements = [REPLICATE if p is REPLICATE_PARTIAL_GRAD else p for p in placements]
        layout = canonical(tuple(placements), value.shape, mesh)
        if layout is None:
            return None
        layouts.append(layout)
    return Strategy(tuple(choices), tuple(layouts[:count]), tuple(layouts[count:]))


def _placement(rule: Rule, tensor: int, is_operand: bool, choice: Choice) -> Placement:
    if isinstance(choice, Unsharded):
        return choice
    for cut in choice:
        if split := split_of(rule, tensor, cut):
            return split
    factor = choice[0].factor
    if factor in rule.joined:
        return REPLICATE_PARTIAL_GRAD if is_operand else REPLICATE
    summed = factor not in rule.tensors[-1]
    return (
        PARTIAL if not is_operand or (summed and tensor in rule.addends) else REPLICATE_PARTIAL_GRAD
    )


def matching(
    node: Node, rule: Rule | None, tensor: int, layout: Layout, mesh: MeshShape
) -> Strategy:
    """The strategy that keeps as much of `layout` on one of the node's tensors as the op allows."""
    if rule is None:
        return run_replicated(node, mesh)
    cuts = [cut_of(rule, tensor, p) if isinstance(p, FactorShard) else None for p in layout]
    found = strategy(node, rule, [(cut,) if cut else REPLICATE for cut in cuts], mesh)
    return found or run_replicated(node, mesh)

"""Finds the steps that can run while a mixture's tokens travel, such as its shared experts."""

from collections.abc import Sequence

from shardwright.ir.experts import Experts
from shardwright.layout.sizes import depends_on_data
from shardwright.planner.cost.experts import dispatch_axes
from shardwright.planner.spmd_program import Compute, Redistribute, Step
from shardwright.utils.trees import leaves


def with_overlap(steps: Sequence[Step]) -> tuple[list[Step], dict[Compute, list[Step]]]:
    """The steps in a new order, and for each mixture those that now lie just before it and need
    nothing of it, nor it of them."""
    ordered, beside = list(steps), {}
    taken: set[Step] = set()
    for step in steps:
        if not (isinstance(step, Compute) and isinstance(step.node.op, Experts)):
            continue
        at = ordered.index(step)
        moved = _independent(step, ordered[:at], ordered[at + 1 :], taken)
        if step.scopes and dispatch_axes(step.strategy) and any(one.node.flops for one in moved):
            beside[step] = moved
            taken.update(moved)
            ordered = [one for one in ordered if one not in moved]
            at = ordered.index(step)
            ordered[at:at] = moved
    return ordered, beside


def _independent(
    mixture: Compute, before: list[Step], after: list[Step], taken: set[Step]
) -> list[Step]:
    around = mixture.node.scope[:-1]

    def is_near(step: Step) -> bool:
        node = step.node
        return (
            step.scopes == mixture.scopes
            and node.scope[: len(around)] == around
            and step not in taken
            and not node.reveals
        )

    def may_move(step: Step) -> bool:
        node = step.node
        if node.has_data_dependent_shape or any(map(depends_on_data, leaves(node.args))):
            return False
        if isinstance(step, Redistribute):
            return not step.of_parameters
        return getattr(node.op, "namespace", None) == "aten"

    moved: list[Step] = []
    needed, missing = set(mixture.operands), set(mixture.results)
    for step in reversed(before):
        if not is_near(step):
            break
        if may_move(step) and needed.isdisjoint(step.results):
            moved.insert(0, step)
        else:
            needed.update(step.operands)
    for step in after:
        if not is_near(step):
            break
        if may_move(step) and missing.isdisjoint(step.operands):
            moved.append(step)
        else:
            missing.update(step.results)
    return moved

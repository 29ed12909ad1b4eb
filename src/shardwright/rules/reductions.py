"""Ops that reduce dims. Only a sum, a mean or a count may be split along one of those."""

import torch

from shardwright import torch_private
from shardwright.ir.graph import Node
from shardwright.rules.registry import rule_of
from shardwright.rules.rule import Rule, dims_of, names, rule

aten = torch.ops.aten


def _reduce(node: Node, *, summed: bool, kernel: str | None = None) -> Rule | None:
    if len(node.operands) != 1:
        return None
    named, before = node.named(), names(node.operands[0])
    gone = [before[dim] for dim in dims_of(named.get("dim"), len(before))]
    after = [f if f not in gone else None for f in before if named.get("keepdim") or f not in gone]
    if any(len(result.shape) != len(after) for result in node.results):
        return None
    return rule(
        node,
        [before],
        [after] * len(node.results),
        whole=() if summed else gone,
        kernel=kernel,
        kernel_for=frozenset(gone),
    )


@rule_of(aten.sum.default, aten.sum.dim_IntList)
def summation(node: Node) -> Rule | None:
    return _reduce(node, summed=node.results[0].dtype != torch.bool)


@rule_of(aten.mean.default, aten.mean.dim)
def mean(node: Node) -> Rule | None:
    return _reduce(node, summed=True, kernel="mean")


@rule_of(aten.histc.default)
def histogram(node: Node) -> Rule | None:
    named = node.named()
    if named["min"] == named["max"]:  # the bins then depend on all the values
        return None
    return rule(node, [names(node.operands[0])], [[None]])


@rule_of(aten.amax, aten.amin, aten.argmax, aten.argmin, aten.all, aten.any, aten.prod)
@rule_of(aten.max.dim, aten.max.default, aten.min.dim, aten.min.default, aten.logsumexp)
@rule_of(aten.var, aten.std, aten.var_mean, aten.std_mean, aten.linalg_vector_norm, aten.norm)
@rule_of(*torch_private.ASSERTIONS)
def other_reduction(node: Node) -> Rule | None:
    return _reduce(node, summed=False) if node.results else None

"""Normalisations. Split along a dim that they average over, ranks gather their statistics."""

from collections.abc import Sequence
from typing import Any

import torch

from shardwright.ir import ops
from shardwright.ir.graph import Node
from shardwright.layout.sizes import quotient
from shardwright.rules.registry import on_copies_too, rule_of
from shardwright.rules.rule import Dim, Rule, Statistics, names, rule

aten = torch.ops.aten


def _gathered_statistics(kernel: str, over: Sequence[str], per: Sequence[str]) -> dict[str, Any]:
    return {
        "kernel": kernel,
        "kernel_for": frozenset(over),
        "joined": frozenset(over),
        "statistics": Statistics(tuple(per), 1 if kernel == "rms_norm" else 4, in_backward=True),
    }


@rule_of(aten.layer_norm.default, aten.rms_norm.default)
def layer_norm(node: Node) -> Rule:
    dims = names(node.operands[0])
    rows, features = dims[: -len(node.args[1])], dims[-len(node.args[1]) :]
    kernel = "layer_norm" if node.op is aten.layer_norm.default else "rms_norm"
    affine = [features] * (len(node.operands) - 1)
    return rule(node, [dims, *affine], [dims], **_gathered_statistics(kernel, features, rows))


@rule_of(aten.group_norm.default)
def group_norm(node: Node) -> Rule:
    x, groups = node.operands[0], node.args[1]
    space, members = names(len(x.shape) - 2), quotient(x.shape[1], groups)
    dims: list[Dim] = ["n", ("g", "c"), *space]
    return rule(
        node,
        [dims, *[[("g", "c")]] * (len(node.operands) - 1)],
        [dims],
        sizes={"g": groups, "c": members},
        whole=["c"],
        resize=lambda args, shapes: (args[0], shapes[0][1] // members, *args[2:]),
        **_gathered_statistics("group_norm", space, ["n", "g"]),
    )


@rule_of(aten.batch_norm.default, aten.instance_norm.default)
@on_copies_too
def batch_norm(node: Node) -> Rule | None:
    op = node.op.op if isinstance(node.op, ops.OnCopies) else node.op
    named = node.named()
    space = names(len(node.operands[0].shape) - 2)
    dims = ["n", "c", *space]
    operands = [dims, *[["c"]] * (len(node.operands) - 1)]
    results = [dims, *[["c"]] * (len(node.results) - 1)]
    if op is aten.instance_norm.default:
        return rule(node, operands, results, whole=space + ["n"] * (len(results) > 1))
    if not named["training"]:
        return rule(node, operands, results)
    return rule(node, operands, results, **_gathered_statistics("batch_norm", ["n", *space], ["c"]))

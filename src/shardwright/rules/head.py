"""The head with its loss, split by rows or by classes."""

from shardwright.ir.graph import Node
from shardwright.ir.head import HeadLoss
from shardwright.layout.sizes import product
from shardwright.rules.registry import rule_of
from shardwright.rules.rule import Dims, Rule, Statistics, rule


@rule_of(HeadLoss)
def head_loss(node: Node) -> Rule:
    x, weight = node.operands[:2]
    operands: list[Dims] = [["t", None], ["c", None], ["t"], ["c"]]
    return rule(
        node,
        operands[: len(node.operands)],
        [["t"][: len(node.results[0].shape)]],
        flops=product((2, x.shape[0], *weight.shape)),
        kernel="head_loss",
        joined=frozenset("c"),
        statistics=Statistics(("t",), 2, in_backward=False),
    )

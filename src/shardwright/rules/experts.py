"""A mixture of experts, split by tokens, by experts, or by the features inside each expert.

Where tokens alone are split they stay, and each rank needs every expert. Where experts alone are,
each rank needs every token, and gives a partial sum. An axis that splits both dispatches tokens.
"""

from shardwright.ir.experts import FIRST_STACK, Experts
from shardwright.ir.graph import Node
from shardwright.layout.sizes import product
from shardwright.rules.registry import rule_of
from shardwright.rules.rule import Cut, Rule, rule

BY_EXPERT, BY_FEATURE = Cut("e"), Cut("i")


@rule_of(Experts)
def experts(node: Node) -> Rule:
    op, tokens, held = node.experts, ["t", None], node.operands[FIRST_STACK:]
    dims = [
        ["e" if dim == 0 and position < op.stacks else None for dim in range(len(value.shape))]
        for position, value in enumerate(held)
    ]
    per_row = round(op.inner_costs.flops + op.other_costs.flops)
    made = rule(
        node,
        [*[tokens] * FIRST_STACK, *dims],
        [tokens],
        flops=product((*node.operands[1].shape, per_row)),
        addends=() if op.bias is None else (op.bias,),
        kernel="experts",
        unbroken=frozenset("e"),
        takes_empty=True,
    )
    for position, split in enumerate(op.inner):
        if split:
            made.tensors[FIRST_STACK + position]["i"] = split
            made.sizes["i"] = split.length(held[position].shape)
    made.partners = {"t": BY_EXPERT} if "e" in made.sizes else {}
    return made

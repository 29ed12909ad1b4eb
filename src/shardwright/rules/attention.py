"""Attention, split by batch, by heads or by tokens.

Splitting the queries alone gathers keys and values. Splitting both passes keys and values
around a ring. Ulysses needs no mention: it is a split by heads between two splits by tokens.
"""

from collections.abc import Sequence

from shardwright.ir import ops
from shardwright.ir.graph import Node
from shardwright.layout.sizes import product, quotient
from shardwright.rules.registry import rule_of
from shardwright.rules.rule import Cut, Rule, rule

RING = (Cut("s"), Cut("t"))


@rule_of(ops.Attention)
def attention(node: Node) -> Rule:
    query, key, value, *masks = node.operands
    group = quotient(query.shape[1], key.shape[1])
    kv_heads = "h" if group == 1 else "g"
    by_group = (Cut("h", inner=group), Cut("g"))
    queries, keys = ["b", "h", "s", None], ["b", kv_heads, "t", None]
    # Mask inputs that are not dense are small, and every rank keeps all their tokens.
    mask_dims = [
        ["b", "h", "s" if ops.is_dense(m.shape) else None, None][: len(m.shape)] for m in masks
    ]

    def accepts(choices: Sequence[object]) -> bool:
        """Query heads may be split further than KV heads, but only within a rank's KV heads."""
        on_heads = [c for c in choices if isinstance(c, tuple) and c[0].factor == "h"]
        return on_heads == sorted(on_heads, key=lambda choice: choice != by_group)

    made = rule(
        node,
        [queries, keys, keys, *mask_dims],
        [queries],
        whole=["g", "t"],
        kernel="attention",
        unbroken=frozenset("s" if group == 1 else "sh"),
        accepts=accepts,
        heads=frozenset("h"),
    )
    made.pairs = tuple(p for p in (by_group, RING) if all(cut.factor in made.sizes for cut in p))
    pairs = product((*query.shape[:3], key.shape[2], query.shape[3] + value.shape[3]))
    made.flops = pairs if node.attention.is_ordered else product((2, pairs))
    return made

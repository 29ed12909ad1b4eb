"""Ops that pick elements by index: embeddings, indexing, and losses over classes."""

import torch

from shardwright import torch_private
from shardwright.ir.graph import Node
from shardwright.rules.registry import rule_of
from shardwright.rules.rule import Dim, Dims, Rule, Statistics, names, rule

aten = torch.ops.aten


@rule_of(aten.embedding.default)
def embedding(node: Node) -> Rule:
    tokens = names(node.operands[1])
    return rule(
        node,
        [["v", "e"], tokens],
        [[*tokens, "e"]],
        whole=[*tokens, "v"] if node.named()["scale_grad_by_freq"] else (),
        flops=0,  # a matrix op to the roles, which must split its table, but with no arithmetic
        kernel="embedding",
        kernel_for=frozenset("v"),
    )


@rule_of(aten.cross_entropy_loss.default, aten.nll_loss_nd.default)
def class_loss(node: Node) -> Rule:
    """Capture has left only the form that gives a loss per position."""
    logits, target, *weight = node.operands
    positions = names(len(logits.shape) - 1)
    scores = [*positions[:1], "c", *positions[1:]]
    soft = target.dtype.is_floating_point
    has_kernel = node.op is aten.cross_entropy_loss.default and not soft
    return rule(
        node,
        [scores, scores if soft else positions, *[[None]] * len(weight)],
        [positions],
        whole=() if has_kernel else ["c"],
        kernel="cross_entropy",
        kernel_for=frozenset("c"),
        joined=frozenset("c"),
        statistics=Statistics(
            tuple(positions), 2 + bool(node.named().get("label_smoothing")), in_backward=False
        ),
    )


@rule_of(aten.index.Tensor, torch_private.UNSAFE_INDEX.Tensor)
def index(node: Node) -> Rule | None:
    source, *indices = node.operands
    if any(value.dtype in (torch.bool, torch.uint8) for value in indices):
        return None
    indexed = [dim for dim, value in enumerate(node.args[1]) if value is not None]
    before: list[Dim] = [None if d in indexed else f for d, f in enumerate(names(source))]
    kept = [factor for factor in before if factor]
    # The dims of the indices take the place of adjacent indexed dims, and otherwise come first.
    at = indexed[0] if indexed[-1] - indexed[0] < len(indexed) else 0
    picked = names(max(len(value.shape) for value in indices), "i")
    operands: list[Dims] = [before, *(names(value, "i") for value in indices)]
    return rule(node, operands, [[*kept[:at], *picked, *kept[at:]]])


@rule_of(aten.index_select.default)
def index_select(node: Node) -> Rule | None:
    source, indices = node.operands
    if not source.shape or not indices.shape:
        return None
    before: list[Dim] = [*names(source)]
    after = names(source)
    before[node.args[1]], after[node.args[1]] = None, "i"
    return rule(node, [before, ["i"]], [after])


@rule_of(aten.index_add.default, aten.index_copy.default)
def write_at_index(node: Node) -> Rule | None:
    target, indices, source = node.operands
    if not target.shape or len(source.shape) != len(target.shape):
        return None
    dims: list[Dim] = [*names(target)]
    dims[node.args[1]] = None
    return rule(node, [dims, [None] * len(indices.shape), dims], [dims])

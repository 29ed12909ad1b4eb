"""Ops that treat each element alone, and ops that make a tensor from nothing."""

import torch

from shardwright.ir import ops
from shardwright.ir.graph import Node
from shardwright.rules.registry import on_copies_too, rule_of
from shardwright.rules.rule import Rule, names, rule, shape_argument

aten = torch.ops.aten


@rule_of(torch.Tag.pointwise, ops.reshard_point, ops.overwrite)
@rule_of(aten.to, aten.detach, aten.alias, aten.clone, aten.contiguous, aten.masked_fill)
@rule_of(aten.where.self, aten.where.ScalarSelf, aten.where.ScalarOther, aten.where.Scalar)
@rule_of(aten.__and__, aten.__or__, aten.__xor__, aten.rsub, aten.floor_divide)
@rule_of(aten.min.other, aten.max.other, aten.dropout, aten.alpha_dropout, aten.bernoulli)
@rule_of(aten.gelu, aten.silu, aten.mish, aten.elu, aten.selu, aten.celu, aten.leaky_relu)
@rule_of(aten.relu6, aten.hardtanh, aten.hardswish, aten.hardsigmoid, aten.softplus)
@rule_of(
    aten.log_sigmoid, aten.softshrink, aten.hardshrink, aten.threshold, aten.polar, aten.complex
)
@rule_of(aten.mse_loss, aten.l1_loss, aten.smooth_l1_loss, aten.huber_loss, aten.kl_div)
@rule_of(aten.soft_margin_loss, aten.binary_cross_entropy, aten.binary_cross_entropy_with_logits)
def elementwise(node: Node) -> Rule:
    operands, results = list(map(names, node.operands)), list(map(names, node.results))
    return rule(node, operands, results, takes_empty=True)


@rule_of(aten.normal_, aten.uniform_, aten.exponential_, aten.random_, aten.bernoulli_)
@rule_of(aten.uniform.default, aten.exponential.default, aten.random)
@on_copies_too
def redraw(node: Node) -> Rule:
    return elementwise(node)


@rule_of(aten.feature_dropout)
def drop_channels(node: Node) -> Rule:
    dims = ["n", "c", *[None] * len(node.results[0].shape)][: len(node.results[0].shape)]
    return rule(node, [dims], [dims])


@rule_of(aten.full.default, aten.zeros.default, aten.ones.default, aten.rand.default)
@rule_of(aten.randn.default, aten.randint.default, aten.randint.low)
def factory(node: Node) -> Rule:
    resize = shape_argument(list(node.named()).index("size"))
    return rule(node, [], [names(node.results[0])], resize=resize, takes_empty=True)


@rule_of(aten.arange, aten.linspace, aten.eye, aten.scalar_tensor)
def sequence(node: Node) -> Rule:
    """Made replicated, since sharding it afterwards is free."""
    return rule(node, [[]] * len(node.operands), [[None] * len(node.results[0].shape)])

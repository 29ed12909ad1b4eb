"""Matrix products and convolutions."""

import re
from collections.abc import Sequence
from functools import partial

import torch

from shardwright import torch_private
from shardwright.ir.graph import Node
from shardwright.layout.sizes import Shape, Size, product
from shardwright.rules.notation import contraction, expand
from shardwright.rules.registry import rule_of
from shardwright.rules.rule import Dim, Rule, names, rule
from shardwright.torch_private import Args, Kwargs

aten = torch.ops.aten


@rule_of(aten.linear.default)
def linear(node: Node) -> Rule | None:
    x, weight, *bias = node.operands
    if len(weight.shape) != 2:
        return None
    rows = names(len(x.shape) - 1)
    out = [*rows, "o"]
    biases = [out[len(out) - len(b.shape) :] for b in bias]
    return contraction(node, [[*rows, "i"], ["o", "i"], *biases], [out], addends=(2,))


@rule_of(aten.matmul.default, aten.mm.default, aten.bmm.default, aten.mv.default, aten.dot.default)
@rule_of(aten.addmm.default, aten.baddbmm.default)
def matmul(node: Node) -> Rule:
    *bias, left, right = node.operands
    rows, columns = ["m"][: len(left.shape) - 1], ["n"][: len(right.shape) - 1]
    out = [*names(max(len(left.shape), len(right.shape)) - 2), *rows, *columns]
    operands = [
        *(out[len(out) - len(b.shape) :] for b in bias),
        [*names(len(left.shape) - 2), *rows, "k"],
        [*names(len(right.shape) - 2), "k", *columns],
    ]
    return contraction(node, operands, [out], addends=(0,) if bias else ())


@rule_of(torch_private.GROUPED_PRODUCT, "transformers::grouped_mm_fallback")
def grouped_product(node: Node) -> Rule | None:
    """Runs of rows each meet one matrix of a stack."""
    if [len(value.shape) for value in node.operands] != [2, 3, 1]:
        return None
    return contraction(
        node,
        [["m", "k"], [None, "k", "n"], [None]],
        [["m", "n"]],
        kernel="grouped_product",
        kernel_for=frozenset("mkn"),
        unbroken=frozenset("m"),
    )


@rule_of(aten.einsum.default)
def einsum(node: Node) -> Rule | None:
    left, arrow, right = node.args[0].partition("->")
    terms = [re.findall(r"\.\.\.|\w", term) for term in left.split(",")]
    letters = [letter for term in terms for letter in term if letter != "..."]
    once = sorted(letter for letter in letters if letters.count(letter) == 1)
    out = re.findall(r"\.\.\.|\w", right) if arrow else ["...", *once]
    operands, results = expand(terms, node.operands), expand([out], node.results)
    if operands is None or results is None:
        return None
    return (contraction if len(operands) > 1 else rule)(node, operands, results)


def per_dim(setting: Sequence[int], dim: int) -> int:
    return setting[min(dim, len(setting) - 1)]


def halo_of(named: Kwargs, width: int, dim: int) -> tuple[int, int]:
    """How far a shard's windows reach past its start, and past its end."""
    stride, padding, dilation = (
        per_dim(named[key], dim) for key in ("stride", "padding", "dilation")
    )
    return padding, max(dilation * (width - 1) + 1 - stride - padding, 0)


@rule_of(aten.conv1d, aten.conv2d, aten.conv3d)
@rule_of(aten.conv_transpose1d, aten.conv_transpose2d, aten.conv_transpose3d)
def convolution(node: Node) -> Rule:
    """Space may be split where its size is that of the result times the stride. Unless windows
    tile it exactly, as a patch embedding's do, ranks then exchange halos."""
    named = node.named()
    x, weight, *bias = node.operands
    window = weight.shape[2:]
    transposed = "output_padding" in named
    batch = ["n"][: len(x.shape) - len(window) - 1]

    inside: list[Dim] = []
    outside: list[Dim] = []
    sizes: dict[str, Size] = {}
    halos: dict[str, tuple[int, int]] = {}
    for dim, width in enumerate(window):
        length, steps = x.shape[dim - len(window)], node.results[0].shape[dim - len(window)]
        stride = per_dim(named["stride"], dim)
        splits = not transposed and length == product((steps, stride))
        splits = splits and type(width) is int and not isinstance(named["padding"], str)
        sizes |= {f"p{dim}": steps, f"w{dim}": stride}
        inside.append((f"p{dim}", f"w{dim}") if splits else None)
        outside.append(f"p{dim}" if splits else None)
        if splits and any(halo := halo_of(named, width, dim)):
            halos[f"p{dim}"] = halo
    i, o = ("i", "o") if named["groups"] == 1 else (None, None)
    kernel = [*([i, o] if transposed else [o, i]), *[None] * len(window)]
    channels = x.shape[len(batch)], node.results[0].shape[len(batch)]
    if is_depthwise := named["groups"] > 1 and channels == (named["groups"],) * 2:
        i = o = kernel[0] = "o"
    visited = x if transposed else node.results[0]
    return rule(
        node,
        [[*batch, i, *inside], kernel, *[[o]] * len(bias)],
        [[*batch, o, *outside]],
        sizes=sizes,
        whole=[f"w{dim}" for dim in range(len(window))],
        addends=(2,),
        resize=partial(_with_groups, len(batch)) if is_depthwise else None,
        flops=product((2, *visited.shape, *weight.shape[1:])),
        kernel="convolution" if halos else None,
        kernel_for=frozenset(halos),
        joined=frozenset(halos),
        unbroken=frozenset(halos),
        halos={factor: sum(halo) for factor, halo in halos.items()},
    )


def _with_groups(channels: int, args: Args, shapes: Sequence[Shape]) -> Args:
    """A depthwise convolution has a group for each channel that this rank holds."""
    return (*args[:6], shapes[0][channels], *args[7:])

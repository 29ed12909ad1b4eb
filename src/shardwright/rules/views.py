"""Ops that rearrange elements without reading them."""

from itertools import count

import torch

from shardwright.ir.graph import Node
from shardwright.layout.sizes import Shape, Size, product, quotient, typical
from shardwright.rules.registry import rule_of
from shardwright.rules.rule import Dim, Dims, Rule, names, rule, shape_argument

aten = torch.ops.aten


@rule_of(aten.reshape.default)
def reshape(node: Node) -> Rule | None:
    if 0 in node.operands[0].shape:
        return None
    before, after, sizes, unsharded = _common_factors(node.operands[0].shape, node.results[0].shape)
    resize = shape_argument(1)
    return rule(
        node, [before], [after], sizes=sizes, whole=unsharded, resize=resize, takes_empty=True
    )


def _common_factors(*shapes: Shape) -> tuple[Dims, Dims, dict[str, Size], list[str]]:
    """Writes two shapes as products of the same factors, from the outermost in.

    Where neither dim divides the other, as from (6, 4) to (4, 6), elements cross rows. Those
    dims stay unsharded, up to the point at which the two shapes meet again.
    """
    dims: list[list[tuple[str, ...]]] = [[() for _ in shape] for shape in shapes]
    rests = [[(dim, size) for dim, size in enumerate(shape) if size != 1] for shape in shapes]
    sizes: dict[str, Size] = {}
    unsharded: list[str] = []
    numbers = count()

    def take(side: int, factor: str) -> None:
        dim, size = rests[side].pop(0)
        dims[side][dim] += (factor,)
        if (left := quotient(size, sizes[factor])) != 1:
            rests[side].insert(0, (dim, left))

    def new_factor(size: Size) -> str:
        factor = f"f{next(numbers)}"
        sizes[factor] = size
        return factor

    def take_unsharded(side: int) -> Size:
        unsharded.append(new_factor(rests[side][0][1]))
        take(side, unsharded[-1])
        return sizes[unsharded[-1]]

    while all(rests):
        a, b = rests[0][0][1], rests[1][0][1]
        if common := a if quotient(b, a) else b if quotient(a, b) else None:
            factor = new_factor(common)
            take(0, factor)
            take(1, factor)
            continue
        taken = [take_unsharded(0), take_unsharded(1)]
        while taken[0] != taken[1] and any(rests):
            behind = int(typical(taken[1]) < typical(taken[0]))
            behind = behind if rests[behind] else 1 - behind
            taken[behind] = product((taken[behind], take_unsharded(behind)))
    for side in (0, 1):
        while rests[side]:
            take_unsharded(side)
    return dims[0], dims[1], sizes, unsharded


@rule_of(aten.permute.default)
def permute(node: Node) -> Rule:
    dims = names(node.operands[0])
    return rule(node, [dims], [[dims[d] for d in node.args[1]]], takes_empty=True)


@rule_of(aten.expand.default)
def expand(node: Node) -> Rule:
    before, after = names(node.operands[0]), names(node.results[0])
    return rule(node, [before], [after], resize=shape_argument(1), takes_empty=True)


@rule_of(aten.split_with_sizes.default)
def split(node: Node) -> Rule:
    """Equal parts make the dim a product, so each part can be split: a fused QKV by heads."""
    _, parts, dim = node.args
    factors, equal = names(node.operands[0]), len(set(parts)) == 1
    before: list[Dim] = [*factors]
    after: list[Dim] = [*factors]
    before[dim], after[dim] = (("part", factors[dim]), factors[dim]) if equal else (None, None)
    return rule(
        node,
        [before],
        [after] * len(parts),
        sizes={"part": len(parts)} | ({factors[dim]: parts[0]} if equal else {}),
        whole=["part"],
        resize=lambda args, shapes: (args[0], [shape[dim] for shape in shapes], dim),
        takes_empty=True,
    )


@rule_of(aten.select.int, aten.select_scatter.default)
def select(node: Node) -> Rule:
    full: list[Dim] = [*names(node.operands[0])]
    dim = node.named()["dim"] % len(full)
    picked, full[dim] = full[:dim] + full[dim + 1 :], None
    if node.op is aten.select.int:
        return rule(node, [full], [picked], takes_empty=True)
    return rule(node, [full, picked], [full], takes_empty=True)


@rule_of(aten.view_as_complex.default, aten.view_as_real.default, aten.one_hot.default)
def last_dim_comes_or_goes(node: Node) -> Rule | None:
    if node.op is aten.one_hot.default and node.named()["num_classes"] == -1:
        return None
    ndims = [len(value.shape) for value in (node.operands[0], node.results[0])]
    before, after = ([*names(min(ndims)), None][:ndim] for ndim in ndims)
    kernel = "as_complex" if node.op is aten.view_as_complex.default else None
    return rule(node, [before], [after], kernel=kernel)

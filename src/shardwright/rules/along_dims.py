"""Ops that work along some dims, which stay unsharded, and leave the others alone."""

from collections.abc import Collection

import torch

from shardwright import torch_private
from shardwright.ir import ops
from shardwright.ir.graph import Node
from shardwright.layout.sizes import Size, quotient
from shardwright.rules.registry import rule_of
from shardwright.rules.rule import Dim, Rule, dims_of, names, rule

aten = torch.ops.aten


def along(node: Node, dims: Collection[int], takes_empty: bool = False) -> Rule | None:
    values = [*node.operands, *node.results]
    shape = values[0].shape
    if any(len(value.shape) != len(shape) for value in values):
        return None
    # These ops do not broadcast: where sizes differ, the smaller tensor picks a corner.
    alike = [all(value.shape[d] == size for value in values) for d, size in enumerate(shape)]
    factors = [f if alike[d] and d not in dims else None for d, f in enumerate(names(values[0]))]
    operands, results = [factors] * len(node.operands), [factors] * len(node.results)
    return rule(node, operands, results, takes_empty=takes_empty)


def _ndim(node: Node) -> int:
    return len(node.operands[0].shape)


@rule_of(aten.softmax, aten.log_softmax, *torch_private.SOFTMAXES, aten.glu, aten.diff)
@rule_of(aten.cumsum, aten.cumprod, aten.cummax, aten.cummin, aten.logcumsumexp)
@rule_of(aten.sort, aten.argsort, aten.topk, aten.flip, aten.roll, aten.repeat_interleave.self_int)
@rule_of(aten.gather, aten.scatter, aten.scatter_reduce)
def along_named_dims(node: Node) -> Rule | None:
    named = node.named()
    if named.get("output_size") is not None or named.get("sparse_grad"):
        return None
    return along(node, dims_of(named.get("dim", named.get("dims")), _ndim(node)))


@rule_of(aten.scatter_add.default)
def scatter_add(node: Node) -> Rule | None:
    """What is added to a vector, as to count the tokens of each expert, may be split too."""
    target, index, source = node.operands
    if len(target.shape) != 1 or index.shape != source.shape or target.dtype == torch.bool:
        return along_named_dims(node)
    added = ["n"][: len(index.shape)]
    return rule(node, [[None], added, added], [[None]], addends=(0,))


@rule_of(aten.slice.Tensor, aten.slice_scatter.default, aten.cat.default)
def cut_or_join(node: Node) -> Rule | None:
    return along(node, dims_of(node.named()["dim"], _ndim(node)), takes_empty=True)


@rule_of(aten.pad.default, aten.constant_pad_nd.default)
def pad(node: Node) -> Rule | None:
    named = node.named()
    pairs = list(zip(named["pad"][::2], named["pad"][1::2], strict=True))
    return along(node, [_ndim(node) - 1 - i for i, pair in enumerate(pairs) if pair != (0, 0)])


@rule_of(aten.tril.default, aten.triu.default)
def last_two_dims(node: Node) -> Rule | None:
    return along(node, range(_ndim(node) - 2, _ndim(node)))


@rule_of(aten.repeat.default)
def repeat(node: Node) -> Rule:
    """Each dim becomes (copies, size). Splitting the copies would change the argument."""
    before, after = names(node.operands[0]), names(node.results[0])
    padded = (1,) * (len(after) - len(before)) + node.operands[0].shape
    copies = names(node.results[0], "copies")
    sizes = dict(zip(after + copies, (*padded, *node.args[1]), strict=True))
    return rule(node, [before], [list(zip(copies, after, strict=True))], sizes=sizes, whole=copies)


def _over_space(spatial: int, *targets: object) -> None:
    rule_of(*targets)(lambda node: along(node, range(_ndim(node) - spatial, _ndim(node))))


_over_space(1, aten.max_pool1d, aten.avg_pool1d, aten.adaptive_avg_pool1d, aten.adaptive_max_pool1d)
_over_space(2, aten.max_pool2d, aten.avg_pool2d, aten.adaptive_avg_pool2d, aten.adaptive_max_pool2d)
_over_space(3, aten.max_pool3d, aten.avg_pool3d, aten.adaptive_avg_pool3d, aten.adaptive_max_pool3d)
_over_space(1, aten.upsample_nearest1d, aten.upsample_linear1d)
_over_space(2, aten.upsample_nearest2d, aten.upsample_bilinear2d, aten.upsample_bicubic2d)
_over_space(3, aten.upsample_nearest3d, aten.upsample_trilinear3d, aten.pixel_shuffle)
_over_space(3, aten.pixel_unshuffle)


@rule_of(ops.Opaque)
def with_known_factors(node: Node) -> Rule:
    """A function that capture has traced on its own."""
    assert isinstance(node.op, ops.Opaque) and node.op.factors
    sizes: dict[str, Size] = {}
    tensors: list[list[Dim]] = []
    for value, factors in zip((*node.operands, *node.results), node.op.factors, strict=True):
        tensors.append([one and (f"f{one[1]}", f"x{one[0]}") for one in factors])
        for size, one in zip(value.shape, factors, strict=True):
            if one:
                sizes |= {f"f{one[1]}": quotient(size, one[0]), f"x{one[0]}": one[0]}
    count, multiples = len(node.operands), [name for name in sizes if name[0] == "x"]
    return rule(node, tensors[:count], tensors[count:], sizes=sizes, whole=multiples)


@rule_of(aten.linalg_solve_triangular.default)
def solve(node: Node) -> Rule:
    *operands, result = (
        [*names(len(v.shape) - 2), None, None] for v in (*node.operands, *node.results)
    )
    return rule(node, operands, [result])

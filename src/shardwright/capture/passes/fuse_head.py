"""Makes one op of a head and its loss, where nothing else reads the logits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from shardwright.ir.graph import Graph, Node, Saved, Value, fill
from shardwright.ir.head import HeadLoss
from shardwright.ir.ops import Formula, Op, Term
from shardwright.layout.sizes import Shape, is_symbolic, product, typical
from shardwright.torch_private import OpOverload
from shardwright.utils.trees import leaves

aten = torch.ops.aten
_VIEWS = (aten.reshape.default, aten.permute.default, aten.slice.Tensor)


class _Loss(NamedTuple):
    """Nodes that give minus the log-probability of each label, or else that itself."""

    nodes: list[Node]  # the last gives the result
    readers: list[Node]  # of the scores
    dim: int  # of the classes
    target: Value
    op: HeadLoss
    is_negated: bool = False


def fuse_heads(graph: Graph) -> None:
    matcher = _Matcher(graph)
    replacements: dict[Node, list[Node]] = {}
    results: dict[Value, Value] = {}
    for node in graph.nodes:
        loss = matcher.loss_at(node)
        if loss and (chain := matcher.chain_to(loss)):
            builder = _Builder(chain[0], loss.nodes[-1])
            results[loss.nodes[-1].results[0]] = builder.fused(chain, loss)
            replacements |= {one: [] for one in (*chain, *loss.nodes)}
            replacements[loss.nodes[-1]] = builder.nodes
    graph.nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]
    graph.replace(results)


class _Matcher:
    def __init__(self, graph: Graph) -> None:
        self._users, self._finals = graph.consumers(), set(graph.final_values())

    def _is_read_only_by(self, value: Value, readers: Sequence[Node]) -> bool:
        return value not in self._finals and set(self._users[value]) == set(readers)

    def _behind(self, value: Value, user: Node, op: OpOverload) -> list[Node]:
        """The node of this op and the reshapes that make `value`, if only `user` needs them."""
        nodes: list[Node] = []
        while self._is_read_only_by(value, [nodes[0] if nodes else user]):
            nodes.insert(0, value.node)
            if value.node.op is op:
                return nodes
            if value.node.op is not aten.reshape.default:
                break
            value = value.node.operands[0]
        return []

    def loss_at(self, node: Node) -> _Loss | None:
        if node.op is aten.gather.default and (found := self._log_softmax_before(node)):
            softmax, dim = found
            if _picks_one(node, dim):
                op = HeadLoss(node.results[0].dtype)
                return _Loss([softmax, node], [softmax], dim, node.operands[1], op, True)
        if node.op in (aten.cross_entropy_loss.default, aten.nll_loss_nd.default):
            return self._class_loss(node)
        return self._difference(node) if node.op is aten.sub.Tensor else None

    def _log_softmax_before(self, node: Node) -> tuple[Node, int] | None:
        value = node.operands[0]
        if value.node.op is aten.log_softmax.int and self._is_read_only_by(value, [node]):
            return value.node, value.node.named()["dim"] % max(len(value.shape), 1)
        return None

    def _class_loss(self, node: Node) -> _Loss | None:
        named, (result,) = node.named(), node.results
        if len(node.operands) != 2 or node.operands[1].dtype != torch.int64:
            return None
        nodes = [node]
        if node.op is aten.nll_loss_nd.default:
            if (found := self._log_softmax_before(node)) is None or found[1] != 1:
                return None
            nodes.insert(0, found[0])
        op = HeadLoss(result.dtype, None, named["ignore_index"], named.get("label_smoothing", 0.0))
        total = next(iter(self._users[result]), node)
        if total.op is aten.sum.default and self._is_read_only_by(result, [total]):
            nodes.append(total)
            op = replace(op, dtype=total.results[0].dtype, is_summed=True)
        return _Loss(nodes, nodes[:1], 1, node.operands[1], op)

    def _difference(self, node: Node) -> _Loss | None:
        """The label's score less the log-sum-exp."""
        if len(node.operands) != 2 or node.named()["alpha"] != 1:
            return None
        picked = self._behind(node.operands[0], node, aten.gather.default)
        spread = self._behind(node.operands[1], node, aten.logsumexp.default)
        if not (picked and spread) or node.operands[0].shape != node.operands[1].shape:
            return None
        scores, target = picked[0].operands
        dims = [dim % max(len(scores.shape), 1) for dim in spread[0].named()["dim"]]
        if scores is not spread[0].operands[0] or len(dims) != 1:
            return None
        op, readers = HeadLoss(node.results[0].dtype), [picked[0], spread[0]]
        loss = _Loss([*picked, *spread, node], readers, dims[0], target, op, True)
        return loss if _picks_one(picked[0], dims[0]) else None

    def chain_to(self, loss: _Loss) -> list[Node]:
        """The product and the nodes from it to the scores, if they are all of the right kinds."""
        value, dim, chain = loss.readers[0].operands[0], loss.dim, []  # type: ignore[var-annotated]
        while len(value.shape) > 1 and self._is_read_only_by(value, chain[:1] or loss.readers):
            chain.insert(0, node := value.node)
            is_last = dim == len(value.shape) - 1
            if node.op in (aten.linear.default, aten.matmul.default):
                fits = is_last and _is_a_head(node) and all(map(_may_go, (*chain, *loss.nodes)))
                return chain if fits else []
            if len(node.operands) != 1 or not value.dtype.is_floating_point:
                break
            before = node.operands[0]
            if node.op is aten.permute.default:
                dim = node.args[1][dim] % len(value.shape)
            elif node.op is aten.reshape.default and is_last:
                if before.shape[-1:] != value.shape[-1:]:
                    break
                dim = len(before.shape) - 1
            elif node.op is aten.slice.Tensor:
                if node.named()["dim"] % len(value.shape) == dim:
                    break
            elif not _is_elementwise(node):
                break
            value = before
        return []


def _picks_one(gather: Node, dim: int) -> bool:
    (scores, index), named = gather.operands, gather.named()
    wanted = (*scores.shape[:dim], 1, *scores.shape[dim + 1 :])
    is_plain = index.dtype == torch.int64 and not named["sparse_grad"]
    return is_plain and index.shape == wanted and named["dim"] % len(wanted) == dim


def _is_elementwise(node: Node) -> bool:
    is_pointwise = node.op is aten.to.dtype or torch.Tag.pointwise in getattr(node.op, "tags", ())
    numbers = not any(map(is_symbolic, leaves((node.args, node.kwargs))))
    on_first = bool(node.args) and node.args[0] is node.operands[0]
    return is_pointwise and numbers and on_first and node.single and not node.autocast


def _is_a_head(node: Node) -> bool:
    """With fewer classes than features, the logits are smaller than what they are made from."""
    x, weight, *bias = node.operands
    classes = node.results[0].shape[-1]
    return (
        len(weight.shape) == 2
        and not any(map(is_symbolic, weight.shape))
        and all(one.shape == (classes,) for one in bias)
        and x.dtype.is_floating_point
        and not node.autocast
        and classes > x.shape[-1] > 0
    )


def _may_go(node: Node) -> bool:
    is_marked = node.annotations or any(scope.checkpoint is not None for scope in node.scope)
    is_special = node.block or node.placements or node.random or node.runs_on_host
    tracks_alike = node.results[0].requires_grad == any(v.requires_grad for v in node.operands)
    return tracks_alike and not (is_marked or is_special or node.has_data_dependent_shape)


class _Builder:
    def __init__(self, head: Node, last: Node) -> None:
        self.nodes: list[Node] = []
        self._head, self._result = head, last.results[0]

    def _add(self, op: Op, args: tuple[object, ...], result: Value, **facts: object) -> Value:
        self.nodes.append(Node(op, args, {}, [result], self._head.scope, **facts))  # type: ignore[arg-type]
        return result

    def _reshape(self, value: Value, shape: Shape) -> Value:
        if value.shape == shape:
            return value
        return self._add(aten.reshape.default, (value, list(shape)), value.like(shape), view=True)

    def _permute(self, value: Value, order: list[int]) -> Value:
        if order == sorted(order):
            return value
        result = value.like(tuple(value.shape[dim] for dim in order))
        return self._add(aten.permute.default, (value, order), result, view=True)

    def fused(self, chain: list[Node], loss: _Loss) -> Value:
        """What rearranged the rows of the logits now rearranges those of the features."""
        x, weight, *bias = self._head.operands
        if self._head.op is aten.matmul.default:
            weight = self._permute(weight, [1, 0])
        width, dim = x.shape[-1], len(x.shape) - 1
        for node in (node for node in chain if node.op in _VIEWS):
            shape = list(node.results[0].shape)
            if node.op is aten.permute.default:
                order = [d % len(shape) for d in node.args[1]]
                x, dim = self._permute(x, order), order.index(dim)
            elif node.op is aten.reshape.default:
                x, dim = self._reshape(x, (*shape[:-1], width)), len(shape) - 1
            else:
                shape[dim] = width
                args = (x, *[*node.named().values()][1:])
                x = self._add(node.op, args, x.like(tuple(shape)), view=True)
        x = self._permute(x, [*(d for d in range(len(x.shape)) if d != dim), dim])
        rows = product(x.shape[:-1])
        operands = self._reshape(x, (rows, width)), weight, self._reshape(loss.target, (rows,))
        op = replace(loss.op, scores=_formula([n for n in chain[1:] if n.op not in _VIEWS]))
        result = self._add(
            op,
            (*operands, *bias),
            self._result.like(() if op.is_summed else (rows,)),
            saved=Saved((0, 1, 2)),
            flops=2 * typical(rows) * product(weight.shape),
        )
        if loss.is_negated:
            result = self._add(aten.neg.default, (result,), result.like())
        return self._reshape(result, self._result.shape)


def _formula(nodes: list[Node]) -> Formula | None:
    """The loss is worked out in float32 anyway, so a last cast to that is left out."""
    if nodes and nodes[-1].op is aten.to.dtype and nodes[-1].results[0].dtype == torch.float32:
        nodes = nodes[:-1]
    steps = []
    for number, node in enumerate(nodes):
        assert isinstance(node.op, OpOverload)
        args, kwargs = fill(node, [Term(number)])
        steps.append((node.op, args, tuple(kwargs.items())))
    return Formula(tuple(steps)) if steps else None

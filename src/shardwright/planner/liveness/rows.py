"""Works backward from the loss, to find the ops that only some rows are needed of.

A row is a token of a sequence. Sets of rows start where an ignored label or a mask of zeros cuts
the others off. They pass through each op that treats rows alone, and grow at an attention by the
keys that their queries see. Behind any other op all rows are needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import prod
from typing import NamedTuple

import torch

from shardwright.ir.experts import Experts
from shardwright.ir.graph import Graph, LiveOnly, Node, RowDims, Value
from shardwright.ir.head import HeadLoss
from shardwright.ir.ops import Attention, Opaque, Source
from shardwright.layout.placements import FactorShard
from shardwright.layout.sizes import Size, depends_on_data, is_symbolic, quotient, typical
from shardwright.planner.staged.batch_analysis import BatchAnalysis, for_any_rows
from shardwright.rules import find_rule
from shardwright.rules.rule import Rule
from shardwright.utils.trees import leaves

aten = torch.ops.aten
BLOCKS = 0  # the number of the set that repeated blocks and attention run on
_NEITHER = RowDims(None, None)
# A rank may have no live row. These accept that, as do the ops whose rule says `takes_empty`.
TAKE_NO_ROWS = {
    *(aten.linear, aten.matmul, aten.mm, aten.addmm, aten.einsum, aten.embedding, aten.index),
    *(aten.layer_norm, aten.rms_norm, aten.sum, aten.mean, aten.amax, aten.max, aten.logsumexp),
    *(aten.linalg_vector_norm, aten.softmax, aten.log_softmax, aten.glu, aten.topk, aten.gather),
    *(aten.scatter, aten.repeat_interleave, aten.view_as_complex, aten.view_as_real),
    *(aten.cross_entropy_loss, aten.nll_loss_nd),
}


class Selected(NamedTuple):
    """The rows in which a value differs from a number."""

    tokens: Size
    value: Value  # with an element for each row, in their order
    dead: int


class Sliced(NamedTuple):
    """The rows that a slice of the tokens takes to those of an earlier set."""

    tokens: Size
    earlier: int
    start: Size | None
    stop: Size | None


class Mask(NamedTuple):
    """Which keys each query sees."""

    op: Attention
    inputs: tuple[Value, ...]


@dataclass
class Liveness:
    """How to work out each set of rows from a call's inputs."""

    batch: Size
    sets: dict[int, Selected | Sliced] = field(default_factory=dict)
    tokens: Size | None = None  # of `BLOCKS`, if any op runs on that set
    seeds: set[int] = field(default_factory=set)  # the sets that `BLOCKS` holds
    masks: list[Mask] = field(default_factory=list)  # and all that its queries see under these

    @property
    def selecting(self) -> list[Value]:
        return [one.value for one in self.sets.values() if isinstance(one, Selected)]


class _Need(NamedTuple):
    rows: int
    dims: RowDims


def mark_live_rows(graph: Graph, analysis: BatchAnalysis) -> Liveness | None:
    """Sets `live` on the nodes. None if no arithmetic could be saved."""
    walk = _Walk(graph, analysis)
    if not any(node.flops or node.op is aten.linear.default for node in walk.marks):
        return None
    for node, mark in walk.marks.items():
        node.live = mark
    return walk.found


class _Walk:
    def __init__(self, graph: Graph, analysis: BatchAnalysis) -> None:
        self.found, self._analysis = Liveness(analysis.rows), analysis
        self.marks: dict[Node, LiveOnly] = {}
        self._known = _known_beforehand(graph, analysis)
        # None: all rows.
        self._needs: dict[Value, _Need | None] = dict.fromkeys(graph.final_values())
        self._followed: dict[tuple[Node, int, RowDims], tuple[RowDims, ...] | None] = {}
        for node in reversed(graph.nodes):
            if not node.results or not analysis.early.issuperset(node.results):
                wanted = self._visit(node)
                for index, value in enumerate(node.operands):
                    self._add(value, wanted.get(index))

    def _tokens(self, rows: int) -> Size:
        return self.found.tokens if rows == BLOCKS else self.found.sets[rows].tokens

    def _new(self, rows: Selected | Sliced) -> int:
        if rows not in self.found.sets.values():
            self.found.sets[len(self.found.sets) + 1] = rows
        return next(number for number, one in self.found.sets.items() if one == rows)

    def _widened(self, need: _Need | None) -> _Need | None:
        """To the set of the blocks, which is one for all of them."""
        if need is None or self.found.tokens not in (None, self._tokens(need.rows)):
            return None
        self.found.tokens = self._tokens(need.rows)
        self.found.seeds |= {need.rows} - {BLOCKS}
        return need._replace(rows=BLOCKS)

    def _joined(self, a: _Need | None, b: _Need | None) -> _Need | None:
        if a == b or a is None or b is None or a.dims != b.dims:
            return a if a == b else None
        return self._widened(a) and self._widened(b)

    def _add(self, value: Value, need: _Need | None) -> None:
        if need and not self._has_batch(value, need.dims, self._tokens(need.rows)):
            need = None
        self._needs[value] = self._joined(self._needs.get(value, need), need)

    def _splits(self, dims: RowDims, tokens: Size) -> list[FactorShard]:
        """The batch and the tokens as factors, but for one of size one."""
        batch, (first, second) = self.found.batch, dims
        assert first is not None and second is not None
        if first != second:
            return [FactorShard(first), FactorShard(second)]
        both = {FactorShard(first, inner=tokens): batch, FactorShard(first, outer=batch): tokens}
        return [FactorShard(first)] if 1 in (batch, tokens) else [*both]

    def _has_batch(self, value: Value, dims: RowDims, tokens: Size) -> bool:
        """Whether microbatches would take the same rows of it."""
        batch = self._splits(dims, tokens)[0]
        return self.found.batch == 1 or self._analysis.split.get(value) == batch

    def _has_batch_in(self, node: Node, tensor: int, need: _Need) -> bool:
        """The same for one use of a value, since a mask can be cut along either dim."""
        splits, batch = (
            self._analysis.splits.get(node),
            self._splits(need.dims, self._tokens(need.rows))[0],
        )
        return self.found.batch == 1 or (splits is not None and splits[tensor] == batch)

    def _visit(self, node: Node) -> dict[int, _Need | None]:
        """What it needs of some operands. Of the others it needs all."""
        if not _is_plain(node):
            return {}
        needed = [value for value in node.results if value in self._needs]
        need = self._needs[needed[0]] if needed else None
        for value in needed[1:]:
            need = self._joined(need, self._needs[value])
        tensor = len(node.operands) + needed[0].index if needed else 0
        if not node.block and (start := self._start(node, need)):
            tensor, need = start
        if node.block or isinstance(node.op, Attention):
            need = self._widened(need)
        if need is None:
            return {}
        if isinstance(node.op, Attention):
            return self._attention(node, need)
        key = node.representative, tensor, need.dims
        if key not in self._followed:
            self._followed[key] = self._follow(node, tensor, need)
        if (dims := self._followed[key]) is None:
            return {0: self._through_slice(node, need)}
        if not self._has_batch_in(node, tensor, need):
            return {}
        self.marks[node] = LiveOnly(need.rows, dims)
        own = enumerate(dims[: len(node.operands)])
        return {index: _Need(need.rows, one) for index, one in own if one.has_both}

    def _start(self, node: Node, need: _Need | None) -> tuple[int, _Need] | None:
        """For an op that gives zeros for some rows: the operand that says which, and the rest."""
        if isinstance(node.op, HeadLoss) and node.op.ignore_index is not None:
            index, dead = 2, node.op.ignore_index
        elif node.op in (aten.cross_entropy_loss.default, aten.nll_loss_nd.default):
            if node.operands[1].dtype.is_floating_point:
                return None
            index, dead = 1, node.named()["ignore_index"]
        elif node.op is aten.mul.Tensor and need is None and len(node.operands) == 2:
            index, dead = int(node.operands[1] in self._known), 0
        elif node.op is aten.masked_fill.Scalar and need is None and node.args[2] == 0:
            index, dead = 1, 1
        else:
            return None
        value, batch = node.operands[index], self.found.batch
        if value not in self._known or value not in self._analysis.varying:
            return None
        dims = [dim for dim, size in enumerate(value.shape) if size != 1]
        if len(dims) == 1 and (tokens := quotient(value.shape[dims[0]], batch)):
            own = RowDims(dims[0], dims[0])
        elif len(dims) == 2 and value.shape[dims[0]] == batch:
            tokens, own = value.shape[dims[1]], RowDims(*dims)
        else:
            return None
        if not self._has_batch(value, own, tokens):
            return None
        # Several outputs may each invert or reshape one mask for themselves.
        while (op := value.node.op) in (aten.reshape.default, aten.bitwise_not.default):
            if op is aten.bitwise_not.default and (value.dtype != torch.bool or dead not in (0, 1)):
                break
            value, dead = value.node.operands[0], dead if op is aten.reshape.default else 1 - dead
        return index, _Need(self._new(Selected(tokens, value, dead)), own)

    def _through_slice(self, node: Node, need: _Need) -> _Need | None:
        """As in `logits[:, :-1]`."""
        if node.op is not aten.slice.Tensor or need.rows == BLOCKS:
            return None
        named, shape = node.named(), node.operands[0].shape
        dim, is_flat = named["dim"] % len(shape), need.dims.batch == need.dims.tokens
        if dim != need.dims.tokens or named["step"] != 1 or (is_flat and self.found.batch != 1):
            return None
        return need._replace(
            rows=self._new(Sliced(shape[dim], need.rows, named["start"], named["end"]))
        )

    def _attention(self, node: Node, need: _Need) -> dict[int, _Need | None]:
        if need.dims != RowDims(2 if self.found.batch == 1 else 0, 2):
            return {}
        op, (query, key, _, *inputs) = node.attention, node.operands
        is_readable = self._known.issuperset(inputs) and not op.mask_is_dense
        if (query.shape[0], key.shape[2]) != (self.found.batch, query.shape[2]) or not is_readable:
            return {0: need}
        mask = Mask(Attention(op.causal, op.mask), tuple(inputs))
        if mask not in self.found.masks:
            self.found.masks.append(mask)
        dims = (*[need.dims] * 3, *[_NEITHER] * len(inputs), need.dims)
        self.marks[node] = LiveOnly(BLOCKS, dims, self.found.masks.index(mask))
        return dict.fromkeys(range(3), need)

    def _follow(self, node: Node, tensor: int, need: _Need) -> tuple[RowDims, ...] | None:
        """Where each of its tensors has the rows, if the op can run on any of them."""
        rule, tokens = find_rule(node), self._tokens(need.rows)
        if rule is None:
            return None
        found = [for_any_rows(rule, tensor, one) for one in self._splits(need.dims, tokens)]
        if not all(found):
            return None
        places = list(zip(*filter(None, found), strict=True))
        dims = [self._dims(splits, tokens) for splits in places]
        known = tuple(one for one in dims if one)
        return known if len(known) == len(dims) and _can_pack(node, rule, known) else None

    def _dims(self, splits: Sequence[FactorShard | None], tokens: Size) -> RowDims | None:
        first, last = (split and split.dim for split in (splits[0], splits[-1]))
        dims, held = RowDims(first, last), [split for split in splits if split]
        if dims.has_both:
            return dims if held == self._splits(dims, tokens) else None
        return dims if all(split == FactorShard(split.dim) for split in held) else None


def _is_plain(node: Node) -> bool:
    is_known = getattr(node.op, "namespace", None) == "aten"
    if isinstance(node.op, Opaque):  # user code may not accept a tensor without rows
        is_known = bool((rule := find_rule(node)) and rule.takes_empty)
    is_late = node.reveals or any(map(depends_on_data, leaves((node.args, node.kwargs))))
    return (is_known or isinstance(node.op, (Attention, Experts, HeadLoss))) and not (
        is_late or node.placements or node.runs_on_host or node.has_data_dependent_shape
    )


def _can_pack(node: Node, rule: Rule, dims: Sequence[RowDims]) -> bool:
    operands, results = dims[: len(node.operands)], dims[len(node.operands) :]
    packet = getattr(node.op, "overloadpacket", None)
    if packet and not (rule.takes_empty or packet in TAKE_NO_ROWS):
        return False
    is_sum = isinstance(node.op, HeadLoss) and node.op.is_summed
    if not (is_sum or all(one.has_both for one in results)):
        return False
    if len(set(zip(node.operands, operands, strict=True))) > len(set(node.operands)):
        return False
    if rule.resize and any(
        is_symbolic(size) and dim not in own
        for value, own in zip(node.results, results, strict=True)
        for dim, size in enumerate(value.shape)
    ):
        return False
    batch, tokens = results[0]
    for value, own in zip(node.operands, operands, strict=True):
        if own.has_both or own == _NEITHER:
            continue
        # One with the batch alone is spread over the tokens, so it must have a dim for them.
        is_aligned = own.batch == batch and len(value.shape) == len(node.results[0].shape)
        may_spread = rule.takes_empty and is_aligned and value.shape[tokens or 0] == 1
        if batch == tokens or (own.tokens is None and not may_spread):
            return False
        if _row_width(value, own) > _row_width(node.results[0], results[0]):  # each row gets a copy
            return False
    return True


def _row_width(value: Value, dims: RowDims) -> int:
    return prod(typical(size) for dim, size in enumerate(value.shape) if dim not in dims)


def _known_beforehand(graph: Graph, analysis: BatchAnalysis) -> set[Value]:
    """What can be worked out a second time, ahead of the program, with the same result."""
    known: set[Value] = set()
    for node in graph.nodes:
        repeats = isinstance(node.op, Source) or (_is_plain(node) and not node.random)
        if repeats and known.issuperset(node.operands):
            known.update(analysis.early.intersection(node.results))
    return known

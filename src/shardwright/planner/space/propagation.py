"""Finds the cuts worth trying for each op, and whether each cuts batch, tokens or features.

A projection knows only that it has 576 features; that these are nine heads is known to the
attention that follows. So each cut that some op is built around is followed through the graph,
as far as rules carry it.
"""

from collections import defaultdict
from enum import Enum

import torch

from shardwright.ir.graph import Node
from shardwright.ir.ops import Source
from shardwright.layout.placements import FactorShard, independent
from shardwright.layout.sizes import quotient
from shardwright.planner.space.search_graph import SearchGraph
from shardwright.rules.rule import Cut
from shardwright.rules.strategies import cut_of, split_of

Result = tuple[Node, int]


class Kind(Enum):
    """What a cut divides."""

    BATCH = "batch"
    TOKENS = "tokens"
    FEATURES = "features"
    ROWS = "rows"  # batch and tokens flattened together


class Cuts:
    """The cuts of each node and of each result, with what each means to a role."""

    def __init__(self, search_graph: SearchGraph) -> None:
        self._search_graph = search_graph
        self.of_node: dict[Node, dict[Cut, Kind]] = defaultdict(dict)
        self.of_result: dict[Result, dict[FactorShard, Kind]] = defaultdict(dict)
        self._touching: dict[Result, list[tuple[Node, int]]] = defaultdict(list)
        self._behind: dict[tuple[Node, int], list[Result]] = defaultdict(list)
        for producer, result, consumer, operand in search_graph.uses:
            self._link((producer, result), consumer, operand)
        for node in search_graph.count:
            for index in range(len(node.results)):
                self._link((node, index), node, len(node.operands) + index)

        for value, spec in search_graph.inputs.items():
            if spec.batch_dim is not None:
                self._spread((value.node, 0), FactorShard(spec.batch_dim), Kind.BATCH)
        for value, spec in search_graph.inputs.items():
            if spec.token_dim is not None:
                self._spread((value.node, 0), FactorShard(spec.token_dim), Kind.TOKENS)
        self._carry_batch_past_gaps()
        for node in filter(search_graph.is_matmul, search_graph.count):
            for operand, value in enumerate(node.operands):
                if value.node in search_graph.weights:
                    self._seed(node, operand, Kind.FEATURES)
        self._seed_the_rest()

    def _link(self, result: Result, node: Node, tensor: int) -> None:
        self._touching[result].append((node, tensor))
        self._behind[node, tensor].append(result)

    def _spread(
        self, start: Result, split: FactorShard, kind: Kind | None, on_trial: bool = False
    ) -> None:
        """Without `kind`, it is worked out from the cuts that this one overlaps.

        A cut on trial is kept only if it reaches a matrix op that has no weight."""
        if split in self.of_result[start]:
            return
        splits = {(start, split): None}
        cuts: dict[tuple[Node, Cut], None] = {}
        pending = list(splits)
        while pending:
            result, split = pending.pop()
            for node, tensor in self._touching[result]:
                rule = self._search_graph.rules[node]
                cut = cut_of(rule, tensor, split) if rule else None
                if rule is None or cut is None or (node, cut) in cuts:
                    continue
                cuts[node, cut] = None
                for other in range(len(rule.tensors)):
                    if there := split_of(rule, other, cut):
                        new = [
                            (r, there)
                            for r in self._behind[node, other]
                            if (r, there) not in splits
                        ]
                        splits |= dict.fromkeys(new)
                        pending += new
        if on_trial and not any(
            self._search_graph.is_matmul(n) and not self._weights(n) for n, _ in cuts
        ):
            return
        kind = kind or self._infer_kind(list(splits))
        for result, split in splits:
            self.of_result[result].setdefault(split, kind)
        for node, cut in cuts:
            self.of_node[node].setdefault(cut, kind)

    def _infer_kind(self, splits: list[tuple[Result, FactorShard]]) -> Kind:
        overlapped = set()
        for (node, index), split in splits:
            shape = node.results[index].shape
            for other, kind in self.of_result[node, index].items():
                if not independent(split, other, shape):
                    inside = quotient(split.outer, other.outer) and quotient(
                        split.inner, other.inner
                    )
                    overlapped.add(Kind.ROWS if kind is Kind.BATCH and not inside else kind)
        return next(
            (k for k in (Kind.FEATURES, Kind.BATCH, Kind.ROWS) if k in overlapped), Kind.TOKENS
        )

    def _seed(self, node: Node, tensor: int, kind: Kind | None) -> None:
        rule = self._search_graph.rules[node]
        assert rule is not None
        paired = [cut for pair in rule.pairs for cut in pair]
        for cut in (*map(Cut, rule.splittable()), *paired):
            if split := split_of(rule, tensor, cut):
                for result in self._behind[node, tensor]:
                    self._spread(result, split, kind)

    def _seed_the_rest(self) -> None:
        search_graph = self._search_graph
        for node in search_graph.count:
            if isinstance(node.op, Source) and node.op.kind == "input":
                for dim, size in enumerate(node.results[0].shape):
                    if size != 1:
                        self._spread((node, 0), FactorShard(dim), None)
        for node in filter(search_graph.is_matmul, search_graph.count):
            for tensor in range(len(node.operands) + len(node.results)):
                self._seed(node, tensor, None)
        # Attention written with `bmm` merges its heads into the batch; only a reshape knows them.
        for node in search_graph.count:
            if node.op is torch.ops.aten.reshape.default and (rule := search_graph.rules[node]):
                for factor in rule.splittable():
                    self._spread((node, 0), rule.tensors[1][factor], None, on_trial=True)
        for node in (n for n in search_graph.count if n.is_parameter):
            for dim, size in enumerate(node.results[0].shape):
                if size != 1:
                    self._spread((node, 0), FactorShard(dim), Kind.FEATURES)

    def _carry_batch_past_gaps(self) -> None:
        """An op without a rule, or a `cat` of batches, most likely leaves the batch where it was.

        A wrong guess costs speed at worst: kinds only steer roles.
        """
        for node in self._search_graph.count:
            if not node.operands or Kind.BATCH in self.of_node[node].values():
                continue
            for operand, value in enumerate(node.operands):
                for source in self._behind[node, operand]:
                    for split in list(self.of_result[source]):
                        for index, result in enumerate(node.results):
                            dim = split.dim
                            if dim < len(result.shape) and quotient(
                                result.shape[dim], value.shape[dim]
                            ):
                                self._spread((node, index), split, Kind.BATCH)

    def _weights(self, node: Node) -> list[int]:
        return [
            i for i, value in enumerate(node.operands) if value.node in self._search_graph.weights
        ]

    def kind(self, node: Node, cut: Cut) -> Kind:
        """What a cut of the node means to a role. Its own weights have the last word."""
        rule = self._search_graph.rules[node]
        assert rule is not None
        tensor = next(i for i, places in enumerate(rule.tensors) if cut.factor in places)
        split = split_of(rule, tensor, cut)
        assert split is not None
        found = self.of_node[node].get(cut) or self.of_result[self._behind[node, tensor][0]].get(
            split, Kind.TOKENS
        )
        weights = self._weights(node)
        if not weights or not self._search_graph.is_matmul(node):
            return found
        if any(cut.factor in rule.tensors[i] for i in weights):
            return Kind.FEATURES
        return Kind.TOKENS if found is Kind.FEATURES else found

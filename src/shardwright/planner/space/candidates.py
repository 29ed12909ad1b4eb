"""The strategies that each node may take under the roles."""

import itertools
from collections.abc import Iterable, Sequence

from shardwright.ir import ops
from shardwright.ir.experts import FIRST_STACK, Experts
from shardwright.ir.graph import Node, Value
from shardwright.ir.ops import Source
from shardwright.layout.placements import (
    REPLICATE,
    REPLICATE_PARTIAL_GRAD,
    DTensorDims,
    Unsharded,
    from_dims,
)
from shardwright.layout.sizes import Size, chunk, depends_on_data, product, quotient, typical
from shardwright.planner.request import Request
from shardwright.planner.space.local_axes import (
    build_strategy,
    find_dispatch_choices,
    mark_partial_gradients,
)
from shardwright.planner.space.propagation import Cuts, Kind
from shardwright.planner.space.search_graph import SearchGraph
from shardwright.rules.experts import BY_EXPERT, BY_FEATURE
from shardwright.rules.rule import Cut, Rule
from shardwright.rules.strategies import Choice, Strategy, holding, run_replicated

_SPLITS = {
    "data": Kind.BATCH,
    "fsdp": Kind.BATCH,
    "tensor": Kind.FEATURES,
    "context": Kind.TOKENS,
    "expert": Kind.BATCH,
}


class Candidates:
    """Lists the strategies among which the solver chooses for a node."""

    def __init__(self, search_graph: SearchGraph, cuts: Cuts, request: Request) -> None:
        self._search_graph, self._cuts, self._request = search_graph, cuts, request
        self._exits = dict(zip(search_graph.exits, request.outputs, strict=False))
        # What forward writes to a split tensor is wanted where that tensor lies.
        writes = zip(
            reversed(search_graph.exits), reversed(search_graph.graph.writes), strict=False
        )
        fixed = search_graph.fixed
        self._exits |= {node: fixed[source] for node, (source, _) in writes if source in fixed}
        self._trains = search_graph.graph.trains()
        self._matrices = _weights_of_matrix_ops(search_graph)
        self._stacks = _stacks_of_experts(search_graph)
        self._dispatch_choices = find_dispatch_choices(search_graph, request)
        # An estimate lacks the uses of some weights, which are then best kept small.
        self._unseen = (
            search_graph.count.keys() - {use.producer for use in search_graph.uses}
            if search_graph.graph.as_written
            else set()
        )
        self.placements: dict[tuple[Node, Strategy], DTensorDims] = {}  # of parameters and exits

    def of(self, node: Node) -> list[Strategy]:
        mesh, rule = self._request.mesh, self._search_graph.rules[node]
        if node.placements:
            layouts = [
                tuple(
                    from_dims(shard_dims, value.shape, mesh)
                    for shard_dims, value in zip(*pair, strict=True)
                )
                for pair in zip(node.placements, (node.operands, node.results), strict=True)
            ]
            return [Strategy((REPLICATE,) * len(mesh), *layouts)]
        if isinstance(node.op, Source):
            value = node.results[0]
            if value in self._search_graph.fixed:
                return self._holding(node, value, [self._search_graph.fixed[value]])
            if node.is_parameter:
                return self._holding(node, value, self._storage(node))
        elif node in self._exits:
            value, wanted = node.operands[0], self._exits[node]
            free = wanted is None and not node.has_data_dependent_shape
            options = itertools.product(
                *(
                    self._dim_choices(value, n, free and axis not in self._request.local_axes)
                    for axis, n in enumerate(mesh)
                )
            )
            return self._holding(node, value, [wanted] if wanted else options)
        if rule is None:
            return [mark_partial_gradients(node, run_replicated(node, mesh), self._request)]
        for forced in (True, False):
            per_axis = [self._choices(node, rule, axis, forced) for axis in range(len(mesh))]
            found = (
                build_strategy(node, rule, choices, self._request)
                for choices in itertools.product(*per_axis)
            )
            distinct: dict[tuple, Strategy] = {}
            for one in filter(None, found):
                distinct.setdefault(one[1:], one)
            if distinct:
                break
        return list(distinct.values())

    def _holding(self, node: Node, value: Value, options: Iterable[DTensorDims]) -> list[Strategy]:
        strategies = []
        for shard_dims in options:
            layout = from_dims(shard_dims, value.shape, self._request.mesh)
            strategies.append(mark_partial_gradients(node, holding(layout, node), self._request))
            self.placements.setdefault((node, strategies[-1]), shard_dims)
        return list(dict.fromkeys(strategies))

    @staticmethod
    def _dim_choices(value: Value, ranks: int, may_split: bool) -> list[int | Unsharded]:
        dims = [dim for dim, size in enumerate(value.shape) if size not in (0, 1)]
        return [REPLICATE, *(dims if may_split and ranks > 1 else ())]

    def _is_stored_split(self, weight: Value, axis: int) -> bool:
        if weight.node.is_parameter:
            return self._search_graph.fixed[weight][axis] is not REPLICATE
        operands = (v for v in weight.node.operands if v.node in self._search_graph.weights)
        return any(self._is_stored_split(value, axis) for value in operands)

    def _storage(self, node: Node) -> Iterable[DTensorDims]:
        value = node.results[0]
        per_axis, request = [], self._request
        # A frozen weight would be gathered to the same values in every step.
        is_frozen = (
            self._trains
            and not value.requires_grad
            and request.memory_is_given
            and not request.is_recipe
        )
        for role, ranks in zip(self._request.roles, self._request.mesh, strict=True):
            _, *dims = choices = self._dim_choices(value, ranks, role != "data")
            if role == "expert" and node in self._stacks and 0 in dims:
                choices = [0]
            elif dims and (
                role in ("fsdp", "expert")
                or node in self._unseen
                or (role == "tensor" and node in self._matrices)
            ):
                choices = [d for d in dims if _fills(value.shape[d], ranks)] or dims  # type: ignore[index]
                choices = [REPLICATE] * (is_frozen and role == "fsdp") + choices
            per_axis.append(choices)
        return itertools.product(*per_axis)

    def _choices(self, node: Node, rule: Rule, axis: int, forced: bool) -> Sequence[Choice]:
        role, ranks = self._request.roles[axis], self._request.mesh[axis]
        if ranks == 1:
            return [REPLICATE]
        if axis in self._request.local_axes:
            return [self._dispatch_choices.get(node, REPLICATE) if role == "expert" else REPLICATE]
        if role == "styled":
            weights = [
                v
                for v in node.operands
                if v.node in self._search_graph.weights and len(v.shape) > 1
            ]
            role = (
                "tensor"
                if not weights or any(self._is_stored_split(v, axis) for v in weights)
                else "auto"
            )
        splits = rule.choices(self._cuts.of_node[node])
        unsplit: list[Choice] = [REPLICATE]
        may_share = node.op is ops.reshard_point or node in self._search_graph.before_batch
        if may_share and node.results[0].requires_grad and not isinstance(node.op, ops.Opaque):
            unsplit.append(REPLICATE_PARTIAL_GRAD)
        matmuls = self._search_graph.is_matmul(node)
        if role == "auto" or not forced or node in self._search_graph.weights:
            return [*unsplit, *splits]
        if role == "tensor" and not matmuls:
            return [*unsplit, *splits]

        def filling(choices: list) -> list:
            lengths = [(rule.sizes[c[0].factor], product(c[0][1:])) for c in choices]
            return [c for c, n in zip(choices, lengths, strict=True) if _fills(quotient(*n), ranks)]

        kinds = {c: self._cuts.kind(node, c[0]) for c in splits}
        wanted = [c for c in splits if kinds[c] is _SPLITS[role]]
        if not wanted and matmuls and role != "tensor":  # as where tokens were sorted by expert
            wanted = [c for c in splits if kinds[c] is Kind.ROWS]
        if not wanted and role != "tensor" and node.has_data_dependent_shape:
            wanted = [c for c in splits if depends_on_data(rule.sizes[c[0].factor])]
        wanted = filling(wanted) or wanted
        if isinstance(node.op, Experts):
            wanted = self._for_mixture(role, wanted, splits)
        if role == "context" and (wanted or isinstance(node.op, ops.Opaque)):
            wanted += filling([c for c in splits if c[0].factor in rule.heads and c not in wanted])
        return wanted or unsplit

    def _for_mixture(
        self, role: str, wanted: list[tuple[Cut, ...]], splits: list[tuple[Cut, ...]]
    ) -> list[tuple[Cut, ...]]:
        """Beside an axis for experts, those for tensors and context may hold experts too."""
        dispatching = [choice for choice in wanted if len(choice) > 1]
        if role == "expert":
            return dispatching or [choice for choice in splits if choice == (BY_EXPERT,)] or wanted
        if role == "tensor" and self._request.is_recipe and (BY_FEATURE,) in wanted:
            return [(BY_FEATURE,)]
        if role in ("tensor", "context") and "expert" in self._request.roles:
            return wanted + [choice for choice in splits if len(choice) > 1 and role == "tensor"]
        return [choice for choice in wanted if choice not in dispatching]


def _fills(size: Size, ranks: int) -> bool:
    """Whether every rank gets a piece."""
    return bool(chunk(typical(size), ranks, ranks - 1))


def _weights_of_matrix_ops(search_graph: SearchGraph) -> set[Node]:
    """The matrices among the parameters that a matrix op reads, directly or through light ops."""
    found: set[Node] = set()
    for node in reversed(search_graph.graph.nodes):
        if search_graph.is_matmul(node) or node.representative in found:
            weights = (
                v for v in node.operands if v.node in search_graph.weights and len(v.shape) > 1
            )
            found.update(value.node.representative for value in weights)
    return found


def _stacks_of_experts(search_graph: SearchGraph) -> set[Node]:
    """The parameters with a slice for each expert of a mixture."""
    found = set()
    for node in (node for node in search_graph.count if isinstance(node.op, Experts)):
        for value in node.operands[FIRST_STACK:][: node.experts.stacks]:
            while len(inner := value.node.operands) == 1 and inner[0].shape[:1] == value.shape[:1]:
                value = inner[0]
            found.add(value.node.representative)
    return found

"""The chosen strategies as steps that every rank takes: ops, and redistributions between layouts.

The program is generated from these steps and the plan's figures are summed over them, so the
two cannot drift apart.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from shardwright.ir import ops
from shardwright.ir.graph import Node, Scope, Value
from shardwright.ir.ops import Source
from shardwright.layout.placements import (
    DTensorDims,
    Layout,
    MeshShape,
    from_dims,
    largest_piece,
    on_stage,
    replicated,
)
from shardwright.planner.request import Request
from shardwright.planner.space.choices import Choices
from shardwright.planner.space.search_graph import SearchGraph
from shardwright.rules.rule import Rule
from shardwright.rules.strategies import Strategy, holding, matching
from shardwright.runtime.experts.mixture import Schedule

_BUCKET_BYTES = 64 << 20  # for weights outside repeated blocks; a block is one bucket
_SMALL_BUCKET_BYTES = 25 << 20  # DDP's default: less is not worth a collective of its own
ScopePath = tuple[Scope, ...]  # the repeated block and the checkpoints around a step


@dataclass(eq=False, slots=True)
class Slot:
    """A value in one layout."""

    value: Value
    layout: Layout


@dataclass(eq=False, slots=True)
class Compute:
    """Runs an op on local shards."""

    node: Node
    rule: Rule | None
    strategy: Strategy
    operands: list[Slot]
    results: list[Slot]
    scopes: ScopePath


@dataclass(eq=False, slots=True)
class Redistribute:
    """Moves each operand to the layout of its result. Parameters travel in buckets."""

    operands: list[Slot]
    results: list[Slot]
    scopes: ScopePath
    node: Node  # the first to need it
    of_parameters: bool = False


Step = Compute | Redistribute


class Repeat(NamedTuple):
    """In a condensed program, a block that takes the steps of an earlier one."""

    block: Scope
    like: Scope
    position: int  # how many steps come before it


class BlockPolicy(Enum):
    """What a repeated block keeps from forward to backward."""

    KEEP = "everything"
    RESHARD_AFTER_FORWARD = "activations"  # its weights are gathered again
    RECOMPUTE_CHEAP = "products and weights"  # its norms, activations and gates are made again
    RECOMPUTE_CHEAP_AND_RESHARD = "products"
    RECOMPUTE = "inputs"  # it is recomputed

    @classmethod
    def partly(cls, reshards: bool, recomputes_cheap: bool) -> "BlockPolicy":
        if recomputes_cheap:
            return cls.RECOMPUTE_CHEAP_AND_RESHARD if reshards else cls.RECOMPUTE_CHEAP
        return cls.RESHARD_AFTER_FORWARD if reshards else cls.KEEP

    @property
    def reshards(self) -> bool:
        return self in (BlockPolicy.RESHARD_AFTER_FORWARD, BlockPolicy.RECOMPUTE_CHEAP_AND_RESHARD)

    @property
    def recomputes_cheap(self) -> bool:
        return self in (BlockPolicy.RECOMPUTE_CHEAP, BlockPolicy.RECOMPUTE_CHEAP_AND_RESHARD)

    @property
    def keeps_weights(self) -> bool:
        return self in (BlockPolicy.KEEP, BlockPolicy.RECOMPUTE_CHEAP)


BlockPolicies = Mapping[Scope | None, BlockPolicy]


@dataclass
class SpmdProgram:
    """The steps of forward, which are the same on every rank."""

    mesh: MeshShape
    sources: list[Slot] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    repeats: list[Repeat] = field(default_factory=list)
    policies: BlockPolicies = field(default_factory=dict)
    schedules: Mapping[Node, Schedule] = field(default_factory=dict)  # by representative mixture
    # By representative `linear`, and whether the collective follows it: in how many chunks.
    overlaps: Mapping[tuple[Node, bool], int] = field(default_factory=dict)
    outputs: list[Slot] = field(default_factory=list)
    writes: list[tuple[Slot, Slot]] = field(default_factory=list)  # a source and its last value
    stored: dict[str, DTensorDims] = field(default_factory=dict)  # by parameter name
    returned: list[DTensorDims] = field(default_factory=list)  # for each output

    @property
    def finals(self) -> list[Slot]:
        return [*self.outputs, *(last for _, last in self.writes)]

    def users(self) -> dict[Slot, list[Step]]:
        found: dict[Slot, list[Step]] = defaultdict(list)
        for step in self.steps:
            for slot in step.operands:
                found[slot].append(step)
        return found


def _scope_path(node: Node) -> ScopePath:
    return tuple(scope for scope in node.scope if scope.first or scope.checkpoint is not None)


def build_spmd_program(
    search_graph: SearchGraph, choices: Choices, request: Request, condensed: bool = False
) -> SpmdProgram:
    """A condensed program is for estimates: it leaves out the steps of blocks that repeat."""
    return _Builder(search_graph, choices, request, search_graph.like if condensed else {}).spmd


class _Builder:
    def __init__(
        self,
        search_graph: SearchGraph,
        choices: Choices,
        request: Request,
        like: dict[Scope, Scope],
    ) -> None:
        self.spmd = SpmdProgram(request.mesh)
        self._nodes: Sequence[Node | Scope] = (
            search_graph.condensed_nodes if like else search_graph.graph.nodes
        )
        self._search_graph, self._choices, self._request = search_graph, choices, request
        self._made: dict[Value, Slot] = {}
        self._moved: dict[tuple[Value, Layout, ScopePath], Slot] = {}
        self._bucket: Redistribute | None = None
        self._first_bucket: Redistribute | None = (
            None  # of those outside all blocks and checkpoints
        )
        self._bytes: dict[Redistribute, float] = defaultdict(float)
        graph = search_graph.graph
        self._wanted = self._find_follower_demands()
        finals = []
        for node in self._nodes:
            if isinstance(node, Scope):
                self.spmd.repeats.append(Repeat(node, like[node], len(self.spmd.steps)))
                self._bucket = None
                continue
            if node in search_graph.followers:
                self._add_follower(node)
                continue
            strategy = choices.strategies[node.representative]
            operands = [
                self._fetch(*pair, node)
                for pair in zip(node.operands, strategy.operands, strict=True)
            ]
            if node.op is ops.reshard_point:
                self._made[node.results[0]] = operands[0]
            elif node.op is ops.output:
                finals.append(operands[0])
            else:
                self._made.update(
                    (slot.value, slot) for slot in self._add(node, strategy, operands)
                )
            if node.is_parameter:
                dims, name = choices.placements[node.representative], node.source.name
                self.spmd.stored[name] = on_stage(dims, request.stages.get(name))
        self.spmd.returned = [
            choices.placements[n] for n in search_graph.exits[: len(graph.outputs)]
        ]
        self.spmd.outputs = finals[: len(graph.outputs)]
        held = {slot.value: slot for slot in self.spmd.sources}
        for (source, _), last in zip(graph.writes, finals[len(graph.outputs) :], strict=True):
            stored = held[source]
            self.spmd.writes.append(
                (stored, self._redistribute(last, stored.layout, search_graph.exits[-1]))
            )

    def _add(self, node: Node, strategy: Strategy, operands: list[Slot]) -> list[Slot]:
        results = list(map(Slot, node.results, strategy.results))
        if isinstance(node.op, Source):
            self.spmd.sources += results
        else:
            rule = self._search_graph.rules[node.representative]
            self.spmd.steps.append(
                Compute(node, rule, strategy, operands, results, _scope_path(node))
            )
        return results

    def _redistribute(self, slot: Slot, layout: Layout, user: Node) -> Slot:
        if slot.layout == layout:
            return slot
        moved = Slot(slot.value, layout)
        self.spmd.steps.append(Redistribute([slot], [moved], _scope_path(user), user))
        return moved

    def _fetch(self, value: Value, layout: Layout, user: Node) -> Slot:
        if value.node in self._search_graph.followers:
            return self._moved.get((value, layout, ())) or Slot(value, layout)
        if value not in self._made:  # it comes from a block that was left out
            self._made[value] = Slot(
                value, self._choices.strategies[value.node.representative].results[value.index]
            )
        slot = self._made[value]
        stored = value.node.is_parameter
        key = value, layout, _scope_path(user)
        if key not in self._moved:
            self._moved[key] = (self._gather if stored else self._redistribute)(slot, layout, user)
        return self._moved[key]

    def _gather(self, stored: Slot, layout: Layout, user: Node) -> Slot:
        value, scopes = stored.value, _scope_path(user)
        size = largest_piece(layout, value.shape, self._request.mesh) * value.dtype.itemsize
        bucket = self._bucket_for(size, scopes, user)
        self._bytes[bucket] += size
        bucket.operands.append(stored)
        bucket.results.append(Slot(value, layout))
        return bucket.results[-1]

    def _bucket_for(self, size: float, scopes: ScopePath, user: Node) -> Redistribute:
        """Outside blocks, small weights such as a final norm's do not travel on their own."""
        first, last = self._first_bucket, self._bucket
        if not scopes and first and self._bytes[first] + size <= _SMALL_BUCKET_BYTES:
            return first
        if last and last.scopes == scopes:
            held = self._bytes[last]
            if user.block or held + size <= _BUCKET_BYTES or held < _SMALL_BUCKET_BYTES:
                return last
        self._bucket = Redistribute([], [], scopes, user, True)
        self._first_bucket = first or (None if scopes else self._bucket)
        self.spmd.steps.append(self._bucket)
        return self._bucket

    def _find_follower_demands(self) -> dict[Node, dict[tuple[int, Layout], Strategy]]:
        """For each follower, the layouts in which its results are wanted, and how to get each."""
        search_graph, mesh = self._search_graph, self._request.mesh
        wanted: dict[Node, dict[tuple[int, Layout], Strategy]] = defaultdict(dict)
        known: dict[tuple[Node, int, Layout], Strategy] = {}
        for node in reversed(self._nodes):
            if isinstance(node, Scope):
                continue
            follows_users = node in search_graph.followers
            for strategy in (
                wanted[node].values()
                if follows_users
                else [self._choices.strategies[node.representative]]
            ):
                for value, layout in zip(node.operands, strategy.operands, strict=True):
                    if (maker := value.node) not in search_graph.followers:
                        continue
                    key = maker.representative, len(maker.operands) + value.index, layout
                    if key not in known:
                        known[key] = matching(
                            maker, search_graph.rules[maker.representative], *key[1:], mesh
                        )
                    wanted[maker][value.index, layout] = known[key]
        return wanted

    def _add_follower(self, node: Node) -> None:
        made: dict[Strategy, list[Slot]] = {}
        demands = self._wanted[node]
        if isinstance(node.op, Source):
            value, mesh = node.results[0], self._request.mesh
            shard_dims = self._search_graph.fixed.get(value)
            given = holding(
                from_dims(shard_dims, value.shape, mesh) if shard_dims else replicated(mesh), node
            )
            made[given] = self._add(node, given, [])
            demands = dict.fromkeys(demands, given)
        for (index, layout), strategy in demands.items():
            if strategy not in made:
                operands = [
                    self._fetch(v, at, node)
                    for v, at in zip(node.operands, strategy.operands, strict=True)
                ]
                made[strategy] = self._add(node, strategy, operands)
            self._moved[node.results[index], layout, ()] = self._redistribute(
                made[strategy][index], layout, node
            )

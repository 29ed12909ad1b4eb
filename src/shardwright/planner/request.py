"""What the search is asked for."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from shardwright.layout.placements import DTensorDims, MeshShape
from shardwright.planner.cluster import Cluster

MARGIN = 1.05
OPTIMIZER_STATES = {"adamw": 2, "sgd": 0}  # tensors like each trained weight
# There is also "styled": "tensor" for weights that are stored split, and "auto" for others.
ROLES = ("auto", "data", "fsdp", "tensor", "context", "expert", "pipeline")
IMBALANCE = 2.0
# With local batches, ranks along an axis with one of these roles run each other's calls together.
POOLED_ROLES = ("tensor", "context", "pipeline")


class InputSpec(NamedTuple):
    """What is known of one input tensor."""

    name: str
    shape: tuple[int, ...]  # in the example
    placements: DTensorDims | None = None  # if it arrives as a `DTensor`
    batch_dim: int | None = None
    token_dim: int | None = None


def find_local_axes(mesh: Iterable[int], roles: Sequence[str]) -> tuple[int, ...]:
    """Returns the axes along which each rank runs its own call, given local batches."""
    return tuple(
        axis for axis, size in enumerate(mesh) if size > 1 and roles[axis] not in POOLED_ROLES
    )


class MemorySavings(NamedTuple):
    """What a plan does to save memory. Ranks with local batches must agree on it."""

    resharded_blocks: frozenset[str] = frozenset()
    recomputed_blocks: frozenset[str] = frozenset()
    microbatches: int = 1
    zero_stage: int = 1  # with microbatches: how often weights are gathered and reduced
    recomputed_share: float = 0.0  # with microbatches: of the blocks

    def merge(self, other: "MemorySavings") -> "MemorySavings":
        """Returns the savings of both."""
        return MemorySavings(
            self.resharded_blocks | other.resharded_blocks,
            self.recomputed_blocks | other.recomputed_blocks,
            max(self.microbatches, other.microbatches),
            max(self.zero_stage, other.zero_stage),
            max(self.recomputed_share, other.recomputed_share),
        )


@dataclass(frozen=True, kw_only=True)
class Request:
    """The mesh, the cluster, and the constraints that a plan must meet."""

    axes: tuple[str, ...]
    mesh: MeshShape
    roles: tuple[str, ...]
    cluster: Cluster

    inputs: tuple[InputSpec, ...] = ()
    outputs: tuple[DTensorDims | None, ...] = ()  # None: as the search likes
    stored: Mapping[str, DTensorDims] = field(default_factory=dict)  # by parameter name
    parameter_share: tuple[float, float] | None = None  # bounds on what one rank stores

    memory: int = 1 << 62  # the most that a rank may hold at once
    memory_is_given: bool = False
    recompute: str = "auto"
    optimizer: str = "adamw"
    accumulates: bool = False  # gradients of an earlier backward are held throughout
    imbalance: float = IMBALANCE  # times its even share of a mixture's rows that a rank can hold
    microbatches: int | None = None  # None: as the search likes
    outputs_wanted: str = "all"  # the option `outputs`
    may_stage: bool = True  # whether microbatches and stages can serve this call
    stages: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # of pinned parameters
    placed: MeshShape | None = None  # the mesh that the devices form, if this is one stage of it
    is_recipe: bool = False  # each role means only what it means in other tools
    is_later: bool = False  # for a call after the example, when the weights have their places
    is_nested: bool = (
        False  # for a part of a forward that runs as written, whose other parts need memory too
    )

    has_local_batches: bool = False
    local_axes: tuple[int, ...] = ()  # along which each rank runs its own call
    pooled_call_count: int = 1  # the calls whose activations a rank holds at once
    minimum_savings: MemorySavings = field(default_factory=MemorySavings)

    reduce_dtype: torch.dtype | None = None
    precision: str = ""  # in words

    @property
    def loss_only(self) -> bool:
        return self.outputs_wanted == "loss"

    @property
    def optimizer_states(self) -> int:
        return OPTIMIZER_STATES[self.optimizer]

    @property
    def most_estimated(self) -> int:
        """The largest estimate that counts as fitting, since estimates can be a little low."""
        return int(self.memory / MARGIN)

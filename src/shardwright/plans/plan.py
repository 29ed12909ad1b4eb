"""What the search found, as plain data."""

import os
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import NamedTuple

from shardwright.plans import comparison, html, plan_file, text
from shardwright.plans.plan_file import Count, Ratio, Seconds, StoredPlacement
from shardwright.utils.files import write_atomically


class ModuleSplit(NamedTuple):
    """How each axis splits the matmuls of a module."""

    name: str  # a `*` stands for the index of a repeated block
    repeats: Count
    by_axis: tuple[str, ...]
    seconds: Seconds  # of its matrix ops, in all repeats


class Collective(NamedTuple):
    """All of a step's collectives of one kind on one axis."""

    kind: str
    axis: str
    of: str  # "weights" or "activations"; in backward, their gradients
    backward: bool
    calls: Count
    bytes: Count  # that one rank sends in all those calls
    seconds: Seconds  # that compute waits for them


class Alternative(NamedTuple):
    """One of the usual recipes, on the mesh that suits it best among those tried."""

    name: str
    mesh: tuple[Count, ...]
    step_time: Seconds
    peak_memory: Count
    fits: bool


class WholeOp(NamedTuple):
    """An op without a rule, which every rank runs in full, or a module that runs as written."""

    op: str
    module: str
    calls: Count
    seconds: Seconds


class Imbalance(NamedTuple):
    """The rows that a mixture gives its busiest rank, as a multiple of an even share."""

    typical: Ratio  # which the times assume
    most: Ratio  # which the memory holds


class Schedule(NamedTuple):
    """How microbatches pass through the stages, of which there may be only one."""

    name: str
    passes: str  # when backward runs
    weights: str  # how often they are gathered, and their gradients reduced
    timeline: tuple[str, ...]  # for each stage, a letter for each equal part of the step


@dataclass(frozen=True, repr=False)
class Plan:
    """How a model is split. Times and sizes are modelled, per rank and training step."""

    mesh: dict[str, Count]
    roles: dict[str, str]
    cluster: str
    inputs: dict[str, tuple[Count, ...]]  # their shapes
    precision: str
    optimizer: str
    accumulate: bool
    batch_axes: tuple[str, ...]  # along which ranks work on different samples
    placements: dict[str, tuple[StoredPlacement, ...]]  # how each parameter is stored
    parameters: dict[str, tuple[Count, ...]]  # their shapes
    modules: tuple[ModuleSplit, ...]
    collectives: tuple[Collective, ...]
    whole_ops: tuple[WholeOp, ...]
    blocks: Count  # repeated ones
    regathered_blocks: Count
    recomputed_blocks: Count
    compute_time: Seconds
    memory: dict[str, Count]  # what makes up the peak
    memory_budget: Count
    largest_tensor: Count  # bytes, of any that a rank makes
    is_optimal: bool  # False where the graph was too wide to search in full
    alternatives: tuple[Alternative, ...]
    decisions: dict[str, object]  # what `parallelize(plan=...)` needs to skip the search
    imbalance: Imbalance | None = None  # where experts are spread over ranks
    outputs: str = "all"
    microbatches: Count = 1
    schedule: Schedule | None = None  # where there are microbatches or stages
    remarks: tuple[str, ...] = ()
    partly_recomputed_blocks: Count = 0  # only their ops without arithmetic
    tokens: Count = 0  # in the batch, if an input has ids
    model_flops: Ratio = 0.0  # of a step on one device, with nothing recomputed
    peak_flops: Ratio = 0.0  # of one device, as its maker gives them; 0 if unknown
    batch: str = "global"  # with "local", `inputs` and the times are those of one rank's call

    @property
    def step_time(self) -> float:
        return self.compute_time + sum(collective.seconds for collective in self.collectives)

    @property
    def peak_memory(self) -> int:
        return sum(self.memory.values())

    @property
    def tokens_per_second(self) -> float:
        """For each device."""
        return self.tokens and self.tokens / self.step_time / prod(self.mesh.values())

    @property
    def mfu(self) -> float | None:
        """The share of the devices' peak that the model's own arithmetic takes."""
        most = self.peak_flops * self.step_time * prod(self.mesh.values())
        return self.model_flops / most if most else None

    @property
    def recomputes(self) -> bool:
        return bool(self.recomputed_blocks or self.partly_recomputed_blocks)

    @property
    def comm_bytes(self) -> int:
        return sum(collective.bytes for collective in self.collectives)

    def __repr__(self) -> str:
        return text.render(self)

    def compare(self, other: "Plan") -> str:
        """Where the two plans differ in time, in memory and in how modules are split."""
        return comparison.render(self, other)

    def to_html(self) -> str:
        return html.render(self)

    def _repr_html_(self) -> str:
        return html.in_frame(self.to_html())

    def to_json(self) -> str:
        return plan_file.to_json(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        write_atomically(Path(path), self.to_json().encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Plan":
        return plan_file.read(cls, path)

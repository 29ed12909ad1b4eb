"""A mixture of experts: what it means on one device, and the op that holds it in a graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardwright.errors import ShardingError
from shardwright.ir.ops import Term
from shardwright.layout.placements import FactorShard
from shardwright.torch_private import Args

Expert = Callable[..., Tensor]
FIRST_STACK = 3  # among the operands, after the tokens, their experts and their weights


def mix_experts(
    expert: Expert, hidden: Tensor, index: Tensor, weights: Tensor, *stacks: Tensor
) -> Tensor:
    """For each token, the sum of what its chosen experts make of it, times their weights.

    `hidden` is `(..., width)`, and `index` and `weights` are `(..., top_k)`. Each of `stacks` has
    one slice for each expert. `expert(rows, *slices)` is one expert on `(rows, width)`, and must
    treat each row alone. A negative index adds nothing, and one past the last expert is an error.

    In a sharded model this can run with whole experts on each rank, and tokens sent to them.
    """
    if not callable(expert) or not all(
        isinstance(x, Tensor) and x.ndim for x in (hidden, index, weights, *stacks)
    ):
        raise ShardingError("mix_experts takes a function, and then tensors that are not scalars.")
    counts = [x.shape[0] for x in stacks]
    if len(set(counts)) != 1 or not counts[0]:
        raise ShardingError(
            f"mix_experts needs stacks with one slice for each expert, but they have {counts}."
        )
    if index.shape != weights.shape or index.shape[:-1] != hidden.shape[:-1]:
        shapes = [list(x.shape) for x in (hidden, index, weights)]
        raise ShardingError(
            f"mix_experts needs shapes (..., width), (..., top_k) and (..., top_k), not {shapes}."
        )
    if index.is_floating_point() or index.dtype == torch.bool:
        raise ShardingError(f"The index of mix_experts must hold integers, not {index.dtype}.")
    by_token = (x[None].flatten(0, -2) for x in (hidden, index, weights))
    out = mix_tokens(expert, *by_token, *stacks)
    return out.reshape(*hidden.shape[:-1], out.shape[-1])


def mix_tokens(
    expert: Expert, hidden: Tensor, index: Tensor, weights: Tensor, *stacks: Tensor
) -> Tensor:
    """`mix_experts` on matrices. Capture records a call of this as one op."""
    if index.numel() and (largest := int(index.max())) >= len(stacks[0]):
        raise IndexError(describe_index_error(f"{largest} is", len(stacks[0])))
    return _mix_known_experts(expert, hidden, index, weights, *stacks)


def describe_index_error(predicate: str, expert_count: int) -> str:
    return (
        f"mix_experts: index {predicate} out of range for {expert_count} experts. "
        "Use -1 to send a token to no expert."
    )


def _mix_known_experts(
    expert: Expert, hidden: Tensor, index: Tensor, weights: Tensor, *stacks: Tensor
) -> Tensor:
    count = stacks[0].shape[0]
    chosen = known_experts(index, count).flatten()
    sizes = chosen.bincount(minlength=count + 1)[:count].tolist()
    pairs = chosen.argsort(stable=True)[: sum(sizes)]
    runs = hidden[pairs // max(index.shape[1], 1)].split(sizes)
    rows = torch.cat(list(map(expert, runs, *(x.unbind() for x in stacks))))
    if rows.ndim != 2 or len(rows) != len(pairs):
        raise ShardingError("An expert must return a matrix with one row for each that it gets.")
    rows = rows * weights.flatten()[pairs, None]
    in_order = rows.new_zeros(len(chosen), rows.shape[1]).index_copy(0, pairs, rows)
    return in_order.unflatten(0, index.shape).sum(1).to(hidden.dtype)


def known_experts(index: Tensor, count: int) -> Tensor:
    """With `count` in place of each index that no expert has."""
    return index.long().clamp(-1, count) % (count + 1)


def project(rows: Tensor, matrix: Tensor, transposes: bool) -> Tensor:
    return rows @ (matrix.mT if transposes else matrix)


def for_each_row(vector: Tensor) -> Tensor:
    """Marks an expert's own vector, such as a bias, that an element-wise step broadcasts."""
    return vector


def weigh(rows: Tensor, weights: Tensor | None) -> Tensor:
    return rows if weights is None else (rows * weights).to(rows.dtype)


class ExpertStep(NamedTuple):
    """One call inside an expert. Its results are the next terms."""

    op: Callable[..., Any]
    args: Args  # with a `Term` for each tensor, and tuples for lists
    kwargs: tuple[tuple[str, object], ...] = ()


def _bind(item: object, terms: Sequence[object]) -> Any:
    if type(item) is Term:
        return terms[item.number]
    return tuple([_bind(x, terms) for x in item]) if type(item) is tuple else item


class RowCosts(NamedTuple):
    """What an expert spends on one row, in FLOPs and bytes."""

    flops: float = 0.0
    moved: float = 0.0  # to and from memory, by steps other than matrix products
    saved: float = 0.0  # for backward
    widest: float = 0.0


@dataclass(frozen=True)
class Experts:
    """`mix_tokens` with the expert written out as steps, whose last term is its result.

    The terms start with the rows and their weights. The node's other operands follow: first the
    stacks, and then tensors that all experts share.
    """

    steps: tuple[ExpertStep, ...]
    stacks: int
    is_grouped: (
        bool  # only `project` and `for_each_row` read stacks, so all experts can run at once
    )
    is_random: bool
    # Where those operands have the features that the last projection sums over, if ranks may
    # divide these. Its bias is then added once.
    inner: tuple[FactorShard | None, ...]
    bias: int | None
    inner_costs: RowCosts = field(compare=False)  # of the steps that this divides
    other_costs: RowCosts = field(compare=False)
    checks_index: bool = False  # True if an index past the last expert is possible, and an error

    @property
    def __name__(self) -> str:
        return "experts"

    def run(
        self, terms: Sequence[object], instead: Mapping[object, Expert] | None = None
    ) -> Tensor:
        known: list[Any] = list(terms)
        for op, args, kwargs in self.steps:
            function = instead.get(op, op) if instead else op
            out = function(*_bind(args, known), **dict(_bind(kwargs, known)))
            known += [out] if isinstance(out, Tensor) else out
        return known[-1]

    def __call__(self, hidden: Tensor, index: Tensor, weights: Tensor, *held: Tensor) -> Tensor:
        def expert(rows: Tensor, *slices: Tensor) -> Tensor:
            return self.run([rows, None, *slices, *held[self.stacks :]])

        return _mix_known_experts(expert, hidden, index, weights, *held[: self.stacks])

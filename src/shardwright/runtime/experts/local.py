"""Runs this rank's experts on rows that are sorted by expert."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright.compiler.arguments import DynamicSize
from shardwright.compiler.compiler import Compiler
from shardwright.compiler.function import FunctionOptions
from shardwright.ir.experts import Expert, Experts, for_each_row, project
from shardwright.runtime.experts.grouping import Grouping
from shardwright.runtime.experts.products import GraphRuns, Runs, has_grouped_kernel, project_runs
from shardwright.runtime.local_op import zeros_from


def run_experts(
    op: Experts,
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    held: Sequence[Tensor],
    sizes: list[int] | None,
    compiler: Compiler | None,
) -> Tensor:
    """`index` counts this rank's experts, and is one past them for any other.

    `sizes` has the rows of each. Without it there must be a grouped kernel, and this rank must
    have all experts.
    """
    total = None if sizes is None else sum(sizes)
    has_rows = bool(index.numel() and total != 0)
    has_kernel = has_rows and has_grouped_kernel(op, held)
    if compiler and has_rows and op.is_grouped and not op.is_random:
        ends = None if has_kernel else torch.tensor([*accumulate(sizes or ())], device="cpu")
        row_count = None if total is None else DynamicSize(total)
        function = compiler.compile_function("the experts", _run_in_graph, FunctionOptions())
        arguments = op, hidden, index, weights, tuple(held), row_count, ends
        return function(arguments, [hidden.shape[:1]])[0]
    if total is None:
        index, weights = _mask_unknown_experts(index, weights, held)
    grouping = Grouping(index, len(held[0]), total)
    if op.is_grouped:
        runs = (
            Runs(_find_ends(grouping, held))
            if has_kernel
            else Runs(sizes=sizes or [0] * len(held[0]))
        )
        return _run_grouped(op, grouping, runs, hidden, weights, held)
    assert sizes is not None
    rows = _one_by_one(op, grouping.spread(hidden), grouping.pick(weights), held, sizes)
    return grouping.collect(rows)


def _run_in_graph(
    op: Experts,
    hidden: Tensor,
    index: Tensor,
    weights: Tensor,
    held: Sequence[Tensor],
    row_count: int | None,
    host_ends: Tensor | None,
) -> list[Tensor]:
    """Permutes the tokens, runs the experts and sums each token's rows."""
    if row_count is None:
        index, weights = _mask_unknown_experts(index, weights, held)
    grouping = Grouping(index, held[0].shape[0], row_count, in_graph=True)
    ends = _find_ends(grouping, held) if host_ends is None else host_ends
    runs = GraphRuns(ends)
    return [_run_grouped(op, grouping, runs, hidden, weights, held)]


def _mask_unknown_experts(
    index: Tensor, weights: Tensor, held: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Sends those tokens to expert 0 with weight 0, so that the row count is known on the host."""
    known = index.long().clamp(0, held[0].shape[0] - 1)
    is_unknown = known != index
    return known.masked_fill(is_unknown, 0), weights.masked_fill(is_unknown, 0)


def _find_ends(grouping: Grouping, held: Sequence[Tensor]) -> Tensor:
    """Returns where the rows of each expert end, without a host-device sync."""
    bounds = torch.arange(1, held[0].shape[0] + 1, device=grouping.keys.device)
    return torch.searchsorted(grouping.keys, bounds, out_int32=True)


def _run_grouped(
    op: Experts,
    grouping: Grouping,
    runs: Runs | GraphRuns,
    hidden: Tensor,
    weights: Tensor,
    held: Sequence[Tensor],
) -> Tensor:
    instead: dict[object, Expert] = {
        project: partial(project_runs, runs),
        for_each_row: lambda stack: F.embedding(grouping.keys, stack.flatten(1)),
    }
    terms = [grouping.spread(hidden), grouping.pick(weights), *held]
    return grouping.collect(op.run(terms, instead))


def _one_by_one(
    op: Experts, rows: Tensor, weights: Tensor, held: Sequence[Tensor], sizes: list[int]
) -> Tensor:
    stacks, shared = held[: op.stacks], held[op.stacks :]
    if not sizes:  # a rank without experts must still take every step of backward
        stacks, sizes = [zeros_from([x], (1, *x.shape[1:]), x.dtype) for x in stacks], [0]
    each = zip(rows.split(sizes), weights.split(sizes), *map(Tensor.unbind, stacks), strict=True)
    return torch.cat([op.run([*own, *shared]) for own in each])

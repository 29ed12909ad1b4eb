"""What one capture may take for granted, and what it must leave open."""

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field
from types import CodeType
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Assumptions:
    """The defaults are for an example call."""

    # A label for each (input, dim) to leave open. Counts are numbered after the tensors.
    varying: Mapping[tuple[int, int], Hashable] = field(default_factory=dict)
    outcomes: tuple[bool, ...] = ()  # of the first branches on activations
    may_guess: bool = True  # the outcomes of further ones
    may_read_shards: bool = True  # false where a rank captures alone, and so cannot gather
    may_fix_numbers: bool = True  # that forward reads from its inputs, if nothing else works
    fixes_numbers: bool = False
    executed_code: Container[CodeType] | None = None  # by forward; None if it may be any
    may_count_ops: bool = True  # of a long loop, before it is recorded
    loops: Mapping[Any, Mapping[Any, Any]] = field(default_factory=dict)  # as `loops.Summaries`
    is_estimate: bool = False  # the graph is only for planning, and passes over what it cannot hold
    # Why the mixture in each of these modules is not one op. "*" stands for all the others.
    unfolded: Mapping[str, str] = field(default_factory=dict)

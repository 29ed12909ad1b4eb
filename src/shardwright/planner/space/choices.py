"""What the search settles for a graph."""

from dataclasses import dataclass

from shardwright.ir.graph import Node
from shardwright.layout.placements import DTensorDims
from shardwright.rules.strategies import Strategy


@dataclass
class Choices:
    """A strategy for every node."""

    strategies: dict[Node, Strategy]  # by representative, for all but followers
    placements: dict[Node, DTensorDims]  # of parameters, split inputs and exits
    is_optimal: bool

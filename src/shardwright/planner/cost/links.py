"""Seconds for a collective or an op. Sizes may be NumPy arrays."""

from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardwright.layout.placements import MeshShape
from shardwright.layout.redistribute import Move
from shardwright.planner.cluster import Cluster

Amount = TypeVar("Amount", float, NDArray[np.float64])


class Message(NamedTuple):
    """Communication inside an op's own kernel."""

    name: str
    axis: int
    in_backward: bool
    bytes: float
    seconds: float  # beyond what hides behind the op's arithmetic


@dataclass(frozen=True)
class Link:
    """The connection between the ranks along one axis."""

    ranks: int
    bandwidth: float
    direct_bandwidth: float  # when each rank sends to another node at once, as in an all-to-all
    latency: float

    def bytes_sent(self, move: Move, size: Amount) -> Amount:
        """By one rank, for a buffer of `size` bytes: a gather's result, or a reduction's input."""
        passes = 2 if move is Move.ALL_REDUCE else int(move.communicates)
        return size * (passes * (self.ranks - 1) / self.ranks)

    def seconds(self, move: Move, size: Amount, latency_share: float = 1.0) -> Amount:
        bandwidth = self.direct_bandwidth if move is Move.ALL_TO_ALL else self.bandwidth
        return self.bytes_sent(move, size) / bandwidth + self.latency * latency_share


def links(cluster: Cluster, mesh: MeshShape) -> tuple[Link, ...]:
    """Ranks fill nodes in order, and the last axis of a mesh varies fastest."""
    found = []
    for axis, ranks in enumerate(mesh):
        stride = prod(mesh[axis + 1 :])
        neighbours = max(cluster.devices_per_node // stride, 1)
        inside = cluster.node_bandwidth
        if neighbours >= ranks:
            found.append(Link(ranks, inside, inside, cluster.node_latency))
            continue
        # Rings cross between nodes once each, so a node's members pool their network ports.
        pooled = min(inside, neighbours * cluster.network_bandwidth)
        direct = min(inside, cluster.network_bandwidth * (ranks - 1) / (ranks - neighbours))
        found.append(Link(ranks, pooled, direct, cluster.network_latency))
    return tuple(found)


def op_seconds(cluster: Cluster, flops: float, traffic: float, element_size: int) -> float:
    rate = cluster.half_flops if element_size <= 2 else cluster.single_flops
    # A GPU streams operands while it multiplies. A core takes turns, which thin products feel.
    times = flops / rate, traffic / cluster.memory_bandwidth
    return cluster.op_latency + (sum(times) if cluster.device == "cpu" else max(times))

"""Captures forward again at fixed call counts, to detect a dependency that no guard covers."""

import zlib

import torch

from shardwright.capture import Capture
from shardwright.comm.checksums import checksum
from shardwright.errors import ShardingError
from shardwright.ir.graph import Graph, Node
from shardwright.ir.ops import LITERAL, Source, op_name
from shardwright.layout.sizes import is_symbolic
from shardwright.utils.trees import frozen

FIRST_AUDIT_CALL = 1000
_AUDIT_CALL_FACTOR = 10


class Audit:
    """Counts one program's calls, and holds the digest that another capture must give."""

    def __init__(self, captured: Capture) -> None:
        self.digest = _digest(captured.graph)
        self.call_count, self._next_audit_call = 0, FIRST_AUDIT_CALL

    @property
    def is_due(self) -> bool:
        return self.call_count >= self._next_audit_call

    def compare_capture(self, recaptured: Capture) -> None:
        if _digest(recaptured.graph) != self.digest:
            raise ShardingError(
                "Forward now runs other ops, or with other constants, than it was captured with, "
                "so earlier calls may have been wrong. It reads state that no guard covers, such "
                "as that of a C library inside an installed package. Pass that as an argument."
            )
        self._next_audit_call *= _AUDIT_CALL_FACTOR


def _digest(graph: Graph) -> int:
    """Equal for graphs that run the same ops on the same tensors and constants, at any sizes."""

    def describe(item: object) -> object:
        return item if isinstance(item, (int, float, str, torch.dtype)) else is_symbolic(item)

    def call(node: Node) -> object:
        if not isinstance(node.op, Source):
            return op_name(node.op), frozen((node.args, node.kwargs), describe)
        return checksum(node.op.tensor(), True) if node.op.name == LITERAL else node.op.name

    places = {x: at for at, x in enumerate(x for node in graph.nodes for x in node.results)}
    reads = [[places[x] for x in node.operands] for node in graph.nodes]
    reads.append([places[x] for x in graph.final_values()])
    calls = [call(n) for n in graph.nodes if n.representative is n or isinstance(n.op, Source)]
    return zlib.crc32(f"{reads}{calls}".encode())

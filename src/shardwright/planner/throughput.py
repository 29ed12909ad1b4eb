"""What a step gets done, in the units that training runs are reported in."""

from collections import Counter
from dataclasses import replace
from math import prod

from shardwright.ir.graph import Graph, Node
from shardwright.ir.ops import Source
from shardwright.layout.sizes import typical
from shardwright.planner.request import Request
from shardwright.plans.plan import Plan
from shardwright.rules import find_rule


def with_throughput(plan: Plan, graph: Graph, request: Request) -> Plan:
    counts = Counter(node.representative for node in graph.nodes)
    flops = {node: count * _flops(node) for node, count in counts.items()}
    heaviest = max(flops, key=flops.__getitem__, default=None)
    is_half = heaviest and flops[heaviest] and heaviest.operands[0].dtype.itemsize == 2
    ids = (v for v in graph.inputs if len(v.shape) == 2 and not v.dtype.is_floating_point)
    call_count = prod(request.mesh[axis] for axis in request.local_axes)  # at the same time
    return replace(
        plan,
        tokens=call_count * max((prod(map(typical, value.shape)) for value in ids), default=0),
        model_flops=float(call_count * sum(flops.values())),
        peak_flops=float(request.cluster.peak_flops if is_half else 0),
    )


def _flops(node: Node) -> int:
    """Of forward and backward, with nothing made twice."""
    rule = None if isinstance(node.op, Source) else find_rule(node)
    forward = typical(rule.flops) if rule and rule.flops is not None else node.flops
    tracked = sum(value.requires_grad and len(value.shape) > 1 for value in node.operands)
    return forward * (1 + min(tracked, 2))

"""The shapes worth trying for a number of devices."""

from shardwright.layout.placements import MeshShape

AXIS_NAMES = {1: ("ranks",), 2: ("outer", "inner"), 3: ("outer", "middle", "inner")}
_LARGEST_INNER = 16  # nodes that one split of weights or tokens may span


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(2, min(most, number // 2) + 1) if number % n == 0]


def first_shapes(devices: int, per_node: int) -> list[MeshShape]:
    """One axis, and two whose inner one is part of a node or a few whole nodes."""
    inner = _divisors(devices, _LARGEST_INNER * per_node)
    aligned = [n for n in inner if devices <= per_node or per_node % n == 0 or n % per_node == 0]
    return [(devices,), *((devices // n, n) for n in aligned or inner[:2])]


def refinements(shape: MeshShape, per_node: int) -> list[MeshShape]:
    """Three axes, from cutting one of two. A cut that can be undone by using both parts alike
    only adds choices, so these start from the best shape of two axes."""
    if len(shape) != 2:
        return []
    outer, inner = shape
    cuts_of_inner = [n for n in _divisors(inner, per_node) if n in (2, per_node) or 2 * n == inner]
    return [
        *((outer, inner // n, n) for n in cuts_of_inner),
        *((outer // n, n, inner) for n in _divisors(outer, 8)),
    ]

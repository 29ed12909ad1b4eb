"""Parses the flags `--mesh` and `--roles`."""

import re
from math import prod

from shardwright.comm.meshes import describe_mesh
from shardwright.errors import ShardingError
from shardwright.planner.space.mesh_shapes import AXIS_NAMES
from shardwright.utils.units import parse_count


def _parse_named_list(text: str, flag: str) -> dict[str, str]:
    """Parses `a=1, b=2`. Items without a name are numbered."""
    items = [
        item.rpartition("=") for item in re.split(r"[,;\s]+", re.sub(r"\s*=\s*", "=", text.strip()))
    ]
    named = {name or str(index): value for index, (name, _, value) in enumerate(items)}
    if len(named) < len(items):
        raise ShardingError(f"{flag} names an axis twice: {text!r}.")
    return named


def parse_mesh(typed: str, device_count: int | None) -> dict[str, int]:
    text = typed if "=" in typed else re.sub(r"\s*[xX*\u00d7]\s*", ",", typed)
    sizes = {
        name: -1 if device_count and size == "-1" else parse_count(size, "--mesh")
        for name, size in _parse_named_list(text, "--mesh").items()
    }
    if "=" not in text:
        sizes = dict(zip(AXIS_NAMES.get(len(sizes), sizes), sizes.values(), strict=True))
    if device_count and -1 in sizes.values() and not device_count % prod(sizes.values()):
        sizes = describe_mesh(sizes, device_count)
    if device_count and device_count != prod(sizes.values()):
        raise ShardingError(f"--mesh {typed} is not the {device_count} of --devices.")
    return describe_mesh(sizes)


def parse_roles(typed: str, mesh: dict[str, int] | int) -> dict[str, str]:
    axes, roles = list(describe_mesh(mesh)), _parse_named_list(typed, "--roles")
    if len(roles) > len(axes):
        raise ShardingError(f"--roles {typed} needs a --mesh of {len(roles)} axes.")
    by_index = {str(index): name for index, name in enumerate(axes)}
    return {by_index.get(key, key): role.lower() for key, role in roles.items()}

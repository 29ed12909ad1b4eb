"""Two plans side by side."""

from __future__ import annotations

from math import prod
from typing import TYPE_CHECKING

from shardwright.plans.text import job, table
from shardwright.utils.units import format_bytes, format_seconds

if TYPE_CHECKING:
    from shardwright.plans.plan import Plan


def _figures(plan: Plan) -> dict[str, str]:
    waits = {
        of: sum(c.seconds for c in plan.collectives if c.of == of)
        for of in ("weights", "activations")
    }
    return {
        "mesh": ", ".join(f"{axis}={size}" for axis, size in plan.mesh.items()),
        "step": format_seconds(plan.step_time),
        "  compute": format_seconds(plan.compute_time),
        **{f"  waiting for {of}": format_seconds(seconds) for of, seconds in waits.items()},
        "sent": format_bytes(plan.comm_bytes),
        "peak": format_bytes(plan.peak_memory),
        **{f"  {part}": format_bytes(size) for part, size in plan.memory.items()},
        "blocks recomputed": str(plan.recomputed_blocks),
        "blocks partly recomputed": str(plan.partly_recomputed_blocks),
        "blocks gathered again": str(plan.regathered_blocks),
    }


def _premises(plan: Plan) -> dict[str, str]:
    return {
        "model": f"{sum(map(prod, plan.parameters.values())):,} parameters",
        "devices": f"{prod(plan.mesh.values())} x {plan.cluster}",
        **job(plan),
    }


def render(this: Plan, other: Plan) -> str:
    figures = _figures(this), _figures(other)
    rows = [
        ("", "this", "other"),
        *((name, own, figures[1].get(name, "")) for name, own in figures[0].items()),
    ]
    ours, theirs = ({m.name: " | ".join(m.by_axis) for m in plan.modules} for plan in (this, other))
    rows += [
        (name, ours.get(name, ""), theirs.get(name, ""))
        for name in ours | theirs
        if ours.get(name) != theirs.get(name)
    ]
    ratio = other.step_time / (this.step_time or 1)
    lines = [f"The other plan takes {ratio:.2f} times as long (modelled)."]
    own, its = _premises(this), _premises(other)
    if unlike := [(f"  {name}", own[name], its[name]) for name in own if own[name] != its[name]]:
        lines += ["But they were made for different jobs:", *table(unlike)]
    return "\n".join([*lines, "", *table(rows)])

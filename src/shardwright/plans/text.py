"""A plan on one screen."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby, takewhile
from math import prod
from typing import TYPE_CHECKING

from shardwright.utils.units import format_bytes, format_seconds

if TYPE_CHECKING:
    from shardwright.plans.plan import ModuleSplit, Plan, WholeOp

AS_WRITTEN = "as written: "  # in `WholeOp.op`, before the cause
_NOTABLE = 0.2
_MOST_MODULES, _MOST_WHOLE_OPS, _WIDEST_NAME = 24, 5, 60


def _printable(text: str) -> str:
    """Names come from the model, and must not steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def title(plan: Plan) -> str:
    mesh = ", ".join(f"{axis}={size} ({plan.roles[axis]})" for axis, size in plan.mesh.items())
    return _printable(f"Plan for {prod(plan.mesh.values())} x {plan.cluster}: {mesh}")


def job(plan: Plan) -> dict[str, str]:
    """What the plan was made for."""
    shapes = (f"{name} {list(shape)}" for name, shape in plan.inputs.items())
    return {
        "inputs": _printable(", ".join(shapes)) + " on each rank" * (plan.batch == "local"),
        "precision": _printable(plan.precision),
        "optimizer": _printable(plan.optimizer) + ", gradients accumulated" * plan.accumulate,
    }


def notes(plan: Plan) -> list[str]:
    again = {
        "are recomputed": plan.recomputed_blocks,
        "recompute only their norms, activations and gates": plan.partly_recomputed_blocks,
        "gather their weights again": plan.regathered_blocks,
    }
    found = [
        f"In backward, {count} of {plan.blocks} blocks {what}."
        for what, count in again.items()
        if count
    ]
    found += describe_repeated_work(plan)
    if plan.imbalance:
        typical, most = plan.imbalance
        found += [
            f"The time assumes an imbalance of {typical:.3g}x between the ranks' experts.",
            f"The memory holds {most:.3g}x. Past that, experts run in rounds, which is slower.",
        ]
    too_wide = "The graph was too wide to search in full, so a faster plan may exist."
    return [*found, *[too_wide] * (not plan.is_optimal), *map(_printable, plan.remarks)]


def schedule(plan: Plan) -> list[str]:
    if plan.schedule is None:
        return []
    name, passes, weights, timeline = plan.schedule
    count = f"{plan.microbatches} microbatch{'es' * (plan.microbatches != 1)}"
    lines = [f"Schedule: {name}, {count}", f"  {passes}", f"  {weights}"]
    if len(timeline) > 1:
        lines += [f"  {stage:3} {row}" for stage, row in enumerate(timeline)]
        lines.append("  F: forward, B: backward, W: gradients of weights, .: idle")
    return list(map(_printable, lines))


def render(plan: Plan) -> str:
    parts = [f"{format_bytes(size)} {part}" for part, size in plan.memory.items() if size]
    waiting = plan.step_time - plan.compute_time
    return "\n".join(
        [
            title(plan),
            "; ".join(job(plan).values()),
            "",
            *_modules(plan),
            "",
            *_collectives(plan),
            *_whole_ops(plan),
            *(["", *lines] if (lines := schedule(plan)) else []),
            "",
            "Modelled, per rank and step",
            f"  time    {format_seconds(plan.step_time)}: {format_seconds(plan.compute_time)} "
            f"compute, {format_seconds(waiting)} waiting to send {format_bytes(plan.comm_bytes)}",
            *_speed(plan),
            f"  memory  {format_bytes(plan.peak_memory)} at peak: {', '.join(parts[:3])}",
            *([f"          {', '.join(parts[3:])}"] if parts[3:] else []),
            *(f"  {note}" for note in notes(plan)),
            *_alternatives(plan),
        ]
    )


def _speed(plan: Plan) -> list[str]:
    parts = [f"{plan.tokens_per_second:,.0f} tokens/s a device"] * bool(plan.tokens)
    parts += [f"MFU {plan.mfu:.0%}"] if plan.mfu else []
    return [f"  speed   {', '.join(parts)}"] if parts else []


def describe_repeated_work(plan: Plan) -> list[str]:
    total, found = sum(one.seconds for one in plan.modules), []
    for index, (axis, ranks) in enumerate(plan.mesh.items()):
        same = (one for one in plan.modules if one.by_axis[index].startswith("replicated"))
        if ranks > 1 and total and (share := sum(one.seconds for one in same) / total) >= _NOTABLE:
            found.append(
                f"All {ranks} ranks along {axis!r} repeat the same matrix products, which take "
                f"{share:.0%} of the time of all. A larger batch or fewer ranks would waste less."
            )
    return list(map(_printable, found))


def _alternatives(plan: Plan) -> list[str]:
    rows = [
        (
            f"  {one.name}",
            " x ".join(map(str, one.mesh)),
            format_seconds(one.step_time) if one.fits else "does not fit",
            format_bytes(one.peak_memory),
        )
        for one in plan.alternatives
    ]
    return ["", *table([("Usual recipes", "mesh", "time", "memory"), *rows])] if rows else []


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    rows = [list(map(_printable, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _modules(plan: Plan) -> list[str]:
    runs = [list(run) for _, run in groupby(plan.modules, lambda module: module[1:3])]
    rows = [(_name(run), *run[0].by_axis) for run in runs]
    more = [f"  and {len(rows) - _MOST_MODULES} more: see plan.modules"] * (
        len(rows) > _MOST_MODULES
    )
    return table([("Module", *plan.mesh), *rows[:_MOST_MODULES]]) + more


def _name(alike: Sequence[ModuleSplit]) -> str:
    paths = [(module.name or "(model)").split(".") for module in alike]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = [names[0] for names in takewhile(lambda names: len(set(names)) == 1, levels)]
    tails = [".".join(path[len(shared) :]) for path in paths]
    name = ".".join([*shared, tails[0] if len(tails) == 1 else f"{{{', '.join(tails)}}}"])
    if len(name) > _WIDEST_NAME and len(tails) > 2:
        name = ".".join([*shared, f"{{{tails[0]} ... {tails[-1]}}}"])
    return f"  {name}" + (f" x{alike[0].repeats}" if alike[0].repeats > 1 else "")


def _collectives(plan: Plan) -> list[str]:
    if not plan.collectives:
        return ["No collectives"]
    rows = [
        (
            f"  {one.kind}",
            one.axis,
            f"gradients of {one.of}" if one.backward else one.of,
            str(one.calls),
            format_bytes(one.bytes),
            format_seconds(one.seconds),
        )
        for one in plan.collectives
    ]
    return table([("Collective", "axis", "of", "calls", "sent", "waited"), *rows])


def _whole_ops(plan: Plan) -> list[str]:
    as_written = [one for one in plan.whole_ops if one.op.startswith(AS_WRITTEN)]
    others = [one for one in plan.whole_ops if one not in as_written]
    return [*_ops("Run as written", as_written), *_ops("Replicated (no rule)", others)]


def _ops(heading: str, listed: list[WholeOp]) -> list[str]:
    if not listed:
        return []
    rows = [
        (
            f"  {one.op.removeprefix(AS_WRITTEN)}",
            one.module or "(model)",
            str(one.calls),
            format_seconds(one.seconds),
        )
        for one in listed[:_MOST_WHOLE_OPS]
    ]
    hidden = len(listed) - len(rows)
    more = [f"  and {hidden} more: see plan.whole_ops"] * bool(hidden)
    return ["", *table([(heading, "in", "calls", "time"), *rows]), *more]

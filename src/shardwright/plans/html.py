"""A plan as one page that needs no network."""

from __future__ import annotations

from html import escape
from typing import TYPE_CHECKING

from shardwright.plans import text
from shardwright.utils import units

if TYPE_CHECKING:
    from shardwright.plans.plan import Plan


def render(plan: Plan) -> str:
    import jinja2  # a slow import that most programs never need

    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("shardwright.plans", "."), autoescape=True
    )
    templates.filters |= {"bytes": units.format_bytes, "seconds": units.format_seconds}
    time = {"compute": plan.compute_time}
    for one in plan.collectives:
        label = f"{one.of} on {one.axis}"
        time[label] = time.get(label, 0.0) + one.seconds
    return templates.get_template("page.html").render(
        plan=plan,
        time=time,
        title=text.title(plan),
        job=text.job(plan),
        notes=text.notes(plan),
        schedule=text.schedule(plan),
    )


def in_frame(page: str) -> str:
    """For a notebook, whose own styles and the page's must not reach each other."""
    style = "width:100%;height:44rem;border:0"
    return f'<iframe sandbox srcdoc="{escape(page)}" style="{style}"></iframe>'

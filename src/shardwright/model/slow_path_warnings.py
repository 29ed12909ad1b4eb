"""Warns of work that every rank repeats, or that falls back to eager code."""

import re
import warnings

from shardwright.plans import text
from shardwright.plans.plan import Plan
from shardwright.utils.units import format_seconds

_MIN_REPLICATED_SHARE = 0.2  # of the modelled compute time


class SlowPathWarnings:
    """Issues each of a model's warnings once, on rank 0 or on the rank that it concerns."""

    def __init__(self) -> None:
        self._issued: set[str] = set()

    def warn_once(self, message: str, cost: str = "") -> None:
        """Messages that differ only in their numbers, as repeated blocks' do, count as one."""
        if (key := re.sub(r"\d+", "", message)) not in self._issued:
            self._issued.add(key)
            warnings.warn(f"{message} {cost}".strip(), stacklevel=2)

    def warn_of_fallback(self, label: str, mode: str, reason: str, plan: Plan | None) -> None:
        cost = ""
        if plan is not None:
            seconds = sum(x.seconds for x in plan.whole_ops if x.op.startswith(text.AS_WRITTEN))
            step = format_seconds(plan.step_time)
            cost = (
                f"Its own ops take a modelled {format_seconds(seconds)} of a {step} step."
                if seconds
                else f"Without this, a step takes a modelled {step}."
            )
        self.warn_once(f"Running {label} as written, {mode}, without compilation. {reason}", cost)

    def warn_of_replicated_work(self, plan: Plan) -> None:
        for op, module, _, seconds in plan.whole_ops:
            is_costly = seconds >= _MIN_REPLICATED_SHARE * plan.compute_time
            if is_costly and not op.startswith(text.AS_WRITTEN):
                self.warn_once(
                    f"{op} in {module or 'the model'!r} has no rule, so every rank runs all of it.",
                    f"It takes a modelled {format_seconds(seconds)} of a "
                    f"{format_seconds(plan.step_time)} step. See register_rule.",
                )
        for note in text.describe_repeated_work(plan):
            self.warn_once(note, f"The inputs are {text.job(plan)['inputs']}.")

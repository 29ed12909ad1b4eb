"""Formats steps and instructions as text, for `SHARDWRIGHT_DUMP_DIR`."""

from collections.abc import Sequence

from shardwright.ir.ops import op_name
from shardwright.lower.instructions import Instruction, TableEntry, Variable
from shardwright.planner.spmd_program import Compute, ScopePath, Slot, Step
from shardwright.utils.trees import map_leaves


class _Name(str):
    """Prints without quotes inside a list."""

    __repr__ = str.__str__


class _Formatter:
    def __init__(self) -> None:
        self._numbers: dict[object, int] = {}

    def _get_name(self, item: object) -> object:
        if isinstance(item, TableEntry):
            return _Name(f"table[{item.index}]")
        if not isinstance(item, (Slot, Variable)):
            return item
        return _Name(f"%{self._numbers.setdefault(item, len(self._numbers))}")

    def format_call(
        self, scopes: ScopePath, results: Sequence[object], name: str, arguments: Sequence[object]
    ) -> str:
        listed = ", ".join(map(repr, map_leaves(self._get_name, list(arguments))))
        targets = ", ".join(
            f"{self._get_name(x)}: {list(x.value.shape)} {x.layout}"
            if isinstance(x, Slot)
            else str(self._get_name(x))
            for x in results
        )
        path = "/".join(x.name + " (checkpoint)" * (x.checkpoint is not None) for x in scopes)
        return f"{path:24} {targets}{' = ' * bool(results)}{name}({listed})\n"


def format_steps(steps: Sequence[Step]) -> str:
    formatter = _Formatter()
    return "".join(
        formatter.format_call(
            step.scopes,
            step.results,
            op_name(step.node.op) if isinstance(step, Compute) else "redistribute",
            step.operands,
        )
        for step in steps
    )


def format_instructions(body: Sequence[Instruction]) -> str:
    formatter = _Formatter()
    return "".join(
        formatter.format_call(
            x.scopes, x.results, op_name(x.function), [*x.args, *x.kwargs.items()]
        )
        for x in body
    )

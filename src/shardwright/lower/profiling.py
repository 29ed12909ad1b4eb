"""Names the modules that a program's instructions come from, for a profiler's trace."""

from collections.abc import Sequence
from itertools import groupby

from torch.profiler import record_function

from shardwright.lower.instructions import Instruction, Variable
from shardwright.planner.spmd_program import Redistribute, ScopePath


def _enter(name: str) -> record_function:
    return record_function(name).__enter__()


def _exit(opened: record_function) -> None:
    opened.__exit__(None, None, None)


def _named(name: str, run: list[Instruction], scopes: ScopePath) -> list[Instruction]:
    if not name:
        return run
    opened = Variable()
    first = Instruction(_enter, (name,), [opened], scopes=scopes)
    return [first, *run, Instruction(_exit, (opened,), scopes=scopes)]


def _module_of(one: Instruction) -> str:
    """Within its block, so that like blocks still share their code."""
    if (step := one.step or one.part_of) is None:
        return ""
    if isinstance(step, Redistribute):
        return "shardwright: " + ("gather weights" if step.of_parameters else "move activations")
    block = step.node.block
    return step.node.module.removeprefix(block.name if block else "").removeprefix(".")


def with_module_names(body: Sequence[Instruction]) -> list[Instruction]:
    named: list[Instruction] = []
    for outermost, unit in groupby(body, lambda one: one.scopes[:1]):
        runs = groupby(unit, lambda one: (_module_of(one), one.scopes))
        inner = [new for (name, scopes), run in runs for new in _named(name, [*run], scopes)]
        named += _named(outermost[0].name, inner, ()) if outermost else inner
    return named

"""Rules written as text, in the manner of `einsum`."""

import re
from collections.abc import Sequence
from typing import Any

import torch

from shardwright import torch_private
from shardwright.errors import ShardingError
from shardwright.ir.graph import Node, Value
from shardwright.ir.ops import op_name
from shardwright.layout.sizes import product
from shardwright.rules.registry import BUILDERS
from shardwright.rules.rule import Dims, Rule, names, rule

_TOKEN = re.compile(r"\.\.\.|[A-Za-z_]\w*")
USER_RULES: list[tuple[type | str, str, str]] = []  # as given, to be sent to other processes


def expand(terms: Sequence[Sequence[str]], values: Sequence[Value]) -> list[list[str]] | None:
    """A factor per dim of each value, or None if they do not fit. `...` is any number of dims."""
    if len(terms) != len(values):
        return None
    expanded = []
    for term, value in zip(terms, values, strict=True):
        rest = names(len(value.shape) - len(term) + 1, "...")
        expanded.append([f for token in term for f in (rest if token == "..." else [token])])
        if len(expanded[-1]) != len(value.shape):
            return None
    return expanded


def contraction(
    node: Node, operands: Sequence[Dims], results: Sequence[Dims], **facts: Any
) -> Rule:
    """The rule of a matrix op: one multiply and one add for each combination of its factors."""
    made = rule(node, operands, results, **facts)
    made.flops = product((2, *made.sizes.values()))
    return made


def register_rule(op: object, notation: str, *, whole: str = "") -> None:
    """Says how a custom op or a `torch.autograd.Function` may be split.

    `notation` names the dims of the tensor arguments and results: `"... i, o i -> ... o"`. The
    op must give the right shard of its result when it is run on shards of any named dim, and a
    partial sum where the result lacks that name. List the dims for which that is not so in
    `whole`, separated by spaces.
    """
    is_function = isinstance(op, type) and issubclass(op, torch.autograd.Function)
    if not is_function and not all(
        isinstance(o, torch_private.OpOverload) for o in torch_private.overloads(op)
    ):
        raise ShardingError(
            f"register_rule takes a torch op or a torch.autograd.Function class, not {op!r}. "
            "A plain Python function needs no rule: the ops inside it are captured."
        )
    sides = notation.split("->")
    if len(sides) != 2 or _TOKEN.sub("", "".join(sides)).replace(",", "").strip():
        raise ShardingError(f"Cannot read the rule {notation!r}. Write it like 'b i, o i -> b o'.")
    inputs, outputs = ([_TOKEN.findall(term) for term in side.split(",")] for side in sides)
    fixed = whole.replace(",", " ").split()
    if unknown := set(fixed) - set(_TOKEN.findall(notation)):
        raise ShardingError(f"whole={whole!r} names {sorted(unknown)}, which {notation!r} lacks.")
    # A dim that only results have cannot be learnt from shards of the arguments.
    fixed += sorted({f for term in outputs for f in term} - {f for term in inputs for f in term})

    def build(node: Node) -> Rule:
        operands, results = expand(inputs, node.operands), expand(outputs, node.results)
        if operands is None or results is None:
            taken, given = ([list(v.shape) for v in vs] for vs in (node.operands, node.results))
            raise ShardingError(
                f"The rule {notation!r} does not fit {op_name(node.op)} in '{node.module}', "
                f"which takes tensors of shapes {taken} and returns {given}."
            )
        dots = [f for dims in operands + results for f in dims if f[:3] in fixed]
        made = rule(node, operands, results, whole=fixed + dots)
        if len(operands) > 1 and any(f not in made.tensors[-1] for f in made.splittable()):
            made.flops = product((2, *made.sizes.values()))
        return made

    for target in torch_private.overloads(op):
        BUILDERS[target] = build
        USER_RULES.append((target if is_function else str(target), notation, whole))

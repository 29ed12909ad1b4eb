"""Replaces runs of steps with one op that computes the same in fewer kernels.

This comes after the search, and only where no tensor changes its layout in between.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from shardwright.capture.passes.split_fused_linear import tiling
from shardwright.ir.graph import LiveOnly, Node, Saved
from shardwright.layout.placements import FactorShard
from shardwright.planner.spmd_program import Compute, Slot, SpmdProgram, Step
from shardwright.rules import find_rule
from shardwright.rules.strategies import matching
from shardwright.torch_private import OpOverload

aten = torch.ops.aten
_HALVES = (torch.float16, torch.bfloat16)


class Fusion(NamedTuple):
    """Some steps, and the one call that can take their place."""

    steps: Sequence[Compute]  # in the order that they run
    op: OpOverload
    operand: Slot
    arguments: tuple[object, ...]  # after the operand
    results: list[Slot]


def fuse(spmd: SpmdProgram, fuses_norms: bool = True) -> SpmdProgram:
    matcher = _Matcher(spmd)
    representatives: dict[tuple[Node, ...], Node] = {}
    replaced: dict[Step, list[Compute]] = {}
    for fusion in matcher.fusions(fuses_norms):
        if step := _as_step(fusion, spmd):
            step.node.representative = representatives.setdefault(
                tuple(s.node.representative for s in fusion.steps), step.node
            )
            replaced.update((old, [step] * (old is fusion.steps[0])) for old in fusion.steps)
    steps = [new for step in spmd.steps for new in replaced.get(step, [step])]
    return replace(spmd, steps=steps)


def _as_step(fusion: Fusion, spmd: SpmdProgram) -> Compute | None:
    first, source = fusion.steps[0], fusion.operand
    context = first.scopes, first.node.annotations, None
    if any((s.scopes, s.node.annotations, s.node.autocast) != context for s in fusion.steps):
        return None
    if any(scope.is_selective for scope in first.scopes):  # its policy names the model's own ops
        return None
    last, live = len(source.value.shape) - 1, first.node.live
    if len({s.node.live and s.node.live.rows for s in fusion.steps}) > 1:
        return None
    if any(isinstance(p, FactorShard) and p.dim == last for p in source.layout):
        return None
    node = Node(
        fusion.op,
        (source.value, *fusion.arguments),
        {},
        [slot.value.like() for slot in fusion.results],
        first.node.scope,
        single=len(fusion.results) == 1,
        saved=Saved((0,) if fusion.op is aten.rms_norm.default else ()),
        annotations=first.node.annotations,
        live=live and LiveOnly(live.rows, live.dims[:1] * (1 + len(fusion.results))),
    )
    rule = find_rule(node)
    strategy = matching(node, rule, 0, source.layout, spmd.mesh)
    if [*strategy.operands, *strategy.results] != [s.layout for s in (source, *fusion.results)]:
        return None
    return Compute(node, rule, strategy, [source], fusion.results, first.scopes)


class _Matcher:
    def __init__(self, spmd: SpmdProgram) -> None:
        self._steps = [step for step in spmd.steps if isinstance(step, Compute)]
        self._users = spmd.users()
        self._makers = {slot: step for step in self._steps for slot in step.results}
        self._finals = set(spmd.finals)
        self._returned = {view for slot in self._finals for view in slot.value.bases()}

    def fusions(self, fuses_norms: bool) -> Iterator[Fusion]:
        slices: dict[Slot, list[Compute]] = defaultdict(list)
        for step in self._steps:
            if step.node.op is aten.slice.Tensor:
                slices[step.operands[0]].append(step)
            elif fuses_norms and step.node.op is aten.pow.Tensor_Scalar:
                yield from filter(None, [self._rms_norm(step)])
        yield from filter(None, map(self._split, slices, slices.values()))

    def _split(self, source: Slot, slices: list[Compute]) -> Fusion | None:
        """Backward then joins the gradients, where it would pad each with zeros and add them."""
        spans = tiling(source.value, [step.node for step in slices]) if source.value.shape else None
        # torch bars writes to the results of a split, and callers may write to what they get.
        if not spans or not source.value.requires_grad or self._returned & spans.keys():
            return None
        slots = {step.results[0].value: step.results[0] for step in slices}
        arguments = [stop - start for start, stop in spans.values()], len(source.value.shape) - 1
        results = [slots[value] for value in spans]
        return Fusion(slices, aten.split_with_sizes.default, source, arguments, results)

    def _only_user(self, step: Compute, op: OpOverload) -> Compute | None:
        (result,) = step.results
        users = self._users[result]
        if len(users) != 1 or result in self._finals or not isinstance(users[0], Compute):
            return None
        return users[0] if users[0].node.op is op else None

    def _rms_norm(self, square: Compute) -> Fusion | None:
        """`x * rsqrt(mean(x ** 2, -1) + eps)`, with any casts to float32 and back around it."""
        steps, x = [square], square.operands[0]
        for op in aten.mean.dim, aten.add.Tensor, aten.rsqrt.default, aten.mul.Tensor:
            if (user := self._only_user(steps[-1], op)) is None:
                return None
            steps.append(user)
        _, mean, add, rsqrt, scale = steps
        shape, eps = x.value.shape, add.node.named()["other"]
        if (
            not shape
            or type(shape[-1]) is not int
            or not shape[-1]
            or square.node.args[1] != 2
            or mean.node.named()["dim"] not in ([-1], [len(shape) - 1])
            or not mean.node.named()["keepdim"]
            or (type(eps), add.node.named()["alpha"]) != (float, 1)
            or set(scale.operands) != {x, *rsqrt.results}
            or x.value.dtype not in (torch.float32, torch.float64)
            or any(step.results[0].value.dtype != x.value.dtype for step in steps)
        ):
            return None
        widen, narrow = self._makers.get(x), self._only_user(scale, aten.to.dtype)
        if (
            widen
            and narrow
            and widen.node.op is aten.to.dtype
            and x.value.dtype == torch.float32  # in which the fused op works on half precision
            and widen.operands[0].value.dtype == narrow.results[0].value.dtype in _HALVES
            and set(self._users[x]) == {square, scale}
            and x not in self._finals
        ):
            steps, x = [widen, *steps, narrow], widen.operands[0]
        return Fusion(steps, aten.rms_norm.default, x, ([shape[-1]], None, eps), steps[-1].results)

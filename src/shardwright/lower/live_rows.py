"""Rewrites a program's instructions so that they run on live rows only.

A tensor stays packed for as long as its users can take it so. The others get it with zeros in the
dead rows: those are attention under an irregular mask, slices, and moves of rows between ranks.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from shardwright.comm.mesh_context import MeshContext
from shardwright.ir.graph import RowDims
from shardwright.layout.placements import REPLICATE, FactorShard, Layout, local_shape
from shardwright.layout.sizes import Shape
from shardwright.lower.instructions import LIVE, SYMBOLS, Instruction, Name, Table, Variable
from shardwright.planner.spmd_program import Compute, ScopePath, Slot, Step
from shardwright.runtime.live.packing import (
    COUNT,
    LocalRows,
    Share,
    Skipping,
    count_of,
    pack,
    unpack,
)
from shardwright.runtime.local_op import run_local
from shardwright.runtime.param_buckets import reshard_after_forward
from shardwright.runtime.redistribute import redistribute
from shardwright.utils.trees import frozen, map_leaves


class _Form(NamedTuple):
    """How a tensor is packed."""

    share: Share
    batch: int | None
    tokens: int


def runs_packed(step: Step, skipping: Skipping | None) -> bool:
    live = step.node.live
    if not (skipping and live and live.rows in skipping.sets and isinstance(step, Compute)):
        return False
    if live.mask is None:
        return True
    layouts = (slot.layout for slot in step.operands[:2])
    splits_tokens = any(isinstance(p, FactorShard) and p.dim == 2 for one in layouts for p in one)
    return skipping.is_causal[live.mask] is not None and not splits_tokens


def _form(rows: int, slot: Slot, dims: RowDims) -> _Form:
    assert dims.batch is not None and dims.tokens is not None
    places = list(dict.fromkeys((dims.batch, dims.tokens)))
    layout = tuple(
        p._replace(dim=places.index(p.dim))
        if isinstance(p, FactorShard) and p.dim in places
        else REPLICATE
        for p in slot.layout
    )
    shape = tuple(slot.value.shape[dim] for dim in places)
    return _Form(Share(rows, shape, layout), dims.batch, dims.tokens)


def _packed(slot: Slot, form: _Form, count: object) -> tuple[Shape, Layout]:
    """Its shape and layout, as if this rank's live rows were all that there is."""
    sizes = {form.batch: 1, form.tokens: count}
    layout = (
        REPLICATE if isinstance(p, FactorShard) and p.dim in sizes else p for p in slot.layout
    )
    return tuple(sizes.get(d, size) for d, size in enumerate(slot.value.shape)), tuple(layout)


class Packer:
    """`body` and `finals` take the place of those given."""

    def __init__(
        self,
        body: Sequence[Instruction],
        finals: Sequence[Slot],
        skipping: Skipping,
        table: Table,
        mesh_ctx: MeshContext,
    ) -> None:
        self.body: list[Instruction] = []
        self._skipping, self._table, self._mesh_ctx = skipping, table, mesh_ctx
        self._opening: list[Instruction] = []
        self._forms: dict[Slot, _Form] = {}  # of those that are made packed
        self._made: dict[Hashable, Variable] = {}
        self._unit_start = 0  # in `body`, of the outermost block or checkpoint
        self._first_views: dict[Hashable, Name] = {}
        self._equal_slots: dict[Name, Name] = {}
        inner_slots = {
            name for instruction in body if instruction.scopes for name in instruction.results
        }
        self._outer_slots = {
            name for instruction in body for name in instruction.reads
        } - inner_slots
        for _, unit in groupby(body, lambda instruction: instruction.scopes[:1]):
            self._unit_start = len(self.body)
            for instruction in unit:
                if self._is_shared_view(instruction):
                    self._hoist_view(instruction)
                else:
                    self.body.append(self._rewritten(instruction))
        self.finals = [self._in_form(slot, None, ()) for slot in finals]
        rows = [
            instruction.results[0]
            for instruction in self._opening
            if instruction.function is LocalRows
        ]
        self.token_counts = [self._once(count_of, variable) for variable in rows]
        self.unpadded_slots = self._forms.keys()
        self.body[:0] = self._opening

    def _is_shared_view(self, instruction: Instruction) -> bool:
        """Whether a block views a padded tensor from outside, such as a rotary embedding."""
        step = instruction.step
        if not (instruction.scopes and isinstance(step, Compute) and step.node.view):
            return False
        if instruction.function is not step.node.op or runs_packed(step, self._skipping):
            return False
        (source, *_), value = step.operands, step.results[0].value
        is_outer = instruction.reads == [source] and source in self._outer_slots
        is_constant = not (value.requires_grad or value.bases()[-1].node.is_parameter)
        return is_outer and is_constant and instruction.single and source not in self._forms

    def _hoist_view(self, view: Instruction) -> None:
        """Moves it before its block, so that all blocks can share one packed copy of it."""
        (result,), source = view.results, view.reads[0]
        key = (
            view.function,
            self._equal_slots.get(source, source),
            frozen((view.args[1:], view.kwargs), repr),
        )
        self._equal_slots[result] = self._first_views.setdefault(key, result)
        self._outer_slots.add(result)
        self.body.insert(self._unit_start, replace(view, scopes=()))
        self._unit_start += 1

    def _once(
        self, function: Callable[..., object], *args: object, scopes: ScopePath | None = None
    ) -> Variable:
        """Without `scopes`, it runs at the start of the program."""
        if (key := (function, args, scopes)) not in self._made:
            self._made[key] = result = Variable()
            one = Instruction(function, args, [result], scopes=scopes or ())
            (self._opening if scopes is None else self.body).append(one)
        return self._made[key]

    def _constants(self, *items: Hashable) -> list[object]:
        return [self._table.constant(item, (type(item), item)) for item in items]

    def _rows(self, form: _Form) -> Variable:
        share, mesh_ctx = *self._constants(form.share), self._table.constant(self._mesh_ctx)
        return self._once(LocalRows, LIVE, share, mesh_ctx, SYMBOLS)

    def _in_form(self, slot: Slot, form: _Form | None, scopes: ScopePath) -> Name:
        x: Name = slot
        if (given := self._forms.get(slot)) == form:
            return x
        # What all blocks share, such as rotary embeddings, is packed once, before the first.
        is_shared = scopes and slot in self._outer_slots and not slot.value.requires_grad
        start, x = len(self.body), self._equal_slots.get(slot, slot)
        for function, one in (unpack, given), (pack, form):
            if one:
                args = self._rows(one), one.batch, one.tokens, x
                x = self._once(function, *args, scopes=() if is_shared else scopes)
        if is_shared:
            added, self.body[start:] = self.body[start:], []
            self.body[self._unit_start : self._unit_start] = added
            self._unit_start += len(added)
        return x

    def _with(self, one: Instruction, forms: dict[Slot, _Form]) -> Instruction:
        def given(x: object) -> object:
            return self._in_form(x, forms.get(x), one.scopes) if isinstance(x, Slot) else x

        args, kwargs = map_leaves(given, (one.args, one.kwargs))
        self._forms |= {s: forms[s] for s in one.results if isinstance(s, Slot) and s in forms}
        return replace(one, args=args, kwargs=kwargs)

    def _rewritten(self, one: Instruction) -> Instruction:
        step = one.step or one.part_of
        if isinstance(step, Compute) and runs_packed(step, self._skipping):
            return self._compute(one, step)
        if one.function is reshard_after_forward or self._forms.keys().isdisjoint(one.reads):
            return one
        if one.function is redistribute and step:
            (source,), (target,) = step.operands, step.results
            form = self._forms[source]
            if form == _form(form.share.rows, target, RowDims(form.batch, form.tokens)):
                (shape, start), (_, end) = (_packed(s, form, COUNT) for s in (source, target))
                known = self._constants(start, end, shape)
                plan = self._once(LocalRows.redistribution, self._rows(form), *known)
                return self._with(replace(one, args=(plan, source)), {source: form, target: form})
        return self._with(one, {})

    def _compute(self, one: Instruction, step: Compute) -> Instruction:
        live, slots = step.node.live, (*step.operands, *step.results)
        assert live is not None and step.rule is not None
        pairs = list(zip(slots, live.dims, strict=True))
        forms = {slot: _form(live.rows, slot, dims) for slot, dims in pairs if dims.has_both}
        own = forms.get(step.results[0]) or forms[step.operands[0]]
        for slot, (batch, tokens) in pairs:
            if tokens is None and batch is not None:
                forms[slot] = own
            elif batch is None and tokens is not None:
                forms[slot] = _Form(own.share, None, tokens)
        if live.mask is not None:
            rows, causal = self._rows(own), self._skipping.is_causal[live.mask]
            one = replace(
                one, args=one.args[:5], kwargs={"rows": rows, "causal": causal}, uneven=True
            )
        if step.rule.resize:
            shapes = [self._local_shape(slot, forms[slot]) for slot in step.results]
            before = 2 if one.function is run_local else 0
            resized = step.rule.resize(one.args[before:], shapes)
            one = replace(one, args=(*one.args[:before], *resized))
        return self._with(one, forms)

    def _local_shape(self, slot: Slot, form: _Form) -> Any:
        mesh_ctx = self._mesh_ctx
        shape = [*local_shape(*_packed(slot, form, 1), mesh_ctx.shape, mesh_ctx.coordinate)]
        count = self._once(count_of, self._rows(form))
        return [count if dim == form.tokens else size for dim, size in enumerate(shape)]

"""Turns the steps of an `SpmdProgram` into this rank's instructions, by a list of passes."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.utils.checkpoint import noop_context_fn

from shardwright.comm.mesh_context import MeshContext
from shardwright.compiler.compiler import Compiler
from shardwright.ir.graph import Scope, Value
from shardwright.lower.cheap_ops import remade_in, with_recipes
from shardwright.lower.compiled.matmuls import MergedSlots
from shardwright.lower.compiled.recomputation import replace_checkpoints
from shardwright.lower.compiled.regions import compile_regions
from shardwright.lower.compiled.traceable import is_traceable
from shardwright.lower.compute_steps import ComputeLowering, expect
from shardwright.lower.emitter import Emitter
from shardwright.lower.fusions import fuse
from shardwright.lower.instructions import Instruction, Name, Table, Variable
from shardwright.lower.listing import format_instructions, format_steps
from shardwright.lower.live_rows import Packer
from shardwright.lower.overlapped import Chosen, overlapped, with_adjacent_steps
from shardwright.planner.cost.cheap_ops import Remade
from shardwright.planner.spmd_program import (
    BlockPolicy,
    Compute,
    Slot,
    SpmdProgram,
    Step,
)
from shardwright.runtime.live.packing import Skipping
from shardwright.utils.dump import dump_text, is_dump_enabled

aten = torch.ops.aten


class Variant(NamedTuple):
    """What is known of the calls that a lowering will serve."""

    is_filled: bool = True  # their sizes leave no rank with an empty shard
    skipping: Skipping | None = None
    compiler: Compiler | None = None


class LoweringRequest(NamedTuple):
    """What all variants of a program have in common."""

    spmd: SpmdProgram
    mesh_ctx: MeshContext
    reduce_dtype: torch.dtype | None
    merged_weights: MergedSlots
    unused_finals: Collection[Slot] = ()  # expected to get no gradient


class Lowering:
    """This rank's instructions: `seeds`, then `body`. The request's program is left unchanged."""

    def __init__(self, request: LoweringRequest, variant: Variant) -> None:
        self.spmd, self.mesh_ctx, self.reduce_dtype, merged_weights, self.unused_finals = request
        self.variant, self.compiler, self.policies = variant, variant.compiler, self.spmd.policies
        self.merged_weights = merged_weights if self.compiler else {}
        self.table = Table()
        self.body: list[Instruction] = []
        self.finals: Sequence[Name] = self.spmd.finals
        self.ops = ComputeLowering(
            self.table, self.body, self.mesh_ctx, variant.is_filled, self.compiler
        )
        self.seeds = self.ops.seeds
        self.overlaps: Chosen = []
        self.remade = Remade({}, set(), set())
        self.unpadded_slots: Collection[Slot] = ()
        self.token_counts: list[Variable] = []
        nodes = (step.node for step in self.spmd.steps if isinstance(step, Compute))
        self.saved_values: set[Value] = {
            node.operands[i].bases()[-1] for node in nodes for i in node.saved.operands
        }
        for run_pass in PASSES:
            run_pass(self)
            if is_dump_enabled():
                text = (
                    format_instructions(self.body) if self.body else format_steps(self.spmd.steps)
                )
                dump_text(run_pass.__name__, text)

    def is_traceable(self, step: Step) -> bool:
        return is_traceable(step, self.ops.may_be_empty)


def fuse_ops(lowering: Lowering) -> None:
    """Inductor fuses norms by itself."""
    lowering.spmd = fuse(lowering.spmd, fuses_norms=lowering.compiler is None)


def insert_checkpoints(lowering: Lowering) -> None:
    """Puts a checkpoint inside each block that the plan recomputes."""
    spmd = lowering.spmd
    checkpoints = {
        block: Scope(block.name, {"context_fn": noop_context_fn})
        for block, policy in spmd.policies.items()
        if block and policy is BlockPolicy.RECOMPUTE
    }

    def insert_checkpoint(step: Step) -> Step:
        if (block := step.node.block) not in checkpoints or block not in step.scopes:
            return step
        index = step.scopes.index(block) + 1
        return replace(
            step, scopes=(*step.scopes[:index], checkpoints[block], *step.scopes[index:])
        )

    lowering.spmd = replace(spmd, steps=list(map(insert_checkpoint, spmd.steps)))


def order_overlapped_steps(lowering: Lowering) -> None:
    lowering.spmd, lowering.overlaps = with_adjacent_steps(lowering.spmd)


def select_recomputation(lowering: Lowering) -> None:
    """A compiled block recomputes inside its backward graph. An eager one saves recipes."""
    if lowering.compiler:
        lowering.spmd = replace_checkpoints(lowering.spmd, lowering.is_traceable)
    else:
        lowering.remade = remade_in(lowering.spmd)
        lowering.saved_values |= {slot.value for slot in lowering.remade.kept}


def emit_instructions(lowering: Lowering) -> None:
    lowering.body = Emitter(lowering).emit_body()


def write_in_place(lowering: Lowering) -> None:
    """A static key-value cache would otherwise be copied twice for each token."""
    spmd = lowering.spmd
    may_stop = any(instruction.function is expect for instruction in lowering.body)
    if may_stop or any(slot.value.requires_grad for slot in spmd.finals):
        return
    users = spmd.users()
    written = {last: source for source, last in spmd.writes if source not in spmd.finals}
    for instruction in lowering.body:
        source = written.get(instruction.results[0]) if instruction.results else None  # type: ignore[arg-type]
        if (
            source
            and source.value.node.source.kind == "input"
            and instruction.function is aten.index_copy.default
            and instruction.args[0] is source
            and len(users[source]) == 1
        ):
            instruction.function = aten.index_copy_.default


def remove_padding(lowering: Lowering) -> None:
    if skipping := lowering.variant.skipping:
        packer = Packer(
            lowering.body, lowering.spmd.finals, skipping, lowering.table, lowering.mesh_ctx
        )
        lowering.body, lowering.finals = packer.body, packer.finals
        lowering.unpadded_slots, lowering.token_counts = packer.unpadded_slots, packer.token_counts


def save_recipes(lowering: Lowering) -> None:
    lowering.body = with_recipes(lowering.body, lowering.remade, lowering.table)


def overlap_collectives(lowering: Lowering) -> None:
    lowering.body = overlapped(lowering.body, lowering.overlaps)


def compile_blocks(lowering: Lowering) -> None:
    if lowering.compiler:
        lowering.body = compile_regions(lowering)


# Those before `emit_instructions` rewrite steps, and those after it rewrite instructions.
PASSES: Sequence[Callable[[Lowering], None]] = (
    fuse_ops,
    insert_checkpoints,
    order_overlapped_steps,
    select_recomputation,
    emit_instructions,
    write_in_place,
    remove_padding,
    save_recipes,
    overlap_collectives,
    compile_blocks,
)

"""Checks, after forward has run, for what it did that no call of the graph would repeat."""

import gc

import torch
from torch import nn

from shardwright import torch_private
from shardwright.capture.failures import at_line
from shardwright.capture.recorder import Recorder
from shardwright.capture.state_tracker import StateTracker
from shardwright.errors import ShardingError
from shardwright.utils.trees import leaves


def give_up_on_what_no_call_would_repeat(
    recorder: Recorder, tracker: StateTracker, references: tuple[object, ...]
) -> None:
    if tracker.unrepeatable:
        recorder.give_up(f"It changes {tracker.unrepeatable}.")
    if tracker.unguardable:
        recorder.has_unguardable_state = True
        recorder.give_up(f"It uses {tracker.unguardable}.")
    if event := recorder.external_access:
        recorder.give_up(f"It accesses state outside Python (the audit event {event!r}).")
    lasting = (
        x for x in (*tracker.visited.values(), *references) if isinstance(x, torch.Generator)
    )
    known = set(map(torch_private.generator_id, lasting))
    for node in filter(lambda node: node.random, recorder.nodes):
        if any(
            isinstance(x, torch.Generator) and torch_private.generator_id(x) not in known
            for x in leaves((node.args, node.kwargs))
        ):
            recorder.give_up("It draws from a torch.Generator that it makes itself.")
    for real, stand_in in recorder.stand_ins.values():
        if isinstance(real, nn.Parameter) and real.requires_grad != stand_in.requires_grad:
            raise ShardingError("Forward changes requires_grad of a parameter. Do that outside it.")
    for node, memory in recorder.sources:
        is_written = node.source.kind == "input" and memory.value is not node.results[0]
        if is_written and not recorder.values.real[node.results[0]].is_contiguous():
            recorder.give_up(f"It may write to its input {node.source.name!r}, which is strided.")


def refuse_kept_tensors(recorder: Recorder) -> None:
    """A traced tensor that outlives forward lies in state that no call would update."""

    def survivor() -> tuple[str, int] | None:
        return next((line for ref, line in recorder.traced if ref() is not None), None)

    recorder.stand_ins.clear()
    recorder.held.clear()
    if recorder.values.assumed.is_estimate:  # the failures that it passed over hold their frames
        return
    for generation in (0, 2):  # the youngest is far quicker, and mostly enough
        if survivor() is not None:
            gc.collect(generation)
    if (line := survivor()) is not None:
        raise ShardingError(
            f"Forward cannot be captured{at_line(*line)}\nThis tensor is kept outside the model, "
            "where a sharded model cannot update it: in a cache, in a hook's arguments or in "
            "another library's state. Return it, store it in an attribute of the module, or let "
            "the hook close over it."
        )

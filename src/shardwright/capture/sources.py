"""Gives a capture a traced tensor for each input, and for each tensor of the model."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardwright.capture.arguments import (
    attributes_of,
    python_side,
)
from shardwright.capture.fake_eval import dense
from shardwright.capture.module_tensors import Slot, tensor_slots
from shardwright.capture.recorder import Recorder
from shardwright.capture.state_tracker import StateTracker
from shardwright.ir.ops import Source


def add_input(
    recorder: Recorder, tensor: Tensor, shape: tuple[Any, ...], names: tuple[int | str, ...]
) -> Tensor:
    if isinstance(python_side(tensor), type):
        recorder.give_up(f"Its input {names[-1]!r} is a tensor subclass, or holds other tensors.")
    meta = dense(shape, tensor.dtype, recorder.device, tensor.requires_grad)
    traced = recorder.add_source(Source("input", str(names[-1])), meta)
    vars(traced).update(attributes_of(tensor) | vars(traced))
    recorder.values.real[recorder.read(traced)] = tensor
    return traced


def add_module_tensors(
    recorder: Recorder, tracker: StateTracker, model: nn.Module, dtype: torch.dtype | None
) -> None:
    first: dict[int, Slot] = {}
    # Registered tensors first, so that an attribute which points at one goes by its name.
    for slot in sorted(tensor_slots(model), key=lambda slot: slot.kind == "attribute"):
        tensor = slot.tensor
        tracker.track_tensor_slot(slot)
        if first.setdefault(id(tensor), slot) is not slot:
            tracker.guard_tie(slot, first[id(tensor)])
            continue
        device = recorder.device if slot.kind != "attribute" or tensor.is_meta else tensor.device
        meta = dense(tensor.shape, tensor.dtype, device, tensor.requires_grad)
        source = Source(slot.kind, slot.path, partial(dict.get, slot.holder, slot.key))  # type: ignore[arg-type]
        if slot.kind == "parameter":
            source.stored_dtype = tensor.dtype
            if dtype and tensor.is_floating_point():
                meta = meta._replace(dtype=dtype)
        recorder.stand_ins[id(tensor)] = tensor, recorder.add_source(source, meta)

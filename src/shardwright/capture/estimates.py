"""Lets the capture of a forward that will run as written go on, so that it can still be planned."""

import dis
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from shardwright import torch_private
from shardwright.capture.failures import Uncapturable, explain, is_refusal
from shardwright.capture.interceptor import Interceptor
from shardwright.capture.state_tracker import StateTracker
from shardwright.utils.trees import leaves


@contextmanager
def passing_over_failures(interceptor: Interceptor, tracker: StateTracker) -> Iterator[None]:
    """A module that fails is taken to return its first input, as most layers in effect do."""
    recorder = interceptor.recorder

    def note_changes(module: str) -> None:
        if changed := tracker.undo_unrepeatable():
            recorder.as_written.setdefault(module, f"It changes {changed}.")

    def call(original: Any, module: nn.Module, /, *args: object, **kwargs: object) -> object:
        outside, given = recorder.scope, leaves((args, kwargs))
        if not interceptor.is_recording() or module not in interceptor.names:
            return original(module, *args, **kwargs)
        note_changes(recorder.module)
        try:
            return original(module, *args, **kwargs)
        except Exception as error:
            if is_refusal(error):
                raise
            if isinstance(failure := explain(error, recorder.module), Uncapturable):
                recorder.as_written.setdefault(failure.module, failure.cause)
            recorder.scope = outside
            first = next((x for x in given if isinstance(x, Tensor)), None)
            count = _count_results(module)
            return first if count is None else (first, *[None] * (count - 1))
        finally:
            note_changes(interceptor.names[module])

    with torch_private.intercept_module_calls(call), torch_private.quiet_fake_failures():
        yield


def _count_results(module: nn.Module) -> int | None:
    """The length of the tuple that its code ends by returning, if it does."""
    *_, last, _ = [None, *dis.get_instructions(inspect.unwrap(type(module).forward))]
    return last.arg if last and last.opname == "BUILD_TUPLE" else None

"""Finds out quickly whether a forward with a long loop exceeds the limit on ops.

Recording an op takes far longer than counting it. So once a loop has run for a while, the rest of
forward reuses the results of earlier calls and is only counted. If it ends, capture starts again.
"""

from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from shardwright.capture.recorder import Recorder, check_node_count
from shardwright.torch_private import Args, Kwargs
from shardwright.utils.trees import frozen

_MIN_NODE_COUNT = 4000
_MIN_NODES_PER_MODULE = 100  # a deep model without loops has about ten


class OpCountFinished(BaseException):
    """Ends a capture whose graph is incomplete, past any `except` in forward."""


def _describe_argument(item: Any) -> Hashable:
    if isinstance(item, Tensor):
        return item.shape, item.dtype
    if isinstance(item, slice):
        return frozen((item.start, item.stop, item.step), _describe_argument)
    return float if isinstance(item, float) else item if isinstance(item, Hashable) else id(item)


def _describe_index(item: Any) -> Hashable:
    return int if type(item) is int else _describe_argument(item)


class OpCounter:
    """Counts the nodes that the rest of forward would record."""

    def __init__(self, recorder: Recorder) -> None:
        self.is_active = False
        self._recorder = recorder
        self._results: dict[Hashable, tuple[object, int]] = {}  # with the node count of the call
        self._skipped_node_count = 0

    def start_if_looping(self) -> None:
        recorder = self._recorder
        min_count = max(_MIN_NODE_COUNT, _MIN_NODES_PER_MODULE * len(recorder.modules_run))
        if len(recorder.nodes) > min_count and recorder.values.assumed.may_count_ops:
            self.is_active = not (recorder.inference.symbolic or recorder.inference.running)

    def count_call(
        self, run: Callable[..., object], func: object, args: Args, kwargs: Kwargs | None
    ) -> object:
        recorder, values = self._recorder, self._recorder.values
        if recorder.inference.symbolic:
            raise OpCountFinished
        is_selection = func is Tensor.__getitem__  # `x[:, step]` has one shape for every step
        key = func, frozen((args, kwargs), _describe_index if is_selection else _describe_argument)
        if key in self._results:
            result, node_count = self._results[key]
            self._skipped_node_count += node_count
            check_node_count(len(recorder.nodes) + self._skipped_node_count)
            return result
        start, read_counts = len(recorder.nodes), (values.read_count, len(values.outcomes))
        result = run(func, args, kwargs)
        if read_counts != (values.read_count, len(values.outcomes)):
            raise OpCountFinished  # reused results have wrong values, which must not steer a loop
        if isinstance(result, Tensor) and len(recorder.nodes) > start:
            self._results[key] = result, len(recorder.nodes) - start
        return result

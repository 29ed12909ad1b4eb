"""Keeps the collectives of ranks with local batches matched, whatever each rank runs.

Before a rank starts collectives it announces an action. All ranks learn the announced action of
the highest priority, and the others announce theirs again. So a rank that waits also serves the
others' requests: it contributes its shards to a gather, and zeros to a reduction.
"""

import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import IntEnum
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.comm.control import ControlGroup, SyncPoint
from shardwright.errors import CollectiveError, ShardingError
from shardwright.runtime import deferred_grads
from shardwright.runtime.local.parameter_table import ParameterTable
from shardwright.runtime.param_buckets import wrap_gradient
from shardwright.runtime.tensor.gradient_forms import has_user_hooks

# An announcement is one integer: action, key, model id and flags, from the highest bits down.
_FLAG_BITS, _MODEL_BITS, _KEY_BITS = 4, 16, 38
_ACTION_SHIFT = _FLAG_BITS + _MODEL_BITS + _KEY_BITS
_KEY_MASK = (1 << _KEY_BITS) - 1
_GATHERS, _ACCUMULATES = 2, 1  # the flags of a request
_DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)  # None: as stored
_COORDINATORS: "weakref.WeakKeyDictionary[ControlGroup, Coordinator]" = weakref.WeakKeyDictionary()


class _Action(IntEnum):
    """In the order of priority, lowest first."""

    JOIN = 0
    END_BACKWARD = 1
    START_BACKWARD = 2
    WAIT_IN_BACKWARD = 3
    REQUEST_IN_BACKWARD = 4
    END_FORWARD = 5
    WAIT_IN_FORWARD = 6
    REQUEST_IN_FORWARD = 7
    START_FORWARD = 8
    REFRESH = 9
    FAIL = 10


class Agreement(NamedTuple):
    """What all ranks learn when some of them start a forward or a backward."""

    is_on_all_ranks: bool  # every rank has announced it for the same model
    has_same_key: bool  # and with the same key
    has_same_digest: bool  # and with the same digest
    flags: int  # the bits that any rank has set, if `is_on_all_ranks`


def _encode(action: _Action, key: int = 0, model_id: int = 0, flags: int = 0) -> int:
    return (
        ((action << _KEY_BITS | key & _KEY_MASK) << _MODEL_BITS | model_id) << _FLAG_BITS
    ) | flags


def _decode_model_id(code: int) -> int:
    return code >> _FLAG_BITS & (1 << _MODEL_BITS) - 1


class Coordinator:
    """One for each set of ranks. It serves the requests for all of their models."""

    def __init__(self, control: ControlGroup) -> None:
        self._control = weakref.proxy(control)
        self._tables: weakref.WeakValueDictionary[int, ParameterTable]
        self._tables = weakref.WeakValueDictionary()
        self._model_ids = itertools.cycle(range(1, 1 << _MODEL_BITS))
        self.is_negotiating = False
        self.has_negotiated = self._is_in_backward = False
        self._served_gradients: dict[Tensor, Tensor] = {}
        self._own_parameter_ids: set[int] = set()  # that this rank's backward has reduced
        self._backward_error: str | None = None

    @staticmethod
    def get_instance(control: ControlGroup) -> "Coordinator":
        if control not in _COORDINATORS:
            _COORDINATORS[control] = Coordinator(control)
        return _COORDINATORS[control]

    def register_table(self, table: ParameterTable) -> None:
        """Every rank calls this."""
        if not self._announce(_encode(_Action.START_FORWARD)).has_same_key:
            raise CollectiveError("Every rank must make the first call of a copied model.")
        table.refresh()
        table.model_id = next(self._model_ids)
        self._tables[table.model_id] = table

    def refresh_table(self, table: ParameterTable) -> None:
        """Has every rank refresh its table for this model."""
        self._announce(_encode(_Action.REFRESH, 0, table.model_id or 0))

    def start_forward(self, table: ParameterTable, key: int, digest: int, flags: int) -> Agreement:
        if not torch_private.in_backward():  # an earlier one may have raised
            self._reset_backward()
        code = _encode(_Action.START_FORWARD, key, table.model_id or 0, flags)
        return self._announce(code, digest)

    def start_backward(self, call_id: int, digest: int) -> Agreement:
        """For a call that all ranks ran with the same collectives."""
        self.enter_backward()
        return self._announce(_encode(_Action.START_BACKWARD, call_id), digest)

    def wait_for_ranks(self) -> None:
        """Before an op on a sharded tensor, serves the ranks that have more blocks to run first."""
        if torch_private.in_backward():
            if self.has_negotiated:
                self._announce(_encode(_Action.WAIT_IN_BACKWARD))
        elif self.is_negotiating:
            self._announce(_encode(_Action.WAIT_IN_FORWARD))

    def find_table(self, parameters: Sequence[Tensor], default: ParameterTable) -> ParameterTable:
        tables = (default, *self._tables.values())
        return next((table for table in tables if table.has_parameters(parameters)), default)

    def join(self) -> None:
        """Serves the other ranks' forwards, until every rank has called this."""
        self._announce(_encode(_Action.JOIN))

    @contextmanager
    def negotiate(self) -> Iterator[None]:
        """Inside, this rank requests its weights. Leaving waits for the others' forwards."""
        if self.is_negotiating:
            yield
            return
        self.is_negotiating = True
        try:
            with self.share_errors():
                yield
        except Exception as error:
            if torch_private.is_early_stop(error):
                self._announce(_encode(_Action.END_FORWARD))
            raise
        finally:
            self.is_negotiating = False
        self._announce(_encode(_Action.END_FORWARD))

    @contextmanager
    def share_errors(self) -> Iterator[None]:
        """An exception inside also raises on the ranks that wait for this one."""
        try:
            yield
        except Exception as error:
            if not (isinstance(error, CollectiveError) or torch_private.is_early_stop(error)):
                text = str(error) if isinstance(error, ShardingError) else repr(error)
                self._control.sync(SyncPoint.LOCAL_CALL, [_encode(_Action.FAIL), 0, 0, 0])
                self._control.gather(text)
            raise

    def _announce(self, code: int, digest: int = 0) -> Agreement:
        """Serves other actions, until the action of `code` has the highest priority."""
        control = self._control
        while True:
            numbers = control.sync(SyncPoint.LOCAL_CALL, [code, -code, digest, -digest])
            highest, lowest, has_same_digest = numbers[0], -numbers[1], numbers[2] == -numbers[3]
            action, has_same_key = highest >> _ACTION_SHIFT, not (highest ^ lowest) >> _FLAG_BITS
            self._check_announcements(action, lowest >> _ACTION_SHIFT, has_same_key)
            is_own = action == code >> _ACTION_SHIFT
            if action in (_Action.REQUEST_IN_FORWARD, _Action.REQUEST_IN_BACKWARD):
                self.has_negotiated, is_own = True, highest == code
                if not is_own:
                    self._serve_request(highest, {}, {})
            elif action == _Action.REFRESH:
                self._tables[_decode_model_id(highest)].refresh()
                is_own = highest == code
            elif action == _Action.END_FORWARD:
                self.has_negotiated = True
            if is_own:
                is_on_all_ranks, flags = has_same_key, code & (1 << _FLAG_BITS) - 1
                if highest != lowest and lowest >> _ACTION_SHIFT == _Action.START_FORWARD == action:
                    is_on_all_ranks, flags = self._merge_flags(_decode_model_id(code), flags)
                has_same_digest &= has_same_key
                return Agreement(is_on_all_ranks, has_same_key, has_same_digest, flags)

    def _merge_flags(self, model_id: int, flags: int) -> tuple[bool, int]:
        """Returns whether all ranks call one model, and the union of their flags."""
        bits = [flags & 1 << index for index in range(_FLAG_BITS)]
        highest, negated_lowest, *bits = self._control.largest([model_id, -model_id, *bits])
        return highest == -negated_lowest, sum(bits)

    def _check_announcements(self, action: int, lowest_action: int, has_same_key: bool) -> None:
        if action == _Action.FAIL:
            texts = zip(self._control.members, self._control.gather(None), strict=True)
            raise CollectiveError(next(f"On rank {m}: {x}" for m, x in texts if x is not None))
        if action == _Action.START_BACKWARD and not has_same_key:
            raise CollectiveError(
                "Ranks run backward through different calls of the model. If all ranks make a "
                "call, then either all or none of their losses must depend on it."
            )
        if action in (_Action.WAIT_IN_FORWARD, _Action.WAIT_IN_BACKWARD) and not has_same_key:
            raise CollectiveError(
                "Only some ranks run an op on a weight outside the forward of its module. "
                "Run it on every rank, or call that module."
            )
        if action == _Action.END_BACKWARD and lowest_action == _Action.JOIN:
            raise CollectiveError("Some ranks run backward after another rank's last batch.")

    def request_weights(
        self, table: ParameterTable, dtypes: Mapping[int, torch.dtype]
    ) -> dict[int, Tensor]:
        """Returns the full weights with these indices, and perhaps others."""
        return self._request(table, dtypes, {}, _GATHERS)

    def request_average(
        self, table: ParameterTable, gradients: Mapping[int, Tensor]
    ) -> dict[int, Tensor]:
        """Returns this rank's shard of the mean of each gradient, by the parameter's index."""
        parameters = [table.parameters[index] for index in gradients]
        self._own_parameter_ids.update(map(id, parameters))
        flags = _ACCUMULATES * torch_private.will_accumulate(parameters[0])
        return self._request(table, {i: x.dtype for i, x in gradients.items()}, gradients, flags)

    def _request(
        self,
        table: ParameterTable,
        dtypes: Mapping[int, torch.dtype],
        gradients: Mapping[int, Tensor],
        flags: int,
    ) -> dict[int, Tensor]:
        # Forward serves the earliest weights first and backward the latest, so that a rank that
        # skips a submodule waits for the others and then shares their collectives.
        if torch_private.in_backward():
            self.enter_backward()
            action, key = _Action.REQUEST_IN_BACKWARD, max(dtypes)
        else:
            action, key = _Action.REQUEST_IN_FORWARD, _KEY_MASK - min(dtypes)
        code = _encode(action, key, table.model_id or 0, flags)
        with torch_private.no_modes(), torch_private.no_autocast():
            self._announce(code)
            return self._serve_request(code, dtypes, gradients)

    @torch.no_grad()
    def _serve_request(
        self, code: int, own_dtypes: Mapping[int, torch.dtype], own_gradients: Mapping[int, Tensor]
    ) -> dict[int, Tensor]:
        """Runs one gather or reduction, of the parameters that any rank with `code` names."""
        table = self._tables[_decode_model_id(code)]
        dtype_codes = [0] * len(table.parameters)
        for index, dtype in own_dtypes.items():
            dtype_codes[index] = 1 + (_DTYPES.index(dtype) if dtype in _DTYPES else 0)
        dtypes = {i: _DTYPES[x - 1] for i, x in enumerate(self._control.largest(dtype_codes)) if x}
        parameters = [table.parameters[index] for index in dtypes]
        group = table.get_group(parameters, list(dtypes.values()))
        if code & _GATHERS:
            return dict(zip(dtypes, group.start_gather(parameters).finish(), strict=True))
        gradients = [
            own_gradients[index]
            if index in own_gradients
            else torch.zeros(parameter.shape, dtype=spec.reduce_dtype, device=parameter.device)
            for index, parameter, spec in zip(dtypes, parameters, group.specs, strict=True)
        ]
        shards = dict(zip(dtypes, group.start_reduction(gradients).finish(), strict=True))
        for index in [index for index in dtypes if index not in own_gradients]:
            self._keep_served_gradient(table.parameters[index], shards.pop(index), code)
        return shards

    def _keep_served_gradient(self, parameter: Tensor, shard: Tensor, code: int) -> None:
        if not code & _ACCUMULATES:
            self._backward_error = "torch.autograd.grad needs every rank to use the same weights."
        elif parameter.requires_grad:
            earlier = self._served_gradients.get(parameter)
            self._served_gradients[parameter] = shard if earlier is None else earlier + shard

    def enter_backward(self, *_: object) -> None:
        """Arranges for this backward, once it ends, to wait for the other ranks' requests."""
        if not self._is_in_backward:
            self._is_in_backward = True
            torch_private.after_backward(self._end_backward)
            deferred_grads.enter_backward()

    def _end_backward(self) -> None:
        try:
            if self.has_negotiated:
                self._finish_requests()
        finally:
            self._reset_backward()

    def _finish_requests(self) -> None:
        """Accumulates the gradients that only other ranks asked for, which runs users' hooks."""
        self._announce(_encode(_Action.END_BACKWARD))
        served = self._served_gradients
        error = self._backward_error
        if any(id(x) in self._own_parameter_ids and has_user_hooks(x) for x in served):
            error = "A weight with a gradient hook is used a different number of times by ranks."
        if self._control.largest([error is not None])[0]:
            raise CollectiveError(next(filter(None, self._control.gather(error))))
        gradients: Sequence[Tensor] = [wrap_gradient(x, p, True) for p, x in served.items()]
        if served:
            torch.autograd.backward(list(served), gradients)

    def _reset_backward(self) -> None:
        self._is_in_backward, self._backward_error = False, None
        self._served_gradients, self._own_parameter_ids = {}, set()

"""Gathers weights, and reduces gradients, by requests to the `Coordinator`.

This serves ranks that run different ops. It overlaps no collective with compute.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from shardwright.runtime.local.coordinator import Coordinator
from shardwright.runtime.local.parameter_table import ParameterTable
from shardwright.runtime.param_buckets import ParamBucket, prefetch, replace_groups, unshard
from shardwright.runtime.parameter_group import ParameterGroup


class _LazyResult:
    """Has the interface of `AsyncRedistribute`, and does nothing before `finish`."""

    def __init__(self, finish: Callable[[], list[Any]]) -> None:
        self.finish = finish

    def advance(self) -> None:
        pass


class NegotiatedGroup(ParameterGroup):
    """Takes the place of a group whose weights are used unsharded, for one call."""

    is_negotiated = True

    def __init__(
        self,
        coordinator: Coordinator,
        table: ParameterTable,
        group: ParameterGroup,
        parameters: Sequence[Tensor],
    ) -> None:
        self.specs, self.owns_reduced_gradient = group.specs, [True] * len(parameters)
        self._coordinator, self._group = coordinator, group
        self._table = coordinator.find_table(parameters, table)
        self._parameters = parameters

    @cached_property
    def _indices(self) -> list[int]:
        return self._table.get_indices(self._parameters)

    def start_gather(self, parameters: Sequence[Tensor]) -> Any:
        if not any(spec.redistribution.forward for spec in self.specs):
            return self._group.start_gather(parameters)
        return _LazyResult(partial(self._request_weights, parameters))

    def _request_weights(self, parameters: Sequence[Tensor]) -> list[Tensor]:
        dtypes = {i: spec.compute_dtype for i, spec in zip(self._indices, self.specs, strict=True)}
        weights = self._coordinator.request_weights(self._table, dtypes)
        # A second gather must give the same storages, whichever weights other ranks add to it.
        return [
            weights[index].to(spec.compute_dtype, copy=spec.is_copied(parameter.dtype))
            for index, spec, parameter in zip(self._indices, self.specs, parameters, strict=True)
        ]

    def start_reduction(self, gradients: Sequence[Tensor | None]) -> Any:
        members = zip(self._indices, self.specs, gradients, strict=True)
        own = {index: x.to(spec.reduce_dtype) for index, spec, x in members if x is not None}
        shards = self._coordinator.request_average(self._table, own) if own else {}
        return _LazyResult(lambda: [shards.get(index) for index in self._indices])


def use_negotiated_groups(coordinator: Coordinator, table: ParameterTable) -> Any:
    """Returns a context in which programs request their weights."""
    return replace_groups(partial(NegotiatedGroup, coordinator, table))


def negotiate_buckets(
    coordinator: Coordinator, table: ParameterTable, buckets: Iterable[ParamBucket]
) -> None:
    """Every rank calls this, to request the collectives of a finished forward's backward."""
    coordinator.has_negotiated = True
    for bucket in buckets:
        bucket.group = NegotiatedGroup(coordinator, table, bucket.group, bucket.parameters)


def request_full_weights(
    coordinator: Coordinator,
    table: ParameterTable,
    parameters: Sequence[Tensor],
    dtype: torch.dtype | None,
) -> Sequence[Tensor]:
    """Differentiable. Floating-point weights are cast to `dtype`, if that is given."""
    if not parameters:
        return ()
    dtypes = [dtype if parameter.is_floating_point() else None for parameter in parameters]
    group = table.get_group(parameters, dtypes)
    group = ParameterGroup(
        [x._replace(reduce_dtype=p.dtype) for x, p in zip(group.specs, parameters, strict=True)]
    )
    with use_negotiated_groups(coordinator, table):
        bucket, token = prefetch(group, None, False, 0, *parameters)
    weights = unshard(bucket, token, False)  # type: ignore[arg-type]
    return weights if torch.is_grad_enabled() else [weight.detach() for weight in weights]

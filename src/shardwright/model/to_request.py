"""States the options, for one captured call, as a request to the planner."""

from collections.abc import Mapping, Sequence
from math import prod

from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Placement

from shardwright.capture import Capture
from shardwright.errors import ShardingError, unknown
from shardwright.ir.graph import Graph, Value
from shardwright.layout.dtensor import read_placements
from shardwright.layout.placements import REPLICATE, DTensorDims, on_stage, stage_of
from shardwright.layout.sizes import typical
from shardwright.model.options import Options
from shardwright.planner.request import IMBALANCE, POOLED_ROLES, InputSpec, Request, find_local_axes

_RESERVE = 0.1  # of a device's memory, for its context, its collectives and its allocator's gaps


def get_memory_budget(options: Options) -> int:
    return int(options.memory or options.cluster.memory * (1 - _RESERVE))


def to_request(
    options: Options,
    captured: Capture,
    mesh: Mapping[str, int],
    input_placements: Sequence[DTensorDims | None],
    is_example: bool,
) -> Request:
    """Only the example must have every input and output that the options name."""
    graph, axes = captured.graph, tuple(mesh)
    batch, tokens = _input_dims(options, captured, is_example)
    inputs = zip(captured.input_names, graph.inputs, input_placements, strict=True)
    roles = tuple(options.roles.get(axis, "auto") for axis in axes)
    microbatches, is_local = options.microbatches, options.batch == "local"
    if options.is_negotiable:
        roles = tuple("fsdp" if role in (*POOLED_ROLES, "expert") else role for role in roles)
    if options.minimum_savings.microbatches > 1:
        microbatches = microbatches or options.minimum_savings.microbatches
    sizes = {axis: size for axis, size in enumerate(mesh.values()) if is_local and size > 1}
    local_axes = find_local_axes(mesh.values(), roles) if is_local else ()
    return Request(
        axes=axes,
        mesh=tuple(mesh.values()),
        roles=roles,
        cluster=options.cluster,
        inputs=tuple(
            InputSpec(
                str(names[-1]), tuple(map(typical, v.shape)), dims, batch.get(v), tokens.get(v)
            )
            for names, v, dims in inputs
        ),
        outputs=_output_placements(options, captured, axes, is_example),
        stored={name: on_stage(dims, None) for name, dims in options.stored.items()},
        stages={n: stage for n, dims in options.stored.items() if (stage := stage_of(dims))},
        microbatches=microbatches,
        outputs_wanted=options.outputs or "all",
        may_stage=options.is_root
        and not (options.output_constraints or options.is_negotiable)
        and not (captured.effects.cached and not graph.trains()),
        parameter_share=options.parameter_share,
        memory=max(get_memory_budget(options) - options.reserved_memory, 0),
        memory_is_given=options.memory is not None,
        recompute=options.recompute,
        optimizer=options.optimizer or "adamw",
        accumulates=options.accumulate,
        imbalance=float(options.imbalance or IMBALANCE),
        is_later=not is_example,
        is_nested=options.is_nested,
        has_local_batches=is_local,
        local_axes=local_axes,
        pooled_call_count=prod(size for axis, size in sizes.items() if axis not in local_axes),
        minimum_savings=options.minimum_savings,
        reduce_dtype=options.mp_policy.reduce_dtype if options.mp_policy else None,
        precision=_precision(graph, options.mp_policy),
    )


def _precision(graph: Graph, policy: MixedPrecisionPolicy | None) -> str:
    stored = sorted({str(node.source.stored_dtype) for node in graph.nodes if node.is_parameter})
    words = [f"{' and '.join(stored) or 'no'} weights"]
    for verb, name in ("used", "param_dtype"), ("reduced", "reduce_dtype"):
        if dtype := getattr(policy, name, None):
            words.append(f"{verb} in {dtype}")
    return ", ".join(words).replace("torch.", "")


def _input_dims(
    options: Options, captured: Capture, is_example: bool
) -> tuple[dict[Value, int], dict[Value, int]]:
    """The dim of each input that holds the batch, and the one that holds the tokens."""
    inputs = dict(zip(captured.graph.inputs, captured.input_names, strict=True))
    stated: dict[str, dict[Value, int | None]] = {"batch": {}, "tokens": {}}
    for key, meanings in options.dims.items():
        values = [value for value, names in inputs.items() if key in names]
        if not values and is_example:
            raise unknown("dims names the unknown input", key, (n[-1] for n in inputs.values()))
        if not isinstance(meanings, Mapping):
            raise ShardingError(f"dims[{key!r}] must be like {{'batch': 1}}, not {meanings!r}.")
        for meaning, dim in meanings.items():
            if meaning not in stated:
                raise unknown(f"dims[{key!r}] has the unknown key", meaning, stated)
            for value in values:
                ndim = len(value.shape)
                if dim is not None and (type(dim) is not int or not -ndim <= dim < ndim):
                    raise ShardingError(
                        f"dims[{key!r}] has {meaning}={dim!r}, but that input has {ndim} dims."
                    )
                stated[meaning][value] = None if dim is None else dim % ndim
    batch, tokens = ({v: d for v, d in stated[m].items() if d is not None} for m in stated)
    if clash := [inputs[value][-1] for value, dim in batch.items() if tokens.get(value) == dim]:
        raise ShardingError(f"dims gives batch and tokens the same dim of {clash[0]!r}.")
    # Dim 0 is the batch, but not that of an input of another size there, such as a shared mask.
    unstated = [v for v in inputs if v.shape and v not in stated["batch"] and tokens.get(v) != 0]
    sizes = [value.shape[dim] for value, dim in batch.items()] or [v.shape[0] for v in unstated[:1]]
    batch |= {value: 0 for value in unstated if value.shape[0] in sizes}
    batch, tokens = ({v: d for v, d in dims.items() if v.shape[d] != 1} for dims in (batch, tokens))
    return batch, tokens


def dtensor_outputs(options: Options, captured: Capture) -> list[int]:
    """Which outputs are `DTensor`s: those that may stay split, and those in a key-value cache."""
    if options.batch == "local":
        return []
    effects, outputs = captured.effects, captured.graph.outputs
    returned = outputs[: len(effects.names)]
    stated = stated_placements(options, effects.names, returned, is_example=False)
    split = {*split_outputs(options, returned, stated), *effects.cached}
    return [
        index
        for index, value in enumerate(outputs)
        if index in split and (stated[index : index + 1] not in ([], [None]) or _can_split(value))
    ]


def _can_split(value: Value) -> bool:
    return bool(value.shape) and not value.on_host


def split_outputs(
    options: Options, returned: Sequence[Value | Tensor], stated: Sequence[object]
) -> list[int]:
    """Those with placements, those beside a loss, and those that a sharded model goes on to use."""
    has_loss = any(not value.shape and value.dtype.is_floating_point for value in returned)
    return [
        index
        for index, (value, given) in enumerate(zip(returned, stated, strict=True))
        if given is not None or ((has_loss or options.keeps_outputs_split) and value.shape)
    ]


def _output_placements(
    options: Options, captured: Capture, axes: Sequence[str], is_example: bool
) -> tuple[DTensorDims | None, ...]:
    names, outputs = captured.effects.names, captured.graph.outputs
    stated = dict(enumerate(stated_placements(options, names, outputs[: len(names)], is_example)))
    wanted: list[DTensorDims | None] = [(REPLICATE,) * len(axes)] * len(outputs)
    for index in dtensor_outputs(options, captured):
        given, ndim = stated.get(index), len(outputs[index].shape)
        wanted[index] = (
            None if given is None else read_placements(given, axes, ndim, "out_placements")
        )
    return tuple(wanted)


def stated_placements(
    options: Options,
    names: Sequence[int | str | None],
    returned: Sequence[Value | Tensor],
    is_example: bool,
) -> list[object]:
    """For each returned tensor, the placements that the user gave, or None."""
    given = options.out_placements
    if options.output_constraints:
        return list(options.output_constraints(returned))
    if given is None:
        return [None] * len(names)
    if isinstance(given, Mapping):
        for key in given.keys() - set(names) if is_example else ():
            known = (name for name in names if name is not None)
            raise unknown("out_placements names the unknown output", key, known)
        return [given.get(name) for name in names]
    if not isinstance(given, (list, tuple)) or all(isinstance(p, Placement) for p in given):
        return [given if value.shape else None for value in returned]
    if len(given) != len(names):
        raise ShardingError(
            f"out_placements has {len(given)} entries for {len(names)} returned tensors."
        )
    return list(given)

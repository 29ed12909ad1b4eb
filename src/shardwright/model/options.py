"""The options of `plan` and `parallelize`, checked as far as they can be without a capture."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from math import inf
from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from shardwright.comm.control import ControlGroup
from shardwright.comm.meshes import MOST_AXES, too_many_axes
from shardwright.compiler.backends import parse_compile_option
from shardwright.errors import ShardingError, unknown
from shardwright.ir.graph import Value
from shardwright.layout.dtensor import read_placements
from shardwright.layout.placements import PARTIAL, DTensorDims
from shardwright.params.shard import named_parameters
from shardwright.planner.cluster import Cluster
from shardwright.planner.request import OPTIMIZER_STATES, ROLES, MemorySavings
from shardwright.utils.units import parse_bytes

NAMES = (
    *("roles", "dims", "pin", "cluster", "memory", "recompute", "optimizer", "accumulate"),
    *("imbalance", "microbatches", "outputs", "mp_policy", "out_placements", "compile"),
    "batch",
)
OUTPUTS = ("all", "loss", "masked")
BATCHES = ("global", "local")
_RECOMPUTE = ("auto", "none", "full")


@dataclass(frozen=True, kw_only=True)
class Options:
    """What the user asked for. `parallelize` documents each option."""

    cluster: Cluster
    roles: Mapping[str, str] = field(default_factory=dict)
    dims: Mapping[int | str, Mapping[str, int | None]] = field(default_factory=dict)
    stored: Mapping[str, DTensorDims] = field(default_factory=dict)  # from `pin`, by parameter
    memory: int | None = None
    recompute: str = "auto"
    optimizer: str | None = None
    accumulate: bool = False
    imbalance: float | None = None
    microbatches: int | None = None  # None for "auto"
    outputs: str | None = None
    mp_policy: MixedPrecisionPolicy | None = None
    out_placements: object = None
    compile: object = "auto"
    batch: str | None = None  # None for "global", unless a saved plan says otherwise
    reserved_memory: int = 0  # of `memory`, for a trainer's other models
    # For a call with a local batch.
    minimum_savings: MemorySavings = field(default_factory=MemorySavings)
    is_negotiable: bool = False  # the rank runs it alone, whatever the roles
    # `AutoParallel` alone sets these two. The second gives the placements for some outputs.
    parameter_share: tuple[float, float] | None = None
    output_constraints: Callable[[Sequence[Value | Tensor]], Sequence[object]] | None = None
    # For a module that is called by a forward that runs as written.
    is_nested: bool = False
    is_root: bool = True  # the user calls the model itself
    keeps_outputs_split: bool = False

    @classmethod
    def parse(cls, given: Mapping[str, Any], axes: Sequence[str], model: nn.Module) -> "Options":
        if not isinstance(model, nn.Module):
            raise ShardingError(
                f"The model must be a torch.nn.Module, not a {type(model).__name__}."
            )
        for name in given.keys() - NAMES:
            raise unknown("Unknown option", name, NAMES)
        roles, dims, pin = (given.get(name) or {} for name in ("roles", "dims", "pin"))
        for name, table in ("roles", roles), ("dims", dims), ("pin", pin):
            if not isinstance(table, Mapping):
                raise ShardingError(f"{name} must be a dict, not {table!r}.")
        for axis, role in roles.items():
            if axis not in axes:
                raise unknown("roles names the unknown axis", axis, axes)
            if role not in ROLES:
                raise unknown(f"Axis {axis!r} has the unknown role", role, ROLES)
        if (pipelines := [*roles.values()].count("pipeline")) > 1:
            raise ShardingError(f"Only one axis can have the role 'pipeline', not {pipelines}.")
        if len(axes) - pipelines > MOST_AXES:
            raise too_many_axes(axes)
        count = given.get("microbatches", "auto")
        if count != "auto" and not (type(count) is int and count > 0):
            raise ShardingError(f"microbatches must be 'auto' or a positive number, not {count!r}.")
        if not isinstance(policy := given.get("mp_policy"), (MixedPrecisionPolicy, type(None))):
            raise ShardingError(f"mp_policy must be a MixedPrecisionPolicy, not {policy!r}.")
        words = {"recompute": _RECOMPUTE, "optimizer": tuple(OPTIMIZER_STATES), "outputs": OUTPUTS}
        for name, allowed in (words | {"batch": BATCHES}).items():
            if given.get(name, allowed[0]) not in allowed:
                raise unknown(f"Unknown value for {name}:", given[name], allowed)
        if type(accumulate := given.get("accumulate", False)) is not bool:
            raise ShardingError(f"accumulate must be True or False, not {accumulate!r}.")
        imbalance: Any = given.get("imbalance")
        if imbalance is not None and not (type(imbalance) in (int, float) and 1 <= imbalance < inf):
            raise ShardingError(f"imbalance must be a number of at least 1, not {imbalance!r}.")
        if given.get("batch") == "local" and given.get("out_placements") is not None:
            raise ShardingError('With batch="local", outputs are local. Leave out_placements out.')
        memory = given.get("memory")
        return cls(
            roles=roles,
            dims=dims,
            memory=None if memory is None else parse_bytes(memory, "memory"),
            cluster=Cluster.load(given.get("cluster")),
            stored=resolve_pins(pin, model, axes),
            recompute=given.get("recompute", "auto"),
            optimizer=given.get("optimizer"),
            accumulate=accumulate,
            imbalance=imbalance,
            microbatches=None if count == "auto" else count,
            outputs=given.get("outputs"),
            mp_policy=policy,
            out_placements=given.get("out_placements"),
            batch=given.get("batch"),
            compile=parse_compile_option(given.get("compile", "auto")),
        )

    @property
    def names_axes(self) -> bool:
        """Whether something is said per axis, so that the mesh's shape cannot be searched."""
        return bool(self.roles or self.stored or self.out_placements is not None)


def resolve_pins(
    pins: Mapping[str, object], model: nn.Module, axes: Sequence[str], stages: bool = False
) -> dict[str, DTensorDims]:
    """By each parameter's first name; a pattern may match any name of a tied one."""
    named = dict(named_parameters(model, once=False))
    first_name = {id(parameter): name for name, parameter in named_parameters(model)}
    found: dict[str, tuple[str, DTensorDims]] = {}
    for pattern, placements in pins.items():
        matches = (
            [pattern] if pattern in named else [n for n in named if fnmatchcase(n, str(pattern))]
        )
        if not matches:
            raise unknown("No parameter matches the pin", pattern, named)
        for name in matches:
            what = f"The pin {pattern!r}, for '{name}',"
            dims = read_placements(placements, axes, named[name].ndim, what, stages)
            if PARTIAL in dims:
                raise ShardingError(f"{what} has Partial(). Use Shard(dim) or Replicate().")
            other, earlier = found.setdefault(first_name[id(named[name])], (pattern, dims))
            if earlier != dims:
                raise ShardingError(f"The pins {other!r} and {pattern!r} disagree on '{name}'.")
    return {name: dims for name, (_, dims) in found.items()}


def with_cluster(options: Mapping[str, object], control: ControlGroup) -> dict[str, object]:
    """Where `options` name no cluster, adds the one that these ranks run on."""
    if options.get("cluster") is not None:
        return dict(options)
    return {**options, "cluster": Cluster.detect(control.network.ranks_per_node)}

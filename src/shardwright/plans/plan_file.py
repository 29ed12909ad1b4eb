"""Plans as versioned JSON."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from torch.distributed.tensor import Placement, Replicate, Shard

from shardwright.errors import ShardingError
from shardwright.layout.dtensor import Stage

if TYPE_CHECKING:
    from pydantic_core import CoreSchema, ErrorDetails

    from shardwright.plans.plan import Plan

FORMAT = 2
_MOST_BYTES = 64 << 20
_OLDER_WORDS = {  # that release 0.1.0 wrote for how a module is split
    "whole": "replicated",
    "whole, weights gathered": "replicated, weights gathered",
    "rows (summed)": "rows (partial)",
}


@dataclass(frozen=True)
class _ReadAs:
    """Tells pydantic how a field is stored, without importing it until a plan is read."""

    kind: type

    def __get_pydantic_core_schema__(self, *_: object) -> CoreSchema:
        from pydantic_core import core_schema

        if self.kind is float:
            return core_schema.float_schema(ge=0, allow_inf_nan=False)
        count = core_schema.int_schema(ge=0)
        if self.kind is int:
            return count
        stage = core_schema.typed_dict_schema({"stage": core_schema.typed_dict_field(count)})
        return core_schema.no_info_after_validator_function(
            _placement, core_schema.nullable_schema(core_schema.union_schema([count, stage]))
        )


def _placement(item: int | dict[str, int] | None) -> Placement:
    if isinstance(item, dict):
        return Stage(item["stage"])
    return Replicate() if item is None else Shard(item)


Count = Annotated[int, _ReadAs(int)]
Seconds = Annotated[float, _ReadAs(float)]
Ratio = Annotated[float, _ReadAs(float)]
StoredPlacement = Annotated[Placement, _ReadAs(Placement)]


def to_json(plan: Plan) -> str:
    totals = {name: getattr(plan, name) for name in ("step_time", "peak_memory", "comm_bytes")}
    entries = {"format": FORMAT, "totals": totals, "axes": list(plan.mesh)} | {
        field.name: _as_json(getattr(plan, field.name)) for field in fields(plan)
    }
    lines = (f" {json.dumps(key)}: {json.dumps(item)}" for key, item in entries.items())
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _as_json(item: object) -> object:
    if isinstance(item, Stage):
        return {"stage": item.index}
    if isinstance(item, Placement):
        return getattr(item, "dim", None)
    if hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, dict):
        return {key: _as_json(x) for key, x in item.items()}
    return list(map(_as_json, item)) if isinstance(item, (tuple, list)) else item


def read(cls: type[Plan], path: str | os.PathLike[str]) -> Plan:
    try:
        file = Path(path).expanduser()
        if file.stat().st_size > _MOST_BYTES:
            raise ValueError(f"it is larger than {_MOST_BYTES >> 20} MiB")
        entries = json.loads(file.read_bytes())
        is_as_written = isinstance(entries, dict) and next(iter(entries), None) == "format"
        version = entries.pop("format", None) if isinstance(entries, dict) else None
        if type(version) is not int or version < 1:
            raise ValueError("it has no format number")
        if version > FORMAT:
            raise ValueError(f"it has format {version}, which needs a newer shardwright")
        entries.pop("totals", None)  # they follow from the rest
        axes = entries.pop("axes", None)
        plan = _validated(cls, json.dumps(entries))
        if axes is None and version == 1:
            axes = list(plan.mesh) if is_as_written else _axes_by_use(plan)
        if not isinstance(axes, list) or sorted(axes, key=str) != sorted(plan.mesh):
            raise ValueError(f"it needs the key 'axes', with {list(plan.mesh)} in the mesh's order")
    except (OSError, ValueError, RecursionError) as error:
        raise ShardingError(f"Cannot read the plan {path}: {error}") from error
    modules = (
        one._replace(by_axis=tuple(_OLDER_WORDS.get(how, how) for how in one.by_axis))
        for one in plan.modules
    )
    mesh, roles = {a: plan.mesh[a] for a in axes}, {a: plan.roles[a] for a in axes}
    return replace(plan, mesh=mesh, roles=roles, modules=tuple(modules))


def _axes_by_use(plan: Plan) -> list[str] | None:
    """Format 1 kept the order of axes only in the order of keys, which a tool may have sorted.
    It still follows where at most one axis does not split the batch."""
    others = [axis for axis in plan.mesh if axis not in plan.batch_axes]
    if not others or len(plan.mesh) == 1:
        return [*plan.batch_axes, *others]
    columns = zip(*(module.by_axis for module in plan.modules), strict=True)
    places = [i for i, hows in enumerate(columns) if not any(h.startswith("batch") for h in hows)]
    if len(others) != 1 or len(places) != 1:
        return None
    return [*plan.batch_axes[: places[0]], *others, *plan.batch_axes[places[0] :]]


def _validated(cls: type[Plan], text: str) -> Plan:
    import pydantic  # a slow import that most programs never need

    try:
        plan = pydantic.TypeAdapter(cls).validate_json(text, strict=True, extra="forbid")
    except pydantic.ValidationError as error:
        raise ValueError(_explain(error.errors()[0])) from error
    if (
        any(len(one) != len(plan.mesh) for one in plan.placements.values())
        or plan.roles.keys() != plan.mesh.keys()
    ):
        raise ValueError("its placements or roles do not match its mesh")
    for name in plan.placements.keys() ^ plan.parameters.keys():
        raise ValueError(f"only one of its placements and parameters has {name!r}")
    return plan


def _explain(error: ErrorDetails) -> str:
    where = ".".join(map(str, error["loc"]))
    if error["type"].startswith(("missing", "unexpected")):
        return (
            f"it {'lacks the' if 'missing' in error['type'] else 'has the unknown'} key {where!r}"
        )
    return f"{repr(where)[1:-1]} cannot be {error['input']!r:.60}"

"""The user's own part of a checkpoint, whose sharded tensors are stored as weights are."""

import io
import pickle
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.checkpoint import TensorStorageMetadata
from torch.distributed.tensor import DTensor, Placement, Replicate

from shardwright.errors import ShardingError
from shardwright.utils.trees import flatten

_ALLOWED = "`extra` may hold only tensors, numbers, strings and their containers"
Sharded = dict[int, str | None]  # by position among the tensors: a parameter sharded alike
Stored = dict[str, TensorStorageMetadata]


def set_aside(
    extra: object, model: nn.Module, tensors: dict[str, Tensor]
) -> tuple[object, Sharded]:
    """Moves the `DTensor`s in `extra` to `tensors`."""
    try:
        found, spec = flatten(extra)
    except ShardingError as error:
        raise ShardingError(f"{_ALLOWED}: {error.__cause__ or error}") from error
    parameters = {
        _shape_and_placements(parameter): name for name, parameter in model.named_parameters()
    }
    sharded: Sharded = {}
    for index, x in enumerate(found):
        if isinstance(x, DTensor):
            x = x.redistribute(
                placements=[Replicate() if p.is_partial() else p for p in x.placements]
            )
            tensors[f"extra.{index}"] = x.detach()
            sharded[index] = parameters.get(_shape_and_placements(x))
            found[index] = torch.empty(0)
    return spec.unflatten(found), sharded


def _shape_and_placements(x: Tensor) -> tuple[torch.Size, tuple[Placement, ...] | None]:
    return x.shape, getattr(x, "placements", None)


def put_back(
    versions: Sequence[object],
    sharded: Sharded,
    model: nn.Module,
    stored: Stored,
    tensors: dict[str, Tensor],
) -> list[object]:
    """Gives each version of `extra` the same empty tensors, laid out for this mesh, and adds them
    to `tensors` to fill."""
    for index, name in sharded.items():
        metadata = stored[f"extra.{index}"]
        like = model.get_parameter(name) if name else next(model.parameters())
        dtype, shape = metadata.properties.dtype, metadata.size
        empty = torch.empty_like(like, dtype=dtype) if name else like.new_empty(shape, dtype=dtype)
        tensors[f"extra.{index}"] = empty
    return [
        spec.unflatten([tensors.get(f"extra.{index}", x) for index, x in enumerate(found)])
        for found, spec in map(flatten, versions)
    ]


class PerRank:
    """A part of `extra` that differed between the ranks that saved it, of which none is this
    rank's. Any use but reading `by_rank` raises."""

    def __init__(self, path: str, by_rank: Sequence[object]) -> None:
        self._path, self.by_rank = path, list(by_rank)

    def __repr__(self) -> str:
        return f"PerRank({self.by_rank!r})"

    def _refuse(self, *_: object) -> NoReturn:
        raise ShardingError(
            f"{self._path} differed between the {len(self.by_rank)} ranks that saved it, and the "
            f"data is now divided in another way. Choose from {self._path}.by_rank."
        )

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __index__ = __float__ = __getitem__ = __iter__ = __len__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse


def merged(versions: Sequence[Any], path: str = "extra") -> object:
    """What all versions have in common, with a `PerRank` wherever they differ."""
    first = versions[0]
    if all(_equal(first, other) for other in versions[1:]):
        return first
    if all(isinstance(other, dict) and other.keys() == first.keys() for other in versions):
        return {k: merged([other[k] for other in versions], f"{path}[{k!r}]") for k in first}
    return PerRank(path, versions)


def _equal(a: object, b: object) -> bool:
    (ours, our_spec), (theirs, their_spec) = flatten(a), flatten(b)
    return our_spec == their_spec and all(
        x is y
        or (
            (x.dtype, x.shape) == (y.dtype, y.shape)
            and bool(((x == y) | (x.isnan() & y.isnan())).all())
        )
        for x, y in zip(ours, theirs, strict=True)
    )


def serialised(item: object) -> bytes:
    """In a form that loads without running code. NumPy's numbers become Python's."""
    tensors, spec = flatten(
        item, lambda x: x.item() if isinstance(x, np.generic) else NotImplemented
    )
    file = io.BytesIO()
    try:
        torch.save(spec.unflatten([x.cpu() for x in tensors]), file)
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError) as error:
        file.seek(0)
        refused = isinstance(error, pickle.UnpicklingError)
        kinds = torch.serialization.get_unsafe_globals_in_checkpoint(file) if refused else ()
        raise ShardingError(f"{_ALLOWED}, not {', '.join(sorted(kinds)) or error}.") from error
    return file.getvalue()

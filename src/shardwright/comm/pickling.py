"""Pickles work for other processes, closures and classes from a notebook included."""

import io
import pickle
import types
from importlib import import_module

import cloudpickle

from shardwright.errors import ShardingError


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: object) -> object:
        """torch's config modules, which any function that says `config` brings along."""
        if isinstance(obj, types.ModuleType) and type(obj) is not types.ModuleType:
            return import_module, (obj.__name__,)
        return super().reducer_override(obj)


def pickled(obj: object, what: str) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(obj)
    except (pickle.PicklingError, TypeError) as error:
        raise ShardingError(f"{what} cannot be sent between processes: {error}") from error
    return file.getvalue()

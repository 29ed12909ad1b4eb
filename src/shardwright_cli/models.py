"""Turns the MODEL argument into a model and an example call."""

import importlib
import inspect
import json
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright import ShardingError
from shardwright.utils.trees import flatten

MOST_LAYERS = 2048
_FACTORY = re.compile(r"[\w.]+:\w+")
_NAME_A_FACTORY = (
    "Name a factory, as package.module:function, that returns the model and its example inputs."
)


class Shape(NamedTuple):
    """The batch shape that was asked for, and the default."""

    rows: int | None  # as typed
    tokens: int | None
    usual: tuple[int, int]


class Job(NamedTuple):
    """A model and an example call."""

    model: nn.Module
    args: tuple
    kwargs: dict[str, object]
    inputs_are_made_up: bool

    @contextmanager
    def explained(self) -> Iterator[None]:
        try:
            yield
        except ShardingError as error:
            if self.inputs_are_made_up and str(error).startswith("Forward cannot be captured"):
                given = ", ".join(self.kwargs)
                raise ShardingError(f"{error} It was given {given}. {_NAME_A_FACTORY}") from error
            raise


def load_job(name: str, shape: Shape, dtype: torch.dtype | None, with_weights: bool) -> Job:
    """Without weights, everything is on `meta`. No code from the hub is ever run."""
    path = Path(name).expanduser()
    is_factory = not path.exists() and _FACTORY.fullmatch(name)
    try:
        with nullcontext() if with_weights else torch.device("meta"):
            made = _call_factory(name) if is_factory else _pretrained(name, path, with_weights)
            model, own = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
            if not isinstance(model, nn.Module):
                raise ShardingError(f"{name} must return a module, or a module and its inputs.")
            if own is not None and (shape.rows or shape.tokens):
                raise ShardingError(f"{name} returns its own inputs; leave out --batch and --seq.")
            inputs = _example_for(model, shape) if own is None else own
    except ShardingError:
        raise
    except Exception as error:  # files, the hub and configs fail in too many ways to list
        raise ShardingError(
            f"Cannot load {name}: {' '.join(str(error).split()) or repr(error)}"
        ) from error
    model.train()
    if dtype := dtype or (None if is_factory else torch.float32):
        tensors, spec = flatten(inputs)
        inputs = spec.unflatten([x.to(dtype) if x.is_floating_point() else x for x in tensors])
        model.to(dtype)
    if isinstance(inputs, Mapping):
        return Job(model, (), dict(inputs), own is None)
    return Job(model, tuple(inputs) if isinstance(inputs, (tuple, list)) else (inputs,), {}, False)


def with_lora(job: Job, rank: int) -> Job:
    try:
        import peft

        config = peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
        with next(job.model.parameters()).device:
            return job._replace(model=peft.get_peft_model(job.model, config))
    except (ImportError, ValueError) as error:
        raise ShardingError(
            f"--lora needs peft, and a model with linear layers: {error}"
        ) from error


def _call_factory(name: str) -> object:
    module, _, function = name.partition(":")
    sys.path.insert(0, "")
    return getattr(importlib.import_module(module), function)()


def _pretrained(name: str, path: Path, with_weights: bool) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    if path.exists() or path.suffix == ".json" or name.startswith((".", "/", "~")):
        entries = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
    else:
        entries = transformers.PretrainedConfig.get_config_dict(name)[0]
    if not isinstance(entries, dict) or "model_type" not in entries:
        raise ShardingError(f"{name} has no model_type, so it is no transformers config.")
    if entries["model_type"] not in transformers.CONFIG_MAPPING:
        raise ShardingError(f"transformers does not know the model_type {entries['model_type']!r}.")
    _check_sizes(name, entries)
    config = transformers.CONFIG_MAPPING[entries["model_type"]].from_dict(entries)
    if getattr(config, "pad_token_id", 0) is None and "Classification" in str(config.architectures):
        config.pad_token_id = 0  # they need one to find the last token of each sequence
    # A text config that was taken from a multimodal model still names that model's class.
    named = [
        cls
        for cls in (getattr(transformers, name, None) for name in config.architectures or ())
        if cls and isinstance(config, getattr(cls, "config_class", None) or object)
    ]
    mappings = (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_MAPPING,
    )
    kind: Any = next(iter(named), None) or next(
        m[type(config)] for m in mappings if type(config) in m
    )
    has_weights = not path.exists() or any(path.glob("*.safetensors"))
    return (
        kind.from_pretrained(name, config=config) if with_weights and has_weights else kind(config)
    )


def _check_sizes(name: str, entries: dict[str, object]) -> None:
    """Before the config is built, which takes time for each layer."""
    for key, size in entries.items():
        if isinstance(size, dict):
            _check_sizes(name, size)
        elif isinstance(size, bool) or not isinstance(size, (int, float)):
            continue
        elif re.search(r"^(n|num)_(\w+_)?layers?$|coder_layers$", key) and size > MOST_LAYERS:
            raise ShardingError(f"{name} has {key}={size}; the limit is {MOST_LAYERS} layers.")
        elif (size < 0 and re.search(r"_size$|layers$|heads?$|dropout|pdrop$", key)) or (
            size == 0 and key in ("hidden_size", "vocab_size")
        ):
            raise ShardingError(f"{name} has {key}={size}.")


def _most_tokens(model: Any) -> int | None:
    """Learned positions end with their table. Rotary ones go on."""
    most = getattr(getattr(model, "config", None), "max_position_embeddings", None)
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding)]
    words = model.get_input_embeddings().weight if most else None
    learned = most and any(
        0 <= m.num_embeddings - most <= 2 and m.weight is not words for m in tables
    )
    return most if learned else None


def _example_for(model: Any, given: Shape) -> dict[str, torch.Tensor]:
    main = getattr(model, "main_input_name", None)
    most = _most_tokens(model) if main == "input_ids" else None
    if most and (given.tokens or 0) > most:
        raise ShardingError(f"--seq is {given.tokens}, but the model has {most} positions.")
    shape = (
        given.rows or given.usual[0],
        given.tokens or min(given.usual[1], most or given.usual[1]),
    )
    if main == "input_ids":
        inputs = {main: torch.randint(model.config.get_text_config().vocab_size, shape)}
    elif main == "pixel_values":
        side = getattr(model.config, "image_size", 224)
        inputs = {main: torch.randn(shape[0], model.config.num_channels, side, side)}
    else:
        raise ShardingError(
            f"The inputs of {type(model).__name__} are not known. {_NAME_A_FACTORY}"
        )
    if "labels" in inspect.signature(model.forward).parameters:
        predicts_tokens = main == "input_ids" and model.get_output_embeddings() is not None
        per_token = type(model).__name__.endswith("TokenClassification")
        classes = torch.zeros(shape if per_token else shape[:1], dtype=torch.long)
        inputs["labels"] = inputs[main].clone() if predicts_tokens else classes
    return inputs

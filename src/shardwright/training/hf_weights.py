"""How `transformers` and `diffusers` store weights. Other models pass through untouched."""

import copy
import json
import re
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeGuard

import torch
from torch import Tensor, nn

from shardwright.errors import ShardingError
from shardwright.training.stored_tensors import BlockScaled, StoredTensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CONFIG_NAME, GENERATION_CONFIG_NAME = "config.json", "generation_config.json"


def is_pretrained_model(model: nn.Module) -> TypeGuard["PreTrainedModel"]:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", None)
    return base is not None and isinstance(model, base)


def is_diffusion_model(model: nn.Module) -> bool:
    base = getattr(sys.modules.get("diffusers.models.modeling_utils"), "ModelMixin", None)
    return base is not None and isinstance(model, base)


def file_stem(model: nn.Module) -> str:
    return "diffusion_pytorch_model" if is_diffusion_model(model) else "model"


def dequantized(
    stored: dict[str, Any], folder: Path, own: Mapping[str, object]
) -> dict[str, StoredTensor]:
    """Weights in fp8 with a factor for each block are read at their true values.

    Other quantized files are refused, unless the model's `own` state is quantized too.
    """
    settings, found = read_config(folder).get("quantization_config"), dict(stored)
    settings = settings if isinstance(settings, dict) else {}
    scales = {key: name for key in stored for name in _names_of_scales(key) if name in stored}
    dtypes = {x.dtype for x in own.values() if isinstance(x, Tensor)} - {torch.bool}
    if any(dtype.itemsize == 1 for dtype in dtypes) or any(n in own for n in scales.values()):
        return found
    method, block = settings.get("quant_method"), settings.get("weight_block_size") or ()
    advice = (
        f"Only fp8 with a weight_block_size in {CONFIG_NAME} can be read. Dequantize them first."
    )
    if method and not (method == "fp8" and len(block) == 2):
        raise ShardingError(f"The weights in {folder} are quantized ({method}). {advice}")
    for key, part in stored.items():
        if not part.get_dtype().startswith("F8") or key in scales.values():
            continue
        factors, shape = found.pop(scales.get(key, ""), None), part.get_shape()
        counts = [-(-size // side) for size, side in zip(shape[-2:], block, strict=False)]
        if (
            not (method and factors)
            or factors.get_shape() != [*shape[:-2], *counts]
            or not factors.get_dtype().startswith(("F", "BF"))
        ):
            raise ShardingError(
                f"The weights in {folder} are quantized, but {key!r} has no factor for each "
                f"block. {advice}"
            )
        found[key] = BlockScaled(part, factors, block)
    return found


def _names_of_scales(key: str) -> list[str]:
    beside = [key.removesuffix("weight") + name for name in ("scale", "qscale_weight")]
    return [*beside * key.endswith(".weight"), f"{key}_scale_inv"]


def read_config(directory: Path) -> dict[str, Any]:
    """Returns the entries of `config.json`, or none: the file may be another program's."""
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((directory / CONFIG_NAME).read_bytes()))
    return {}


def may_be_missing(model: nn.Module, name: str) -> bool:
    """Returns whether the model's class declares that checkpoints can lack the tensor `name`."""
    return _matches_any(model, "_keys_to_ignore_on_load_missing", name) or name in (
        getattr(model, "_keys_to_ignore_on_save", None) or ()
    )


def may_be_unused(model: nn.Module, key: str) -> bool:
    """Returns whether `from_pretrained` skips the stored tensor `key` without a warning."""
    is_former_buffer = key.endswith(("rotary_emb.inv_freq", "position_ids"))
    return is_former_buffer or _matches_any(model, "_keys_to_ignore_on_load_unexpected", key)


def _matches_any(model: nn.Module, attribute: str, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in getattr(model, attribute, None) or ())


def is_new_task_head(model: nn.Module, names: Collection[str], directory: Path) -> bool:
    """Returns whether `directory` was saved from another class, and `names` are all in the head."""
    architectures = read_config(directory).get("architectures")
    if not (is_pretrained_model(model) and architectures) or model.base_model is model:
        return False
    is_same_class = any(cls.__name__ in architectures for cls in type(model).__mro__)
    return not is_same_class and not any(
        name.startswith(f"{model.base_model_prefix}.") for name in names
    )


def record_conversions(model: nn.Module, conversions: list[Any]) -> None:
    """Makes later saves reverse `conversions`, and so use the names that were loaded."""
    if is_pretrained_model(model):
        vars(model)["_weight_conversions"] = conversions


def mark_initialized(model: nn.Module, loaded: Collection[int]) -> None:
    """`init_weights` skips what carries this mark."""
    if is_pretrained_model(model):
        for module in model.modules():
            vars(module).pop("_is_hf_initialized", None)
        for tensor in (*model.parameters(), *model.buffers()):
            tensor._is_hf_initialized = id(tensor) in loaded  # type: ignore[attr-defined]


def load_generation_config(model: nn.Module, folder: Path) -> None:
    """As `from_pretrained` does, but what the user has set on the model stays."""
    if (
        is_pretrained_model(model)
        and model.can_generate()
        and (folder / GENERATION_CONFIG_NAME).is_file()
    ):
        own = model.generation_config
        default = type(own).from_model_config(model.config).to_dict()
        try:
            stored = type(own).from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise ShardingError(
                f"Cannot read {folder / GENERATION_CONFIG_NAME}: {error}"
            ) from error
        for key, setting in own.to_dict().items():
            if setting != default.get(key):
                setattr(stored, key, getattr(own, key))
        model.generation_config = stored


def save_config(model: nn.Module, folder: Path, dtype: torch.dtype | None) -> None:
    if is_diffusion_model(model):
        model.save_config(folder)  # type: ignore[operator]
    if is_pretrained_model(model):
        model.config.architectures = [type(model).__name__]
        model.config.dtype = model.dtype
        config = copy.deepcopy(model.config)
        for part in (config, *(getattr(config, key, None) for key in config.sub_configs)):
            if dtype and part:
                part.dtype = dtype
        if not getattr(model, "hf_quantizer", None):  # its config may be that of a quantized file
            vars(config).pop("quantization_config", None)
        if getattr(model, "_auto_class", None):  # its code is not that of transformers
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config)  # type: ignore[arg-type]
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)

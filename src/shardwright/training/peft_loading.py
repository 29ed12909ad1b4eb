"""Loads saved `peft` adapters into a sharded model, through `materialize` or `peft` itself."""

import json
import sys
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shardwright import torch_private
from shardwright.errors import ShardingError
from shardwright.model.sharded_model import ADAPTERS
from shardwright.runtime.tensor.sharded import ShardedTensor
from shardwright.training import peft_adapters
from shardwright.training.weight_files import read_json

# Config fields that do not change what loaded weights compute. Any other field must be equal.
_IGNORED_FIELD_PREFIXES = (
    *("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision"),
    *("runtime_config", "task_type", "init_", "eva_config", "corda_config", "loftq_config"),
    # These select layers, which the names of the tensors already show.
    *("target_", "exclude_modules", "layers_", "modules_to_save"),
)


def check_config(model: nn.Module, adapter_name: str, path: Path, loads_base: bool) -> None:
    """Raises unless the config in `path` describes the model's adapter `adapter_name`."""
    config, stored = peft_adapters.get_configs(model)[adapter_name], read_json(path)
    if config.is_prompt_learning:
        raise ShardingError(f"{path} is a learned prompt. Load it with model.load_adapter.")
    actual = json.loads(json.dumps(config.to_dict(), default=sorted))
    for key, expected in stored.items():
        is_ignored = key.startswith(_IGNORED_FIELD_PREFIXES) or key.endswith("dropout")
        if not is_ignored and key in actual and (actual[key] or None) != (expected or None):
            raise ShardingError(
                f"The model's adapter {adapter_name!r} has {key}={actual[key]!r}, but {path} has "
                f"{expected!r}. Create the adapter with peft.PeftConfig.from_pretrained."
            )
    method = stored.get("init_lora_weights", True)
    if peft_adapters.modifies_base_weights(method) and (
        loads_base or method != actual.get("init_lora_weights")
    ):
        raise ShardingError(
            f"{path} has init_lora_weights={method!r}, which modifies the base weights. Load it "
            "with peft.PeftModel.from_pretrained before sharding."
        )


def convert_names(
    model: nn.Module, adapter_name: str, tensors: dict[str, Tensor]
) -> dict[str, Tensor]:
    """Returns the state dict that `peft` would load into `model` for the stored `tensors`."""
    import peft

    converted: dict[str, Tensor] = {}
    if peft_adapters.base_of(model) is model:
        tensors = {key.removeprefix(peft_adapters.KEY_PREFIX): x for key, x in tensors.items()}

    def record_state(_load: object, _model: object, state: dict[str, Tensor], **_: object) -> None:
        converted.update(state)

    try:
        with torch_private.intercept(type(model), "load_state_dict", record_state):
            peft.set_peft_model_state_dict(model, tensors, adapter_name)
    except KeyError as error:
        raise ShardingError(f"The stored adapter {adapter_name!r} lacks {error}.") from error
    return converted


def _keep_full_tensors(
    reshard: Callable[..., dict[str, Tensor]], model: nn.Module, state: dict[str, Tensor]
) -> dict[str, Tensor]:
    """`peft` cannot slice for a pipeline stage, and `load_state_dict` accepts full tensors."""
    parameters = dict(model.named_parameters(remove_duplicate=False))
    others = {k: x for k, x in state.items() if not isinstance(parameters.get(k), ShardedTensor)}
    return state | reshard(model, others)


@cache
def _patch_resharding(module: Any) -> None:
    if reshard := getattr(module, "_reshard_dtensor_values_for_load", None):
        module._reshard_dtensor_values_for_load = partial(_keep_full_tensors, reshard)


ADAPTERS.append(lambda _: _patch_resharding(sys.modules.get("peft.utils.save_and_load")))

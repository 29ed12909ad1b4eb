"""The conventions of `peft`, which wraps layers and so renames their weights."""

import copy
import re
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shardwright.errors import ShardingError

_WRAPPED = ("base_model", "model", "base_layer", "original_module", "token_adapter")
_COPY = re.compile(r"(?<=\.)modules_to_save\.[^.]+\.")
KEY_PREFIX = "base_model.model."
FILE_NAMES = ("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin")


def get_configs(model: nn.Module) -> dict[str, Any]:
    """A model whose adapters were merged and unloaded may still have their configs."""
    found = getattr(model, "peft_config", {}) if "peft" in sys.modules else {}
    kinds = (type(module).__module__ for module in nn.Module.modules(model))
    return found if found and any(kind.startswith("peft.") for kind in kinds) else {}


def has_adapters(model: nn.Module) -> bool:
    return bool(get_configs(model))


def stored_with_adapters(model: Any) -> set[str]:
    """The names of all tensors that `peft` may save."""
    base: Any = base_of(model)
    tables = [getattr(base, f"get_{end}_embeddings", lambda: None)() for end in ("input", "output")]
    weights = {id(weight) for table in tables if table for weight in table.parameters()}
    state = model.state_dict(keep_vars=True)
    return {
        name
        for name, x in state.items()
        if is_adapter(model, name) or id(x) in weights or name.endswith("bias")
    }


def base_of(model: Any) -> nn.Module:
    return (
        model.get_base_model() if get_configs(model) and hasattr(model, "get_base_model") else model
    )


def _parts(model: nn.Module, name: str) -> Iterator[tuple[str, bool]]:
    """Each part of a tensor's name, and whether the module that has that part is peft's.

    Adapters of a model that lies inside a module of the user's count as any other weights.
    """
    owner: object = model if getattr(model, "peft_config", None) else None
    for part in name.split("."):
        yield part, type(owner).__module__.startswith("peft.")
        owner = getattr(owner, part, None)


def base_name(model: nn.Module, name: str) -> str:
    """What the tensor, or the one that it is a copy of, is called in the model without adapters."""
    kept = (part for part, is_pefts in _parts(model, name) if not (is_pefts and part in _WRAPPED))
    return _COPY.sub("", ".".join(kept)) if get_configs(model) else name


def list_adapter_parts(model: nn.Module, name: str) -> list[str]:
    """Returns the parts of a tensor's name from where it enters an adapter, or an empty list."""
    for index, (part, is_pefts) in enumerate(_parts(model, name)):
        if is_pefts and part not in _WRAPPED:
            return name.split(".")[index:]
    return []


def is_adapter(model: nn.Module, name: str) -> bool:
    return bool(list_adapter_parts(model, name))


def modifies_base_weights(init_lora_weights: object) -> bool:
    """PiSSA, OLoRA and others subtract the adapter's initial product from the base weights."""
    return init_lora_weights not in (True, False, "gaussian", "eva", "orthogonal")


def check_initializable(model: nn.Module, loaded_adapters: Collection[str]) -> None:
    """Only plain LoRA can be initialised without the values of the base weights."""
    if not get_configs(model) and any(map(get_configs, model.modules())):
        raise ShardingError(
            "Adapters can start on meta only if the sharded model itself has them. Load the "
            "model and add them before sharding it."
        )
    for name, config in get_configs(model).items():
        start = getattr(config, "init_lora_weights", None)
        is_plain = config.peft_type == "LORA" and not config.use_dora
        if name not in loaded_adapters and not (is_plain and start in (True, False, "gaussian")):
            raise ShardingError(
                f"The adapter {name!r} is not plain LoRA, so it cannot be initialised on meta. "
                "Load the model and add the adapter before sharding it."
            )


def initialize(model: nn.Module, loaded_adapters: Collection[str]) -> None:
    for name, config in get_configs(model).items():
        for module in model.modules() if name not in loaded_adapters else ():
            if hasattr(type(module), "reset_lora_parameters"):
                module.reset_lora_parameters(name, config.init_lora_weights)  # type: ignore[operator]


def refuse_unless_exportable(model: nn.Module) -> None:
    configs = get_configs(model)
    if len(configs) > 1 or any(config.is_prompt_learning for config in configs.values()):
        raise ShardingError(
            "export writes one adapter that lies in the model's layers. Use save_checkpoint."
        )
    if configs and any(getattr(module, "merged_adapters", ()) for module in model.modules()):
        raise ShardingError("The adapter is merged into the weights. Call unmerge_adapter() first.")


def save(
    model: nn.Module, tensors: dict[str, Tensor], directory: Path, metadata: dict[str, str]
) -> None:
    """Writes the adapter beside the base weights, where `from_pretrained` finds it."""
    for name, config in get_configs(model).items():
        import peft
        from safetensors.torch import save_file

        own = peft.get_peft_model_state_dict(model, tensors, name, save_embedding_layers=False)
        own = {KEY_PREFIX + key.removeprefix(KEY_PREFIX): x for key, x in own.items()}
        save_file(own, directory / FILE_NAMES[1], metadata)
        config = copy.copy(config)
        if modifies_base_weights(getattr(config, "init_lora_weights", True)):
            config.init_lora_weights = True  # the exported base weights are already modified
        config.save_pretrained(directory)

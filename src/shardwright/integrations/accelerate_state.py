"""The models and optimizers of accelerate's `save_state` and `load_state`, as sharded checkpoints.

Schedulers, samplers, random state and custom objects stay in accelerate's own files.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import accelerate.accelerator
from accelerate import checkpointing
from safetensors.torch import load_file
from torch import nn

from shardwright.integrations.attributes import temporarily
from shardwright.params.optimizers import shard_loaded_state
from shardwright.training.checkpoint import (
    load_checkpoint,
    load_optimizer,
    save_checkpoint,
    save_optimizer,
)

_MODEL_DIRECTORY, _OPTIMIZER_DIRECTORY = "shardwright-model-{}", "shardwright-optimizer-{}"


@contextmanager
def save_sharded_state(accelerator: Any) -> Iterator[None]:
    """In one process, accelerate's own format stays."""
    models: Sequence[nn.Module] = accelerator._models

    def save_state(directory: str, _: object, optimizers: Any, *args: Any, **kwargs: Any) -> Path:
        for index, model in enumerate(models):
            save_checkpoint(Path(directory, _MODEL_DIRECTORY.format(index)), model)
        for index, wrapper in enumerate(optimizers):
            path = Path(directory, _OPTIMIZER_DIRECTORY.format(index))
            save_optimizer(path, models, wrapper.optimizer)
        return checkpointing.save_accelerator_state(directory, [], [], *args, **kwargs)

    with ExitStack() as stack:
        if accelerator.num_processes > 1 and models:
            stack.enter_context(
                temporarily(accelerate.accelerator, save_accelerator_state=save_state)
            )
            stack.enter_context(temporarily(accelerator, get_state_dict=_get_sharded_state_dict))
        yield


def _get_sharded_state_dict(model: nn.Module, unwrap: bool = True) -> dict[str, Any]:
    """For the hooks of `register_save_state_pre_hook`."""
    return model.state_dict()


@contextmanager
def load_sharded_state(accelerator: Any) -> Iterator[None]:
    """Also reads accelerate's own format, which every rank loads in full."""
    all_models: Sequence[nn.Module] = accelerator._models

    def load_state(directory: str, models: Any, optimizers: Any, *args: Any, **kwargs: Any) -> Any:
        if not Path(directory, _MODEL_DIRECTORY.format(0)).is_dir():
            with ExitStack() as stack:
                stack.enter_context(temporarily(checkpointing, load_model=_load_full_model))
                for wrapper in optimizers:
                    register = wrapper.optimizer.register_load_state_dict_pre_hook
                    stack.enter_context(register(shard_loaded_state))
                load_full_state = checkpointing.load_accelerator_state
                return load_full_state(directory, models, optimizers, *args, **kwargs)
        for model in models:  # a hook may have loaded, and removed, some
            load_checkpoint(
                Path(directory, _MODEL_DIRECTORY.format(all_models.index(model))), model
            )
        for index, wrapper in enumerate(optimizers):
            path = Path(directory, _OPTIMIZER_DIRECTORY.format(index))
            load_optimizer(path, all_models, wrapper.optimizer)
        return checkpointing.load_accelerator_state(directory, [], [], *args, **kwargs)

    with temporarily(accelerate.accelerator, load_accelerator_state=load_state):
        yield


def _load_full_model(model: nn.Module, file: str, device: str, strict: bool = True) -> None:
    """safetensors' own loader finds tied weights by storage, which a sharded weight hides."""
    stored, state_dict = load_file(file, device), model.state_dict(keep_vars=True)
    by_weight = {id(x): stored[name] for name, x in state_dict.items() if name in stored}
    tied = {name: by_weight[id(x)] for name, x in state_dict.items() if id(x) in by_weight}
    model.load_state_dict(stored | tied, strict)

"""How a sharded `Trainer` saves and resumes."""

import random
import threading
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import Trainer, TrainerCallback
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, safe_globals
from transformers.trainer_jit_checkpoint import JITCheckpointCallback

from shardwright.comm.flags import reduce_flag
from shardwright.comm.meshes import join_world, world_size
from shardwright.integrations.attributes import temporarily
from shardwright.model.parallelize import owner_of
from shardwright.training import hf_weights, peft_adapters
from shardwright.training.checkpoint import load_optimizer, save_optimizer
from shardwright.training.export import on_first_host
from shardwright.training.materialize import materialize

# In a checkpoint. By this name a stock trainer looks for `optimizer.pt` and fails, where it would
# otherwise resume with a new optimizer and schedule.
_OPTIMIZER_DIRECTORY = "shardwright-optimizer"
_SINGLE_RNG_FILE = "rng_state.pth"


def broadcast_metrics(metrics: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `metrics` with rank 0's numbers."""
    numbers: dict[str, Any] = {key: x for key, x in metrics.items() if isinstance(x, Real)}
    numbers |= {k: x.item() for k, x in metrics.items() if type(x) is Tensor and not x.ndim}
    return {**metrics, **(join_world().broadcast_object(numbers) if world_size() > 1 else {})}


class _PreemptionCallback(TrainerCallback):
    """Saves and stops at the end of the step in which any rank's SIGTERM grace period ends."""

    def __init__(self, manager: Any) -> None:
        self._is_requested = threading.Event()
        manager._enable_checkpoint = self._is_requested.set

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if reduce_flag(self._is_requested.is_set()):
            self._is_requested.clear()
            control.should_save = control.should_training_stop = True


class CheckpointMixin(Trainer if TYPE_CHECKING else object):  # type: ignore[misc]
    """Every rank takes part in each save and load."""

    _user_arguments: Mapping[str, Any] = MappingProxyType({})  # that `train` has overridden

    def _prepare_own_model(self) -> None:
        if self.model not in self.accelerator._models:
            self.accelerator.prepare_model(self.model)

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        callbacks = self.callback_handler.callbacks
        managers = [x.jit_manager for x in callbacks if isinstance(x, JITCheckpointCallback)]
        if any(managers) and not any(isinstance(x, _PreemptionCallback) for x in callbacks):
            self.add_callback(_PreemptionCallback(managers[0]))
        return super()._inner_training_loop(*args, **kwargs)

    def _determine_best_metric(self, metrics: Any, *args: Any, **kwargs: Any) -> bool:
        """All ranks must select the same checkpoint."""
        return super()._determine_best_metric(broadcast_metrics(metrics), *args, **kwargs)

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        model = self.model
        if any(weight.is_meta for weight in model.parameters()):
            self._prepare_own_model()
        is_sharded = owner_of(model) is not None
        saves_itself = hf_weights.is_pretrained_model(model) or peft_adapters.has_adapters(model)
        if is_sharded and not saves_itself and not self._is_overridden("_save"):
            state_dict = on_first_host(model.state_dict(), self.args.should_save)
        with (
            temporarily(self.args, **self._user_arguments),
            # This makes every rank call `save_pretrained`.
            temporarily(self, is_distributed_loading_by_transformers=is_sharded),
        ):
            super()._save(output_dir, state_dict)
        self.accelerator.wait_for_everyone()

    def _is_overridden(self, method_name: str) -> bool:
        """Whether the trainer's class has its own format, as sentence-transformers' has."""
        method = getattr(super(), method_name)
        return method.__func__ is not getattr(Trainer, method_name)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        super()._save_checkpoint(*args, **kwargs)
        self.accelerator.wait_for_everyone()

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        """The state of adapters is small, and stays in the trainer's own format."""
        directory, is_first = Path(output_dir), self.args.should_save
        if peft_adapters.has_adapters(self.model):
            state = on_first_host(self.optimizer.state_dict(), is_first)
            if is_first:
                torch.save(state, directory / OPTIMIZER_NAME)
        else:
            save_optimizer(directory / _OPTIMIZER_DIRECTORY, [self.model], self.optimizer.optimizer)
        if is_first:
            torch.save(self.lr_scheduler.state_dict(), directory / SCHEDULER_NAME)

    def _load_from_checkpoint(self, directory: str, *args: Any, **kwargs: Any) -> None:
        self._prepare_own_model()
        if peft_adapters.has_adapters(self.model) or self._is_overridden("_load_from_checkpoint"):
            super()._load_from_checkpoint(directory, *args, **kwargs)
        else:
            materialize(self.model, directory)

    def _load_best_model(self) -> None:
        if peft_adapters.has_adapters(self.model) or self._is_overridden("_load_best_model"):
            super()._load_best_model()
        else:
            materialize(self.model, self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None or not Path(checkpoint, _OPTIMIZER_DIRECTORY).is_dir():
            super()._load_optimizer_and_scheduler(checkpoint)
            return
        load_optimizer(
            Path(checkpoint, _OPTIMIZER_DIRECTORY), [self.model], self.optimizer.optimizer
        )
        self.lr_scheduler.load_state_dict(torch.load(Path(checkpoint, SCHEDULER_NAME)))

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """All ranks resume from the one state of a checkpoint that has no state for each."""
        path = Path(checkpoint or "", _SINGLE_RNG_FILE)
        if checkpoint is None or self.args.world_size == 1 or not path.is_file():
            super()._load_rng_state(checkpoint)
            return
        with safe_globals():
            state = torch.load(path, weights_only=True)
        random.setstate(state["python"])
        np.random.set_state(state["numpy"])
        torch.set_rng_state(state["cpu"])
        if self.args.device.type == "cuda" and (on_gpu := state.get("cuda")) is not None:
            torch.cuda.set_rng_state(on_gpu if isinstance(on_gpu, Tensor) else on_gpu[0])

"""A Lightning strategy that shards the model."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn

from shardwright.errors import ShardingError
from shardwright.integrations.model_sharder import ModelSharder
from shardwright.params.optimizers import shard_loaded_state
from shardwright.training.accumulation import no_sync
from shardwright.training.export import on_first_host
from shardwright.utils.files import sync_file


class _JoinCallback(pl.Callback):
    """A rank with fewer batches to evaluate goes on serving its shards to the others."""

    def on_predict_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if isinstance(trainer.strategy, ShardwrightStrategy):
            trainer.strategy.sharder.join_ranks()

    on_validation_epoch_end = on_test_epoch_end = on_predict_epoch_end


class ShardwrightStrategy(DDPStrategy):
    """Takes the options of `parallelize`, and `weights` for a model on `meta`.

    Each rank gets the batches, outputs and gradients that it gets under DDP. Checkpoints are
    Lightning's own files. `timeout` is the process group's, and must exceed the time that rank 0
    takes to write one.
    """

    strategy_name = "shardwright"

    def __init__(
        self, *, timeout: timedelta | None = timedelta(minutes=30), **options: Any
    ) -> None:
        super().__init__(timeout=timeout)
        self.sharder = ModelSharder(options)
        self._example_input: Any = None
        self._was_on_meta = False

    @property
    def _module(self) -> pl.LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    def setup(self, trainer: pl.Trainer) -> None:
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        module, is_fitting = self._module, trainer.state.fn == TrainerFn.FITTING
        if is_fitting and self._layer_sync:
            self._layer_sync.apply(module)
        self.precision_plugin.convert_module(module)
        self._check_hyperparameters()
        defaults = {"accumulate": trainer.accumulate_grad_batches > 1}
        self.sharder.shard_model(_find_network(module), self.root_device, defaults)
        self.sharder.weights_option.check_used()
        self.model_to_device()
        if is_fitting:
            self.setup_optimizers(trainer)
        self.setup_precision_plugin()
        callbacks: list[pl.Callback] = trainer.callbacks  # type: ignore[attr-defined]
        if not any(isinstance(callback, _JoinCallback) for callback in callbacks):
            callbacks.insert(0, _JoinCallback())
        # Loggers would call the model on it from one rank.
        self._example_input, module.example_input_array = module.example_input_array, None

    def _check_hyperparameters(self) -> None:
        """The first checkpoint would pickle a sharded module, and fail."""
        parameters = set(self._module.parameters())
        for name, item in self._module.hparams.items() if self.world_size > 1 else ():
            if isinstance(item, nn.Module) and not parameters.isdisjoint(item.parameters()):
                raise ShardingError(
                    f"The hyperparameter '{name}' is a module that will be sharded. Write "
                    f"save_hyperparameters(ignore=[{name!r}])."
                )

    def reduce(self, tensor: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Another rank may still need this one's shards, for a submodule that this one skipped."""
        if group is None:
            self.sharder.join_ranks()
        return super().reduce(tensor, group, *args, **kwargs)

    def all_gather(self, tensor: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        if group is None:
            self.sharder.join_ranks()
        return super().all_gather(tensor, group, *args, **kwargs)

    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with no_sync(self._module):
            yield

    def _is_local_file(self, path: Any) -> bool:
        return type(self.checkpoint_io) is TorchCheckpointIO and "://" not in str(path)

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        """Rank 0 gathers one tensor at a time into a file, so that its memory holds no more."""
        if storage_options is not None or not self._is_local_file(filepath):
            checkpoint = on_first_host(checkpoint, self.is_global_zero)
            super().save_checkpoint(checkpoint, filepath, storage_options)
        elif not self.is_global_zero:
            on_first_host(checkpoint, False)
        else:
            path = Path(filepath)
            path.parent.mkdir(parents=True, exist_ok=True)
            with TemporaryDirectory(prefix=".", dir=path.parent) as directory:
                draft = Path(directory, "checkpoint")
                torch.save(on_first_host(checkpoint, True, Path(directory)), draft)
                sync_file(draft)
                draft.replace(path)

    @property
    def restore_checkpoint_after_setup(self) -> bool:
        """A model on `meta` has storage only then."""
        self._was_on_meta |= any(weight.is_meta for weight in self._module.parameters())
        return self._was_on_meta

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        """The file is memory-mapped, so that a rank reads only its shards."""
        if not self._is_local_file(checkpoint_path):
            return super().load_checkpoint(checkpoint_path, weights_only)
        return torch.load(checkpoint_path, "cpu", weights_only=weights_only, mmap=True)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(shard_loaded_state(optimizer, state))

    def teardown(self) -> None:
        """The shards stay on their devices."""
        if self._example_input is not None:
            self._module.example_input_array, self._example_input = self._example_input, None
        self._was_on_meta = False
        for part in self.cluster_environment, self.precision_plugin, self.accelerator:
            if part is not None:
                part.teardown()
        self.checkpoint_io.teardown()


def _find_network(module: pl.LightningModule) -> nn.Module:
    """Returns the child that has all of the weights, if one does, since steps usually call that."""
    parameter_count = len(list(module.parameters()))
    for child in module.children():
        has_forward = type(child).forward is not nn.Module.forward
        if has_forward and 0 < len(list(child.parameters())) == parameter_count:
            return child
    return module

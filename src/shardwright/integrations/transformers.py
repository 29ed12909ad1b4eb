"""`sharded(Trainer)`: a `Trainer`, or any subclass of one, that shards its models."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from transformers import Trainer
from transformers.integrations import DVCLiveCallback, WandbCallback

from shardwright.errors import ShardingError
from shardwright.integrations import trl
from shardwright.integrations.accelerate import Accelerator
from shardwright.integrations.attributes import temporarily
from shardwright.integrations.model_sharder import check_option_names
from shardwright.integrations.trainer_checkpoints import CheckpointMixin

T = TypeVar("T", bound=type[Trainer])
_CHECKPOINTING_ARGUMENTS = ("activation_checkpointing", "gradient_checkpointing")


def sharded(cls: T, **options: Any) -> T:
    """The options are those of `parallelize`, and `weights` for a model on `meta`.

    Each rank trains, logs and evaluates as it does under DDP.
    """
    if not (isinstance(cls, type) and issubclass(cls, Trainer)):
        raise ShardingError(f"sharded takes a class, such as Trainer or SFTTrainer, not {cls!r}.")
    check_option_names(options)
    return type(cls.__name__, (ShardingMixin, cls), {"_sharding_options": options})  # type: ignore[return-value]


class _TrainerAccelerator(Accelerator):
    trainer: "ShardingMixin"

    def shard_model(self, model: nn.Module, evaluation_mode: bool) -> None:
        """Another model in `evaluation_mode`, such as a reference model, is frozen."""
        trainer = self.trainer
        if model is trainer.model:
            is_on_meta = any(weight.is_meta for weight in model.parameters())
            self.sharder.shard_model(model, self.device, trainer._get_default_options())
            self.sharder.weights_option.check_used()
            if is_on_meta and hasattr(trainer, "ref_model"):
                trl.copy_reference_adapter(model)
        else:
            self.sharder.weights_option.select_weights(trainer.model)  # which `weights` is for
            if evaluation_mode:
                model.requires_grad_(False)
            self.sharder.shard_model(model, self.device, is_auxiliary=True)


class ShardingMixin(CheckpointMixin, Trainer if TYPE_CHECKING else object):  # type: ignore[misc]
    """Goes before a trainer's class. Its accelerator shards each model that it prepares."""

    _sharding_options: dict[str, Any]

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        self.accelerator.__class__ = _TrainerAccelerator
        self.accelerator.trainer = self
        options = self._sharding_options
        if options.get("outputs") == "loss" and trl.computes_loss(self):
            options = options | {"outputs": "masked"}  # it reads the log-probabilities too
        self.accelerator.start_sharding(options)

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Sharding moves each rank's shards."""

    def _get_default_options(self) -> dict[str, object]:
        methods = (self.compute_loss, self.training_step)
        functions = tuple(getattr(method, "__func__", None) for method in methods)
        is_stock = functions == (Trainer.compute_loss, Trainer.training_step)
        reads_loss_only = is_stock and not (self.label_smoother or self.compute_loss_func)
        return {
            "outputs": "loss" if reads_loss_only else "masked",
            "accumulate": self.args.gradient_accumulation_steps > 1,
        }

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """The model is sharded later, once the trainer has patched or replaced it."""
        self._check_rank_0_saves()
        with self._leave_recomputation_to_plan(), trl.patch_fused_head():
            return super().train(*args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        self._prepare_own_model()
        with trl.patch_fused_head():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        self._prepare_own_model()
        with trl.patch_fused_head():
            return super().predict(*args, **kwargs)

    def _precompute_ref_logps(self, *args: Any, **kwargs: Any) -> Any:
        """The constructors of DPO and KTO may run the trainer's own model."""
        if getattr(self, "ref_model", None) is None:
            self._prepare_own_model()
        with trl.patch_fused_head():
            return super()._precompute_ref_logps(*args, **kwargs)

    @contextmanager
    def _leave_recomputation_to_plan(self) -> Iterator[None]:
        offloads = (self.args.activation_checkpointing_kwargs or {}).get("offload")
        names = _CHECKPOINTING_ARGUMENTS * (self.accelerator.num_processes > 1 and not offloads)
        user_arguments = {name: getattr(self.args, name) for name in names}
        with (
            temporarily(self.args, **dict.fromkeys(names, False)),
            temporarily(self, _user_arguments=user_arguments),
        ):
            yield

    def _check_rank_0_saves(self) -> None:
        if self.args.save_on_each_node and self.accelerator.num_processes > 1:
            raise ShardingError(
                "A sharded trainer saves to one directory that all ranks share. Turn "
                "save_on_each_node off."
            )
        for callback in self.callback_handler.callbacks:
            setting = isinstance(callback, (DVCLiveCallback, WandbCallback)) and callback._log_model
            if getattr(setting, "is_enabled", setting is True):
                raise ShardingError(
                    f"{type(callback).__name__} would save the model from one rank. Turn its "
                    "logging of the model off, and upload what save_model writes."
                )

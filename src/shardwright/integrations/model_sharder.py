"""Shards the models that a framework prepares, under one set of options and one memory budget."""

import gc
from collections.abc import Mapping
from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from shardwright.comm.gpus import has_gpu
from shardwright.comm.meshes import world_size
from shardwright.errors import ShardingError, unknown
from shardwright.integrations.weights_option import WeightsOption
from shardwright.model.options import NAMES
from shardwright.model.parallelize import owner_of, parallelize
from shardwright.model.sharded_model import ATTRIBUTE
from shardwright.runtime.local.coordinator import Coordinator
from shardwright.training.materialize import materialize

OPTIONS = (*(name for name in NAMES if name != "batch"), "mesh", "plan", "weights")
_SHARED_OPTIONS = ("cluster", "compile", "memory", "mp_policy")


def check_option_names(options: Mapping[str, object]) -> None:
    for name in options.keys() - OPTIONS:
        raise unknown("Unknown option", name, OPTIONS)


class ModelSharder:
    """`options` are those of `parallelize`, and `weights` for a model on `meta`."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        check_option_names(options)
        self.options = dict(options)
        self.weights_option = WeightsOption(self.options.pop("weights", None))
        self.broadcasts_buffers = True
        self._models: WeakSet[nn.Module] = WeakSet()
        self._coordinators: dict[Coordinator, None] = {}

    def shard_model(
        self,
        model: nn.Module,
        device: torch.device,
        defaults: Mapping[str, Any] | None = None,
        is_frozen: bool = False,
        is_auxiliary: bool = False,
    ) -> None:
        """Does nothing to a model that is sharded already. `options` override `defaults`.

        A frozen or auxiliary model takes only the options that describe no particular model.
        """
        weights = self.weights_option.select_weights(model)
        if device.type != ("cuda" if has_gpu() else "cpu"):
            if world_size() > 1 or weights:
                raise ShardingError(
                    f"The framework runs on {device.type}, but Shardwright takes the GPUs where "
                    'there are any, and else the CPUs. To run on CPUs, set CUDA_VISIBLE_DEVICES="".'
                )
            model.to(device)
            return
        options = {**(defaults or {}), **self.options}
        is_frozen = is_frozen or not any(weight.requires_grad for weight in model.parameters())
        if is_frozen or is_auxiliary:
            options = {name: options[name] for name in _SHARED_OPTIONS if name in options}
        if is_frozen:
            options |= {"roles": {"ranks": "fsdp"}, "optimizer": "sgd", "outputs": "masked"}
        if ATTRIBUTE not in vars(model) and owner_of(model) is None:
            with torch.inference_mode(False):
                parallelize(model, batch="local", **options)
                if any(weight.is_meta for weight in model.parameters()):
                    materialize(model, weights)
        if owner := owner_of(model):
            if owner.local is None:
                raise ShardingError(
                    "A framework gives each rank its own batch, but this model is sharded for a "
                    'global one. Pass it unsharded, or call parallelize with batch="local".'
                )
            if self._models and owner.root not in self._models:
                gc.collect()  # a model that has been dropped must not count toward the budget
            self._models.add(owner.root)
            self._coordinators[owner.local.coordinator] = None
            owner.other_models = self._models
            owner.local.broadcasts_buffers = self.broadcasts_buffers

    def join_ranks(self) -> None:
        """Serves the calls that only other ranks make, until every rank has called this."""
        for coordinator in self._coordinators:
            coordinator.join()

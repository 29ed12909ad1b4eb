"""Makes an unchanged script's trainer shard its models, for `shardwright run`.

A framework is patched when the script imports it, so that the script's own set-up comes first.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from shardwright.errors import ShardingError


class FrameworkPatcher(MetaPathFinder):
    """Patches `Trainer`, `Accelerator` and Lightning's `Trainer`, for the rest of the process.

    Attributes:
        trainer_count: How many of those the script has created.
    """

    def __init__(self, options: Mapping[str, Any]) -> None:
        self._options, self.trainer_count = dict(options), 0
        self._patches: dict[str, Callable[[Any], None]] = {
            "transformers.trainer": self._patch_trainer,
            "accelerate.accelerator": self._patch_accelerator,
            "lightning.pytorch.trainer.trainer": self._patch_lightning_trainer,
            "lightning.pytorch.strategies.launchers.subprocess_script": _patch_lightning_launcher,
        }

    def install_patches(self) -> None:
        for name in self._patches.keys() & sys.modules.keys():
            self._patches.pop(name)(sys.modules[name])
        sys.meta_path.insert(0, self)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path, target) if name in self._patches else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: ModuleType) -> None:
                execute(module)
                self._patches[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec

    def _patch_trainer(self, module: Any) -> None:
        def create_trainer(cls: Any, *args: Any, **kwargs: Any) -> object:
            from shardwright.integrations.transformers import ShardingMixin, sharded

            self.trainer_count += 1
            is_sharded = issubclass(cls, ShardingMixin)
            return object.__new__(cls if is_sharded else sharded(cls, **self._options))

        module.Trainer.__new__ = staticmethod(create_trainer)

    def _patch_accelerator(self, module: Any) -> None:
        def create_accelerator(cls: Any, *args: Any, **kwargs: Any) -> object:
            from shardwright.integrations.accelerate import Accelerator

            self.trainer_count += 1
            Accelerator.default_options = self._options
            if issubclass(cls, Accelerator):
                return object.__new__(cls)
            bases = (Accelerator,) if cls is module.Accelerator else (cls, Accelerator)
            return object.__new__(type(cls.__name__, bases, {}))

        module.Accelerator.__new__ = staticmethod(create_accelerator)

    def _patch_lightning_trainer(self, module: Any) -> None:
        initialize = module.Trainer.__init__

        @wraps(initialize)
        def initialize_sharded(trainer: object, *args: Any, **kwargs: Any) -> None:
            self.trainer_count += 1
            kwargs["strategy"] = self._convert_strategy(kwargs.get("strategy", "auto"))
            initialize(trainer, *args, **kwargs)

        module.Trainer.__init__ = initialize_sharded

    def _convert_strategy(self, strategy: Any) -> object:
        from shardwright.integrations.lightning import DDPStrategy, ShardwrightStrategy

        create_strategy = partial(ShardwrightStrategy, **self._options)
        if isinstance(strategy, ShardwrightStrategy):
            return strategy
        if type(strategy) is DDPStrategy:
            return create_strategy(timeout=strategy._timeout)
        if strategy == "auto" or (isinstance(strategy, str) and strategy.startswith("ddp")):
            return create_strategy()
        raise ShardingError(
            f"shardwright run replaces the strategies 'auto' and DDP, not {strategy!r}."
        )


def _patch_lightning_launcher(module: Any) -> None:
    """The ranks that Lightning starts must run under `shardwright run` too."""
    module._basic_subprocess_cmd = lambda: [sys.executable, *sys.orig_argv[1:]]

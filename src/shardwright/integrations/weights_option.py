"""The option `weights`: which of a framework's models it fills."""

import os
import warnings

from torch import nn

from shardwright.errors import ShardingError
from shardwright.model.parallelize import owner_of
from shardwright.training import hf_weights, peft_adapters

_WAS_ON_META = "_shardwright_was_on_meta"
_ADVICE = "Load it with from_pretrained, or call parallelize and materialize on it first."


class WeightsOption:
    """Fills the first model on `meta` and other instances of it, such as a reference model."""

    def __init__(self, weights: str | os.PathLike[str] | None) -> None:
        self._weights, self._is_used = weights, False
        self._first_model: tuple[type, str] | None = None  # its class and `name_or_path`

    def select_weights(self, model: nn.Module) -> str | os.PathLike[str] | None:
        """Returns what to pass to `materialize` for `model`. A model with values keeps them."""
        if not any(parameter.is_meta for parameter in model.parameters()):
            self._is_used |= _WAS_ON_META in vars(model) or owner_of(model) is not None
            return None
        base = peft_adapters.base_of(model)
        cls, name = type(base), str(getattr(base, "name_or_path", None) or "")
        if self._weights is None:
            _check_trainable(model)
            if name:
                warnings.warn(
                    f"{cls.__name__} is on meta and is initialised randomly, as from_config does. "
                    f"To start from pretrained weights, pass weights={name!r}.",
                    stacklevel=2,
                )
            return None
        self._first_model = self._first_model or (cls, name)
        first_cls, first_name = self._first_model
        if cls is not first_cls or name not in (first_name, os.fspath(self._weights)):
            raise ShardingError(
                f"weights={os.fspath(self._weights)!r} is for {first_cls.__name__} {first_name!r}, "
                f"but another model, {cls.__name__} {name!r}, is on meta too. {_ADVICE}"
            )
        vars(model)[_WAS_ON_META] = self._is_used = True
        return self._weights

    def check_used(self) -> None:
        """Call this once all models have been passed to `select_weights`."""
        if self._weights is not None and not self._is_used:
            raise ShardingError(
                f"weights={os.fspath(self._weights)!r} fills only models on meta, and there is "
                'none. Build the model under torch.device("meta"), or leave weights out.'
            )


def _check_trainable(model: nn.Module) -> None:
    """Raises for a frozen model on `meta`, which would keep its random weights."""
    parameters = model.named_parameters()
    base_ids = {id(p) for name, p in parameters if not peft_adapters.is_adapter(model, name)}
    for module in (model, *filter(hf_weights.is_pretrained_model, model.modules())):
        on_meta = [p for p in module.parameters() if p.is_meta and id(p) in base_ids]
        if on_meta and not any(parameter.requires_grad for parameter in on_meta):
            raise ShardingError(
                f"{type(module).__name__} is frozen and on meta, so its weights would stay random. "
                "Pass weights=..., or load it with from_pretrained."
            )

"""What both sides of a comparison run under."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d, torch.dropout)
_RATES: dict[object, tuple[int, str]] = {  # the argument's position and name
    **dict.fromkeys((*_DROPOUTS, F.alpha_dropout, F.feature_alpha_dropout), (1, "p")),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), (5, "dropout")),
    F.scaled_dot_product_attention: (4, "dropout_p"),
    F.multi_head_attention_forward: (10, "dropout_p"),
}


class NoDropout(TorchFunctionMode):
    """Sets every dropout rate to zero."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in _RATES:
            position, name = _RATES[func]
            if position < len(args):
                args = (*args[:position], 0.0, *args[position + 1 :])
            else:
                kwargs = kwargs | {name: 0.0}
        return func(*args, **kwargs)


class Float64(TorchFunctionMode):
    """Code that asks for float32, as norms and losses do, gets float64."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        call: Callable[..., object] = Tensor.double if func is Tensor.float else func
        return call(*map(_widen, args), **{key: _widen(x) for key, x in (kwargs or {}).items()})


def _widen(argument: object) -> object:
    return torch.float64 if argument is torch.float32 else argument

"""What a subclass of `DTensor` needs in order to run its own ops."""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensor
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import _foreach_supported_types as _optimizer_types
from torch.utils._foreach_utils import _foreach_supported_types as _clipping_types
from torch.utils._pytree import tree_leaves

from shardwright.errors import ShardingError

Dispatch = Callable[[OpOverload, tuple[Any, ...], dict[str, Any]], object]
_OWN: dict[type, Dispatch] = {}
_COMPATIBLE = torch.ops.aten._has_compatible_shallow_copy_type.default


def own_dispatch(cls: type[DTensor], dispatch: Dispatch) -> None:
    def method(_: type, op: OpOverload, types: object, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(op, args, kwargs or {})

    cls.__torch_dispatch__ = classmethod(method)  # type: ignore[assignment]
    _OWN[cls] = dispatch


@cache
def register_subclass(cls: type[DTensor]) -> object:
    """Call it before the first instance is used. Returns what must stay alive."""
    _optimizer_types.append(cls)  # those for which torch picks `foreach` ops
    _clipping_types.append(cls)
    if "tree_map" not in DTensor.__torch_dispatch__.__code__.co_names:
        _route_through_handlers(cls)
    library = torch.library.Library("aten", "IMPL")
    library.impl(_COMPATIBLE, partial(_can_take_data, cls), "PythonTLSSnapshot")
    return library


def _can_take_data(cls: type, target: Tensor, source: Tensor) -> bool:
    """`plain.data = sharded` would leave it without memory, and crash on its next use."""
    if isinstance(source, cls) and not isinstance(target, DTensor):
        raise ShardingError(
            "A plain tensor cannot take the .data of a sharded one. Use copy_, or assign what "
            "shardwright.gather returns."
        )
    return _COMPATIBLE.decompose(target, source)


def _route_through_handlers(cls: type) -> None:
    """torch 2.11 runs `DTensor`'s own code for a subclass too, unless the op has a handler."""
    handlers: dict[Any, Any] = DTensor._op_dispatcher._custom_op_handlers
    torchs = dict(handlers)

    def handle(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if any(isinstance(x, cls) for x in tree_leaves((args, kwargs))):
            return _OWN[cls](op, args, kwargs)
        if op in torchs:
            return torchs[op](op, args, kwargs)
        del handlers[op]
        try:
            return op(*args, **kwargs)
        finally:
            handlers[op] = handle

    for name in torch._C._dispatch_get_all_op_names():
        namespace, _, rest = name.partition("::")
        packet, _, overload = rest.partition(".")
        op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
        handlers[op] = handle


def definition(op: OpOverload) -> Callable[..., Any] | None:
    """Of a composite op, as autograd runs it."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)
    return partial(op._op_dk, key) if is_composite else None


@cache
def into_ops_with_rules(op: OpOverload) -> Callable[..., Any] | None:
    """torch's decompositions of the ops that a loss on large logits runs, which have no rule."""
    aten = torch.ops.aten
    wanted = aten.nll_loss_backward, aten._log_softmax_backward_data, aten._softmax_backward_data
    is_wanted = op.overloadpacket in (aten.nll_loss_forward, *wanted)
    return (
        torch._decomp.decomposition_table[op] if is_wanted and not op._schema.is_mutable else None
    )


def refuse_fakes(op: OpOverload, shards: Iterable[Tensor]) -> None:
    """Makes `torch.compile` break its graph at an op that must check on other ranks."""
    if any(isinstance(x, FakeTensor) for x in shards):
        raise DataDependentOutputException(op)

"""Gives a gradient the form of its tensor: plain for a plain one, and a leaf's own placements.

Backward's ops are dispatched as any others, so their results lie wherever was cheapest.
"""

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from shardwright import torch_private
from shardwright.runtime.tensor.sharded import ShardedTensor, from_shard, shard_gradient
from shardwright.runtime.tensor.sharding import Sharding

_KEY = "shardwright"


def _whole(grad: Tensor | None) -> Tensor | None:
    return grad.full_tensor() if isinstance(grad, ShardedTensor) else grad


class _Conform:
    """A hook on a leaf."""

    __torch_unserializable__ = True  # or `torch.save` would warn that it leaves the hook out

    def __init__(self, sharding: Sharding | None) -> None:
        self.sharding = sharding

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if self.sharding is None or grad is None:
            return _whole(grad)
        if type(grad) is ShardedTensor and grad.sharding == self.sharding:
            return grad
        return from_shard(shard_gradient(grad, self.sharding), grad.shape, self.sharding).clone()


def conform_gradient(operand: Tensor) -> None:
    is_ours = isinstance(operand, ShardedTensor)
    if (node := operand.grad_fn) is None:
        if not any(
            isinstance(x, _Conform) for x in torch_private.gradient_hooks(operand)[0].values()
        ):
            operand.register_hook(_Conform(operand.sharding.reduced() if is_ours else None))  # type: ignore[attr-defined]
    elif not is_ours and _KEY not in node.metadata:  # type: ignore[operator]
        node.metadata[_KEY] = node.register_prehook(lambda grads: tuple(map(_whole, grads)))  # type: ignore[index]
    elif is_ours and not operand.ndim and _KEY not in node.metadata:  # type: ignore[operator]
        mesh_ctx = operand.sharding.mesh_ctx  # type: ignore[attr-defined]
        if mesh_ctx.has_local_batches:
            hook = partial(_average_scalars, Sharding.replicated(mesh_ctx))
            node.metadata[_KEY] = node.register_prehook(hook)  # type: ignore[index]


def _average_scalars(
    replicated: Sharding, gradients: Sequence[Tensor | None]
) -> tuple[Tensor | None, ...]:
    """The rest of a weight penalty's backward can then run on the shards."""
    return tuple(
        from_shard(shard_gradient(x, replicated), (), replicated)
        if type(x) is Tensor and not x.ndim
        else x
        for x in gradients
    )


def remove_conform_hooks(parameter: Tensor) -> None:
    """For a parameter whose placements have changed."""
    hooks = torch_private.gradient_hooks(parameter)[0]
    for key in [key for key, hook in hooks.items() if isinstance(hook, _Conform)]:
        del hooks[key]


def has_user_hooks(parameter: Tensor) -> bool:
    before, after = torch_private.gradient_hooks(parameter)
    return bool(after) or not all(isinstance(hook, _Conform) for hook in before.values())

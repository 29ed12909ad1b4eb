"""Asks the policies of selective checkpoints which results they keep, for the plan's figures."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
from torch.utils.checkpoint import CheckpointPolicy, SelectiveCheckpointContext

from shardwright import torch_private
from shardwright.ir import ops
from shardwright.ir.graph import Graph, Scope, fill
from shardwright.layout.sizes import is_symbolic, typical
from shardwright.torch_private import Args, Kwargs, OpOverload
from shardwright.utils.trees import map_leaves

_SAVES = (True, CheckpointPolicy.MUST_SAVE, CheckpointPolicy.PREFER_SAVE)


class _PolicyProbe(torch_private.TorchDispatchMode):
    """Notes whether a policy saves any of the ops that run under it."""

    def __init__(self, policy: Callable[..., object]) -> None:
        super().__init__()
        self.policy, self.saves = policy, False

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if op.namespace != "prim" and not op.is_view:
            context = SelectiveCheckpointContext(is_recompute=False)
            self.saves |= self.policy(context, op, *args, **kwargs or {}) in _SAVES
        return op(*args, **kwargs or {})


def mark_kept_results(graph: Graph, device: torch.device) -> None:
    """A policy sees the kernels under each op, so each op is run again on tensors without data."""
    policies: dict[Scope, Callable[..., object] | None] = {}
    mode = torch_private.fake_mode()
    for node in graph.nodes:
        scope = next((scope for scope in node.scope if scope.checkpoint), None)
        if (
            scope is None
            or scope.checkpoint is None
            or node.view
            or node.representative is not node
        ):
            continue
        if scope not in policies:
            policies[scope] = getattr(scope.checkpoint["context_fn"]()[0], "policy_fn", None)
        if (policy := policies[scope]) is None or isinstance(node.op, ops.Opaque) or node.reveals:
            continue
        probe = _PolicyProbe(policy)
        with mode, suppress(Exception):  # an op that cannot be asked counts as recomputed
            operands = [
                torch.empty([*map(typical, v.shape)], dtype=v.dtype, device=device)
                for v in node.operands
            ]
            args, kwargs = map_leaves(
                lambda x: typical(x) if is_symbolic(x) else x, fill(node, operands)
            )
            with probe:
                node.function(*args, **kwargs)
        node.kept_by_policy = probe.saves

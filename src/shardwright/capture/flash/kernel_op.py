"""Records a flash attention call that `Attention` cannot express as a call of the kernel itself.

Soft-capping and sinks change the softmax. The op is split by heads, and by batch unless
`cu_seqlens` index the whole batch.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

from torch import Tensor

from shardwright import torch_private
from shardwright.capture.fake_eval import Outcome, Result, ResultSlot, dense
from shardwright.capture.flash.call import FlashCall
from shardwright.capture.flops import example_value
from shardwright.capture.recorder import Recorder
from shardwright.ir import ops
from shardwright.ir.graph import Node, Saved
from shardwright.layout.sizes import product
from shardwright.rules.along_dims import with_known_factors
from shardwright.rules.registry import rule_of
from shardwright.rules.rule import Rule

_BATCH_FACTOR, _KV_HEAD_FACTOR = 0, 1
_FLOPS_PER_ELEMENT = 2  # two matmuls, of which a causal mask leaves half


@dataclass(frozen=True)
class _KernelCall:
    """Calls the flash attention function of `transformers` on one rank's shards."""

    function: Callable[..., Tensor]
    tensor_names: tuple[str, ...]  # of the operands after the query, key and value
    options: tuple[tuple[str, object], ...]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *others: Tensor) -> list[Tensor]:
        kwargs: dict[str, object] = {"attention_mask": None, **dict(self.options)}
        kwargs |= {n: x.contiguous() for n, x in zip(self.tensor_names, others, strict=True)}
        if "cu_seq_lens_q" in kwargs:  # the kernels accept upper bounds
            kwargs |= {"max_length_q": prod(query.shape[:2]), "max_length_k": prod(key.shape[:2])}
        states = (x.contiguous() for x in (query, key, value))
        return [self.function(*states, query_length=query.shape[1], **kwargs).contiguous()]


@rule_of(_KernelCall)
def _build_rule(node: Node) -> Rule:
    """With `flops` and `heads`, the roles treat the op as they treat attention."""
    rule = with_known_factors(node)
    query, key = node.operands[:2]
    rule.flops = product((_FLOPS_PER_ELEMENT, *query.shape, key.shape[1]))
    rule.heads = frozenset({f"f{_KV_HEAD_FACTOR}"})
    return rule


def record_kernel_call(
    recorder: Recorder, function: Callable[..., Tensor], call: FlashCall
) -> Tensor:
    query, key = call.query, call.key
    splits_batch = call.cu_seqlens is None and query.shape[0] != 1
    batch = (1, _BATCH_FACTOR) if splits_batch else None
    kv_heads = (1, _KV_HEAD_FACTOR) if key.shape[2] != 1 else None
    heads = kv_heads and (query.shape[2] // key.shape[2], _KV_HEAD_FACTOR)
    query_factors, key_factors = (batch, None, heads, None), (batch, None, kv_heads, None)
    query_offsets, key_offsets = call.cu_seqlens or (None, None)
    optional: dict[str, tuple[Tensor | None, ops.Factors]] = {
        "attention_mask": (call.padding_mask, (batch, None)),
        "position_ids": (call.position_ids, (None, None)),
        "cu_seq_lens_q": (query_offsets, (None,)),
        "cu_seq_lens_k": (key_offsets, (None,)),
        "s_aux": (call.sinks, (heads,)),
    }
    others = {name: (x, factors) for name, (x, factors) in optional.items() if x is not None}
    kernel_call = _KernelCall(function, tuple(others), tuple(call.options.items()))
    other_factors = (factors for _, factors in others.values())
    op = ops.Opaque(
        "flash_attention",
        kernel_call,
        kernel_call,
        kind=_KernelCall,
        factors=(query_factors, key_factors, key_factors, *other_factors, query_factors),
    )
    operands = (query, key, call.value, *(x for x, _ in others.values()))
    with torch_private.no_modes():
        operands = tuple(map(recorder.stand_in, operands))
        requires_grad = any(meta.requires_grad for meta in recorder.operands(operands)[2])
        meta = dense(query.shape, query.dtype, recorder.device, requires_grad)
        flops = _FLOPS_PER_ELEMENT * prod(map(example_value, (*query.shape, key.shape[1])))
        results = [Result(meta, True, None, False)]
        outcome = Outcome([ResultSlot(0)], results, Saved((0, 1, 2), (0,)), [], flops)
        return recorder.record(op, operands, {}, outcome=outcome, random=call.dropout > 0)[0]

"""Attention in the form that a compiled graph can hold, where no rank splits the tokens."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from torch import Tensor

from shardwright.compiler.arguments import (
    DynamicSize,
    IndependentSize,
    RuntimeInteger,
    UntraceableError,
    register_record_type,
)
from shardwright.ir.ops import Attention
from shardwright.runtime.attention.attend import DENSE_SCORES, aligned, attend_in_one_call
from shardwright.runtime.attention.block_mask import BlockMaskCache
from shardwright.runtime.attention.cpu_varlen import attend_packed_on_cpu
from shardwright.runtime.attention.token_layout import Ranges, take
from shardwright.runtime.attention.varlen import Packed, Packing, attend_packed
from shardwright.runtime.kernels.attention import find_kv_heads
from shardwright.runtime.live.packing import LocalRows
from shardwright.runtime.local_op import LocalOp, run_local
from shardwright.torch_private import sdpa

register_record_type(Packed)
register_record_type(Packing)


class AttentionForm(NamedTuple):
    """How the attentions that share a mask run in one call of a program."""

    op: Attention  # without its mask, if that is causal or hides nothing
    kv_heads: Ranges | None
    packing: Packing | None
    allows_dense_call: bool  # one call of `scaled_dot_product_attention` is right and quick
    dynamic_sizes: Sequence[int]
    eager_kernel: RuntimeInteger  # carries the eager function, which a graph does not see


def select_attention_form(
    local_op: LocalOp,
    is_mask_learned: bool,
    cache: BlockMaskCache | None = None,
    rows: LocalRows | None = None,
    causal: bool = False,
) -> AttentionForm:
    """Takes the keyword arguments of the eager kernel."""
    op, packing, mask = local_op.op, None, cache and cache.block_mask
    is_small = local_op.shapes[0][2] * local_op.shapes[1][2] <= DENSE_SCORES
    if rows:
        op = replace(op, mask=None, mask_is_dense=False, causal=causal)
        packing, allows_dense_call = rows.packing(causal) if rows.count else None, False
    elif mask and (mask.is_full or mask.is_causal):
        op = replace(op, mask=None, mask_is_dense=False, causal=not mask.is_full)
        allows_dense_call = True
    else:
        packing = mask.packing if mask and not is_mask_learned else None
        is_read = bool(mask) or is_mask_learned
        allows_dense_call = not op.mask or is_small or (op.mask_is_dense and is_read)
    kernel, sizes = RuntimeInteger(), list[int]()
    vars(kernel)["run"] = partial(run_local, local_op, None, cache=cache, rows=rows, causal=causal)
    packing = packing and _mark_dynamic_sizes(packing, sizes)
    return AttentionForm(op, find_kv_heads(local_op), packing, allows_dense_call, sizes, kernel)


def _mark_dynamic_sizes(packing: Packing, tensor_sizes: list[int]) -> Packing:
    """Appends the length of each tensor in `packing` to `tensor_sizes`."""

    def mark(packed: Packed) -> Packed:
        tensors = (x for x in (packed.index, packed.cu_seqlens) if x is not None)
        tensor_sizes.extend(DynamicSize(x.shape[0]) for x in tensors)
        return replace(packed, longest=IndependentSize(packed.longest))

    backwards, window = packing.backwards, packing.window
    return replace(
        packing,
        queries=mark(packing.queries),
        keys=mark(packing.keys),
        sequences=IndependentSize(packing.sequences),
        window=window and (IndependentSize(window[0]), IndependentSize(window[1])),
        backwards=backwards and (mark(backwards[0]), mark(backwards[1])),
    )


def attend_in_graph(
    form: AttentionForm, query: Tensor, key: Tensor, value: Tensor, *mask_inputs: Tensor
) -> Tensor:
    if isinstance(form.eager_kernel, RuntimeInteger):  # tracing passes a symbol
        run: Callable[..., Tensor] = vars(form.eager_kernel)["run"]
        return run(query, key, value, *mask_inputs)
    if form.kv_heads is not None:
        key, value = take(key, 1, form.kv_heads), take(value, 1, form.kv_heads)
    query, key, value = map(aligned, (query, key, value))
    with sdpa.attention_backends(form.op.backends):
        if form.packing:
            attend = attend_packed if query.is_cuda else attend_packed_on_cpu
            if (output := attend(form.packing, query, key, value, form.op.scale)) is not None:
                return output
        if not form.allows_dense_call:
            raise UntraceableError("its attention runs tile by tile, or sequence by sequence")
        return attend_in_one_call(form.op, query, key, value, *mask_inputs)

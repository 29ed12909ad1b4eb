"""Records the flash attention function of `transformers` as attention under a mask."""

import sys
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from types import ModuleType

import torch
import torch.nn.functional as F
from torch import Tensor

from shardwright import torch_private
from shardwright.capture.failures import Uncapturable
from shardwright.capture.flash.call import FlashCall, parse_call
from shardwright.capture.flash.kernel_op import record_kernel_call
from shardwright.capture.flash.masks import FlashMask, build_mask
from shardwright.capture.recorder import Recorder
from shardwright.ir.graph import Node

_UTILITIES = "transformers.modeling_flash_attention_utils"


class FlashInterceptor:
    """Serves one capture. Layers that pass the same sequences and window share one mask."""

    def __init__(self, recorder: Recorder) -> None:
        self.mask_nodes: set[Node] = set()  # recorded inside the first layer that needed them
        self._recorder = recorder
        self._masks: dict[Hashable, FlashMask] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        function = getattr(sys.modules.get(_UTILITIES), "_flash_attention_forward", None)
        if function is None:
            yield
            return
        try:
            with torch_private.intercept_function(function, self._record_call):
                yield
        finally:
            self._masks.clear()

    def _record_call(
        self, original: Callable[..., Tensor], /, *args: object, **kwargs: object
    ) -> Tensor:
        if self._recorder.inference.running:
            return original(*args, **kwargs)
        if torch_private.inside_transform():
            raise Uncapturable("It calls flash attention inside vmap.", whole=True)
        utilities: ModuleType = sys.modules[_UTILITIES]
        call = parse_call(utilities, original, args, kwargs)
        if call.softcap is not None or call.sinks is not None:
            return record_kernel_call(self._recorder, original, call)
        return _record_attention(call, self._get_mask(call))

    def _get_mask(self, call: FlashCall) -> FlashMask:
        recorder = self._recorder
        tensors = (call.padding_mask, call.position_ids, *(call.cu_seqlens or ()))
        values = [None if x is None else recorder.read(recorder.stand_in(x)) for x in tensors]
        sizes = [
            size if type(size) is int else torch_private.expression(size)  # type: ignore[arg-type]
            for size in (*call.query.shape[:2], call.key.shape[1])
        ]
        key = (*values, *sizes, call.causal, call.window)
        if key not in self._masks:
            start = len(recorder.nodes)
            self._masks[key] = build_mask(call)
            self.mask_nodes.update(recorder.nodes[start:])
        return self._masks[key]


def _record_attention(call: FlashCall, mask: FlashMask) -> Tensor:
    query, key, value = call.query, call.key, call.value
    if call.padding_mask is not None and call.padding_mask.shape[1] != key.shape[1]:
        key, value = (x[:, : call.padding_mask.shape[1]] for x in (key, value))  # a static cache
    if mask.flattens_batch:
        query, key, value = (x.flatten(0, 1)[None] for x in (query, key, value))
    with torch.autocast(query.device.type, enabled=False):  # the kernels ignore autocast
        output = F.scaled_dot_product_attention(
            query.transpose(1, 2),
            key.transpose(1, 2),
            value.transpose(1, 2),
            mask.visible,
            call.dropout,
            mask.causal,
            scale=call.scale,
            enable_gqa=True,
        ).transpose(1, 2)
    if mask.is_padding is not None:  # some cuDNN versions do not zero a query that sees no key
        output = output.masked_fill(mask.is_padding, 0)
    # Callers may `view` the result, as the kernels return a contiguous one.
    return output.contiguous().view(call.query.shape)

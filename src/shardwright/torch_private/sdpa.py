"""The fused attention kernels, and which of them torch may use, in which order."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import _disable_current_modes

from shardwright.torch_private.patches import SDPA_SWITCHES, enable_only

aten = torch.ops.aten
CPU_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default
CPU_FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
FLASH = aten._scaled_dot_product_flash_attention.default
FLASH_BACKWARD = aten._scaled_dot_product_flash_attention_backward.default
CUDNN = aten._scaled_dot_product_cudnn_attention.default
CUDNN_BACKWARD = aten._scaled_dot_product_cudnn_attention_backward.default
EFFICIENT = aten._scaled_dot_product_efficient_attention.default
EFFICIENT_BACKWARD = aten._scaled_dot_product_efficient_attention_backward.default
FLASH_VARLEN = aten._flash_attention_forward.default
EFFICIENT_VARLEN = aten._efficient_attention_forward.default

_INITIAL_ORDER = list(SDPA_SWITCHES)


class Backends(tuple[SDPBackend, ...]):
    """The enabled backends, in the order that torch tries them."""

    def __str__(self) -> str:
        """Ranks compare this, and on unlike GPUs their orders rightly differ."""
        return str(sorted(backend.name for backend in self))


@cache
def _settle_order() -> None:
    """torch fits its order to the GPU at its first choice of a kernel, and overwrites the user's.

    Left to itself, that would fall between a forward and its recomputation.
    """
    order = torch._C._get_sdp_priority_order()
    with torch._C.DisableTorchFunction(), _disable_current_modes(), sdpa_kernel(SDPBackend.MATH):
        empty = torch.empty(1, 1, 0, 8, device="cuda")
        aten._fused_sdp_choice(empty, empty, empty)
    if order != _INITIAL_ORDER:
        torch._C._set_sdp_priority_order(order)


def chosen_attention_backends() -> Backends:
    if torch.cuda.is_initialized():
        _settle_order()
    numbers = dict.fromkeys(torch._C._get_sdp_priority_order())
    switches = [SDPA_SWITCHES[number] for number in numbers if number in SDPA_SWITCHES]
    return Backends([backend for backend, is_enabled, _ in switches if is_enabled()])


def attention_backends(backends: Sequence[SDPBackend] | None) -> AbstractContextManager[None]:
    """Brings back an earlier choice. Unlike `sdpa_kernel`, it leaves the order as it found it."""
    if backends is None or backends == chosen_attention_backends():
        return nullcontext()
    return enable_only(backends)

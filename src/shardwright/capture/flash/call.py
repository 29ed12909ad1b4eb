"""The arguments of one flash attention call of `transformers`, as its kernel would get them."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from shardwright.capture.failures import Uncapturable
from shardwright.torch_private import Args, Kwargs

# The parameters that go to the function which selects the kernel's options.
OPTION_NAMES = (
    "is_causal",
    "dropout",
    "softmax_scale",
    "sliding_window",
    "use_top_left_mask",
    "softcap",
    "deterministic",
)
_SEQUENCE_NAMES = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_STATE_NAMES = ("query_states", "key_states", "value_states")
_KNOWN_PARAMETERS = {
    *(*OPTION_NAMES, *_SEQUENCE_NAMES, *_STATE_NAMES),
    *("attention_mask", "query_length", "position_ids", "target_dtype", "attn_implementation"),
}
_SINK_OPTIONS = ("s_aux", "learnable_sink")
_KNOWN_KERNEL_OPTIONS = {
    *("causal", "softmax_scale", "dropout_p", "window_size", "deterministic", "softcap"),
    *_SINK_OPTIONS,
}


@dataclass(frozen=True, kw_only=True)
class FlashCall:
    """At most one of `padding_mask`, `cu_seqlens` and `position_ids` is set."""

    query: Tensor  # (batch, tokens, heads, head_dim), as are `key` and `value`
    key: Tensor
    value: Tensor
    padding_mask: Tensor | None
    cu_seqlens: tuple[Tensor, Tensor] | None  # of the queries and of the keys
    position_ids: Tensor | None
    causal: bool
    window: tuple[int | None, int | None]  # visible keys to the left and right; None for all
    scale: float | None
    dropout: float
    softcap: float | None
    sinks: Tensor | None
    options: Kwargs  # the scalar arguments of `transformers` that gave these


def parse_call(
    utilities: ModuleType, function: Callable[..., object], args: Args, kwargs: Kwargs
) -> FlashCall:
    """Parses a call of `function`, which is `utilities._flash_attention_forward`.

    Raises `Uncapturable` for any argument whose meaning is not known here.
    """
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    arguments = dict(bound.arguments)
    extra_arguments = arguments.pop("kwargs", {})
    for name in sorted(arguments.keys() - _KNOWN_PARAMETERS):
        _require_support(arguments[name] is None, name)
    _require_support(arguments.keys() >= _KNOWN_PARAMETERS, "another version's parameters")
    _require_support(not arguments["use_top_left_mask"], "use_top_left_mask")

    query, key, value = (arguments[name] for name in _STATE_NAMES)
    if arguments["target_dtype"] and query.dtype == torch.float32:
        query, key, value = (x.to(arguments["target_dtype"]) for x in (query, key, value))
    _require_support(
        arguments["query_length"] == query.shape[1], "a query_length unlike its queries'"
    )
    options = {name: arguments[name] for name in OPTION_NAMES}
    # `transformers` drops the options that the installed kernel lacks, so it decides which apply.
    _, selectors = utilities.lazy_import_flash_attention(arguments["attn_implementation"])
    select_options = selectors[0] if isinstance(selectors, tuple) else selectors
    kernel_options = select_options(
        query_length=query.shape[1], key_length=key.shape[1], **options, **extra_arguments
    )
    for name in sorted(kernel_options):
        _require_support(name in _KNOWN_KERNEL_OPTIONS, name)

    padding_mask, cu_seqlens, position_ids = arguments["attention_mask"], None, None
    if padding_mask is not None:
        _require_support(padding_mask.ndim == 2, "an attention_mask that is not 2-dimensional")
        _require_support(
            padding_mask.shape[0] == query.shape[0], "an attention_mask of another batch"
        )
        _require_support(
            padding_mask.shape[1] <= key.shape[1], "an attention_mask longer than its keys"
        )
    elif all(arguments[name] is not None for name in _SEQUENCE_NAMES):
        cu_seqlens = arguments["cu_seq_lens_q"], arguments["cu_seq_lens_k"]
    else:
        position_ids = _select_position_ids(utilities, arguments["position_ids"], query, key)
    left, right = (
        None if size is None or size < 0 else size
        for size in kernel_options.get("window_size", (None, None))
    )
    return FlashCall(
        query=query,
        key=key,
        value=value,
        padding_mask=padding_mask,
        cu_seqlens=cu_seqlens,
        position_ids=position_ids,
        causal=bool(kernel_options["causal"]),
        window=(left, right),
        scale=kernel_options["softmax_scale"],
        dropout=kernel_options.get("dropout_p", 0.0),
        softcap=kernel_options.get("softcap") or None,
        sinks=next((kernel_options[n] for n in _SINK_OPTIONS if n in kernel_options), None),
        options=options | {"attn_implementation": arguments["attn_implementation"]},
    )


def _select_position_ids(
    utilities: Any, position_ids: Tensor | None, query: Tensor, key: Tensor
) -> Tensor | None:
    """Returns `position_ids` if they may mark packed sequences, which needs a batch of one."""
    if position_ids is None or query.shape[0] != 1 or query.shape[1] == 1:
        return None
    if tuple(position_ids.shape) == (1, query.shape[1]) and query.shape[1] == key.shape[1]:
        return position_ids
    is_packed = utilities._is_packed_sequence(position_ids, 1)
    _require_support(not is_packed, "packed position_ids that do not match its keys")
    return None


def _require_support(condition: object, argument: str) -> None:
    if not condition:
        raise Uncapturable(f"It calls flash attention with {argument}.", whole=True)

"""Records FlexAttention as attention under a mask.

The mask function is traced over all positions at once. A later pass turns that into a formula,
which is evaluated a block at a time.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import flex_attention as torchs

from shardwright import torch_private
from shardwright.capture.failures import Uncapturable
from shardwright.capture.recorder import Recorder
from shardwright.ir.graph import Value

aten = torch.ops.aten


class _MaskFunction(torchs.BlockMask):
    """What `create_block_mask` returns during capture: it has no tables of blocks."""

    def __init__(self, mask_mod: Callable[..., Tensor], shape: tuple[int, ...]) -> None:
        self.mask_mod, self._shape, self.seq_lengths = mask_mod, shape, (shape[2], shape[3])

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    def to(self, device: object) -> "_MaskFunction":
        return self

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise Uncapturable(f"It reads the {name} of a BlockMask that it makes.", whole=True)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise Uncapturable("It keeps a BlockMask that it makes.")


@contextmanager
def capturing(recorder: Recorder) -> Iterator[None]:
    masks: dict[Any, Tensor] = {}  # layers that share a BlockMask share its formula

    def unless_for_real(handler: Callable[..., object]) -> Callable[..., object]:
        def call(original: Callable[..., object], /, *args: object, **kwargs: object) -> object:
            return (original if recorder.inference.running else handler)(*args, **kwargs)

        return call

    try:
        with (
            torch_private.intercept_function(
                torchs.create_block_mask, unless_for_real(_block_mask)
            ),
            torch_private.intercept_function(
                torchs.flex_attention, unless_for_real(partial(_attend, masks))
            ),
        ):
            yield
    finally:
        masks.clear()


def _block_mask(
    mask_mod: Callable[..., Tensor],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    *_: object,
    **__: object,
) -> _MaskFunction:
    return _MaskFunction(mask_mod, (1 if B is None else B, 1 if H is None else H, Q_LEN, KV_LEN))


def _over_positions(
    function: Callable[..., Tensor], *positions: Tensor, scores: Any = ()
) -> Tensor:
    for axis in reversed(range(4)):
        dims = (*[0] * len(scores), *(0 if other == axis else None for other in range(4)))
        function = torch.vmap(function, dims)
    return function(*scores, *positions)


def _dense_mask(mask: torchs.BlockMask, device: torch.device, shape: torch.Size) -> Tensor:
    # A mask that was made for one sample or head serves all, with each one's own index.
    positions = [torch.arange(size, device=device) for size in shape]
    seen = _over_positions(mask.mask_mod, *positions)
    if type(mask) is _MaskFunction:
        return seen
    partial_blocks = _listed(mask.kv_num_blocks, mask.kv_indices)
    full = torch.zeros_like(partial_blocks)
    if mask.full_kv_num_blocks is not None and mask.full_kv_indices is not None:
        full = _listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    if _follows_its_function(mask, positions, partial_blocks, full):
        return seen
    rows, columns = (positions[2 + dim] // mask.BLOCK_SIZE[dim] for dim in (0, 1))
    in_partial, in_full = (x[:, :, rows][..., columns] for x in (partial_blocks, full))
    return in_full | (in_partial & seen)


def _listed(counts: Tensor, indices: Tensor) -> Tensor:
    """For each pair of a block of queries and one of keys, whether the table has it."""
    is_used = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
    found = torch.zeros_like(indices).scatter_add(
        -1, indices.long() * is_used, is_used.to(indices.dtype)
    )
    return found[(None,) * (4 - found.ndim)] > 0


def _follows_its_function(
    mask: torchs.BlockMask, positions: list[Tensor], partial_blocks: Tensor, full: Tensor
) -> bool:
    """Tables that were written by hand say more than the function. Each block's corners tell."""
    corners = []
    for dim, size in enumerate(mask.BLOCK_SIZE):
        starts = torch.arange(full.shape[2 + dim], device=full.device)[:, None] * size
        ends = starts + torch.arange(2, device=full.device) * (size - 1)
        corners.append(ends.flatten().clamp(max=positions[2 + dim].shape[0] - 1))
    seen = _over_positions(mask.mask_mod, *positions[:2], *corners)
    seen = seen.unflatten(3, (-1, 2)).unflatten(2, (-1, 2))
    partial_blocks, full = (x[:, :, :, None, :, None] for x in (partial_blocks, full))
    return bool((partial_blocks & ~full | (seen == full)).all())


def _attend(
    masks: dict[Any, Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: torchs.BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: object = None,
    *,
    return_aux: Any = None,
) -> object:
    shape, device, mask = torch.Size((*query.shape[:3], key.shape[2])), query.device, None
    if key.shape[1] != shape[1] and not enable_gqa:
        raise ValueError("Queries and keys have different numbers of heads. Pass enable_gqa=True.")
    if block_mask is not None:
        if tuple(block_mask.shape[-2:]) != shape[2:]:
            raise ValueError(f"block_mask is for {block_mask.shape[-2:]}, not {shape[2:]} tokens.")
        if (known := (block_mask, str(shape))) not in masks:
            masks[known] = _dense_mask(block_mask, device, shape)
        mask = masks[known]
    positions = [torch.arange(size, device=device) for size in shape]
    modify = partial(_over_positions, score_mod or (lambda score, *_: score), *positions)
    keys, values = (x.repeat_interleave(shape[1] // x.shape[1], 1) for x in (key, value))
    exact = torch.promote_types(query.dtype, torch.float32)
    with torch.autocast(device.type, enabled=False):
        raw = query.to(exact) @ keys.to(exact).mT
    raw = raw * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    modified = modify(scores=[raw])
    scores = modified if mask is None else modified.masked_fill(~mask, -torch.inf)
    biases = _count_biases(modified.alias.value, raw.alias.value)  # type: ignore[attr-defined]
    if biases is None:  # only then, or for the statistics, are the scores above ever computed
        is_empty = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
        out = weights.to(value.dtype) @ values
    else:
        if biases:
            bias = modify(scores=[raw.new_zeros(()).expand(shape)]).to(query.dtype)
            mask = bias if mask is None else bias.masked_fill(~mask, -torch.inf)
        out = F.scaled_dot_product_attention(query, key, value, mask, scale=scale, enable_gqa=True)
    if return_aux is not None:
        lse = scores.logsumexp(-1) if return_aux.lse else None
        largest = scores.detach().amax(-1) if return_aux.max_scores else None
        return out, torchs.AuxOutput(lse, largest)
    return (out, scores.logsumexp(-1)) if return_lse else out


def _count_biases(modified: Value, raw: Value) -> int | None:
    """How many terms were added to the scores. None if anything else was done to them."""

    def reads_scores(value: Value) -> bool:
        pending, seen = [value], set()
        while pending:
            seen.add(value := pending.pop())
            is_inside = value is not raw and value.node.scope == raw.node.scope
            pending += [v for v in value.node.operands if is_inside and v not in seen]
        return raw in seen

    count = 0
    while modified is not raw:
        node = modified.node
        reading = list(filter(reads_scores, node.operands))
        adds = node.op in (aten.add.Tensor, aten.sub.Tensor) and node.named()["alpha"] == 1
        if len(reading) != 1 or not (node.view or adds):
            return None
        if node.op is aten.sub.Tensor and node.operands[0] is not reading[0]:
            return None
        modified, count = reading[0], count + adds
    return count

"""The `context_parallel` block."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.overrides import TorchFunctionMode

from shardwright import torch_private
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError, unknown
from shardwright.manual import context_layouts
from shardwright.manual.context_attention import SplitAttention
from shardwright.runtime.attention import ulysses
from shardwright.runtime.attention.token_layout import count, take
from shardwright.torch_private import Args, Kwargs, sdpa
from shardwright.utils.trees import map_argument

_NOT_SEEN = (
    "context_parallel makes only scaled_dot_product_attention see all tokens, and this block "
    "attends in another way. Call that function, or use parallelize with the role 'context'."
)
METHODS = ("auto", "ring", "ulysses", "gather")
_aten_attention = torch.ops.aten.scaled_dot_product_attention
_ATTENTIONS = (F.scaled_dot_product_attention, _aten_attention, _aten_attention.default)


class _Interceptor(TorchFunctionMode):
    """Sees attention however it was imported."""

    def __init__(self, attention: SplitAttention, buffers: list[tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self.attention = attention
        self.shards = {id(buffer): shard for buffer, shard in buffers}
        self.may_be_recomputed = not torch_private.inside_custom_forward()

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: Sequence[type],
        args: Args = (),
        kwargs: Kwargs | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if self.shards:  # autograd must save the shard, since backward may find the buffer restored
            args = tuple([map_argument(self._shard, item) for item in args])
            kwargs = {key: map_argument(self._shard, item) for key, item in kwargs.items()}
        if func in _ATTENTIONS:
            return self._attend(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "flex_attention":
            raise ShardingError(_NOT_SEEN)
        self.attention.saw_softmax |= name == "softmax" and bool(args) and args[0].ndim > 2
        if func is not F.multi_head_attention_forward:
            return func(*args, **kwargs)
        if kwargs.get("need_weights", True) or args[7] is not None or args[9]:
            raise ShardingError(
                "Under context_parallel, nn.MultiheadAttention needs need_weights=False, and "
                "neither add_bias_kv nor add_zero_attn."
            )
        with torch_private.intercept_attention(self._attend):
            return func(*args, **kwargs)

    def _shard(self, item: object) -> object:
        return self.shards.get(id(item), item)

    @torch_private.outside_compiler
    def _attend(self, compiler: object, args: Args, kwargs: Kwargs) -> Tensor:
        self.attention.calls += 1
        if self.may_be_recomputed and torch_private.inside_custom_forward():
            raise ShardingError(
                "Attention runs inside a custom autograd.Function, whose backward would not see "
                "context_parallel. To recompute it, use torch.utils.checkpoint."
            )
        with torch_private.no_function_modes():
            return self.attention(*args, **kwargs)


class _Block:
    """The state of one `context_parallel` block, which recomputation enters again."""

    def __init__(self, attention: SplitAttention, buffers: list[tuple[Tensor, Tensor]]) -> None:
        self.attention, self.buffers = attention, buffers  # each with its shard

    @contextmanager
    def active(self) -> Iterator[None]:
        with torch_private.no_function_modes():
            before = [(buffer, buffer.data) for buffer, _ in self.buffers]
            for buffer, shard in self.buffers:
                buffer.data = shard
        try:
            with (
                _Interceptor(self.attention, self.buffers),
                torch_private.wrap_recomputation(self._in_block),
            ):
                yield
        finally:
            with torch_private.no_function_modes():
                for buffer, data in before:
                    buffer.data = data

    def _in_block(self, function: Callable[..., object]) -> Callable[..., object]:
        backends = sdpa.chosen_attention_backends()

        def recompute(*args: object, **kwargs: object) -> object:
            with self.active(), sdpa.attention_backends(backends):
                return function(*args, **kwargs)

        return recompute


def _sequence_dims(buffers: Sequence[Tensor], dims: Sequence[int] | None, name: str) -> list[int]:
    if len(buffers) != len(dims or ()):
        raise ShardingError(f"There are {len(buffers)} buffers but {name} is {dims}.")
    for buffer, dim in zip(buffers, dims or (), strict=True):
        if not isinstance(buffer, Tensor):
            raise ShardingError(f"A buffer must be a tensor, not a {type(buffer).__name__}.")
        if type(dim) is not int or not -buffer.ndim <= dim < buffer.ndim:
            raise ShardingError(f"{name} has {dim!r} for a buffer of shape {tuple(buffer.shape)}.")
    return [dim % buffer.ndim for buffer, dim in zip(buffers, dims or (), strict=True)]


def _mesh_context(mesh: DeviceMesh) -> MeshContext:
    if torch_private.is_tracing():
        raise ShardingError("A sharded model splits its own tokens: give it the role 'context'.")
    mesh_ctx = MeshContext.of(mesh)
    if len(mesh_ctx.shape) > 2:
        raise ShardingError(f"A context mesh has one or two axes, not {len(mesh_ctx.shape)}.")
    return mesh_ctx


@contextmanager
def context_parallel(
    mesh: DeviceMesh,
    *,
    method: str = "auto",
    buffers: Sequence[Tensor] | None = None,
    buffer_seq_dims: Sequence[int] | None = None,
    no_restore_buffers: Collection[Tensor] | None = None,
) -> Iterator[None]:
    """Inside, `scaled_dot_product_attention` attends to the tokens of all ranks of `mesh`.

    Without `buffers`, each rank holds one contiguous chunk of tokens, in rank order. With them,
    those tensors are split in place along `buffer_seq_dims`, balanced for causal attention, and
    restored on exit unless they are in `no_restore_buffers`.

    `method` is "ring", "ulysses", "gather" or "auto". On a mesh of two axes, "auto" is Ulysses
    along the inner axis and a ring across the outer.
    """
    mesh_ctx = _mesh_context(mesh)
    listed, kept = list(buffers or ()), list(no_restore_buffers or ())

    def describe() -> tuple[dict[str, object], list[int]]:
        if method not in METHODS:
            raise unknown("Unknown method", method, METHODS)
        dims = _sequence_dims(listed, buffer_seq_dims, "buffer_seq_dims")
        if any(all(x is not buffer for buffer in listed) for x in kept):
            raise ShardingError("no_restore_buffers has a tensor that is not among the buffers.")
        if any(buffer.requires_grad for buffer in listed):
            raise ShardingError(
                "A buffer needs a gradient, which splitting it in place would lose. Split it "
                "with shardwright.collectives.split, and pass no buffers."
            )
        lengths = [buffer.shape[dim] for buffer, dim in zip(listed, dims, strict=True)]
        return {"method": method, "the buffers' lengths": lengths, "buffer_seq_dims": dims}, []

    mesh_ctx.control.compare(describe, 0)
    shards: dict[Tensor, Tensor] = {}
    lengths = set()
    for buffer, dim in zip(listed, buffer_seq_dims or (), strict=True):
        lengths.add(buffer.shape[dim])
        own = context_layouts.balanced(mesh_ctx, buffer.shape[dim]).own
        shards[buffer] = take(buffer, dim, own)
    for buffer in kept:
        buffer.data = shards[buffer]
    try:
        attention = SplitAttention(mesh_ctx, method, lengths)
        with _Block(attention, list(shards.items())).active():
            yield
        if attention.saw_softmax and not attention.calls:
            raise ShardingError(_NOT_SEEN)
    finally:
        # Autograd then refuses a backward that would read a restored buffer as its shard.
        torch.autograd.graph.increment_version([b for b in shards if all(b is not x for x in kept)])


def context_parallel_unshard(
    mesh: DeviceMesh, buffers: Sequence[Tensor], seq_dims: Sequence[int]
) -> list[Tensor]:
    """Full tensors, in their original order, from ones split as `context_parallel` splits its
    buffers. As with `collectives.gather`, each rank's gradient is its own shard of the full one."""
    mesh_ctx = _mesh_context(mesh)

    def describe() -> tuple[dict[str, object], list[int]]:
        dims = _sequence_dims(buffers, seq_dims, "seq_dims")
        others = [
            (x.dtype, x.shape[:dim], x.shape[dim + 1 :])
            for x, dim in zip(buffers, dims, strict=True)
        ]
        return {"the buffers, apart from their lengths": others}, []

    mesh_ctx.control.compare(describe, 0)
    return [_unshard(mesh_ctx, x, dim) for x, dim in zip(buffers, seq_dims, strict=True)]


def _unshard(mesh_ctx: MeshContext, x: Tensor, dim: int) -> Tensor:
    lengths = [row[0] for row in mesh_ctx.control.compare(lambda: ({}, [x.shape[dim]]), 1)]
    layout = context_layouts.balanced(mesh_ctx, sum(lengths))
    if list(map(count, layout.ranges)) != list(
        map(count, context_layouts.contiguous(mesh_ctx, lengths).ranges)
    ):
        raise ShardingError(f"The lengths {lengths} are not how context_parallel splits a buffer.")
    rows = x.movedim(dim, 0)
    (full,) = ulysses.gather_tokens(
        layout, rows.detach().reshape(1, 1, len(rows), rows.shape[1:].numel())
    )
    positions = take(torch.arange(sum(lengths), device=x.device), 0, layout.own)
    return full.view(sum(lengths), *rows.shape[1:]).index_copy(0, positions, rows).movedim(0, dim)

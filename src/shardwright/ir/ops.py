"""Ops that a graph holds besides ATen's. Called, each does what it means on one device."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import scaled_dot_product_attention

from shardwright.layout.sizes import Size
from shardwright.torch_private import Args, Kwargs, OpOverload
from shardwright.utils.autograd import Ctx
from shardwright.utils.trees import leaves, map_leaves

aten = torch.ops.aten
_COMPARISONS = (aten.le.Tensor, aten.lt.Tensor, aten.ge.Tensor, aten.gt.Tensor, aten.sub.Tensor)

# For each dim of a tensor: None, or a multiple and the number of a factor that may be split.
Factors: TypeAlias = tuple[tuple[int, int] | None, ...]

# The names of sources that the model has no name for.
CONSTANT = "a constant"
LITERAL = "a literal"  # made by `torch.tensor(...)` inside forward


@dataclass(eq=False)
class Source:
    """The op of a node that brings a tensor in from outside."""

    kind: Literal["input", "parameter", "buffer", "attribute"]  # a constant counts as the last
    name: str
    read: Callable[[], torch.Tensor] | None = None  # None for an input
    stored_dtype: torch.dtype | None = None  # of a parameter; mixed precision computes in another

    def __repr__(self) -> str:
        """Omits the arguments of `read`, which hold all parameters of the module.

        The fingerprint in a saved plan covers this text up to its first dot.
        """
        read = "functools.partial(...)" if isinstance(self.read, partial) else self.read
        fields = f"kind={self.kind!r}, name={self.name!r}, read={read}"
        return f"Source({fields}, stored_dtype={self.stored_dtype})"

    def tensor(self) -> Tensor:
        """What the model holds now."""
        assert self.read is not None
        return self.read()

    @property
    def stored_itemsize(self) -> int:
        assert self.stored_dtype is not None
        return self.stored_dtype.itemsize


def reshard_point(x: Tensor) -> Tensor:
    """Marks a point where `x` takes one layout for all that follows."""
    return x


def output(x: Tensor) -> Tensor:
    """Takes a value out of the graph."""
    return x


def constrain(x: Tensor) -> Tensor:
    """Marks a point where the user has said which layout `x` takes."""
    return x.view_as(x)


class _Overwrite(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Ctx, old: Tensor, new: Tensor) -> Tensor:
        return new.clone()

    @staticmethod
    def backward(ctx: Ctx, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


def overwrite(old: Tensor, new: Tensor) -> Tensor:
    """A write that autograd did not see: the data of `new`, with the history of `old`."""
    return _Overwrite.apply(old, new)


def by_position_or_name(args: Args, kwargs: Kwargs) -> dict[int | str, object]:
    return dict([*enumerate(args), *kwargs.items()])


@dataclass(frozen=True)
class OnCopies:
    """Runs an op that mutates on copies, and returns its results and then those copies."""

    op: OpOverload
    mutated: tuple[int | str, ...]  # positions in the arguments, or keywords

    @property
    def __name__(self) -> str:
        return op_name(self.op)

    def __call__(self, *args: object, **kwargs: object) -> tuple[Tensor, ...]:
        arguments = by_position_or_name(args, kwargs)
        for key in self.mutated:
            arguments[key] = map_leaves(Tensor.clone, arguments[key])
        copies = leaves([arguments[key] for key in self.mutated])
        out = self.op(
            *(arguments[i] for i in range(len(args))), **{k: arguments[k] for k in kwargs}
        )
        fresh = [
            x for x in leaves([out]) if isinstance(x, Tensor) and all(x is not c for c in copies)
        ]
        return (*fresh, *copies)


@dataclass(frozen=True)
class Opaque:
    """User code that is called, not traced: tensors in, a tuple of tensors out."""

    name: str
    identity: Hashable  # equal for calls that do the same; a rule is looked up under `kind`
    function: Callable[..., Sequence[Tensor]] = field(compare=False)
    kind: type | None = field(default=None, compare=False)
    factors: tuple[Factors, ...] | None = None  # of its operands and results, if capture knows them

    @property
    def __name__(self) -> str:
        return self.name

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        return self.function(*tensors)


class Term(NamedTuple):
    """In a `Formula`, the value with this number: the inputs come first, then each step."""

    number: int


@dataclass(frozen=True)
class Formula:
    """Element-wise steps. The inputs of an attention mask broadcast to (b, h, q, k)."""

    steps: tuple[tuple[OpOverload, Args, tuple[tuple[str, object], ...]], ...]  # op, args, kwargs

    def __call__(self, *inputs: Tensor) -> Tensor:
        terms = list(inputs)
        for op, args, kwargs in self.steps:
            known = [terms[x.number] if isinstance(x, Term) else x for x in args]
            terms.append(op(*known, **dict(kwargs)))
        return terms[-1]


def is_dense(mask_shape: Sequence[Size]) -> bool:
    return len(mask_shape) == 4 and 1 not in mask_shape[2:]


@dataclass(frozen=True)
class Attention:
    """Scaled dot-product attention on (batch, heads, tokens, width), with grouped KV heads."""

    causal: bool = False
    mask: Formula | None = None
    scale: float | None = None
    dropout: float = 0.0
    backends: tuple[SDPBackend, ...] | None = None  # enabled at the call, in torch's order
    mask_is_dense: bool = False  # one of the mask's inputs varies with both query and key

    @property
    def __name__(self) -> str:
        return "attention"

    @property
    def is_ordered(self) -> bool:
        """Whether the mask compares positions, so that late queries tend to have more work."""
        steps = self.mask.steps if self.mask else ()
        compares = any(op in _COMPARISONS for op, _, _ in steps)
        return self.causal or (compares and not self.mask_is_dense)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, *mask_inputs: Tensor) -> Tensor:
        return scaled_dot_product_attention(
            query,
            key,
            value,
            self.mask(*mask_inputs) if self.mask else None,
            self.dropout,
            self.causal,
            scale=self.scale,
            enable_gqa=query.shape[1] != key.shape[1],
        )


# Besides these classes, the functions above. Calling one runs it, but for a `Source`.
Op: TypeAlias = OpOverload | Source | Attention | Opaque | OnCopies | Callable[..., Tensor]


def op_name(op: Op) -> str:
    return str(getattr(op, "__name__", op)).split(".")[0]

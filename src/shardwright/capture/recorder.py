"""Records the ops that a model runs on tensors without data.

It sits below autocast, so casts arrive as ops, and autograd's kernels are off, so `linear`,
attention and losses arrive undecomposed.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from shardwright import torch_private
from shardwright.capture import functionalize, reading
from shardwright.capture.assumptions import Assumptions
from shardwright.capture.decompositions import DECOMPOSITIONS
from shardwright.capture.failures import Uncapturable
from shardwright.capture.fake_eval import (
    Inference,
    Meta,
    Outcome,
    ResultSlot,
    dense,
    find_revealed,
    is_contiguous,
)
from shardwright.capture.native_state import get_generator_state
from shardwright.capture.replaced_params import REPLACEMENTS
from shardwright.capture.symbolic_numbers import asks_for_exact_types
from shardwright.capture.values import Values
from shardwright.errors import ShardingError
from shardwright.ir import ops
from shardwright.ir.graph import Node, Saved, Scope, Value
from shardwright.ir.ops import CONSTANT, LITERAL, Op, Source
from shardwright.ir.renaming import is_cast, rename
from shardwright.torch_private import Args, Kwargs, OpOverload, sdpa
from shardwright.utils.frames import users_frame
from shardwright.utils.trees import leaves, map_leaves

aten = torch.ops.aten
MOST_NODES = 200_000
_META = torch.device("meta")
_EXACT = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_MOST_REPEATS = 4  # of one question, with no new module run in between
_MOST_PARTS = 24  # an op that falls into more, such as an unrolled RNN, stays one node
# These update running statistics although their schemas say nothing of it.
_UNDECLARED_WRITES = {aten.batch_norm.default: (3, 4), aten.instance_norm.default: (3, 4)}


class OpLimitError(ShardingError):
    """Forward runs more ops than a graph may have."""


class Recorder(torch_private.TorchDispatchMode):
    """Turns each op that forward runs into a node, and returns traced tensors for its results."""

    def __init__(
        self, device: torch.device, has_rule: Callable[[Node], bool], assumed: Assumptions
    ):
        super().__init__()
        self.device = device
        self.has_rule = has_rule
        self.inference = Inference(bool(assumed.varying))
        self.values = Values(assumed, self.inference, device)
        self.as_written: dict[str, str] = {}  # for an estimate, the modules that need that, and why
        self.has_unguardable_state = False
        self.external_access: str | None = None  # the audit event of a file or network access
        self.replica_digests: dict[str, int] = {}  # each must be equal on all ranks that have it
        self.sources: list[tuple[Node, functionalize.Memory]] = []
        self.nodes: list[Node] = []
        self.overwritten: list[Value] = []  # what each write found in the memory that it changed
        # Each write's memory, the node that computed its values, and its scope.
        self.writes: list[tuple[functionalize.Memory, Node, tuple[Scope, ...]]] = []
        self.scope: tuple[Scope, ...] = ()
        self.autocast: torch.dtype | None = None
        self.traced: list[tuple[weakref.ref[Tensor], tuple[str, int]]] = []  # and made where
        self.stand_ins: dict[int, tuple[Tensor, Tensor]] = {}  # by the real tensor's id
        self.held: dict[Source, Tensor] = {}  # the traced tensor of each source but the inputs
        self.on_tensor: Callable[[FrameType], None] = lambda _: None  # given the code that made it
        self.modules_run: set[str] = set()
        self._questions: Counter[object] = Counter()
        self._not_decomposable: set[OpOverload] = set()
        self._seed = torch.initial_seed(), get_generator_state(torch.default_generator)

    def add_source(self, source: Source, meta: Meta) -> Tensor:
        value = self.value_for(meta, is_contiguous(*meta[:2]))
        alias = functionalize.fresh(value)
        self.sources.append((Node(source, (), {}, [value]), alias.memory))
        with torch_private.no_modes():
            tensor = self._new_tensor(meta, alias)
        if source.read:
            self.held[source], self.values.real[value] = tensor, source.read()
        return tensor

    def tensor_for(self, value: Value) -> Tensor:
        """A traced tensor to read a value through."""
        meta = dense(value.shape, value.dtype, self.device, value.requires_grad)
        return self._new_tensor(meta, functionalize.fresh(value))

    def value_for(self, meta: Meta, contiguous: bool) -> Value:
        on_host = meta.device.type == "cpu" != self.device.type
        return Value(meta.shape, meta.dtype, meta.requires_grad, contiguous, on_host)

    def stand_in(self, tensor: Any) -> Any:
        """The traced tensor for a real one, which becomes a constant if it is new."""
        if not isinstance(tensor, Tensor) or isinstance(tensor, torch_private.FakeTensor):
            return tensor
        if torch_private.is_batched(tensor):
            return tensor
        if id(tensor) not in self.stand_ins and tensor in REPLACEMENTS:
            return self.stand_in(REPLACEMENTS[tensor])
        if id(tensor) not in self.stand_ins:
            with torch_private.no_modes():
                meta = Meta.of(tensor, tensor.requires_grad)
            source = Source("attribute", CONSTANT, lambda: tensor)
            self.stand_ins[id(tensor)] = tensor, self.add_source(source, meta)
        return self.stand_ins[id(tensor)][1]

    def emit(
        self, op: Op, args: Args, *results: Value, kwargs: Kwargs | None = None, **facts: Any
    ) -> Any:
        notes = torch_private.current_annotations() or None
        node = Node(op, args, kwargs or {}, list(results), self.scope, annotations=notes, **facts)
        if node.random:
            self.refuse_seeding()
        check_node_count(len(self.nodes) + 1)
        self.nodes.append(node)
        self.modules_run.add(node.module)
        return results[0] if results else None

    def refuse_seeding(self) -> None:
        """Nothing is really drawn during capture, so only seeding moves the generator."""
        if (torch.initial_seed(), get_generator_state(torch.default_generator)) != self._seed:
            self.give_up("It seeds torch's random generator.")

    @property
    def module(self) -> str:
        return self.scope[-1].name if self.scope else ""

    def give_up(self, cause: str, whole: bool = False) -> None:
        """Raises, unless the graph is only an estimate."""
        if not self.values.assumed.is_estimate:
            raise Uncapturable(cause, whole)
        self.as_written.setdefault(self.module, cause)
        self.count_question(cause)

    def count_question(self, cause: str) -> None:
        """For each answer that is made up. A loop that waits for the true one would never end."""
        frame = users_frame()
        key = self.scope[-1:], frame and (frame.f_code, frame.f_lineno), len(self.modules_run)
        self._questions[key] += 1
        if self._questions[key] > _MOST_REPEATS:
            raise Uncapturable(cause)

    def rebind(self, tensor: Any, new: Tensor) -> None:
        """`tensor.data = new`: its earlier views keep the old values."""
        old, memory = self.read(tensor), tensor.alias.memory
        if (new.shape, new.dtype) != (tensor.shape, tensor.dtype):
            raise ShardingError("Assigning to .data may not change a tensor's shape or dtype.")
        if any(node.operands[i] is old for node in self.nodes for i in node.saved.operands):
            raise ShardingError(
                "It assigns to .data of a tensor that backward still needs. Compute a new tensor "
                "instead: `w + (quantized - w).detach()` passes gradients straight through."
            )
        value = self.read(new, with_history=False)
        if old.requires_grad:
            value = self.emit(ops.overwrite, (old, value), old.like())
        was_base = not tensor.alias.path
        functionalize.attach(tensor, functionalize.fresh(value))
        self.sources = [
            (n, tensor.alias.memory if m is memory and was_base else m) for n, m in self.sources
        ]

    def read(self, tensor: Any, *, with_history: bool = True) -> Value:
        if not hasattr(tensor, "alias"):
            raise Uncapturable("It uses a tensor that capture did not see being made.", whole=True)
        value = tensor.alias.read(self.emit)
        if value.requires_grad and not (with_history and tensor.requires_grad):
            cut = Value(value.shape, value.dtype, False, value.contiguous, value.on_host)
            return self.emit(aten.detach.default, (value,), cut, view=True)
        return value

    def __torch_dispatch__(
        self, op: OpOverload, types: Sequence[type], args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        if op is torch.ops.prim.device.default:
            return torch_private.device_of(args[0])
        if "c10d" in op.namespace:
            raise ShardingError("It calls a collective. Put that code in a local_map region.")
        if op.namespace == "profiler":
            return op(*args, **kwargs or {})
        if op is aten.lift_fresh.default:
            self.stand_in(args[0]).alias.value.node.source.name = LITERAL
        if kwargs and kwargs.get("device") == _META:
            kwargs = kwargs | {"device": self.device}  # planning under `torch.device("meta")`
        with torch_private.no_function_modes():
            return self.call(op, *map_leaves(self.stand_in, (args, kwargs or {})))

    def call(self, op: OpOverload, args: Args, kwargs: Kwargs) -> Any:
        if op in DECOMPOSITIONS:
            with self:
                decomposed = DECOMPOSITIONS[op](op, torch_private.named_arguments(op, args, kwargs))
            if decomposed is not NotImplemented:
                return decomposed
        if is_cast(op) and not isinstance(args[0], Tensor):  # `vmap` promotes a Python number so
            number = self.call(aten.full.default, ([], args[0]), {"dtype": _EXACT[type(args[0])]})
            return self.call(op, (number, *args[1:]), kwargs)
        if op in torch_private.READ_ITEM:
            return reading.item(self, args[0])
        if op is aten.as_strided.default:
            args = (self._memory_of(args[0]), *args[1:])
        if op is aten.is_nonzero.default:
            return reading.branch(self, args[0])
        if op is aten.scaled_dot_product_attention.default:
            return self._attend(torch_private.named_arguments(op, args, kwargs))
        if written := _written(op, args, kwargs):
            return self._mutate(op, args, kwargs, written)
        start = len(self.nodes)
        returned = self.record(op, args, kwargs)
        unknown = (
            len(self.nodes) > start
            and self.nodes[-1].op is op
            and not self.has_rule(self.nodes[-1])
        )
        if not unknown or op in self._not_decomposable or not torch_private.is_composite(op):
            return returned
        parts = self._decompose_composite(op, args, kwargs)
        return returned if parts is NotImplemented else parts

    def operands(self, arguments: Iterable[object]) -> tuple[list[Any], list[Value], list[Meta]]:
        tensors = [x for x in leaves(arguments) if isinstance(x, Tensor)]
        values = [self.read(x, with_history=torch.is_grad_enabled()) for x in tensors]
        tracked = [x.requires_grad and torch.is_grad_enabled() for x in tensors]
        return tensors, values, list(map(Meta.of, tensors, tracked))

    def record(
        self,
        op: Callable[..., Any],
        args: Args,
        kwargs: Kwargs,
        outcome: Outcome | None = None,
        **facts: Any,
    ) -> Any:
        """Adds a node for an op that mutates nothing, and returns what the op returns."""
        tensors, values, metas = self.operands((args, kwargs))
        if outcome is None:
            outcome, facts["autocast"] = self._infer(op, (args, kwargs), metas)
            if outcome.revealed:
                outcome = reading.with_example_sizes(self, outcome, op, (args, kwargs), values)
            if isinstance(outcome.returned, ResultSlot) and outcome.results[0].is_operand:
                return tensors[outcome.results[0].view_of or 0]
        if not outcome.results and outcome.returned is not None and not isinstance(op, ops.Opaque):
            return outcome.returned  # a fact about shapes, such as `is_same_size`

        results = [self.value_for(result.meta, result.contiguous) for result in outcome.results]
        supply = iter(values)
        recorded = map_leaves(
            lambda x: next(supply) if isinstance(x, Tensor) else x, (args, kwargs)
        )
        facts.setdefault("saved", outcome.saved)
        facts.setdefault(
            "random",
            torch_private.draws(op.op if isinstance(op, ops.OnCopies) else op, args, kwargs),
        )
        facts["single"] = isinstance(outcome.returned, ResultSlot) and not isinstance(
            op, ops.Opaque
        )
        facts["view"] = bool(results) and all(r.view_of == 0 for r in outcome.results)
        facts["reveals"], facts["flops"] = find_revealed(outcome), outcome.flops
        name, args, kwargs = rename(op, recorded[0], recorded[1], results)
        if is_cast(op) and metas[0].device == outcome.results[0].meta.device:
            name, args, kwargs = aten.to.dtype, (args[0], results[0].dtype), {}
        elif isinstance(op, OpOverload) and not facts["single"] and name is op:
            name = op if _only_tensors(outcome.returned) else ops.OnCopies(op, ())
        self.emit(name, args, *results, kwargs=kwargs, **facts)

        made = []
        for result, value in zip(outcome.results, results, strict=True):
            alias = tensors[0].alias.view(value) if facts["view"] else functionalize.fresh(value)
            made.append(self._new_tensor(result.meta, alias))
        return map_leaves(
            lambda x: made[x.number] if isinstance(x, ResultSlot) else x, outcome.returned
        )

    def write(self, tensor: Any, new: Any) -> None:
        self.overwritten.append(tensor.alias.memory.value)
        self.writes.append((tensor.alias.memory, new.alias.memory.value.node, self.scope))
        value = self.read(new)
        old = tensor.alias.read(self.emit)
        if old.requires_grad and not (torch.is_grad_enabled() and tensor.requires_grad):
            value = self.emit(ops.overwrite, (old, value), old.like())
        tensor.alias.write(value, self.emit)

    def _new_tensor(self, meta: Meta, alias: functionalize.Alias) -> Tensor:
        tensor = functionalize.attach(self.inference.tensor(meta), alias)
        frame = users_frame()
        line = (frame.f_code.co_filename, frame.f_lineno) if frame else ("", 0)
        self.traced.append((weakref.ref(tensor), line))
        if frame:
            if self.values.assumed.varying and asks_for_exact_types(frame.f_code):
                raise Uncapturable("It may ask for the type of a size.")
            self.on_tensor(frame)
        return tensor

    def _infer(
        self, op: Callable[..., object], arguments: tuple[Args, Kwargs], metas: list[Meta]
    ) -> tuple[Outcome, torch.dtype | None]:
        """Autocast is kept only on an op that it reaches inside of, as it does a CPU `einsum`."""
        if not (self.autocast and torch_private.is_composite(op)):
            return self.inference.outcome(op, arguments, metas), None
        cast = self.inference.outcome(op, arguments, metas, self.autocast)
        if len({meta.dtype for meta in metas if meta.dtype.is_floating_point}) <= 1:
            uncast = self.inference.outcome(op, arguments, metas)
            if [r.meta.dtype for r in uncast.results] == [r.meta.dtype for r in cast.results]:
                return uncast, None
        return cast, self.autocast

    def _decompose_composite(self, op: OpOverload, args: Args, kwargs: Kwargs) -> object:
        """Replaces the last node with the ops that define it, if rules know them all."""
        composite = self.nodes.pop()
        start = len(self.nodes)
        if not composite.autocast and not composite.reveals:
            try:
                with self:
                    returned = op.decompose(*args, **kwargs)
                parts = self.nodes[start:]
                if len(parts) <= _MOST_PARTS and all(map(self.has_rule, parts)):
                    return returned
            except (RuntimeError, ShardingError):
                pass  # its definition looks at values or memory; the op itself still runs
        self.nodes[start:] = [composite]
        self._not_decomposable.add(op)
        return NotImplemented

    def _mutate(
        self, op: OpOverload, args: Args, kwargs: Kwargs, written: tuple[int | str, ...]
    ) -> object:
        torch.clear_autocast_cache()  # it takes traced tensors for weights, whose casts it keeps
        target: Any = args[0] if args else None
        pure = torch_private.out_of_place(op) if written == (0,) else None
        if torch.Tag.inplace_view in op.tags:
            if pure is None or op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
                raise Uncapturable(f"{op} swaps a tensor's memory.", whole=True)
            view = self.call(pure, args, kwargs)
            with torch_private.no_modes():
                torch_private.restride(target, view)
            return functionalize.attach(target, view.alias)
        if pure is not None and isinstance(target, Tensor):
            new = self.call(pure, torch_private.with_defaults(op, args), kwargs)
            if new is not target:
                if new.shape != target.shape:
                    raise ShardingError(f"{op} cannot write shape {new.shape} to {target.shape}.")
                self.write(target, self.call(aten.to.dtype, (new, target.dtype), {}))
            return target
        arguments = ops.by_position_or_name(args, kwargs)
        targets = leaves([arguments[key] for key in written])
        results = self.record(ops.OnCopies(op, written), args, kwargs)
        fresh = results[: -len(targets)]
        for target, new in zip(targets, results[len(fresh) :], strict=True):
            if new.shape != target.shape:
                raise Uncapturable(f"{op} resizes its `out` argument.", whole=True)
            self.write(target, new)
        returned = (fresh or targets)[: torch_private.count_returns(op)]
        return None if not returned else returned[0] if len(returned) == 1 else tuple(returned)

    def _memory_of(self, tensor: Any) -> Tensor:
        """For `as_strided`: a tensor with its elements as they lie in memory on one device."""
        if (alias := tensor.alias.ordered_base()) is None:
            self.give_up("It calls as_strided on a part of a tensor.", whole=True)
            return tensor
        meta = dense(
            alias.value.shape, tensor.dtype, torch_private.device_of(tensor), tensor.requires_grad
        )
        return self.call(aten.reshape.default, (self._new_tensor(meta, alias), [-1]), {})

    def _attend(self, a: Kwargs) -> Tensor:
        masks = [] if a["attn_mask"] is None else [a["attn_mask"]]
        attention = ops.Attention(
            a["is_causal"],
            ops.Formula(()) if masks else None,
            a["scale"],
            a["dropout_p"],
            sdpa.chosen_attention_backends(),
        )
        args = (a["query"], a["key"], a["value"], *masks)
        saved = Saved((0, 1, 2), (0,))
        return self.record(attention, args, {}, saved=saved, random=a["dropout_p"] > 0)


def check_node_count(node_count: int) -> None:
    if node_count > MOST_NODES:
        raise OpLimitError(f"It runs more than the limit of {MOST_NODES:,} ops.")


def _written(op: OpOverload, args: Args, kwargs: Kwargs) -> tuple[int | str, ...]:
    written = torch_private.written_arguments(op)
    if op in _UNDECLARED_WRITES and args[5]:
        written = _UNDECLARED_WRITES[op]
    if not written:
        return ()
    arguments = ops.by_position_or_name(args, kwargs)
    return tuple(key for key in written if arguments.get(key) is not None)


def _only_tensors(returned: Iterable[object] | None) -> bool:
    return returned is None or all(isinstance(x, ResultSlot) for x in returned)

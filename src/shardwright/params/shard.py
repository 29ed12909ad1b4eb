"""Replaces a model's parameters with sharded ones, keeping their ties, gradients and hooks."""

import gc
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.capture.module_tensors import tensor_slots
from shardwright.capture.replaced_params import REPLACEMENTS
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.ir.graph import Graph
from shardwright.ir.ops import CONSTANT, Source
from shardwright.layout.placements import DTensorDims
from shardwright.params.forwarded import ForwardedParameter
from shardwright.params.meta_init import note_writes
from shardwright.params.optimizers import repoint_all_optimizers
from shardwright.runtime.tensor.sharded import ShardedTensor, distribute
from shardwright.runtime.tensor.sharding import Sharding
from shardwright.utils.garbage import find_instances


def named_parameters(model: nn.Module, once: bool = True) -> list[tuple[str, nn.Parameter]]:
    """By their paths, which a wrapper's own `named_parameters` may disguise."""
    return list(nn.Module.named_parameters(model, remove_duplicate=once))


def refuse_unless_shardable(model: nn.Module) -> None:
    if sharded := [name for name, p in named_parameters(model) if isinstance(p, DTensor)]:
        raise ShardingError(f"'{sharded[0]}' is already sharded. Shard a model once, as a whole.")
    refuse_outside_ties(model)


def shard_parameters(
    model: nn.Module, stored: Mapping[str, DTensorDims], mesh_ctx: MeshContext
) -> None:
    """The first rank's values win, also for buffers. What is on `meta` there stays on `meta`."""
    torch_private.register_subclass(ShardedTensor)
    control = mesh_ctx.control
    names = {id(p): name for name, p in named_parameters(model)}
    slots = tensor_slots(model)
    facts = control.broadcast_object(
        [(s.tensor.is_meta, id(s.tensor) in names and s.tensor.grad is not None) for s in slots]
    )
    ids = [id(slot.tensor) for slot in slots]
    frozen = {id(p) for p in model.parameters() if not p.requires_grad}
    used_outside = _outside_ties(model, frozen, _all_tensors)
    replacements: dict[int, Tensor] = {}
    for (_, holder, key, kind), identity, (is_meta, has_grad) in zip(
        slots, ids, facts, strict=True
    ):
        if identity not in replacements:
            old = holder[key]
            new = (
                torch.empty_like(old, device="meta") if is_meta else mesh_ctx.broadcast_tensor(old)
            )
            if identity in names:
                name = names[identity]
                sharding = Sharding(mesh_ctx, (), repr(name)).with_dims(stored[name])
                new = _replacement(old, new, sharding, has_grad)
                if identity not in used_outside:  # that module goes on with the whole weight
                    old.__class__ = ForwardedParameter
            elif (
                not is_meta
                and not old.is_meta
                and (old.device == new.device or kind == "attribute")
            ):
                new = _refilled(old, new.to(old.device))
            replacements[identity] = new
        holder[key] = replacements[identity]
    repoint_all_optimizers()


def shard_replaced(
    model: nn.Module, stored: Mapping[str, DTensorDims], mesh_ctx: MeshContext
) -> None:
    """Lays out the weights that `load_state_dict(assign=True)` has put in place of sharded ones."""
    names = {id(p): name for name, p in named_parameters(model)}
    replacements: dict[int, tuple[Tensor, Tensor]] = {}
    for slot in tensor_slots(model):
        old = slot.tensor
        if slot.kind == "buffer" and not old.is_meta:
            slot.holder[slot.key] = old.to(mesh_ctx.device)
        dims = stored.get(name := names.get(id(old), ""))
        if dims is None or (type(old) is ShardedTensor and old.sharding[:2] == (mesh_ctx, dims)):
            continue
        if id(old) not in replacements:
            whole = old.detach().full_tensor() if isinstance(old, DTensor) else old  # type: ignore[attr-defined]
            whole = whole if whole.is_meta else mesh_ctx.broadcast_tensor(whole)
            shard = distribute(whole, Sharding(mesh_ctx, (), repr(name)).with_dims(dims))
            replacements[id(old)] = old, nn.Parameter(shard, old.requires_grad)
        slot.holder[slot.key] = replacements[id(old)][1]


def share_constants(graph: Graph, mesh_ctx: MeshContext) -> None:
    """The first rank's values also win for tensors that forward finds in lists and globals."""
    for node in graph.nodes:
        if isinstance(node.op, Source) and node.op.name == CONSTANT and node.op.read:
            constant = node.op.read()
            _refilled(constant, mesh_ctx.broadcast_tensor(constant).to(constant.device))


def _refilled(old: Tensor, new: Tensor) -> Tensor:
    """`old` itself, which other code may point at, with the values of `new`."""
    if not torch.equal(old, new):
        old.detach().copy_(new)
    return old


def _replacement(old: Tensor, values: Tensor, sharding: Sharding, has_grad: bool) -> Tensor:
    mesh_ctx = sharding.mesh_ctx

    def shard(tensor: Tensor) -> Tensor:
        return distribute(tensor if tensor.is_meta else tensor.to(mesh_ctx.device), sharding)

    new = nn.Parameter(shard(values), old.requires_grad)
    vars(new).update({k: v for k, v in vars(old).items() if not hasattr(new, k)})
    if old.is_meta:
        note_writes(old, new)
    if old.grad_dtype != old.dtype:
        new.grad_dtype = old.grad_dtype
    if has_grad:
        new.grad = shard(mesh_ctx.broadcast_tensor(old if old.grad is None else old.grad))
    before, after = torch_private.gradient_hooks(old)
    for key in before:
        new.register_hook(_on_full_gradient(partial(_unless_removed, before, key), shard))
    for key in after:
        new.register_post_accumulate_grad_hook(partial(_unless_removed, after, key))
    REPLACEMENTS[old] = new
    return new


def _unless_removed(
    hooks: Mapping[int, Callable[[Tensor], Tensor | None]], key: int, tensor: Tensor
) -> Tensor | None:
    """The user's handle removes the hook from the old parameter's table."""
    return hooks[key](tensor) if key in hooks else None


def _on_full_gradient(
    hook: Callable[[Tensor], Tensor | None], shard: Callable[[Tensor], Tensor]
) -> Callable[[DTensor], Tensor | None]:
    def call(grad: DTensor) -> Tensor | None:
        full = grad.full_tensor()
        changed = hook(full)
        return shard(full if changed is None else changed)

    return call


def refuse_outside_ties(model: nn.Module) -> None:
    names = {id(p): name for name, p in model.named_parameters() if p.requires_grad}
    for identity, module in _outside_ties(model, names, _own_parameters).items():
        raise ShardingError(
            f"'{names[identity]}' is tied to a {module} outside the module being sharded. Shard a "
            "module that holds both."
        )


def _own_parameters(module: nn.Module) -> Iterable[object]:
    return torch_private.own_parameters(module).values()


def _all_tensors(module: nn.Module) -> Iterable[object]:
    """Its attributes, and what its dicts hold, which includes parameters and buffers."""
    holders = [vars(module), *(x for x in vars(module).values() if issubclass(type(x), dict))]
    return (item for holder in holders for item in holder.values())


def _outside_ties(
    model: nn.Module, parameters: Collection[int], held_by: Callable[[nn.Module], Iterable[object]]
) -> dict[int, str]:
    """For those of the parameters, by id, that another module holds too, that module's class."""
    inside = set(map(id, model.modules()))

    def find() -> dict[int, str]:
        return {
            id(parameter): type(module).__name__
            for module in find_instances(nn.Module)
            if id(module) not in inside
            for parameter in held_by(module)
            if id(parameter) in parameters
        }

    if not parameters or not find():
        return {}
    gc.collect()  # the other module may be garbage
    return find()

"""Runs a forward that cannot be captured, on every rank alike.

The submodules that it calls are still captured, each on its own, and so do most of the work split.
"""

import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.capture.arguments import Arguments, FlatArguments, WatchedArguments, input_names
from shardwright.capture.failures import Uncapturable
from shardwright.capture.kv_cache import is_cache, keep_cache, without_idle_cache
from shardwright.capture.only_loss import without_all_but_loss
from shardwright.capture.precision import cast, cast_outputs
from shardwright.capture.side_effects import result_keys
from shardwright.comm.checksums import checksum
from shardwright.comm.host_copies import to_device
from shardwright.comm.mesh_context import MeshContext
from shardwright.compiler.compiler import Compiler
from shardwright.errors import ShardingError
from shardwright.layout.dtensor import read_placements
from shardwright.lower.fx_modules import is_part_of_a_program
from shardwright.model.call import Call
from shardwright.model.options import Options
from shardwright.model.to_request import split_outputs, stated_placements
from shardwright.params.borrowed import (
    Copy,
    copies,
    in_place_of_weights,
    is_gathered_copy,
    write_back,
)
from shardwright.runtime.caller import Caller, called_from
from shardwright.runtime.rng import first_ranks_generators
from shardwright.runtime.tensor.sharded import ShardedTensor, resharded
from shardwright.runtime.tensor.sharding import Sharding, agree
from shardwright.utils.trees import flatten, map_tensors

if TYPE_CHECKING:
    from shardwright.model.local.state import LocalState

# With local batches no activation is sharded, and a module without layers gets all its weights.
_LOCAL_WAYS = {Caller.SPLIT: Caller.GATHERED, Caller.GATHERED: Caller.WHOLE}


def way_to_run(module: nn.Module, failure: Uncapturable) -> Caller:
    """The module at fault gets plain tensors, unless it only passes them between larger ones."""
    if failure.module:
        return Caller.SPLIT
    if failure.whole:
        return Caller.WHOLE
    inner = (m for child in module.children() for m in child.modules() if m is not child)
    has_layers = any(torch_private.own_parameters(m) for m in inner)
    return Caller.SPLIT if has_layers else Caller.GATHERED


class AsWritten:
    """Takes the place of a `CompiledForward`."""

    draws, sizes_depend_on_values = False, True

    def __init__(
        self,
        module: nn.Module,
        name: str,
        way: Caller,
        mesh_ctx: MeshContext,
        local: "LocalState | None" = None,
    ) -> None:
        if local:
            way, mesh_ctx = _LOCAL_WAYS.get(way, way), local.own_ctx
        self._module, self._way, self._mesh_ctx, self._local = module, way, mesh_ctx, local
        self._name = name or "forward"
        self.digest = zlib.crc32(f"{name} {way}".encode())

    def input_names(self, call: Call) -> list[int | str]:
        return [
            names[-1] for names in input_names(self._module.forward, call.arguments, call.tensors)
        ]

    def run(
        self,
        forward: Callable[..., object],
        call: Call,
        options: Options,
        owner: object,
        compiler: Compiler | None,
    ) -> object:
        policy = options.mp_policy or MixedPrecisionPolicy()
        given: dict[int, tuple[Tensor, Tensor, int | None]] = {}

        def convert(x: Tensor) -> Tensor:
            if id(x) not in given:
                new = cast(
                    self._input(x), policy.param_dtype if policy.cast_forward_inputs else None
                )
                given[id(x)] = x, new, torch_private.version(new)
            return given[id(x)][1]

        arguments = Arguments(*map_tensors(convert, tuple(call.arguments), is_cache))
        watched = WatchedArguments(arguments)
        # Weights are cast once, by the outermost forward, and serve its recomputations too.
        casts = []
        if policy.param_dtype and not (options.is_nested or self._local):
            casts = copies(self._module.modules(), partial(cast, dtype=policy.param_dtype))
        with self._context(casts, options.is_nested, owner, compiler, policy.param_dtype):
            result = forward(*arguments.args, **arguments.kwargs)
        write_back(casts)
        for x, new, version in given.values():
            if new is not x and new.dtype == x.dtype and torch_private.version(new) != version:
                x.copy_(new.to(x.device))
        watched.copy_changes_to(call.arguments)
        originals = {
            id(new): x
            for x, new, _ in given.values()
            if (x.dtype, x.device) == (new.dtype, new.device)
        }
        result = map_tensors(lambda x: originals.get(id(x), x), result, is_cache)
        if not options.is_nested:
            result = without_idle_cache(result, watched.by_key)
        result = without_all_but_loss(result) if options.outputs == "loss" else result
        return self._placed(cast_outputs(result, policy.output_dtype), options)

    def run_in_transform(
        self, forward: Callable[..., object], arguments: Arguments, owner: object
    ) -> object:
        """Inside a transform of `torch.func`, such as `vmap`, which collectives must not see."""
        with ExitStack() as stack:
            with torch_private.outside_transforms():
                inputs = map(torch_private.unwrapped, FlatArguments(arguments).tensors)
                facts = {
                    f"the inputs of '{self._name}' (as checksums)": [
                        checksum(x, True) for x in inputs
                    ]
                }
                agree(self._mesh_ctx, facts)
                stack.enter_context(self._context([], False, owner, None))
            result = forward(*arguments.args, **arguments.kwargs)
            with torch_private.outside_transforms():
                stack.close()
        return result

    def _input(self, x: Tensor) -> Tensor:
        if not isinstance(x, DTensor):
            return to_device(x, self._mesh_ctx.device)
        # Ids and masks are small, and are what code most often takes apart.
        return x if self._way is Caller.SPLIT and x.is_floating_point() else x.full_tensor()

    @contextmanager
    def _context(
        self,
        casts: list[Copy],
        is_nested: bool,
        owner: object,
        compiler: Compiler | None,
        param_dtype: torch.dtype | None = None,
    ) -> Iterator[None]:
        """Checkpoints that open inside it enter it again to recompute."""

        def again(function: Callable[..., object]) -> Callable[..., object]:
            def recompute(*args: object, **kwargs: object) -> object:
                with self._context(casts, is_nested, owner, compiler, param_dtype):
                    return function(*args, **kwargs)

            return function if is_part_of_a_program(function) else recompute

        with ExitStack() as stack:
            if not is_nested:
                stack.enter_context(first_ranks_generators(self._mesh_ctx))
                stack.enter_context(torch_private.intercept_local_map(self._refuse_region))
                stack.enter_context(torch_private.skip_identity_parametrization_writes())
            stack.enter_context(in_place_of_weights(casts))
            gathered = self._gather_weights(param_dtype)
            stack.enter_context(in_place_of_weights(gathered))
            stack.enter_context(torch_private.wrap_recomputation(again))
            stack.enter_context(called_from(self._way, owner, compiler))
            yield
        write_back(gathered)

    def _gather_weights(self, param_dtype: torch.dtype | None) -> list[Copy]:
        modules = list(self._module.modules()) if self._way is Caller.WHOLE else [self._module]
        if self._local is None:
            return copies([] if self._way is Caller.SPLIT else modules, _whole)
        holders = map(torch_private.own_parameters, modules)
        weights = {id(x): x for holder in holders for x in holder.values() if x is not None}
        weights = {key: x for key, x in weights.items() if not is_gathered_copy(x)}
        full = self._local.request_full_weights(list(weights.values()), param_dtype)
        by_id = dict(zip(weights, full, strict=True))
        return copies(modules, lambda weight: by_id.get(id(weight), weight))

    def _refuse_region(self, *_: object) -> NoReturn:
        raise ShardingError(
            f"'{self._name}' runs as written, where a local_map region would not get its shards. "
            "Move the region into a submodule of its own."
        )

    def _placed(self, result: object, options: Options) -> Any:
        """Lays the outputs out as a program would."""
        found = flatten(result, keep_cache)[0]
        returned, mesh_ctx = [x for x in found if isinstance(x, Tensor)], self._mesh_ctx
        if not mesh_ctx.groups:
            return result
        plain = [checksum(x) for x in returned if not isinstance(x, DTensor)]
        agree(mesh_ctx, {f"what '{self._name}' returns (as checksums)": plain})
        stated = stated_placements(options, result_keys(result, returned), returned, False)
        split, placed = split_outputs(options, returned, stated), {}
        for index, (x, given) in enumerate(zip(returned, stated, strict=True)):
            if index not in split or options.is_nested:
                placed[id(x)] = x if index in split and options.keeps_outputs_split else _whole(x)
            elif given is not None:
                dims = read_placements(given, mesh_ctx.axes, x.ndim, "out_placements")
                placed[id(x)] = resharded(x, Sharding(mesh_ctx, dims))
            elif not isinstance(x, ShardedTensor) and x.device == mesh_ctx.device:
                placed[id(x)] = resharded(x, Sharding.replicated(mesh_ctx))
        return map_tensors(lambda x: placed.get(id(x), x), result, is_cache)


def _whole(x: Tensor) -> Tensor:
    return x.full_tensor() if isinstance(x, DTensor) else x

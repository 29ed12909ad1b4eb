"""Records a `local_map` region as one node, with the global shapes and placements around it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement

from shardwright.capture.fake_eval import Meta, Outcome, dense
from shardwright.capture.interceptor import Interceptor
from shardwright.capture.opaque import DryRun, identify, with_tensors, without_tensors
from shardwright.comm.mesh_context import MeshContext
from shardwright.errors import ShardingError
from shardwright.ir import ops
from shardwright.layout.dtensor import read_placements
from shardwright.layout.placements import (
    PARTIAL,
    REPLICATE,
    REPLICATE_PARTIAL_GRAD,
    DTensorDims,
    OnStage,
    Unsharded,
    from_dims,
    local_shape,
)
from shardwright.manual import collective_ops
from shardwright.manual.varying_axes import VaryingAxes
from shardwright.torch_private import Args, Kwargs
from shardwright.utils.trees import frozen, leaves

# As users give them for one tensor: one for each axis, in order or by name.
Placements = Placement | Sequence[Placement] | Mapping[str, Placement]
PerArgument = Sequence[Placements | None]


@dataclass
class Capturing:
    """The capture in progress, and the mesh that it is for."""

    interceptor: Interceptor
    axes: Mapping[str, int]
    mesh: DeviceMesh | None

    def read(
        self, placements: Placements, mesh: DeviceMesh | None, ndim: int, what: str
    ) -> DTensorDims:
        """Placements on `mesh`, which may be a named part of the model's."""
        if mesh is not None and tuple(mesh.shape) != tuple(self.axes.values()):
            if not mesh.mesh_dim_names:
                raise ShardingError(f"{what} is on {mesh}, but the model is on {dict(self.axes)}.")
            read_placements(placements, mesh.mesh_dim_names, ndim, what)
            placements = dict(zip(mesh.mesh_dim_names, leaves([placements]), strict=True))
        shard_dims = read_placements(placements, list(self.axes), ndim, what)
        return tuple(
            p if size > 1 else REPLICATE
            for p, size in zip(shard_dims, self.axes.values(), strict=True)
        )


class _Body:
    """Calls the region's function with new tensors."""

    def __init__(self, func: Callable[..., object], arguments: tuple[Args, Kwargs]) -> None:
        self.func, self.arguments = func, without_tensors(arguments)
        self.returned: object = None
        self.partial_gradients: frozenset[tuple[int, ...]] = frozenset()

    def __call__(self, *tensors: Tensor) -> Sequence[Tensor]:
        args, kwargs = with_tensors(self.arguments, tensors)
        with collective_ops.setting(collective_ops.PARTIAL_GRADIENTS, self.partial_gradients):
            returned = self.func(*args, **kwargs)
        self.returned = without_tensors(returned)
        return [x for x in leaves([returned]) if isinstance(x, Tensor)]


class Region:
    """One call of a `local_map` function during capture."""

    def __init__(
        self,
        capturing: Capturing,
        func: Callable[..., object],
        mesh: DeviceMesh | None,
        arguments: tuple[Args, Kwargs],
    ) -> None:
        self.capturing, self.device_mesh = capturing, mesh
        self.recorder = capturing.interceptor.recorder
        self.name = f"the region '{getattr(func, '__name__', 'local_map')}'"
        self.arguments, self.body = arguments, _Body(func, arguments)
        self.tensors = [
            self.recorder.stand_in(x) for x in leaves(arguments) if isinstance(x, Tensor)
        ]
        self.metas = [
            m._replace(shape=tuple(map(int, m.shape)))
            for m in self.recorder.operands(self.tensors)[2]
        ]
        self.mesh = tuple(capturing.axes.values())
        groups = MeshContext.of(capturing.mesh).groups if capturing.mesh else []
        self.members = [tuple(group.members) for group in groups]

    def _per_tensor(
        self, items: list[object], given: PerArgument | None, what: str
    ) -> list[DTensorDims | None]:
        """There is an entry for each item, tensor or not."""
        if given is None or len(given) != len(items):
            count = "none" if given is None else len(given)
            raise ShardingError(
                f"In {self.name}, {what} needs {len(items)} entries, and has {count}."
            )
        return [
            None
            if entry is None
            else self.capturing.read(entry, self.device_mesh, x.ndim, f"In {self.name}, {what}")
            for x, entry in zip(items, given, strict=True)
            if isinstance(x, Tensor)
        ]

    def record(
        self, outs: PerArgument | None, ins: PerArgument | None, grads: PerArgument | None
    ) -> object:
        replicated, positional = (REPLICATE,) * len(self.mesh), leaves(self.arguments[0])
        stated = self._per_tensor(positional, ins, "in_placements")
        by_keyword = [None] * (len(self.tensors) - len(stated))
        self.ins = [shard_dims or replicated for shard_dims in stated + by_keyword]
        gradients = self._per_tensor(
            positional, grads or [None] * len(positional), "in_grad_placements"
        )
        self.outs: list[DTensorDims] = []
        self.stated_outs: PerArgument | None = outs
        if outs is None or all(isinstance(p, Placement) for p in outs):  # of a single result
            self.stated_outs = [None if outs is None else leaves(outs)]

        varying_axes, dry_run, outcome = self._dry_run([0] * len(self.mesh))
        if dry_run.mutated:
            raise ShardingError(f"{self.name} writes to an input. Work on a clone instead.")
        operand_dims, result_dims = self._with_gradient_types(varying_axes, gradients + by_keyword)
        results = [
            result._replace(meta=dense(shape, *result.meta[2:]), contiguous=True, view_of=None)
            for result, shape in zip(outcome.results, self._global_shapes(outcome), strict=True)
        ]
        identity = (
            self.body.func,
            frozen(self.body.arguments, identify),
            self.body.partial_gradients,
        )
        made = self.recorder.record(
            ops.Opaque(self.name, identity, self.body),
            tuple(self.tensors),
            {},
            outcome=outcome._replace(results=results),
            placements=(tuple(operand_dims), tuple(result_dims)),
            random=dry_run.random,
            autocast=self.recorder.autocast,
        )
        node = self.recorder.nodes[-1]
        node.annotations = {**(node.annotations or {}), **varying_axes.annotations} or None
        return with_tensors(self.body.returned, made)

    def _local_metas(self, coordinate: Sequence[int]) -> list[Meta]:
        return [
            dense(
                local_shape(
                    m.shape, from_dims(shard_dims, m.shape, self.mesh), self.mesh, coordinate
                ),
                *m[2:],
            )
            for m, shard_dims in zip(self.metas, self.ins, strict=True)
        ]

    def _dry_run(self, coordinate: Sequence[int]) -> tuple[VaryingAxes, DryRun, Outcome]:
        varying_axes = VaryingAxes(
            self.mesh, coordinate, {members: a for a, members in enumerate(self.members)}
        )

        def run_body(*tensors: Tensor) -> Sequence[Tensor]:
            for number, (x, meta, shard_dims) in enumerate(
                zip(tensors, self.metas, self.ins, strict=True)
            ):
                varying_axes.note_input(
                    number, x, meta.shape, from_dims(shard_dims, meta.shape, self.mesh)
                )
            with collective_ops.setting(collective_ops.DRY_RUN, varying_axes), varying_axes:
                results = self.body(*tensors)
            returned = leaves([with_tensors(self.body.returned, results)])
            stated = self._per_tensor(returned, self.stated_outs, "out_placements")
            self.outs = [shard_dims or (REPLICATE,) * len(self.mesh) for shard_dims in stated]
            for x, shard_dims in zip(results, self.outs, strict=True):
                differing = varying_axes.note_output(
                    x, (a for a, p in enumerate(shard_dims) if p is REPLICATE)
                )
                if differing and not varying_axes.unknown_collective:
                    raise ShardingError(
                        f"{self.name} returns a tensor that differs along the axis "
                        f"{list(self.capturing.axes)[min(differing)]!r}, but out_placements says "
                        "Replicate(). Say Shard(dim) or Partial(), or reduce or gather it."
                    )
            if not any(coordinate) and not varying_axes.unknown_collective:
                self._note_replicas(varying_axes, results)
            return results

        dry_run = DryRun(ops.Opaque(self.name, None, run_body), self.recorder)
        arguments: tuple[Args, Kwargs] = (tuple(self.tensors), {})
        outcome = self.recorder.inference.run(
            dry_run, arguments, self._local_metas(coordinate), self.recorder.autocast
        )
        return varying_axes, dry_run, outcome

    def _note_replicas(self, varying_axes: VaryingAxes, results: Sequence[Tensor]) -> None:
        digests = self.recorder.replica_digests
        for x, shard_dims in zip(results, self.outs, strict=True):
            for axis, members in enumerate(self.members):
                if shard_dims[axis] is REPLICATE:
                    key = f"what {self.name} calls Replicate() on the ranks {members}"
                    digests[key] = hash((digests.get(key, 0), varying_axes.history(x, axis)))

    def _global_shapes(self, first: Outcome) -> list[list[int]]:
        """Adds up the shards along each dim, with a dry run for each rank whose inputs differ."""
        outcomes = {tuple(self._local_metas([0] * len(self.mesh))): first}

        def length(index: int, dim: int, axes: list[int], coordinate: list[int]) -> int:
            if axes:
                coordinates = (
                    [*coordinate[: axes[0]], i, *coordinate[axes[0] + 1 :]]
                    for i in range(self.mesh[axes[0]])
                )
                return sum(length(index, dim, axes[1:], other) for other in coordinates)
            if (key := tuple(self._local_metas(coordinate))) not in outcomes:
                outcomes[key] = self._dry_run(coordinate)[2]
            return int(outcomes[key].results[index].meta.shape[dim])

        return [
            [
                length(
                    index,
                    dim,
                    [a for a, p in enumerate(shard_dims) if p == dim],
                    [0] * len(self.mesh),
                )
                for dim in range(len(result.meta.shape))
            ]
            for index, (result, shard_dims) in enumerate(zip(first.results, self.outs, strict=True))
        ]

    def _with_gradient_types(
        self, varying_axes: VaryingAxes, stated: list[DTensorDims | None]
    ) -> tuple[list[DTensorDims], list[DTensorDims]]:
        """The placements, with `REPLICATE_PARTIAL_GRAD` where a replica's gradient is partial."""
        open_inputs = [
            i
            for i, shard_dims in enumerate(stated)
            if shard_dims is None and self.metas[i].requires_grad
        ]
        undecided = [
            (i, a)
            for i in open_inputs
            for a, p in enumerate(self.ins[i])
            if p is REPLICATE and self.mesh[a] > 1
        ]
        ambiguous = {a for a in range(len(self.mesh)) if varying_axes.is_ambiguous(a)}
        if any(stated) or varying_axes.unknown_collective:
            if any(varying_axes.unknown_collective or axis in ambiguous for _, axis in undecided):
                cause = varying_axes.unknown_collective or "a replicated input in two ways"
                raise ShardingError(
                    f"{self.name} uses {cause}, so it is not known whether the gradient of its "
                    f"tensor {undecided[0][0]} must be summed over ranks. Give in_grad_placements "
                    "for every input: Partial() where it must, and Replicate() where not."
                )
            ambiguous = set()
        # Along an ambiguous axis every gradient in the region is kept partial, which is
        # always right, at the price of collectives that need not have been in backward.
        self.body.partial_gradients = frozenset(
            m for a, m in enumerate(self.members) if a in ambiguous
        )

        def of_input(number: int, axis: int) -> int | Unsharded:
            placement, given = self.ins[number][axis], stated[number]
            assert not isinstance(placement, OnStage)
            if given is None:
                summed = axis in ambiguous or (number, axis) in varying_axes.met_varying
                return REPLICATE_PARTIAL_GRAD if placement is REPLICATE and summed else placement
            if (placement, given[axis]) == (REPLICATE, PARTIAL):
                return REPLICATE_PARTIAL_GRAD
            if given[axis] != (REPLICATE if placement is PARTIAL else placement):
                raise ShardingError(
                    f"In {self.name}, in_grad_placements does not fit in_placements."
                )
            return placement

        axes = range(len(self.mesh))
        return (
            [tuple(of_input(number, axis) for axis in axes) for number in range(len(self.ins))],
            [
                tuple(
                    REPLICATE_PARTIAL_GRAD if p is REPLICATE and a in ambiguous else p
                    for a, p in enumerate(shard_dims)
                )
                for shard_dims in self.outs
            ],
        )

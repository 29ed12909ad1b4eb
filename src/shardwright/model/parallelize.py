"""`parallelize` and `plan_of`."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardwright import torch_private
from shardwright.capture.arguments import Arguments
from shardwright.comm.control import ControlGroup, SyncPoint
from shardwright.comm.gpus import has_gpu
from shardwright.comm.mesh_context import MeshContext, local_device
from shardwright.comm.meshes import build_mesh, describe_mesh, device_type, join_world, world_size
from shardwright.errors import ShardingError
from shardwright.model.one_device import LAZY_PLANS, keep_unsharded
from shardwright.model.options import Options, with_cluster
from shardwright.model.planning import Mesh, example_call, plan_call
from shardwright.model.saved_plan import PlanSource, follow_plan, load_plan
from shardwright.model.sharded_forward import ShardedForward
from shardwright.model.sharded_model import ATTRIBUTE, ShardedModel
from shardwright.params.shard import refuse_unless_shardable
from shardwright.planner.space.mesh_shapes import first_shapes
from shardwright.plans.plan import Plan


def parallelize(
    model: nn.Module,
    args: Sequence[object] | Tensor = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    mesh: Mesh | None = None,
    plan: PlanSource = None,
    **options: object,
) -> nn.Module:
    """Shards `model` in place under the fastest plan found for the example inputs, and returns it.

    Every rank calls this with the same arguments. It starts the process group if none runs, and
    moves the model, and later each call's inputs, to this rank's device. The first rank's weights
    win. In a world of one the model is otherwise left as it is.

    Without `mesh`, all ranks are used and the shape is searched. A `plan`, or the path of a saved
    one, takes the place of the search.

    Options:
        batch: "global" if every rank passes the whole batch. "local" if each passes its own, as
            under DDP; the example is then optional, and may differ between ranks.
        roles: axis name to "auto", "data", "fsdp", "tensor", "context", "expert" or "pipeline".
        dims: input name or position to `{"batch": 1, "tokens": 0}`, where dim 0 is not the batch.
        pin: glob over parameter names to the placements in which to store them.
        cluster: what to price plans for: a built-in name, a TOML file or a `Cluster`.
        memory: the most that a rank may hold at once, in bytes or like "70GiB".
        recompute: "auto", "none", or "full" for every repeated block.
        optimizer: "adamw" or "sgd": whose state counts toward memory.
        accumulate: True to plan for gradients that are kept from one backward to the next.
        imbalance: how many times its even share of tokens a rank's experts have memory for.
        microbatches: "auto", or how many parts of the batch run one after another.
        outputs: "all"; "masked" to skip the rows that no output depends on; or "loss", which also
            gives None for the other tensors of a call that trains.
        compile: "auto" for Inductor on GPUs and eager ops on CPUs; True; False; or the name of a
            backend, such as "aot_eager".
        mp_policy: a `torch.distributed.fsdp.MixedPrecisionPolicy`.
        out_placements: placements for outputs, which are then returned as `DTensor`s.
    """
    has_example = isinstance(args, Tensor) or bool(args or kwargs)

    def get_example() -> Arguments | None:
        is_optional = options.get("batch") == "local"
        return example_call(args, kwargs) if has_example or not is_optional else None

    if world_size() > 1 and not isinstance(mesh, DeviceMesh):
        plan = _plan_for_world(model, get_example, mesh, plan, options)
        mesh = plan.mesh if plan and (mesh is None or type(mesh) is int) else mesh
    if not isinstance(mesh, DeviceMesh):
        if world_size() == 1:
            load_plan(plan, 1)
            axes, device = describe_mesh(mesh, 1), local_device("cuda" if has_gpu() else "cpu")
            return keep_unsharded(model, get_example(), axes, device, options)
        mesh = build_mesh(mesh)
    axes, mesh_ctx = describe_mesh(mesh), MeshContext(mesh)
    if mesh.size() == 1:
        return keep_unsharded(model, get_example(), axes, mesh_ctx.device, options)

    def check() -> tuple[Options, Plan | None, Arguments | None]:
        parsed = parse_for_sharding(model, mesh_ctx, options)
        if saved := load_plan(plan):
            parsed = follow_plan(parsed, saved, model, axes)
        return parsed, saved, get_example()

    mesh_ctx.settle_device()
    parsed, saved, example = mesh_ctx.control.raise_on_all(check)
    ShardedModel(model, mesh_ctx, parsed, saved).install(example)
    return model


def parse_for_sharding(
    model: nn.Module, mesh_ctx: MeshContext, options: Mapping[str, object]
) -> Options:
    """Checks the options, and that the model can be sharded."""
    axes = list(describe_mesh(mesh_ctx.mesh))
    parsed = Options.parse(with_cluster(options, mesh_ctx.control), axes, model)
    refuse_unless_shardable(model)
    return parsed


def _plan_for_world(
    model: nn.Module,
    get_example: Callable[[], Arguments | None],
    mesh: Mesh | None,
    plan: PlanSource,
    options: Mapping[str, object],
) -> Plan | None:
    """The plan that was given or, where the mesh's shape is left open, one that settles it."""
    world = join_world()

    def find() -> Plan | None:
        if plan is not None or isinstance(mesh, Mapping):
            return load_plan(plan, world_size())
        axes = list(describe_mesh(mesh, world_size()))
        parsed = Options.parse(with_cluster(options, world), axes, model)
        has_shapes = len(first_shapes(world_size(), parsed.cluster.devices_per_node)) > 1
        if parsed.names_axes or not has_shapes or not world.is_first:
            return None
        if (example := get_example()) is None:
            return None
        device = local_device(device_type())
        return plan_call(model, example, world_size(), parsed, device=device).result.plan

    return world.broadcast_object(world.raise_on_all(find))


def sharded_model(model: nn.Module) -> ShardedModel | None:
    """None for a model that runs on one device."""
    found = getattr(torch_private.uncompiled(model), "__dict__", {}).get(ATTRIBUTE)
    return None if found is None or found.is_alone else found


def owner_of(model: nn.Module) -> ShardedModel | None:
    """As `sharded_model`, but also for a part of one, or a wrapper around one."""
    if found := sharded_model(model):
        return found
    if not any(isinstance(p, DTensor) for p in model.parameters()):
        return None
    forwards = (vars(module).get("forward") for module in nn.Module.modules(model))
    owners = {one.owner for one in forwards if isinstance(one, ShardedForward)}
    if len(owners) != 1:
        raise ShardingError("Pass one model that Shardwright has sharded, or a part of one.")
    return next(iter(owners))


def sync_ranks(model: nn.Module, point: SyncPoint) -> ControlGroup:
    """The control group of the model's ranks, once all have come for the same thing."""
    sharded = owner_of(model)
    control = sharded.control if sharded else ControlGroup([0], None)
    control.sync(point)
    return control


def refuse_unfilled(model: nn.Module) -> None:
    """Before writing a model out, which would replace good weights with none."""
    if any(tensor.is_meta for tensor in model.parameters()):
        raise ShardingError("The model is on meta. Call shardwright.materialize(model) first.")
    if sharded := owner_of(model):
        sharded.settle_filling()


def plan_of(model: nn.Module) -> Plan:
    """The plan that a model from `parallelize` runs on inputs like its example."""
    if isinstance(model, nn.Module) and model in LAZY_PLANS:
        return LAZY_PLANS[model]()
    if sharded := getattr(torch_private.uncompiled(model), "__dict__", {}).get(ATTRIBUTE):
        if sharded.plan is None:
            raise ShardingError("A model without an example gets its plan at its first call.")
        return sharded.plan
    raise ShardingError("This model has no plan. Pass the one that parallelize returned.")

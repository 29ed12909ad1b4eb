"""Measures the machine at hand, with all ranks at work at once as they are in a step."""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F

from shardwright.comm.mesh_context import MeshContext
from shardwright.comm.meshes import init_mesh, join_world
from shardwright.errors import ShardingError
from shardwright.layout.placements import REPLICATE, REPLICATE_PARTIAL_GRAD, FactorShard
from shardwright.planner.cluster import Cluster
from shardwright.runtime.redistribute import plan_redistribution, redistribute

_MANY = 21  # repeats for the rates that most of a step depends on
_OVERLAPPED = 0.02  # seconds of traffic, to see how much of it hides
_CHAIN = 100  # tiny ops timed together


def _seconds(mesh_ctx: MeshContext, work: Callable[[], object], repeats: int = 7) -> float:
    times = []
    for _ in range(repeats + 1):
        mesh_ctx.control.largest([0])
        start = time.perf_counter()
        work()
        if mesh_ctx.device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return max(mesh_ctx.control.gather(statistics.median(times[1:])))


def _with_backward(
    function: Callable[..., torch.Tensor], *tensors: torch.Tensor
) -> Callable[[], object]:
    leaves = [x.requires_grad_() for x in tensors]
    grad = torch.ones_like(function(*leaves))
    return lambda: torch.autograd.grad(function(*leaves), leaves, grad)


def _link(mesh_ctx: MeshContext, axis: int, memory_bandwidth: float) -> tuple[float, float]:
    """Bandwidth and latency, of an all-gather and the reduce-scatter that is its backward."""
    size, axes = mesh_ctx.shape[axis], range(len(mesh_ctx.shape))
    source = tuple(FactorShard(0) if a == axis else REPLICATE for a in axes)
    target = tuple(REPLICATE_PARTIAL_GRAD if a == axis else REPLICATE for a in axes)

    def seconds(elements: int) -> float:
        redistribution = plan_redistribution(source, target, (size * elements,), mesh_ctx)
        work = _with_backward(
            partial(redistribute, redistribution), torch.ones(elements, device=mesh_ctx.device)
        )
        return _seconds(mesh_ctx, lambda: [work() for _ in range(5)]) / 10

    elements = (16 if mesh_ctx.device.type == "cuda" else 1) << 21
    latency, total = seconds(16), seconds(elements)
    copying = 4 * elements * size / memory_bandwidth  # which the cost model adds to each collective
    return 4 * elements * (size - 1) / max(total - latency - copying, total / 2), latency


def _overlap(mesh_ctx: MeshContext, axis: int, bandwidth: float, flops: float) -> float:
    """The share of an all-gather that hides behind matrix products which take twice as long."""
    side = 256
    group, matrix = mesh_ctx.groups[axis], torch.ones(side, side, device=mesh_ctx.device)
    shard = torch.ones(
        round(bandwidth * _OVERLAPPED / 4 / (group.size - 1)), device=mesh_ctx.device
    )
    products = round(2 * _OVERLAPPED * flops / (2 * side**3)) + 1

    def work(sends: bool, multiplies: bool) -> None:
        pending = group.all_gather(shard) if sends else None
        for _ in range(products * multiplies):
            matrix @ matrix
        if pending:
            pending()

    sending, multiplying, both = (
        _seconds(mesh_ctx, partial(work, *parts))
        for parts in ((True, False), (False, True), (True, True))
    )
    return min(max(round((sending + multiplying - both) / sending, 1), 0), 1)


def measure_cluster() -> str:
    """The text of a profile. Every rank calls this."""
    world = join_world()
    if dist.get_world_size() < 2:
        raise ShardingError("Measuring links takes at least two ranks.")
    per_node = world.network.ranks_per_node or dist.get_world_size()
    if dist.get_world_size() % per_node:
        raise ShardingError("Measuring links takes the same number of ranks on every node.")
    mesh_ctx = MeshContext(init_mesh(nodes=-1, local=per_node))
    on_gpu, assumed = mesh_ctx.device.type == "cuda", Cluster.detect(per_node, warn=False)
    side, tokens = (8192, 8192) if on_gpu else (768, 768)

    def random(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=mesh_ctx.device)

    def chain(x: torch.Tensor) -> torch.Tensor:
        for _ in range(_CHAIN):
            x = torch.ops.aten.mul.Tensor(x, x)
        return x

    blocks = [random((32 if on_gpu else 1) << 20) for _ in range(16)]
    # About half of a step's tensors get fresh pages from the system, and the rest reuse some.
    large, pairs = random(16 << 20), list(zip(blocks[::2], blocks[1::2], strict=True))
    fresh = _seconds(mesh_ctx, lambda: large * large) / (3 * large.nbytes)
    reused = _seconds(mesh_ctx, lambda: [a.mul_(b) for a, b in pairs]) / (
        3 * len(pairs) * blocks[0].nbytes
    )
    bandwidth = 2 / (fresh + reused)

    def rate(
        flops: float, passes: float, function: Callable[..., torch.Tensor], *tensors: torch.Tensor
    ) -> float:
        """Of an op whose forward and backward come to `passes` times its forward."""
        seconds = _seconds(mesh_ctx, _with_backward(function, *tensors), _MANY) / passes
        # The cost model adds this on a CPU.
        traffic = (len(tensors) + 1) * tensors[0].nbytes / bandwidth
        return flops / (seconds if on_gpu else max(seconds - traffic, seconds / 2))

    half, single = (
        rate(2 * side**3, 3, F.linear, *(random(side, side, dtype=dtype) for _ in range(2)))
        for dtype in (torch.bfloat16, torch.float32)
    )
    qkv = [
        random(2, 8, tokens, 64 << on_gpu, dtype=torch.bfloat16 if on_gpu else torch.float32)
        for _ in range(3)
    ]
    attend = partial(F.scaled_dot_product_attention, is_causal=True)
    attention_rate = rate(2 * qkv[0].numel() * tokens, 3.5, attend, *qkv)

    for block in blocks:
        block.grad = torch.ones_like(block)
    optimizer = torch.optim.AdamW(blocks, fused=True)
    optimizer_bytes = 7 * sum(x.nbytes for x in blocks)  # four tensors read and three written

    measured = {
        "memory": assumed.memory,
        "half_flops": half,
        "single_flops": single,
        "attention_efficiency": attention_rate / (half if on_gpu else single),
        "memory_bandwidth": bandwidth,
        "optimizer_efficiency": optimizer_bytes / _seconds(mesh_ctx, optimizer.step) / bandwidth,
        "op_latency": _seconds(mesh_ctx, _with_backward(chain, random(4).sign())) / _CHAIN / 2,
    }
    for axis, name in enumerate(("network", "node")):
        if mesh_ctx.shape[axis] > 1:
            measured[f"{name}_bandwidth"], measured[f"{name}_latency"] = _link(
                mesh_ctx, axis, bandwidth
            )
    if not on_gpu and mesh_ctx.shape[0] > 1:  # within one machine, the cores do the copying
        measured["overlap"] = _overlap(mesh_ctx, 0, measured["network_bandwidth"], single)
    stated = (*measured, "name", "device", "devices_per_node")
    rest = [key for key in vars(assumed) if key not in stated]
    return "\n".join(
        [
            f"# Measured by `shardwright calibrate` on {len(mesh_ctx.members)} ranks "
            f"({mesh_ctx.device.type}, torch {torch.__version__}).",
            *(f"{key} = {value:.4e}" for key, value in measured.items()),
            f'device = "{mesh_ctx.device.type}"',
            f"devices_per_node = {per_node}",
            f"# Not measured, and taken from the profile {assumed.name}.",
            *(f"{key} = {getattr(assumed, key):.4e}" for key in rest),
            "",
        ]
    )

"""What each command does."""

import re
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.distributed.fsdp import MixedPrecisionPolicy
from tqdm import tqdm

import shardwright as sw
from shardwright.capture.arguments import Arguments
from shardwright.comm.job import job_to_join
from shardwright.comm.meshes import describe_mesh
from shardwright.model.options import Options
from shardwright.model.planning import plan_call
from shardwright.utils.files import write_atomically
from shardwright.utils.units import parse_bytes, parse_count
from shardwright_cli.calibrate import measure_cluster
from shardwright_cli.flags import parse_mesh, parse_roles
from shardwright_cli.models import Job, Shape, load_job, with_lora

_ACHIEVED = 0.9  # assumed, of the nominal rate of a network


def _mesh(options: Namespace, default: int | None) -> dict[str, int] | int:
    devices = parse_count(options.devices, "--devices") if options.devices else None
    if not options.mesh:
        if not (devices := devices or default):
            raise sw.ShardingError("Give --devices or --mesh.")
        describe_mesh(devices)
        return devices
    return parse_mesh(options.mesh, devices)


def _cluster(options: Namespace) -> sw.Cluster:
    cluster = sw.Cluster.load(options.cluster)
    if options.gpus_per_node is not None:
        count = parse_count(options.gpus_per_node, "--gpus-per-node")
        cluster = replace(cluster, name=f"{cluster.name}, {count} a node", devices_per_node=count)
    if options.network is None:
        return cluster
    # A capital B is bytes, as the makers of network cards write it.
    typed = re.fullmatch(
        r"\s*(\d*\.?\d+)\s*([MGT])(b|bit|B|bps|bE)(/s)?\s*", options.network.replace("g", "G")
    )
    if not typed or not float(typed[1]):
        raise sw.ShardingError(
            f"--network must be a rate such as 100Gb/s or 12.5GB/s, not {options.network!r}."
        )
    nominal = float(typed[1]) * 1000 ** ("MGT".index(typed[2]) + 2) / (1 if typed[3] == "B" else 8)
    each = _ACHIEVED * nominal / cluster.devices_per_node
    return replace(
        cluster, name=f"{cluster.name}, {options.network.strip()}", network_bandwidth=each
    )


def _job(
    options: Namespace, mesh: dict[str, int] | int, with_weights: bool
) -> tuple[Job, dict[str, Any]]:
    """Everything that was typed is checked before the model is loaded."""
    cluster = _cluster(options)
    given: dict[str, Any] = {
        "cluster": cluster,
        "recompute": options.recompute,
        "optimizer": options.optimizer,
        "accumulate": options.accumulate,
        "imbalance": options.imbalance,
        "microbatches": "auto" if options.microbatches is None else options.microbatches,
        "outputs": options.outputs,
    }
    if options.memory:
        given["memory"] = parse_bytes(options.memory, "--memory")
        if given["memory"] < 1024:
            raise sw.ShardingError(f"--memory {options.memory} needs a unit, such as GiB.")
    if options.roles:
        given["roles"] = parse_roles(options.roles, mesh)
    on_cpu = with_weights or cluster.device == "cpu"
    precision = options.precision or ("fp32" if on_cpu else "mixed")
    if precision == "mixed":
        given["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    rows, tokens = (
        None if text is None else parse_count(text, flag)
        for flag, text in (("--batch", options.batch), ("--seq", options.seq))
    )
    dtype = options.precision and (torch.bfloat16 if precision == "bf16" else torch.float32)
    lora = None if options.lora is None else parse_count(options.lora, "--lora")
    _say(f"Loading {options.model}...")
    with redirect_stdout(sys.stderr):  # what a factory prints is no part of --json
        shape = Shape(rows, tokens, options.usual_shape)
        job = load_job(options.model, shape, dtype, with_weights)
        return with_lora(job, lora) if lora else job, given


def _say(progress: str) -> None:
    if sys.stderr.isatty():
        print(progress, file=sys.stderr)


def plan(options: Namespace) -> int:
    mesh = _mesh(options, None)
    other = sw.Plan.load(options.compare) if options.compare is not None else None
    job, given = _job(options, mesh, with_weights=False)
    parsed = Options.parse(given, list(describe_mesh(mesh)), job.model)
    progress = partial(tqdm, desc="mesh shapes", leave=False, disable=None)
    _say("Capturing its forward and searching...")
    with redirect_stdout(sys.stderr), job.explained():
        call = Arguments(job.args, job.kwargs)
        found = plan_call(job.model, call, mesh, parsed, progress=progress).result.plan
    if options.save is not None:
        found.save(options.save)
    if options.html is not None:
        write_atomically(Path(options.html), found.to_html().encode())
    print(found.to_json() if options.json else found)
    if other:
        print(f"\n{found.compare(other)}", file=sys.stderr if options.json else sys.stdout)
    return 0


def verify(options: Namespace) -> int:
    mesh = _mesh(options, 2)
    job, given = _job(options, mesh, with_weights=True)
    print("Running one step on local ranks and in one process...", file=sys.stderr)
    with job.explained():
        report = sw.verify(job.model, job.args, job.kwargs, mesh=mesh, **given)
    print(report)
    return int(not report.ok)


def calibrate(options: Namespace) -> int:
    job = job_to_join()
    if job.rank == 0:
        print("Measuring matrix products, attention, memory and links...", file=sys.stderr)
    if job.world_size > 1 or job.launcher == "torchrun":
        profile = measure_cluster()
    else:
        ranks = (
            parse_count(options.ranks, "--ranks")
            if options.ranks
            else max(torch.cuda.device_count(), 2)
        )
        profile = sw.launch(measure_cluster, ranks)[0]
    if job.rank == 0:
        write_atomically(Path(options.out), profile.encode())
        print(profile, end="")
    return 0

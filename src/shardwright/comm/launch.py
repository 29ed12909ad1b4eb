"""Local ranks without `torchrun`."""

import os
import pickle
import socket
import sys
import tempfile
import time
import traceback
import types
from collections.abc import Callable, Sequence
from functools import partial
from multiprocessing import connection, get_context, parent_process
from multiprocessing.context import ForkContext, SpawnContext
from operator import attrgetter
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar
from unittest import mock

import torch
import torch.distributed as dist

from shardwright.comm.gpus import ASK_FOR_CPUS
from shardwright.comm.meshes import start_world
from shardwright.comm.rendezvous import Rendezvous
from shardwright.errors import ShardingError
from shardwright.rules.notation import USER_RULES, register_rule

T = TypeVar("T")
MOST_LOCAL_RANKS = 256


def launch(fn: Callable[..., T], nprocs: int, args: Sequence[object] = ()) -> list[T]:
    """Runs `fn(*args)` on `nprocs` new processes that form a process group, and returns what each
    returned. If one fails, the others are ended and its traceback is raised.

    Ranks meet through a private folder and listen on the loopback interface only.
    """
    if type(nprocs) is not int or not 1 <= nprocs <= MOST_LOCAL_RANKS:
        raise ShardingError(
            f"nprocs must be a whole number from 1 to {MOST_LOCAL_RANKS}, not {nprocs!r}."
        )
    if not callable(fn):
        raise ShardingError(f"launch needs a function to run, not {fn!r}.")
    if 0 < (gpus := torch.cuda.device_count()) < nprocs:
        raise ShardingError(
            f"launch needs a GPU for each of {nprocs} ranks, but sees {gpus}. {ASK_FOR_CPUS}"
        )
    return _run(get_context("spawn"), _sendable(partial(fn, *args)), nprocs, on_cpu=False)


def launch_on_cpu(fn: Callable[..., T], nprocs: int, args: Sequence[object]) -> list[T]:
    """As `launch`, for a library function: the user's script is not run again in each rank.

    Forked ranks inherit the custom ops that a script or notebook defines. Forking is unsafe
    with a CUDA build or a process group, and then only rules and what can be pickled are sent.
    """
    if sys.platform == "linux" and not torch.backends.cuda.is_built() and not dist.is_initialized():
        return _run(get_context("fork"), partial(fn, *args), nprocs, on_cpu=True)
    work = _sendable(partial(_with_rules, USER_RULES, fn, args))
    with mock.patch.dict(sys.modules, __main__=types.ModuleType("__main__")):
        return _run(get_context("spawn"), work, nprocs, on_cpu=True)


def _with_rules(
    rules: list[tuple[Any, str, str]], fn: Callable[..., T], args: Sequence[object]
) -> T:
    """The caller may have rules for ops that its model does not use, and this process lacks."""
    lacking = [op for op, *_ in rules if _find_op(op) is None]
    for op, notation, whole in list(rules):
        if op not in lacking:
            register_rule(_find_op(op), notation, whole=whole)
    result = fn(*args)
    for op in filter(_find_op, lacking):
        raise ShardingError(
            f"{op} was defined only as the model ran, too late for its rule. Import the module "
            "that defines it at the top of the model's module."
        )
    return result


def _find_op(op: type | str) -> object:
    try:
        return op if isinstance(op, type) else attrgetter(op)(torch.ops)
    except AttributeError:
        return None


def _sendable(obj: object, what: str = "The function or its arguments") -> bytes:
    from shardwright.comm.pickling import pickled  # programs under torchrun never need cloudpickle

    return pickled(obj, what)


def _run(
    context: ForkContext | SpawnContext, work: bytes | Callable[[], T], nprocs: int, on_cpu: bool
) -> list[T]:
    with tempfile.TemporaryDirectory(prefix="shardwright-") as name:
        folder = Path(name)
        if isinstance(work, bytes):
            (folder / "work").write_bytes(work)
        inherited = None if isinstance(work, bytes) else work
        ranks = [
            context.Process(target=_run_rank, args=(folder, r, nprocs, inherited, on_cpu))
            for r in range(nprocs)
        ]
        sys.stdout.flush()
        try:
            for process in ranks:
                process.start()
            # One reading per turn: a rank that failed between two would never be noticed.
            while None in (codes := [p.exitcode for p in ranks]) and not any(codes):
                connection.wait(
                    [p.sentinel for p, code in zip(ranks, codes, strict=True) if code is None]
                )
        finally:
            for process in filter(lambda p: p.pid is not None, ranks):
                process.kill()
                process.join()
        _raise_first_failure(folder, codes)
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(nprocs)]


def _raise_first_failure(folder: Path, codes: list[int | None]) -> None:
    reports = sorted(folder.glob("*.failed"))
    reported = [int(report.stem.split("-")[1]) for report in reports]
    # A rank that died without a report is the cause; the reports of its peers are only its effect.
    for rank, code in enumerate(codes):
        if code is not None and rank not in reported and not (folder / f"{rank}.result").exists():
            how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
            raise ShardingError(f"Rank {rank} {how} before it finished.")
    if reports:
        raise ShardingError(reports[0].read_text("utf-8"))
    if 1 in codes:
        raise ShardingError(
            f"Rank {codes.index(1)} returned but then exited with code 1, as it does when its "
            "last background save fails. Its log has the cause."
        )


def _run_rank(
    folder: Path, rank: int, world: int, inherited: Callable[[], object] | None, on_cpu: bool
) -> None:
    Thread(target=_exit_with_parent, daemon=True).start()
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(
        RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world), LOCAL_WORLD_SIZE=str(world)
    )
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    if on_cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if inherited:
        torch.set_num_threads(1)  # a forked process cannot use its parent's thread pool
    elif "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // world, 1))
    try:
        store = dist.FileStore(str(folder / "store"), world)
        start_world(Rendezvous(store, range(world), rank, world))
        work = inherited or pickle.loads((folder / "work").read_bytes())
        result = _sendable(work(), "The result")
    except BaseException as error:
        draft, report = folder / f"{rank}.draft", f"Rank {rank} failed:\n\n{traceback.format_exc()}"
        is_explained = on_cpu and isinstance(error, ShardingError)  # the frames are all ours
        draft.write_text(str(error) if is_explained else report, "utf-8")
        draft.rename(folder / f"{time.time_ns()}-{rank}.failed")
        sys.stdout.flush()
        os._exit(1)  # a clean exit could wait for peers that are themselves waiting
    (folder / f"{rank}.result").write_bytes(result)


def _exit_with_parent() -> None:
    parent = parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)

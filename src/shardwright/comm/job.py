"""What `torchrun`, `srun` or `mpirun` tells a process about its job, through the environment."""

import os
import re
import zlib
from typing import NamedTuple

from shardwright.errors import ShardingError

_DEFAULT_PORT = 29500
_PORTS = range(20000, 29000)  # below those that Linux hands out for outgoing connections
_FIRST_RESERVED_STEP = 0xFFFFFFF0  # Slurm numbers a batch script and salloc's shell from here up
_RUN_ALONE = "To run this process on its own, set WORLD_SIZE=1."


class Job(NamedTuple):
    """This process's place among the ranks that its launcher started."""

    launcher: str | None = None  # None under plain `python`
    rank: int = 0
    world_size: int = 1
    local_rank: int | None = None
    local_size: int | None = None


def current_job() -> Job:
    """The innermost launcher decides: `torchrun` and `mpirun` often run inside a Slurm step."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return _read("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if _number("WORLD_SIZE") == 1:
        return Job(local_rank=_number("LOCAL_RANK"))
    if "OMPI_COMM_WORLD_SIZE" in env:
        names = ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")
        return _read("mpirun", *(f"OMPI_COMM_WORLD_{name}" for name in names))
    in_step = "SLURM_STEP_NUM_TASKS" in env and _slurm_step() < _FIRST_RESERVED_STEP
    if "PMI_SIZE" in env and ("MPI_LOCALRANKID" in env or not in_step):  # srun can set PMI_SIZE too
        return _read("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS")
    if in_step:
        job = _read("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
        return job._replace(local_size=_slurm_tasks_here())
    return Job(local_rank=_number("LOCAL_RANK"))


def is_launched() -> bool:
    """Whether `torchrun`, `srun`, `mpirun` or `launch` started this process as a rank."""
    return current_job().launcher is not None


def job_to_join() -> Job:
    """As `current_job`, but refuses to run alone where the environment speaks of other ranks."""
    job = current_job()
    if job.launcher is None and _number("WORLD_SIZE") != 1:
        for name in ("WORLD_SIZE", "RANK", "PMIX_RANK"):
            if _number(name):
                raise ShardingError(
                    f"{name} is {os.environ[name]}, but no launcher gave both a rank and a world "
                    f"size. Set RANK and WORLD_SIZE, or use torchrun, srun or mpirun. {_RUN_ALONE}"
                )
    if job.launcher == "srun" and job.world_size > 1 and "SLURM_PTY_PORT" in os.environ:
        raise ShardingError(
            f"This is the terminal of `srun --pty`, whose other {job.world_size - 1} tasks may "
            f"never join. Start the program with srun itself, without --pty. {_RUN_ALONE}"
        )
    return job


def master_address(job: Job) -> tuple[str, int]:
    """Where the first rank keeps the store through which ranks find one another."""
    env = os.environ
    host = env.get("MASTER_ADDR")
    if not host and job.local_size == job.world_size:
        host = "127.0.0.1"
    if not host and job.launcher == "srun":
        host = _first_host(env.get("SLURM_STEP_NODELIST", ""))
    if not host:
        how = " (-x MASTER_ADDR=HOST for Open MPI, -genv MASTER_ADDR HOST for MPICH)"
        raise ShardingError(
            f"Rank {job.rank} of {job.world_size} cannot tell where rank 0 runs. Set MASTER_ADDR "
            f"to that host on every rank{how * (job.launcher == 'mpirun')}."
        )
    port = _number("MASTER_PORT")
    if port is not None and not 0 < port < 1 << 16:
        raise ShardingError(f"MASTER_PORT must be from 1 to 65535, not {port}.")
    return host, port or _port_of(job)


def _port_of(job: Job) -> int:
    """The same on all ranks of a job, and seldom that of another job on the same host."""
    if job.launcher == "srun":
        name = f"{os.environ.get('SLURM_JOB_ID')}.{_slurm_step()}"
    else:
        name = os.environ.get("PMIX_NAMESPACE", "") if job.launcher == "mpirun" else ""
    return _PORTS[zlib.crc32(name.encode()) % len(_PORTS)] if name else _DEFAULT_PORT


def _read(launcher: str, *names: str) -> Job:
    rank, size, *local = map(_number, names)
    if rank is None or size is None or rank >= size:
        raise ShardingError(f"{names[0]}={rank} is not a rank in a world of {names[1]}={size}.")
    return Job(launcher, rank, size, *local)


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if name == "LOCAL_RANK" and text == "-1":  # how Hugging Face scripts spell "none"
        return None
    if text and not text.isdecimal():
        raise ShardingError(f"{name} must be a whole number, not {text!r}.")
    return int(text) if text else None


def _slurm_step() -> int:
    text = os.environ.get("SLURM_STEP_ID", "0")
    return int(text) if text.isdecimal() else _FIRST_RESERVED_STEP


def _slurm_tasks_here() -> int | None:
    """Slurm writes 4, 4, 4 and 2 tasks on four nodes as "4(x3),2"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    node = _number("SLURM_NODEID") or 0
    for tasks, nodes in runs:
        if (node := node - int(nodes or 1)) < 0:
            return int(tasks)
    return None


def _first_host(hosts: str) -> str:
    """Of a Slurm host list: "gpu[03-05,9],big1" begins with "gpu03"."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]

"""Which GPU a rank uses."""

import socket
from collections import Counter
from typing import TypedDict

import torch
import torch.distributed as dist

from shardwright.comm.job import current_job
from shardwright.comm.rendezvous import Rendezvous
from shardwright.errors import ShardingError

ASK_FOR_CPUS = 'To run on CPUs, set CUDA_VISIBLE_DEVICES="".'


class _Claim(TypedDict):
    """What one rank reports about its GPUs."""

    rank: int
    host: str
    gpus: list[str]  # by UUID, since Slurm can show each task its own GPU as number 0
    index: int
    is_chosen: bool  # by the user, beyond doubt
    local_rank: int | None
    fault: str | None


def current_gpu() -> torch.device:
    """This rank's GPU, made current. Call it before anything else that initialises CUDA: torch
    takes an initialised CUDA to mean that the device was chosen, and leaves all ranks on GPU 0."""
    if bound := _bound_gpu():
        torch.cuda.set_device(bound)
    elif not torch.cuda.is_initialized():
        torch.cuda.set_device(_default_index())
    return torch.device("cuda", torch.cuda.current_device())


def claim_gpu(ranks: Rendezvous) -> torch.device | None:
    """All members call this. Gives each a GPU of its own, as NCCL needs, and makes it current.
    None if no member sees a GPU."""
    own = _Claim(
        rank=ranks.rank,
        host=socket.gethostname(),
        gpus=[],
        index=0,
        is_chosen=False,
        local_rank=None,
        fault=None,
    )
    try:
        if has_gpu():
            index, count = current_gpu().index, torch.cuda.device_count()
            own["gpus"] = [str(torch.cuda.get_device_properties(i).uuid) for i in range(count)]
            own["index"], own["local_rank"] = index, current_job().local_rank
            own["is_chosen"] = bool(_bound_gpu()) or index not in (0, _default_index())
            if own["local_rank"] is None and len(ranks.members) < ranks.world_size:
                own["local_rank"] = ranks.rank  # counting members would miss the host's other ranks
    except (ShardingError, RuntimeError) as error:
        own["fault"] = str(error)
    chosen = ranks.decide("their GPUs", own, _assign)
    if chosen is None:
        return None
    torch.cuda.set_device(chosen)
    return torch.device("cuda", chosen)


def has_gpu() -> bool:
    """Refuses GPUs that CUDA cannot start on, where torch only warns."""
    if not torch.cuda.is_available() and torch.cuda.device_count():
        raise ShardingError(
            "This machine has GPUs, but CUDA cannot start. Check that the driver suits this build "
            f"of torch. {ASK_FOR_CPUS}"
        )
    return torch.cuda.is_available()


def _bound_gpu() -> torch.device | None:
    world = dist.group.WORLD
    return world.bound_device_id if world else None


def _default_index() -> int:
    local_rank = current_job().local_rank
    if local_rank is None:
        local_rank = dist.get_rank() if dist.is_initialized() else 0
    return local_rank % torch.cuda.device_count()


def _assign(claims: list[_Claim]) -> list[int | None]:
    for claim in claims:
        if claim["fault"]:
            raise ShardingError(f"On rank {claim['rank']}: {claim['fault']}")
    if without := [claim for claim in claims if not claim["gpus"]]:
        if len(without) == len(claims):
            return [None] * len(claims)
        raise ShardingError(
            f"Rank {without[0]['rank']} on {without[0]['host']} sees no GPU, but others do. Give "
            f"every rank one. {ASK_FOR_CPUS}"
        )

    def gpu(claim: _Claim) -> tuple[str, str]:
        return claim["host"], claim["gpus"][claim["index"]]

    # Where ranks share a GPU that nobody chose, something initialised CUDA too early.
    crowded = {host for (host, _), users in Counter(map(gpu, claims)).items() if users > 1}
    seen: Counter[str] = Counter()
    for claim in claims:
        host, local_rank = claim["host"], claim["local_rank"]
        if host in crowded and not claim["is_chosen"]:
            claim["index"] = (seen[host] if local_rank is None else local_rank) % len(claim["gpus"])
        seen[host] += 1
    owners: dict[tuple[str, str], int] = {}
    for claim in claims:
        if (owner := owners.setdefault(gpu(claim), claim["rank"])) != claim["rank"]:
            raise ShardingError(
                f"Ranks {owner} and {claim['rank']} would share a GPU, which NCCL refuses: "
                f"{claim['host']} runs {seen[claim['host']]} ranks, and rank {claim['rank']} sees "
                f"{len(claim['gpus'])} GPU(s). Start one rank for each GPU, and set no two to the "
                f"same device. {ASK_FOR_CPUS}"
            )
    return [claim["index"] for claim in claims]

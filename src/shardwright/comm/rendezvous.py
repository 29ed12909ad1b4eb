"""Decisions that ranks take through the store, since they come before any connection."""

import hashlib
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch.distributed as dist

from shardwright.comm.job import Job, master_address
from shardwright.errors import ShardingError
from shardwright.torch_private.distributed import world_store, world_timeout

Facts = TypeVar("Facts")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Rendezvous:
    """Some ranks, and the store through which they reach one another."""

    store: dist.Store
    members: Sequence[int]
    rank: int
    world_size: int
    timeout: timedelta = dist.constants.default_pg_timeout

    @classmethod
    def of_job(cls, job: Job) -> "Rendezvous":
        """For all ranks, before there is a process group."""
        if job.world_size == 1:
            return cls(dist.HashStore(), [0], 0, 1)
        host, port = master_address(job)
        url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        try:
            store, _, _ = next(dist.rendezvous(url, job.rank, job.world_size))
        except RuntimeError as error:
            raise ShardingError(
                f"Rank {job.rank} of {job.world_size} could not meet the others at {host}:{port}. "
                "Set MASTER_ADDR to an address of rank 0's host that all can reach, and "
                f"MASTER_PORT to a port that is free there. ({error})"
            ) from error
        return cls(store, range(job.world_size), job.rank, job.world_size)

    @classmethod
    def among(cls, members: Sequence[int]) -> "Rendezvous":
        return cls(world_store(), members, dist.get_rank(), dist.get_world_size(), world_timeout())

    @property
    def name(self) -> str:
        """The same on all members, whatever else each has done."""
        return "shardwright-" + hashlib.sha256(repr(list(self.members)).encode()).hexdigest()[:32]

    def decide(
        self, topic: str, own: Facts, choose: Callable[[list[Facts]], list[Answer]]
    ) -> Answer:
        """All members call this. The first runs `choose` on the facts of all, and each gets its
        own answer or the error. Facts and answers travel as JSON."""
        store = dist.PrefixStore(f"{self.name}/{topic}", self.store)
        is_first = self.rank == self.members[0]
        try:
            store.set(f"facts/{self.rank}", json.dumps(own))
            if is_first:
                self._answer_all(store, choose)
            [(answer, fault)] = self._take(store, [f"answer/{self.rank}"])
            if fault:  # the store may live in the first rank, so it stays until all have heard
                store.set(f"heard/{self.rank}", "0")
                self._take(store, [f"heard/{member}" for member in self.members if is_first])
        except RuntimeError as error:
            raise ShardingError(
                f"Rank {self.rank} waited for the others to choose {topic}, but one has ended or "
                f"did not come in {self.timeout.total_seconds():g} s. Every rank must make the "
                f"same calls. ({error})"
            ) from error
        if fault:
            raise ShardingError(fault)
        return answer

    def _answer_all(self, store: dist.Store, choose: Callable[[list[Facts]], list[Answer]]) -> None:
        facts = self._take(store, [f"facts/{member}" for member in self.members])
        try:
            replies = [json.dumps((answer, None)) for answer in choose(facts)]
        except ShardingError as error:
            replies = [json.dumps((None, str(error)))] * len(facts)
        keys = [f"answer/{member}" for member in self.members]
        store.multi_set(keys, replies)  # type: ignore[attr-defined]

    def _take(self, store: dist.Store, keys: list[str]) -> list:
        """Removes what it reads, so that neither a later round nor a restarted job finds it."""
        if not keys:
            return []
        store.wait(keys, self.timeout)
        values = store.multi_get(keys)
        for key in keys:
            store.delete_key(key)
        return [json.loads(value) for value in values]

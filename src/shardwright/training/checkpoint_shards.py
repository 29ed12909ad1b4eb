"""Writes tensors in the format of `torch.distributed.checkpoint` (DCP), one phase at a time.

`dcp.save` reads the default process group while it runs. If that group has been destroyed, it
writes one rank's shards as a full checkpoint. Here only `ShardWriter.plan` uses a process group.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from shardwright.comm.control import ControlGroup
from shardwright.errors import ShardingError
from shardwright.training.checkpoint_coverage import check_save_complete, find_coverage_gap


class _HostCopyPlanner(dcp.DefaultSavePlanner):
    """Gives DCP's writer the host copies of the shards, and references no device tensor."""

    def __init__(self, copies: dict[MetadataIndex, Tensor]) -> None:
        super().__init__()
        self._copies = copies

    def resolve_data(self, write_item: WriteItem) -> Tensor:
        return self._copies.pop(write_item.index)


class ShardWriter:
    """Writes one rank's shards to `directory`, and on rank 0 the metadata of all ranks' shards."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        # With copy-ahead, DCP synchronizes the thread's current device: GPU 0 in a new thread.
        self._storage = dcp.FileSystemWriter(directory, per_thread_copy_ahead=0)
        self._planner = dcp.DefaultSavePlanner()
        self._plan = SavePlan([])
        self._metadata = dcp.Metadata({})
        self._keys: list[str] = []

    def plan(self, tensors: dict[str, Tensor], control: ControlGroup) -> None:
        """Assigns each shard to one rank, and raises unless the shards cover `tensors`.

        All ranks of `control` call this.
        """
        self._keys = list(tensors)

        def create_local_plan() -> SavePlan:
            self._storage.set_up_storage_writer(control.is_first)
            self._planner.set_up_planner(dict(tensors), is_coordinator=control.is_first)
            plan = self._planner.create_local_plan()
            # Unsharded tensors are rank 0's: with local batches, buffers differ between ranks.
            items = [x for x in plan.items if control.is_first or x.type is WriteItemType.SHARD]
            return replace(plan, items=items)

        def create_global_plan() -> list[SavePlan] | None:
            if local_plans is None:
                return None
            plans, self._metadata = self._planner.create_global_plan(local_plans)
            if gap := find_coverage_gap(self._metadata, self._keys):
                raise ShardingError(
                    f"save_checkpoint: the checkpoint would be incomplete: {gap}. `model` must be "
                    "sharded by shardwright, on the ranks that hold all shards of its tensors "
                    "and of those in `extra`."
                )
            return self._storage.prepare_global_plan(plans)

        local_plans = _gather_plans(control.raise_on_all(create_local_plan), control)
        self._plan = _scatter_plans(control.raise_on_all(create_global_plan), control)

    def copy_to_host(self) -> None:
        """Copies this rank's shards, so that training can modify them before `write_shards`."""
        copies = {}
        for item in self._plan.items:
            shard = self._planner.resolve_data(item)
            assert isinstance(shard, Tensor)
            copies[item.index] = shard.detach().to("cpu", copy=True)
        self._planner = _HostCopyPlanner(copies)

    def write_shards(self) -> list[WriteResult]:
        """Writes and syncs this rank's shards, and returns their locations."""
        try:
            return self._storage.write_data(self._plan, self._planner).wait()
        finally:
            self._planner = _HostCopyPlanner({})  # a stored exception must not retain the copies

    def write_metadata(self, results: Sequence[list[WriteResult]]) -> None:
        """Writes the metadata from all ranks' `results`, and checks it as a load would."""
        self._storage.finish(self._metadata, list(results))
        written_metadata = dcp.FileSystemReader(self._directory).read_metadata()
        check_save_complete(self._directory, written_metadata, self._keys)


def _gather_plans(plan: SavePlan, control: ControlGroup) -> list[SavePlan] | None:
    """Returns all ranks' plans on rank 0, and None on the other ranks."""
    plans = [plan] * control.size if control.is_first else None
    if control.size > 1:
        dist.gather_object(plan, plans, control.members[0], control.process_group)
    return plans


def _scatter_plans(plans: list[SavePlan] | None, control: ControlGroup) -> SavePlan:
    output = [plans[0] if plans else SavePlan([])]
    if control.size > 1:
        dist.scatter_object_list(output, plans, control.members[0], control.process_group)
    return output[0]

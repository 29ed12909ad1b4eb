"""Trains a PyTorch model written for one device on many, with the same numbers."""

from shardwright import collectives
from shardwright.comm.flags import reduce_flag
from shardwright.comm.job import is_launched
from shardwright.comm.launch import launch
from shardwright.comm.meshes import init_mesh
from shardwright.compat.autoparallel import AutoParallel, autoparallel_backend
from shardwright.compat.input_reshard import input_reshard
from shardwright.compat.multihead_attention import TensorParallelMultiheadAttention
from shardwright.compat.tensor_parallel import (
    ColwiseParallel,
    PairwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from shardwright.errors import ShardingError
from shardwright.ir.experts import mix_experts
from shardwright.manual.context_parallel import context_parallel, context_parallel_unshard
from shardwright.manual.local_map import local_map, with_sharding_constraint
from shardwright.model.parallelize import parallelize, plan_of
from shardwright.model.planning import plan
from shardwright.planner.cluster import Cluster
from shardwright.plans.plan import Plan
from shardwright.rules import register_rule
from shardwright.training import save_pretrained as _save_pretrained  # noqa: F401  (it registers itself)
from shardwright.training.accumulation import no_sync
from shardwright.training.checkpoint import load_checkpoint, save_checkpoint
from shardwright.training.data import data_shard, gather, join_batch
from shardwright.training.export import export
from shardwright.training.materialize import materialize
from shardwright.training.measure import measure
from shardwright.verification.verify import verify

__all__ = [
    "AutoParallel",
    "Cluster",
    "ColwiseParallel",
    "PairwiseParallel",
    "Plan",
    "RowwiseParallel",
    "SequenceParallel",
    "ShardingError",
    "TensorParallelMultiheadAttention",
    "autoparallel_backend",
    "collectives",
    "context_parallel",
    "context_parallel_unshard",
    "data_shard",
    "export",
    "gather",
    "init_mesh",
    "input_reshard",
    "is_launched",
    "join_batch",
    "launch",
    "load_checkpoint",
    "local_map",
    "materialize",
    "measure",
    "mix_experts",
    "no_sync",
    "parallelize",
    "parallelize_module",
    "plan",
    "plan_of",
    "reduce_flag",
    "register_rule",
    "save_checkpoint",
    "verify",
    "with_sharding_constraint",
]

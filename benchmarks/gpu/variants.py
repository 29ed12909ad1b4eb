"""Builds each variant on the meta device, so that no GPU memory is needed until `materialize`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from fake_group import init_fake_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import parallel
from workloads import IGNORE_INDEX, Batch, Workload, build_meta_model, initialize_parameters

POLICY = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
MAX_PACKED_LENGTH = 2048


class Variant(NamedTuple):
    model: torch.nn.Module
    materialize: Callable[[], list[Batch]]  # allocates the parameters and returns the batches
    plan: Any = None
    loss_scale: int = 1  # stands for the loss's sum over ranks, which the fake group omits


def pack_batch(batch: Batch) -> Batch:
    """Removes the padding, as a padding-free collator does."""
    mask = batch["attention_mask"].bool()
    positions = torch.arange(mask.shape[1]).expand_as(mask)
    return {
        "input_ids": batch["input_ids"][mask][None],
        "labels": batch["labels"][mask][None],
        "position_ids": positions[mask][None],
        "sequence_offsets": F.pad(mask.sum(1).cumsum(0), (1, 0)).int(),
    }


def attend_packed(module, query, key, value, mask, *, scaling, sequence_offsets, **_):
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    offsets, limit = sequence_offsets, MAX_PACKED_LENGTH
    output = torch.ops.aten._flash_attention_forward(
        query, key, value, offsets, offsets, limit, limit, 0.0, True, False, scale=scaling
    )[0]
    return output[None], None


def compute_head_loss(hidden, weight, targets):
    return F.cross_entropy(F.linear(hidden, weight).float(), targets)


class CompiledLoss(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, dynamic: bool | None) -> None:
        super().__init__()
        self.model, self.compute_loss = model, torch.compile(compute_head_loss, dynamic=dynamic)

    def forward(self, labelled_indices, targets, **inputs):
        hidden = self.model.model(**inputs).last_hidden_state.flatten(0, 1)
        hidden = hidden.index_select(0, labelled_indices)
        return {"loss": self.compute_loss(hidden, self.model.lm_head.weight, targets)}


def select_labelled_tokens(batch: Batch) -> Batch:
    inputs = dict(batch)
    targets = F.pad(inputs.pop("labels")[:, 1:], (0, 1), value=IGNORE_INDEX).flatten()
    is_labelled = targets != IGNORE_INDEX
    is_dense = is_labelled.float().mean() > 0.99
    indices = torch.arange(len(targets)) if is_dense else is_labelled.nonzero()[:, 0]
    return inputs | {"labelled_indices": indices, "targets": targets[indices]}


def apply_tensor_parallel(model: torch.nn.Module, mesh) -> None:
    styles = {f"self_attn.{x}_proj": parallel.ColwiseParallel() for x in "qkv"}
    styles |= {f"mlp.{x}_proj": parallel.ColwiseParallel() for x in ("gate", "up")}
    styles |= {x: parallel.RowwiseParallel() for x in ("self_attn.o_proj", "mlp.down_proj")}
    for block in model.model.layers:
        parallel.parallelize_module(block, mesh, styles)
    # With a vocabulary-parallel loss, a rank's LM head costs what one of this size does.
    config = model.config
    config.vocab_size //= mesh.size()
    options = {"dtype": model.lm_head.weight.dtype, "device": "meta"}
    model.lm_head = torch.nn.Linear(config.hidden_size, config.vocab_size, False, **options)
    model.model.embed_tokens = torch.nn.Embedding(config.vocab_size, config.hidden_size, **options)


def build_peer(
    workload: Workload, features: set[str], batches: list[Batch], device: str
) -> Variant:
    mesh = init_fake_mesh(device, workload.world_size) if workload.parallelism else None
    if "liger" in features:
        from liger_kernel.transformers.monkey_patch import _apply_liger_kernel

        _apply_liger_kernel(workload.model_type)
    root = model = build_meta_model(workload)
    blocks = model.model.layers
    if workload.parallelism == "tensor":
        apply_tensor_parallel(model, mesh)
    if "ckpt" in features:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if "packed" in features:
        transformers.AttentionInterface.register("packed", attend_packed)
        model.config._attn_implementation = "packed"
        batches = [pack_batch(batch) for batch in batches]
    if "float8" in features:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        config = Float8LinearConfig(pad_inner_dim=workload.is_padded)
        convert_to_float8_training(blocks, config=config)
    if "compile" in features:
        if hasattr(model.config, "num_experts"):  # what "auto" selects, without a device query
            model.set_experts_implementation("grouped_mm")
        for block in blocks:
            block.compile(dynamic=None)
        root = CompiledLoss(model, dynamic=None if workload.is_padded else False)
        batches = [select_labelled_tokens(batch) for batch in batches]
    if workload.parallelism == "fsdp":
        for module in (*blocks, root):
            fully_shard(module, mesh=mesh, mp_policy=POLICY)

    def materialize() -> list[Batch]:
        model.to_empty(device=device).init_weights()  # also ties weights and computes buffers
        initialize_parameters(model)
        return [{key: x.to(device) for key, x in batch.items()} for batch in batches]

    return Variant(root, materialize)


def build_ours(
    workload: Workload, features: set[str], batches: list[Batch], device: str
) -> Variant:
    options: dict[str, Any] = {"compile": False} if "eager" in features else {}
    if workload.parallelism:
        options["mesh"] = init_fake_mesh(device, workload.world_size)
        options["roles"] = {"ranks": workload.parallelism}
    if workload.parallelism == "fsdp":  # every rank passes the global batch
        options["mp_policy"] = POLICY
        batches = [{k: x.repeat(workload.world_size, 1) for k, x in b.items()} for b in batches]
    import shardwright as sw

    if not workload.parallelism:
        options["cluster"] = sw.Cluster.detect()
    model = build_meta_model(workload)
    sw.parallelize(model, kwargs=batches[0], outputs="loss", **options)

    def materialize() -> list[Batch]:
        sw.materialize(model)
        initialize_parameters(model)
        return batches

    loss_scale = workload.world_size if workload.parallelism == "fsdp" else 1
    return Variant(model, materialize, sw.plan_of(model), loss_scale)

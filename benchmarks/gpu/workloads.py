"""Models and batches of the GPU benchmark. Weights are random, and shapes are as published."""

import zlib
from dataclasses import dataclass, replace

import torch
import transformers
from torch.distributed.tensor import DTensor

IGNORE_INDEX = -100
Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Workload:
    model_type: str
    config: dict
    batch_size: int  # sequences per data-parallel rank
    sequence_length: int  # the median, if `is_padded`
    cache_pass_gib: int  # GPU memory reserved for the model of `truncate_layers`
    is_padded: bool = False
    lora_rank: int = 0
    parallelism: str = ""  # "fsdp" or "tensor": runs as rank 0 of `world_size`, with no traffic
    world_size: int = 1

    @property
    def parameter_dtype(self) -> torch.dtype:
        return torch.float32 if self.parallelism == "fsdp" else torch.bfloat16

    def truncate_layers(self) -> "Workload":
        """Returns a two-layer workload, whose blocks compile to the same kernels."""
        return replace(self, config=self.config | {"num_hidden_layers": 2})

    def shrink_to_toy_size(self) -> "Workload":
        sizes = {
            "hidden_size": 128,
            "intermediate_size": 256,
            "num_attention_heads": 8,
            "num_key_value_heads": 8 if self.parallelism == "tensor" else 2,
            "head_dim": 16,
            "vocab_size": 512,
            "num_experts": 16,
            "moe_intermediate_size": 32,
        }
        config = {key: sizes.get(key, x) for key, x in self.truncate_layers().config.items()}
        return replace(self, config=config, sequence_length=32, cache_pass_gib=2)


def describe_decoder(hidden, intermediate, layers, heads, kv_heads, vocab_size, **extra) -> dict:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab_size,
        "max_position_embeddings": 1 << 17,
        "use_cache": False,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **extra,
    }


LLAMA_8B = describe_decoder(4096, 14336, 32, 32, 8, 128256)
LLAMA_1B = describe_decoder(2048, 8192, 16, 32, 8, 128256, tie_word_embeddings=True)
SMOLLM_135M = describe_decoder(576, 1536, 30, 9, 3, 49152, tie_word_embeddings=True)
QWEN3_30B_A3B_4_LAYERS = describe_decoder(2048, 6144, 4, 32, 4, 151936) | {
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}

WORKLOADS = {
    "fsdp_8b": Workload("llama", LLAMA_8B, 1, 8192, 16, parallelism="fsdp", world_size=8),
    "tensor_8b": Workload("llama", LLAMA_8B, 1, 8192, 5, parallelism="tensor", world_size=8),
    "chat_1b": Workload("llama", LLAMA_1B, 16, 400, 8, is_padded=True),
    "lora_8b": Workload("llama", LLAMA_8B, 4, 400, 7, is_padded=True, lora_rank=16),
    "moe": Workload("qwen3_moe", QWEN3_30B_A3B_4_LAYERS, 2, 4096, 14),
    "small": Workload("llama", SMOLLM_135M, 8, 512, 3),
}


def build_meta_model(workload: Workload) -> torch.nn.Module:
    config = transformers.AutoConfig.for_model(workload.model_type, **workload.config)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=workload.parameter_dtype
        )
        if workload.lora_rank:
            import peft

            lora = peft.LoraConfig(r=workload.lora_rank, target_modules="all-linear")
            peft.get_peft_model(model, lora, autocast_adapter_dtype=False)
    return model.train()


@torch.no_grad()
def initialize_parameters(model: torch.nn.Module) -> None:
    """Seeds each local shard by its name, so that variants with equal shards have equal losses."""
    for name, parameter in model.named_parameters():
        shard = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        torch.manual_seed(zlib.crc32(name.encode()))
        if shard.ndim == 1:
            shard.fill_(1)
        else:
            shard.normal_(std=0.02)


def make_batches(workload: Workload, count: int) -> list[Batch]:
    """Padded batches have log-normal lengths (sigma 0.7), and no labels on their first third."""
    batches = []
    for seed in range(count):
        generator = torch.Generator().manual_seed(seed)
        lengths = torch.full((workload.batch_size, 1), workload.sequence_length)
        if workload.is_padded:
            lengths = lengths * (0.7 * torch.randn(lengths.shape, generator=generator)).exp()
            lengths = lengths.long().clamp(8, 4 * workload.sequence_length)
        positions = torch.arange(int(lengths.max()))
        mask = positions < lengths
        # Token ids stay in rank 0's shard of the vocabulary, since no other rank sends embeddings.
        id_limit = workload.config["vocab_size"] // workload.world_size
        input_ids = torch.randint(3, id_limit, mask.shape, generator=generator) * mask
        batch = {"input_ids": input_ids, "labels": input_ids.clone()}
        if workload.is_padded:
            batch["attention_mask"] = mask.long()
            batch["labels"] = input_ids.where(mask & (positions >= lengths // 3), IGNORE_INDEX)
        batches.append(batch)
    return batches

"""Mixtures of experts at toy sizes."""

import torch
import torch.nn.functional as F
import transformers as hf
import zoo
from torch import nn

import shardwright as sw

ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "initializer_range": 0.2}


def qwen(**changes):
    return zoo.causal(hf.Qwen3MoeConfig, **ROUTED | {"num_experts": 5, "head_dim": 8} | changes)


def with_shared_experts():
    sizes = {"num_experts": 4, "shared_expert_intermediate_size": 24}
    return zoo.causal(hf.Qwen2MoeConfig, **ROUTED | sizes)


def deepseek():
    sizes = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
    sizes |= {"v_head_dim": 4, "num_key_value_heads": 6, "first_k_dense_replace": 0}
    return zoo.causal(
        hf.DeepseekV3Config, **ROUTED | sizes, n_routed_experts=8, n_group=2, topk_group=1
    )


def gpt_oss():
    sizes = {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 8, "sliding_window": 4}
    return zoo.causal(hf.GptOssConfig, **sizes, initializer_range=0.2)


def balanced_text():
    return zoo.padded_text() | {"output_router_logits": True}


def swiglu(x, gate, up, down):
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


class Mixture(nn.Module):
    def __init__(self, expert=swiglu, experts=4, top_k=2, width=8, inner=16):
        super().__init__()
        self.expert, self.top_k, self.router = expert, top_k, nn.Linear(width, experts)
        self.gate, self.up = (nn.Parameter(torch.randn(experts, inner, width) / 4) for _ in "ab")
        self.down = nn.Parameter(torch.randn(experts, width, inner) / 4)

    def route(self, x):
        return self.router(x).softmax(-1).topk(self.top_k)

    def forward(self, x):
        weights, index = self.route(x)
        return x + sw.mix_experts(self.expert, x, index, weights, self.gate, self.up, self.down)


class Stack(nn.Module):
    def __init__(self, *args, layers=2, kind=Mixture, favoured=0, **kwargs):
        """Every token prefers the first `favoured` experts."""
        super().__init__()
        self.layers = nn.Sequential(*(kind(*args, **kwargs) for _ in range(layers)))
        for layer in self.layers:
            layer.router.bias.data[:favoured] += 8

    def forward(self, x):
        return self.layers(x).square().mean()


def rows(batch=5, tokens=7, width=8):
    return {"x": torch.randn(batch, tokens, width)}


def how_experts_are_split(plan):
    found = (one.by_axis for one in plan.modules if any("experts" in how for how in one.by_axis))
    return next(found, None)

"""Stock models for the benchmarks."""

from functools import partial

import torch
import torch.nn.functional as F
import transformers
from torch import nn
from transformers.modeling_outputs import CausalLMOutput

transformers.logging.set_verbosity_error()

# width, MLP width, layers, heads, KV heads
LLAMA_3 = {
    "8B": (4096, 14336, 32, 32, 8),
    "70B": (8192, 28672, 80, 64, 8),
    "405B": (16384, 53248, 126, 128, 8),
}


def llama(width, mlp, layers, heads, kv_heads, vocabulary=128256, dtype=torch.float32):
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        max_position_embeddings=1 << 20,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def small_llama(width, layers):
    return llama(width, width * 11 // 4, layers, 8, 4, 2048)


def gpt2(width, layers):
    sizes = {"n_embd": width, "n_layer": layers, "n_head": width // 64, "vocab_size": 4099}
    config = transformers.GPT2Config(
        **sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False
    )
    return transformers.GPT2LMHeadModel(config)


def bert(width, layers):
    config = transformers.BertConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        vocab_size=3001,
        hidden_dropout_prob=0,
        attention_probs_dropout_prob=0,
    )
    return transformers.BertForMaskedLM(config)


def mixtral(width, layers):
    config = transformers.MixtralConfig(
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=width // 64,
        num_key_value_heads=2,
        num_local_experts=4,
        vocab_size=2048,
        use_cache=False,
    )
    return transformers.MixtralForCausalLM(config)


def text(rows, tokens, device="cpu"):
    ids = (torch.arange(rows * tokens, device=device) * 7919 % 2048).view(rows, tokens)
    return {"input_ids": ids, "labels": ids}


def chat(seed, rows, median, vocabulary):
    """Log-normal lengths, padded to the longest. The first third of each row has no labels."""
    generator = torch.Generator().manual_seed(seed)
    ends = (median * (0.7 * torch.randn(rows, 1, generator=generator)).exp()).long().clamp(min=4)
    steps = torch.arange(int(ends.max()))
    ids = torch.randint(1, vocabulary, (rows, len(steps)), generator=generator) * (steps < ends)
    labels = ids.where((steps >= ends // 3) & (steps < ends), -100)
    return {"input_ids": ids, "attention_mask": (steps < ends).long(), "labels": labels}


def linear_attention(width, layers):
    """A Qwen3.5, in which three layers of four scan their tokens in chunks."""
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": 2, "head_dim": 64}
    heads |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    return transformers.Qwen3_5ForCausalLM(
        transformers.Qwen3_5TextConfig(**sizes, **heads, vocab_size=2048)
    )


def vision_language(width, layers):
    """A Qwen2.5-VL."""
    sizes = {"hidden_size": width, "intermediate_size": 3 * width}
    rope = {"rope_type": "default", "mrope_section": [8, 12, 12], "rope_theta": 1e4}
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": 2, "rope_parameters": rope}
    vision = {"depth": layers, "num_heads": width // 64, "out_hidden_size": width}
    config = transformers.Qwen2_5_VLConfig(
        text_config=sizes | heads | {"num_hidden_layers": layers, "vocab_size": 2048},
        vision_config=sizes | vision | {"fullatt_block_indexes": [layers - 1]},
        image_token_id=0,
        vision_start_token_id=1,
        video_token_id=2,
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def pictures(draw):
    """Four rows of text, of which two to four start with an image of 112 to 336 pixels a side."""
    sides = [
        [1, 2 * draw.randint(4, 12), 2 * draw.randint(4, 12)] for _ in range(draw.randint(2, 4))
    ]
    grid, ids = torch.tensor(sides), torch.randint(3, 2048, (4, draw.randint(160, 320)))
    for row, patches in enumerate(grid.prod(1).tolist()):
        ids[row, 0], ids[row, 1 : 1 + patches // 4] = 1, 0
    return {
        "input_ids": ids,
        "labels": ids.masked_fill(ids == 0, -100),
        "mm_token_type_ids": (ids == 0).int(),
        "pixel_values": torch.randn(int(grid.prod(1).sum()), 3 * 2 * 14 * 14),
        "image_grid_thw": grid,
    }


class DenseBlock(nn.ModuleList):
    """Each layer reads the outputs of all before it."""

    def __init__(self, channels, layers):
        def layer(width):
            return nn.Sequential(
                *activated(width),
                nn.Conv2d(width, 128, 1, bias=False),
                *activated(128),
                nn.Conv2d(128, 32, 3, padding=1, bias=False),
            )

        super().__init__(layer(channels + 32 * index) for index in range(layers))

    def forward(self, x):
        features = [x]
        for layer in self:
            features.append(layer(torch.cat(features, 1)))
        return torch.cat(features, 1)


def activated(channels):
    return nn.BatchNorm2d(channels), nn.ReLU(inplace=True)


def densenet_121():
    """With the sizes of Huang et al., "Densely Connected Convolutional Networks" (2017)."""
    width = 64
    parts = [nn.Conv2d(3, width, 7, 2, 3, bias=False), *activated(width), nn.MaxPool2d(3, 2, 1)]
    for layers in (6, 12, 24, 16):
        parts += [DenseBlock(width, layers), *activated(width := width + 32 * layers)]
        if layers != 16:
            parts += [nn.Conv2d(width, width := width // 2, 1, bias=False), nn.AvgPool2d(2)]
    return nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 1000))


def published_mixture(name):
    """On `meta`, in bfloat16."""
    qwen = {"num_hidden_layers": 94, "num_attention_heads": 64, "moe_intermediate_size": 1536}
    mixtral = {"num_hidden_layers": 56, "num_attention_heads": 48, "intermediate_size": 16384}
    config = {
        "Mixtral-8x7B": transformers.MixtralConfig(),
        "Mixtral-8x22B": transformers.MixtralConfig(hidden_size=6144, vocab_size=32768, **mixtral),
        "Qwen3-235B": transformers.Qwen3MoeConfig(hidden_size=4096, head_dim=128, **qwen),
        "DeepSeek-V3": transformers.DeepseekV3Config(),
    }[name]
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config).bfloat16()


def _images(rows, side):
    return {"pixel_values": torch.randn(rows, 3, side, side), "labels": torch.arange(rows) % 10}


def _resnet():
    config = transformers.ResNetConfig(
        depths=[2, 2, 2, 2], hidden_sizes=[64, 128, 256, 512], layer_type="basic", num_labels=10
    )
    return partial(transformers.ResNetForImageClassification, config), _images(16, 96)


def _convnext():
    config = transformers.ConvNextConfig(
        depths=[2, 2, 4, 2], hidden_sizes=[64, 128, 256, 512], num_labels=10
    )
    return partial(transformers.ConvNextForImageClassification, config), _images(16, 96)


def _vit():
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    config = transformers.ViTConfig(**sizes, num_attention_heads=6, image_size=128, num_labels=10)
    return partial(transformers.ViTForImageClassification, config), _images(16, 128)


def _t5():
    sizes = {"d_model": 384, "d_ff": 1024, "num_layers": 3, "num_heads": 6, "vocab_size": 8192}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    batch = {"input_ids": text(8, 128)["input_ids"], "labels": text(8, 48)["labels"]}
    return partial(transformers.T5ForConditionalGeneration, config), batch


class DiffusionBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.modulation, self.qkv = nn.Linear(width, 6 * width), nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, condition):
        shift, scale, gate, *second = self.modulation(F.silu(condition))[:, None].chunk(6, 2)
        qkv = self.qkv(F.layer_norm(x, x.shape[2:]) * (1 + scale) + shift)
        attended = F.scaled_dot_product_attention(
            *qkv.unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        )
        x = x + gate * self.out(attended.transpose(1, 2).flatten(2))
        shift, scale, gate = second
        return x + gate * self.mlp(F.layer_norm(x, x.shape[2:]) * (1 + scale) + shift)


class DiffusionTransformer(nn.Module):
    """After Peebles and Xie, "Scalable Diffusion Models with Transformers" (2023)."""

    def __init__(self, width, layers):
        super().__init__()
        self.patches, self.steps = nn.Conv2d(4, width, 2, 2), nn.Embedding(1000, width)
        self.blocks = nn.ModuleList(DiffusionBlock(width) for _ in range(layers))
        self.head = nn.Linear(width, 16)

    def forward(self, latents, step, noise):
        x, condition = self.patches(latents).flatten(2).mT, self.steps(step)
        for block in self.blocks:
            x = block(x, condition)
        return CausalLMOutput(loss=F.mse_loss(self.head(x), noise))


def _dit():
    batch = {"latents": torch.randn(8, 4, 24, 24), "noise": torch.randn(8, 144, 16)}
    return partial(DiffusionTransformer, 384, 5), batch | {"step": torch.arange(8)}


def _lora():
    import peft  # the GPU benchmarks do without it

    config = peft.LoraConfig(r=8, target_modules="all-linear")
    return lambda: peft.get_peft_model(small_llama(512, 6), config), text(8, 128)


OTHERS = {
    "resnet": _resnet,
    "convnext": _convnext,
    "t5": _t5,
    "vit": _vit,
    "dit": _dit,
    "lora": _lora,
}

"""Stock models at toy sizes, chosen so that little divides evenly."""

import torch
import transformers as hf
from torch import nn

VOCAB = 53
DECODER = {
    "hidden_size": 48,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": VOCAB,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ENCODER = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "hidden_dropout_prob": 0.0,
    "attention_probs_dropout_prob": 0.0,
}


def text(batch=3, tokens=11):
    ids = torch.randint(3, VOCAB, (batch, tokens))
    return {"input_ids": ids, "labels": ids.clone()}


def padded_text(batch=3, tokens=11):
    ids = torch.randint(3, VOCAB, (batch, tokens))
    mask = torch.arange(tokens) < torch.randint(2, tokens + 1, (batch, 1))
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}


def chat(lengths=(14, 9, 8, 2, 3, 2), left=False, mask=True):
    """The first third of each sequence has no labels."""
    steps, ends = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    steps = steps - (max(lengths) - ends) * left
    ids, real = (
        torch.randint(3, VOCAB, (len(lengths), max(lengths))),
        (steps >= 0) & (steps < ends),
    )
    batch = {"input_ids": ids * real, "labels": ids.where(real & (steps > ends // 3), -100)}
    return batch | {"attention_mask": real.long()} if mask else batch


def images():
    return {"pixel_values": torch.randn(3, 3, 24, 24), "labels": torch.randint(0, 2, (3,))}


def causal(config, **changes):
    return hf.AutoModelForCausalLM.from_config(config(**DECODER | changes))


def llama(**changes):
    return causal(hf.LlamaConfig, **changes)


def lora_on(model):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    return peft.get_peft_model(model, config)


def gpt2():
    sizes = {"n_embd": 24, "n_layer": 2, "n_head": 4, "n_positions": 32, "vocab_size": VOCAB}
    return hf.GPT2LMHeadModel(
        hf.GPT2Config(
            **sizes, bos_token_id=1, eos_token_id=2, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
        )
    )


def phi3():
    return causal(hf.Phi3Config)


def t5():
    sizes = {"d_model": 24, "d_kv": 8, "d_ff": 40, "num_layers": 3, "num_heads": 3}
    config = hf.T5Config(**sizes, vocab_size=VOCAB, dropout_rate=0.0, decoder_start_token_id=0)
    return hf.T5ForConditionalGeneration(config)


def bart():
    each = {"layers": 2, "attention_heads": 3, "ffn_dim": 40}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in each.items()}
    config = hf.BartConfig(d_model=24, vocab_size=VOCAB, dropout=0.0, **sizes)
    return hf.BartForConditionalGeneration(config)


def resnet():
    config = hf.ResNetConfig(embedding_size=6, hidden_sizes=[8, 12], depths=[1, 1])
    return hf.ResNetForImageClassification(config).double()


def linear_attention():
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
    widths = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "head_dim": 8}
    kinds = ["linear_attention", "full_attention"]
    return causal(hf.Qwen3_5TextConfig, **heads, **widths, num_hidden_layers=2, layer_types=kinds)


def state_space():
    sizes = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "state_size": 8, "n_groups": 2}
    config = hf.Mamba2Config(**sizes, num_hidden_layers=2, vocab_size=VOCAB, chunk_size=16)
    return hf.Mamba2ForCausalLM(config)


def vision_language():
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "rope_theta": 1e4}
    text = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    }
    text |= {"vocab_size": VOCAB, "num_hidden_layers": 2, "rope_parameters": rope}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    vision |= {"depth": 2, "patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]}
    tokens = {"image_token_id": 0, "vision_start_token_id": 1, "video_token_id": 2}
    config = hf.Qwen2_5_VLConfig(text_config=text, vision_config=vision, **tokens)
    return hf.Qwen2_5_VLForConditionalGeneration(config)


def pictures():
    """For `vision_language`: two or three images of random shapes, one in a row."""
    grid = 2 * torch.randint(1, 4, (int(torch.randint(2, 4, ())), 3))
    grid[:, 0], ids = 1, torch.randint(3, VOCAB, (4, int(torch.randint(12, 20, ()))))
    for row, patches in enumerate(grid.prod(1).tolist()):
        ids[row, 0], ids[row, 1 : 1 + patches // 4] = 1, 0
    images = {"pixel_values": torch.randn(int(grid.prod(1).sum()), 24), "image_grid_thw": grid}
    return images | {
        "input_ids": ids,
        "labels": ids.masked_fill(ids == 0, -100),
        "mm_token_type_ids": (ids == 0).int(),
    }


MODELS = {
    "llama": (llama, text),
    "gpt2": (gpt2, padded_text),
    "phi3": (phi3, padded_text),
    "mistral": (lambda: causal(hf.MistralConfig, sliding_window=4), text),
    "gemma2": (lambda: causal(hf.Gemma2Config, head_dim=8), padded_text),
    "mixtral": (lambda: causal(hf.MixtralConfig, num_local_experts=3), text),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**ENCODER, vocab_size=VOCAB)), padded_text),
    "t5": (t5, padded_text),
    "bart": (bart, padded_text),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**ENCODER, image_size=24, patch_size=8)),
        images,
    ),
    "resnet": (resnet, lambda: images() | {"pixel_values": torch.randn(3, 3, 40, 40).double()}),
    "transformer": (
        lambda: nn.Transformer(24, 3, 2, 2, 40, dropout=0.0, batch_first=True),
        lambda: {"src": torch.randn(3, 7, 24), "tgt": torch.randn(3, 5, 24)},
    ),
}

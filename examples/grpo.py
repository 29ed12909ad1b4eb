"""Group relative policy optimisation: a small Llama learns to answer with even tokens.

Each step samples several answers to each prompt from the sharded model, and trains on those that
did better than their group. The method is from Shao et al., "DeepSeekMath" (2024).

    python examples/grpo.py --ranks 2
"""

import argparse
import copy

import torch
import transformers

import shardwright as sw

VOCABULARY, PROMPTS, GROUP, PROMPT_TOKENS, ANSWER_TOKENS = 32, 4, 8, 4, 6
CLIP, KL_WEIGHT = 0.2, 0.02


def make_policy():
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        **sizes, num_hidden_layers=2, vocab_size=VOCABULARY, eos_token_id=None
    )
    return transformers.LlamaForCausalLM(config).double()


def reward(answers):
    return (answers % 2 == 0).double().mean(1)


def log_probabilities(model, ids):
    """Of each token of the answers."""
    logits = model(ids, use_cache=False).logits[:, PROMPT_TOKENS - 1 : -1]
    return logits.log_softmax(-1).gather(-1, ids[:, PROMPT_TOKENS:, None].to(logits.device))[..., 0]


def train(policy, steps):
    """Returns the mean reward of each step."""
    reference = copy.deepcopy(policy).requires_grad_(False)
    optimizer, rewards = torch.optim.AdamW(policy.parameters(), 3e-3), []
    for _ in range(steps):
        prompts = torch.randint(VOCABULARY, (PROMPTS, PROMPT_TOKENS)).repeat_interleave(GROUP, 0)
        ids = policy.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=ANSWER_TOKENS,
            do_sample=True,
        )
        scores = reward(ids[:, PROMPT_TOKENS:]).view(PROMPTS, GROUP)
        advantages = (scores - scores.mean(1, keepdim=True)) / (scores.std(1, keepdim=True) + 1e-4)
        advantages = advantages.view(-1, 1)
        with torch.no_grad():
            sampled, original = (log_probabilities(model, ids) for model in (policy, reference))
        for _ in range(2):
            now = log_probabilities(policy, ids)
            ratio, drift = (now - sampled).exp(), original - now
            gain = torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages)
            (KL_WEIGHT * (drift.exp() - drift - 1) - gain).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        rewards.append(scores.mean().item())
    return rewards


def run(options):
    torch.manual_seed(0)
    example = torch.zeros(PROMPTS * GROUP, PROMPT_TOKENS + ANSWER_TOKENS, dtype=torch.long)
    policy = sw.parallelize(
        make_policy(), example, {"use_cache": False}, roles={"ranks": options.role}
    )
    return train(policy, options.steps), sw.gather(policy.lm_head.weight).detach().cpu()


def parse(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, default=2, help="local ranks, without a launcher")
    parser.add_argument("--role", default="tensor")
    parser.add_argument("--steps", type=int, default=20)
    return parser.parse_args(arguments)


if __name__ == "__main__":
    options = parse()
    rewards, _ = run(options) if sw.is_launched() else sw.launch(run, options.ranks, [options])[0]
    print("mean reward by step:", " ".join(f"{one:.2f}" for one in rewards))

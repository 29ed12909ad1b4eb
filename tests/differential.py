"""Seeded random combinations of a model, a batch, sharding options and a training loop."""

import copy
import math
import random
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwright as sw

VOCAB_SIZE, HIDDEN_SIZE, HEAD_COUNT, EXPERT_COUNT, IGNORE_INDEX = 29, 8, 2, 3, -100
STEP_COUNT = 3
TOLERANCE = 1e-9  # float64, relative to the largest magnitude in the expected tensor, or to 1
ROLES = ("data", "fsdp", "tensor", "context", "expert", "pipeline", "auto")
HIDDEN_BIASES = {"lowest": torch.finfo(torch.float64).min, "large": -1e9}
# Each takes hidden states (batch, tokens, hidden) and the padding mask (batch, tokens, 1).
MIXERS = {
    "none": lambda x, _: x,
    "masked_pool": lambda x, mask: x + (x * mask).sum(1, True) / mask.sum(1, True).clamp(min=1),
    "prefix_sum": lambda x, mask: x + (x * mask).cumsum(1) / 4,
    "token_shift": lambda x, _: x + F.pad(x, (0, 0, 1, 0))[:, :-1],
    "batch_mean": lambda x, _: x - x.mean(0) / 2,
    "feature_roll": lambda x, _: x * x.roll(1, -1).sigmoid(),
    "branch": lambda x, _: x.tanh() if x.detach().square().mean() > 1 else x / 2,
    "numpy": lambda x, mask: x * (1 + float(mask.numpy().sum()) / 64),
}


@dataclass(frozen=True)
class Case:
    seed: int
    mesh: tuple[int, ...]
    roles: tuple[str, ...]
    options: dict
    layer_count: int
    visibility: str
    mask_format: str
    has_experts: bool
    mixer: str
    use_reentrant: bool | None  # None for no checkpoint
    is_tied: bool
    frozen_stride: int | None
    loss: str
    padding: str
    changes_shapes: bool
    accumulation_steps: int
    clips: bool
    evaluates: bool
    has_local_batches: bool = False

    @property
    def world_size(self):
        return math.prod(self.mesh)


def generate_case(seed):
    choose = random.Random(seed).choice
    mesh = choose([(2,), (2,), (3,), (2, 2)])
    roles = (choose(ROLES), choose([role for role in ROLES if role != "pipeline"]))[: len(mesh)]
    return Case(
        seed=seed,
        mesh=mesh,
        roles=roles,
        options={
            "outputs": choose(["all", "loss", "loss", "masked"]),
            "microbatches": choose(["auto", "auto", "auto", 2]),
            "recompute": choose(["auto", "auto", "full"]),
            "compile": choose([False] * 15 + ["aot_eager"]),
        },
        layer_count=choose([1, 2, 2]),
        visibility=choose(["causal", "causal", "full", "window"]),
        mask_format=choose(["bool", *HIDDEN_BIASES]),
        has_experts="expert" in roles or choose([False, False, True]),
        mixer=choose(["none"] * 7 + list(MIXERS)),
        use_reentrant=choose([None, None, None, False, True]),
        is_tied=choose([False, True]),
        frozen_stride=choose([None, None, 3]),
        loss=choose(["mean", "per_sample", "log_probabilities", "auxiliary"]),
        padding=choose(["left", "right", "holes", "none"]),
        changes_shapes=choose([False, False, True]),
        accumulation_steps=choose([1, 1, 2]),
        clips=choose([False, True]),
        evaluates=choose([False, False, True]),
    )


def apply_expert(rows, up, down):
    return F.linear(F.gelu(F.linear(rows, up)), down)


class Block(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.mixer, self.has_experts = MIXERS[case.mixer], case.has_experts
        self.norm, self.qkv = nn.LayerNorm(HIDDEN_SIZE), nn.Linear(HIDDEN_SIZE, 3 * HIDDEN_SIZE)
        self.projection = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        stack = (EXPERT_COUNT,) if case.has_experts else ()
        self.up = nn.Parameter(torch.randn(*stack, 12, HIDDEN_SIZE) / 3)
        self.down = nn.Parameter(torch.randn(*stack, HIDDEN_SIZE, 12) / 3)
        self.router = nn.Linear(HIDDEN_SIZE, EXPERT_COUNT) if case.has_experts else None

    def forward(self, x, attention_mask, padding_mask):
        heads = self.qkv(self.norm(x)).unflatten(-1, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*heads.unbind(), attention_mask)
        x = self.mixer(x + self.projection(attended.transpose(1, 2).flatten(2)), padding_mask)
        if not self.has_experts:
            return x + apply_expert(x, self.up, self.down)
        weights, index = self.router(x).softmax(-1).topk(2)
        return x + sw.mix_experts(apply_expert, x, index, weights, self.up, self.down)


class LanguageModel(nn.Module):
    def __init__(self, case):
        super().__init__()
        self.case, self.embedding = case, nn.Embedding(VOCAB_SIZE, HIDDEN_SIZE)
        self.blocks = nn.ModuleList(Block(case) for _ in range(case.layer_count))
        self.head = nn.Linear(HIDDEN_SIZE, VOCAB_SIZE, bias=False)
        if case.is_tied:
            self.head.weight = self.embedding.weight

    def build_attention_mask(self, is_token):
        positions = torch.arange(is_token.shape[1])
        distances, is_visible = positions[:, None] - positions, is_token[:, None, None]
        if self.case.visibility != "full":
            is_visible = is_visible & (distances >= 0)
        if self.case.visibility == "window":
            is_visible = is_visible & (distances < 3)
        if self.case.mask_format == "bool":
            return is_visible
        zero = torch.zeros((), dtype=torch.float64)
        return torch.where(is_visible, zero, HIDDEN_BIASES[self.case.mask_format])

    def forward(self, ids, is_token, labels):
        case, x = self.case, self.embedding(ids)
        masks = self.build_attention_mask(is_token), is_token[..., None]
        for block in self.blocks:
            if case.use_reentrant is None:
                x = block(x, *masks)
            else:
                x = checkpoint(block, x, *masks, use_reentrant=case.use_reentrant)
        logits, targets = self.head(x)[:, :-1], labels[:, 1:]
        is_counted = targets != IGNORE_INDEX
        if case.loss == "log_probabilities":
            chosen = logits.log_softmax(-1).gather(-1, targets.clamp(min=0)[..., None])[..., 0]
            return {"loss": -(chosen * is_counted).sum() / 8}
        if case.loss == "per_sample":
            losses = F.cross_entropy(logits.mT, targets, reduction="none")
            return {"loss": (losses.sum(1) / is_counted.sum(1).clamp(min=1)).mean()}
        outputs = {"loss": F.cross_entropy(logits.flatten(0, 1), targets.flatten())}
        if case.loss == "auxiliary":
            outputs["penalty"] = (x.square() * masks[1]).mean() / 8
        return outputs


def generate_batch(case, batch_index):
    seed = case.seed * 1000 + 100 * dist.get_rank() * case.has_local_batches
    shape_rng = random.Random(seed + batch_index * case.changes_shapes)
    shape = shape_rng.choice([2, 3, 4, 6]), shape_rng.choice([2, 5, 8])
    generator = torch.Generator().manual_seed(seed + batch_index)
    ids = torch.randint(VOCAB_SIZE, shape, generator=generator)
    lengths = torch.randint(1, shape[1] + 1, (shape[0], 1), generator=generator)
    is_token = {
        "right": torch.arange(shape[1]) < lengths,
        "left": torch.arange(shape[1]).flip(0) < lengths,
        "holes": torch.rand(shape, generator=generator) < 0.7,
        "none": torch.ones(shape, dtype=torch.bool),
    }[case.padding]
    is_counted = is_token & (torch.rand(shape, generator=generator) < 0.7)
    is_counted[0, -1] = True  # or a mean over no labels would be NaN
    return {"ids": ids, "is_token": is_token, "labels": ids.where(is_counted, IGNORE_INDEX)}


def average_gradients(parameters):
    """Does what DDP does."""
    for gradient in (parameter.grad for parameter in parameters if parameter.grad is not None):
        dist.all_reduce(gradient.div_(dist.get_world_size()))


def train_model(case, model, defer_reduction, finish_backward=lambda _: None):
    """Returns a copy of every loss, gradient and final weight, by name."""
    observed, parameters = {}, dict(model.named_parameters())
    optimizer = torch.optim.SGD(parameters.values(), lr=0.05)

    def observe(name, tensor):
        observed[name] = None if tensor is None else sw.gather(tensor.detach()).clone()

    for step in range(STEP_COUNT):
        for index in range(case.accumulation_steps):
            with defer_reduction() if index + 1 < case.accumulation_steps else nullcontext():
                loss = sum(model(**generate_batch(case, 2 * step + index)).values())
                rank_scale = 1 + dist.get_rank() * case.has_local_batches * (step == 1)
                (loss * (index + 0.5) * rank_scale).backward()
            observe(f"loss {index} of step {step}", loss)
        finish_backward(parameters.values())
        for name, parameter in parameters.items():
            observe(f"gradient of {name} in step {step}", parameter.grad)
        if case.clips:
            observe(f"norm in step {step}", nn.utils.clip_grad_norm_(parameters.values(), 0.5))
        optimizer.step()
        optimizer.zero_grad()
        if case.evaluates and step == 0:
            with torch.no_grad():
                observe("evaluation loss", model(**generate_batch(case, 99))["loss"])
    for name, parameter in parameters.items():
        observe(f"final {name}", parameter)
    return observed


def compare_with_one_process(case):
    """Runs on each rank. Returns the error message if the options are rejected, and else None."""
    torch.manual_seed(case.seed)
    model = LanguageModel(case).double()
    for parameter in (
        list(model.parameters())[1 :: case.frozen_stride] if case.frozen_stride else ()
    ):
        parameter.requires_grad_(False)
    finish_backward = [average_gradients] * case.has_local_batches
    expected = train_model(case, copy.deepcopy(model), nullcontext, *finish_backward)
    options = case.options | {"batch": "local" if case.has_local_batches else "global"}
    axes = [f"axis{index}" for index in range(len(case.mesh))]
    mesh, roles = (dict(zip(axes, values, strict=True)) for values in (case.mesh, case.roles))
    try:
        sw.parallelize(model, (), generate_batch(case, 0), mesh=mesh, roles=roles, **options)
    except sw.ShardingError as error:
        if "pipeline" in case.roles or case.options["microbatches"] != "auto":
            return str(error)
        raise
    actual = train_model(case, model, lambda: sw.no_sync(model))
    for name, tensor in expected.items():
        scale = 0 if tensor is None else max(tensor.abs().max().item(), 1)
        torch.testing.assert_close(
            actual[name],
            tensor,
            rtol=0,
            atol=TOLERANCE * scale,
            msg=lambda text, name=name: f"{name}: {text}\n{case}",
        )
    return None

"""Microbatches and stages on GPUs, beside one process."""

import mixtures
import pytest
import torch
import zoo
from on_gpu import gpu_mesh, to_gpu
from parity import assert_same_state, step_both, twins
from pool import on_gpus
from staging import train_at_random
from torch import nn


def tied():
    return zoo.llama(num_hidden_layers=4, tie_word_embeddings=True).cuda()


def on_mesh(roles):
    axes = dict(zip("ab", roles.split(), strict=False))
    return {"mesh": gpu_mesh(**dict.fromkeys(axes, 2)), "roles": axes}


def train(seed, roles):
    make = (lambda: mixtures.qwen().cuda()) if "expert" in roles else tied
    train_at_random(seed, make, lambda rows: to_gpu(zoo.padded_text(rows)), on_mesh(roles))


@pytest.mark.parametrize(
    ("seed", "roles"),
    list(enumerate(["pipeline"] * 4 + ["pipeline fsdp", "pipeline tensor", "pipeline expert"])),
)
def test_random_cuts_schedules_and_counts(seed, roles):
    on_gpus(2 ** len(roles.split()), train, seed, roles)


def overflow_and_recover():
    batch = to_gpu(zoo.text(4))
    with torch.autocast("cuda", torch.float16):
        pair = twins(tied, batch, outputs="loss", microbatches=2, **on_mesh("pipeline"))
    for one in pair:
        optimizer = torch.optim.SGD(one.parameters(), lr=0.02)
        scaler = torch.GradScaler("cuda", 2.0**40, backoff_factor=2.0**-30)
        for _ in range(2):
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = one(**batch).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() == 1024
    assert_same_state(*pair, tolerance=5e-3)  # some steps of float16's 1e-3


def test_all_stages_skip_a_step_that_overflows():
    on_gpus(2, overflow_and_recover)


def with_a_norm_at_the_end():
    def make():
        hidden = (nn.Linear(8, 8) for _ in range(4))
        return nn.Sequential(*hidden, nn.BatchNorm1d(8), nn.Linear(8, 2)).cuda()

    batch = to_gpu({"input": torch.arange(48.0).view(6, 8).sin()})
    step_both(*twins(make, batch, microbatches=2, **on_mesh("pipeline")), batch)


def test_weights_and_state_after_the_microbatches():
    on_gpus(2, with_a_norm_at_the_end)

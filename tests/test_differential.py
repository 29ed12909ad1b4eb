"""Random combinations of features give one process's losses, gradients and weights.

`DIFFERENTIAL_SEEDS=100:1100` runs the seeds from 100 to 1099 instead of the default ones.
"""

import os
from dataclasses import replace

import pytest
from differential import compare_with_one_process, generate_case
from pool import on_ranks

SEEDS = range(*map(int, os.environ.get("DIFFERENTIAL_SEEDS", "0:4").split(":")))


@pytest.mark.parametrize("seed", SEEDS)
def test_random_case_matches_one_process(seed):
    case = generate_case(seed)
    if rejection := on_ranks(case.world_size, compare_with_one_process, case)[0]:
        pytest.skip(rejection)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_case_with_local_batches_matches_mean_over_ranks(seed):
    case = replace(generate_case(seed), has_local_batches=True)
    if rejection := on_ranks(case.world_size, compare_with_one_process, case)[0]:
        pytest.skip(rejection)


def test_microbatches_under_nested_checkpoints():
    options = {"outputs": "loss", "microbatches": 2, "recompute": "full"}
    features = {"mixer": "none", "has_experts": False, "use_reentrant": False, "loss": "mean"}
    case = replace(generate_case(0), mesh=(2,), roles=("context",), options=options, **features)
    assert on_ranks(2, compare_with_one_process, case) == [None, None]

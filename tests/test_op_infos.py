"""torch's own samples of its ops, on sharded tensors and on plain ones, forward and backward.

`OP_SAMPLES=30 pytest tests/test_op_infos.py` is the longer form, and `OP_SEED` draws others.
"""

import os
import random
import warnings
from itertools import islice

import pytest
import torch
from pool import POOLS, run_in_pool
from torch import nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils._pytree import tree_leaves, tree_map_only

import shardwright as sw

SAMPLES, SEED = int(os.environ.get("OP_SAMPLES", 2)), int(os.environ.get("OP_SEED", 0))
PARTS = 4 + SAMPLES // 2  # of the ops, so that no call outlasts the pool's patience


def sharded(x, draw, like):
    """`x` in placements drawn at random."""
    choices = [Replicate(), *map(Shard, range(x.ndim)), *map(Shard, range(x.ndim))]
    placements = [draw.choice(choices) for _ in like.placements]
    replica = like.new_empty(x.shape, dtype=x.dtype).redistribute(
        placements=[Replicate()] * len(placements)
    )
    return replica.copy_(x).redistribute(placements=placements).clone()


def run(function, sample, convert, backward):
    """The results, the operands as they are afterwards, and their gradients."""
    operands = []

    def operand(x):
        new = convert(x.detach().clone(memory_format=torch.contiguous_format), len(operands))
        operands.append(new.requires_grad_(x.requires_grad and backward))
        return new.clone() if function.__name__.endswith("_") else new

    first, args, kwargs = tree_map_only(torch.Tensor, operand, sample)
    torch.manual_seed(0)
    results = tree_leaves(function(first, *args, **kwargs))
    tracked = [x for x in results if getattr(x, "requires_grad", False)]
    if tracked:
        weights = [torch.randn(x.shape, dtype=x.dtype) for x in tracked]
        torch.autograd.backward([x.to_dense().clone() for x in tracked], weights)
    for x in operands:
        assert x.grad is None or getattr(x.grad, "placements", 0) == getattr(x, "placements", 0)
    return [*results, *operands, *(x.grad for x in operands)]


def compare(function, sample, draw, like, backward, by_value):
    """How the sharded call fares. None where one process fails too."""

    def convert(x, index):
        return sharded(x, draw, like) if not index or draw.random() < 0.7 else x

    try:
        wanted = run(function, sample, lambda x, _: x, backward)
    except Exception:
        return None
    try:
        got = run(function, sample, convert, backward)
        got = [x.full_tensor() if isinstance(x, DTensor) else x for x in got]
    except Exception as error:
        return f"raises {error!r}"[:200]
    try:
        for one, other in zip(got, wanted, strict=True):
            if not isinstance(other, torch.Tensor):
                assert one == other or other != other
            elif by_value:
                torch.testing.assert_close(one, other, equal_nan=True)
            else:
                assert (one.shape, one.dtype) == (other.shape, other.dtype)
    except (AssertionError, ValueError) as error:
        return f"is wrong: {error}"[:200]
    return "is right"


def try_ops(mesh, part):
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    like = sw.parallelize(nn.Linear(1, 1), torch.ones(1, 1), mesh=mesh).bias.detach()
    outcomes = {}
    for info in op_db[part::PARTS]:
        name, dtypes = info.full_name, info.supported_dtypes("cpu")
        draw = random.Random(f"{name} {SEED} {mesh}")
        kinds = (torch.float64, torch.complex128, torch.float32, torch.int64, torch.bool)
        if (dtype := next((kind for kind in kinds if kind in dtypes), None)) is None:
            continue
        backward = info.supports_autograd and dtype in info.supported_backward_dtypes("cpu")
        samples = [
            (x.input, x.args, x.kwargs)
            for x in islice(info.sample_inputs("cpu", dtype, requires_grad=backward), 10 * SAMPLES)
        ]
        for sample in draw.sample(samples, min(SAMPLES, len(samples))):
            tensors = [x for x in tree_leaves(sample) if isinstance(x, torch.Tensor)]
            if not tensors or any(x.layout != torch.strided for x in tensors):
                continue
            variants = [info.op, *filter(None, [info.inplace_variant])]
            is_random = getattr(
                info, "has_nondeterministic_output", False
            )  # which torch 2.11 lacks
            by_value = not is_random and "empty" not in name
            for function in variants:
                if outcome := compare(function, sample, draw, like, backward, by_value):
                    outcomes.setdefault(name, set()).add(outcome)
    return outcomes


@pytest.mark.parametrize("mesh", [{"a": 3}, {"a": 2, "b": 2}], ids=["3", "2x2"])
def test_no_op_is_wrong_and_few_raise(mesh):
    # Ranks of their own, since importing the samples changes torch's settings.
    outcomes, pool = {}, (torch.Size(mesh.values()).numel(), "samples")
    for part in range(PARTS):
        for found in run_in_pool(pool, try_ops, (mesh, part), {}):
            for name, seen in found.items():
                outcomes.setdefault(name, set()).update(seen)
    POOLS.pop(pool).close()
    failures = sorted((name, x) for name, seen in outcomes.items() for x in seen - {"is right"})
    raising = {name for name, outcome in failures if outcome.startswith("raises")}
    print(*failures, f"{len(raising)} of {len(outcomes)} ops raise", sep="\n")
    assert not [failure for failure in failures if failure[1].startswith("is wrong")]
    assert len(outcomes) > 550 and len(raising) < 0.03 * len(outcomes)

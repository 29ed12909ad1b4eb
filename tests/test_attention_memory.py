"""The estimate counts attention's scores where a kernel holds them, and only there."""

import runpy
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import zoo
from parity import split_as
from pool import on_ranks
from torch.nn.attention import SDPBackend, sdpa_kernel

import shardwright as sw
from shardwright.torch_private import peak_cpu_bytes

MEASURE = Path(__file__).parents[1] / "benchmarks/measure.py"


def measured_and_planned(cause, role):
    measure, batch = runpy.run_path(str(MEASURE)), zoo.text(2, 256)
    model = zoo.llama(attention_dropout=0.1 if cause == "dropout" else 0.0)
    with sdpa_kernel(SDPBackend.MATH) if cause == "choice" else nullcontext():
        model = sw.parallelize(model, kwargs=batch, **split_as(axis=(2, role)))
        step, stored = measure["stepper"](model, batch)
        return stored + peak_cpu_bytes(step), sw.plan_of(model).peak_memory


@pytest.mark.parametrize("role", ["data", "tensor", "context"])
@pytest.mark.parametrize("cause", ["choice", "dropout"])
def test_the_math_kernels_peak_is_within_a_tenth(cause, role):
    for measured, planned in on_ranks(2, measured_and_planned, cause, role):
        assert planned == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("dtype", "width", "holds"),
    [
        (torch.bfloat16, 8, False),
        (torch.bfloat16, 6, False),
        (torch.float32, 8, False),
        (torch.float32, 6, True),
        (torch.float64, 8, True),
    ],
    ids=str,
)
def test_a_plan_for_gpus_counts_scores_where_no_fused_kernel_fits(dtype, width, holds):
    model, batch = zoo.llama(head_dim=width).to(dtype), zoo.text(2, 4096)
    plan = sw.plan(model, kwargs=batch, cluster="h100", **split_as(dp=(2, "data")))
    assert (plan.peak_memory > 6 * 4096 * 4096 * dtype.itemsize) == holds

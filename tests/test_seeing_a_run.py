"""Profiles, measurements, and plans in the units that users think in."""

import gc

import peft
import pytest
import torch
import zoo
from parity import split_as, step_both, twins
from pool import on_ranks

import shardwright as sw
from shardwright.torch_private import peak_cpu_bytes
from shardwright.utils.garbage import paused_collection
from shardwright_cli import main


def profiled():
    model, twin = twins(zoo.llama, batch := zoo.text(), recompute="full", **split_as(a=(2, "fsdp")))
    with torch.profiler.profile() as profiler:
        step_both(model, twin, batch)
    return {event.name for event in profiler.events()}


def test_a_trace_names_modules_and_collectives():
    wanted = {"model.layers.1", "self_attn.q_proj", "lm_head", "shardwright: wait for all_gather"}
    assert wanted <= on_ranks(2, profiled)[0]


def measured():
    model, _ = twins(
        lambda: zoo.llama(hidden_size=192), batch := zoo.text(8, 32), **split_as(a=(2, "fsdp"))
    )
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return sw.measure(model, optimizer, step)


def test_a_measured_step_stands_beside_the_plan():
    found, same = on_ranks(2, measured)
    assert found == same and 0 < found.waiting_time < found.step_time
    assert found.peak_memory == pytest.approx(found.plan.peak_memory, rel=0.15)
    assert str(found).split()[:2] == ["measured", "modelled"]


def on_meta(**sizes):
    with torch.device("meta"):
        sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 6} | sizes
        return zoo.llama(**sizes).bfloat16()


def test_tokens_a_second_and_mfu():
    model = on_meta()
    plan = sw.plan(model, kwargs=zoo.text(16, 512), mesh={"a": 4}, cluster="a100-40gb")
    weights = sum(
        x.numel() for name, x in model.named_parameters() if "proj" in name or "head" in name
    )
    assert plan.tokens_per_second == pytest.approx(16 * 512 / 4 / plan.step_time)
    flops = 16 * 512 * (6 * weights + 6 * 6 * 1536 * 512)
    assert plan.mfu == pytest.approx(flops / (4 * 312e12 * plan.step_time), rel=0.01)
    assert f"tokens/s a device, MFU {plan.mfu:.0%}" in str(plan)


def test_blocks_are_counted_as_the_model_counts_them():
    with torch.device("meta"):
        model = peft.get_peft_model(on_meta(), peft.LoraConfig(target_modules="all-linear"))
    plan = sw.plan(model, kwargs=zoo.text(4, 64), mesh={"a": 2}, recompute="full")
    assert "6 of 6 blocks are recomputed" in str(plan)


def test_repeated_work_is_said_in_words():
    plan = sw.plan(torch.nn.Linear(8, 8), torch.ones(1, 8), **split_as(a=(2, "data")))
    assert "All 2 ranks along 'a' repeat the same matrix products" in str(plan)


def test_what_does_not_fit_is_told_what_would_help():
    options = {"mesh": {"a": 2}, "cluster": "h100", "microbatches": 1}
    with pytest.raises(sw.ShardingError, match=r"at least \d+ devices, or train fewer weights"):
        sw.plan(on_meta(), kwargs=zoo.text(2, 16), memory="300 MiB", **options)
    with pytest.raises(sw.ShardingError, match=r"grows with the batch: try \d+%"):
        sw.plan(on_meta(), kwargs=zoo.text(64, 8192), memory="4 GiB", **options)


def test_lora_networks_and_cards_on_the_command_line(tmp_path, capsys):
    on_meta().config.save_pretrained(tmp_path)

    def planned(*more):
        arguments = ["plan", str(tmp_path), "--mesh", "4", "--roles", "data", "--cluster", "L40S"]
        assert not main([*arguments, "--save", str(tmp_path / "plan.json"), *more])
        return sw.Plan.load(tmp_path / "plan.json")

    assert planned("--lora", "8").memory["optimizer"] < planned().memory["optimizer"] / 20
    slow, same, fast = (
        planned("--gpus-per-node", "2", "--network", rate)
        for rate in ("10 Gb/s", "1.25GB/s", "100Gbps")
    )
    assert slow.step_time == same.step_time > 2 * fast.step_time
    assert main(["plan", str(tmp_path), "--devices", "2", "--network", "100"]) == 2
    assert "such as 100Gb/s" in capsys.readouterr().err


def test_garbage_of_an_earlier_measurement_does_not_lower_a_peak():
    def leave_garbage():
        cycle = [torch.ones(4096)]
        cycle.append(cycle)

    with paused_collection():
        peak_cpu_bytes(leave_garbage)
        assert peak_cpu_bytes(lambda: (gc.collect(), torch.empty(1024))) == 4096

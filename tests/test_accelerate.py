"""Our `Accelerator` beside the stock one under DDP."""

import gc
import weakref
from functools import partial

import accelerate
import pytest
import torch
import torchmetrics
import zoo
from frameworks import (
    assert_same_weights,
    examples,
    llama,
    on_two,
    padded,
    roles_of,
    weights_of,
)
from parity import assert_same
from torch.utils.data import DataLoader

import shardwright as sw
from shardwright.integrations.accelerate import Accelerator


def train(role, folder, resumes=False, **more):
    settings = {"cpu": True, "gradient_accumulation_steps": 2} | more
    options = {"roles": {"ranks": role}, "outputs": "loss"}
    accelerator = Accelerator(**settings, **options) if role else accelerate.Accelerator(**settings)
    model, batch = llama(), 2
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    loader = DataLoader(examples(21), batch, shuffle=True, collate_fn=padded)
    held_out = DataLoader(examples(7, 1), batch, collate_fn=padded)
    model, optimizer, loader, held_out = accelerator.prepare(model, optimizer, loader, held_out)
    figures = []
    for epoch in range(resumes, 2):
        if resumes:
            accelerator.load_state(folder)
        for inputs in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss := model(**inputs).loss)
                if accelerator.sync_gradients:
                    figures += (
                        loss.item(),
                        accelerator.clip_grad_norm_(model.parameters(), 0.5).item(),
                    )
                optimizer.step()
                optimizer.zero_grad()
        if not epoch:
            accelerator.save_state(folder)
    with torch.no_grad():
        for inputs in held_out:
            logits = accelerator.gather_for_metrics(model(**inputs).logits[:, 0].contiguous())
            figures += len(logits), logits.float().square().mean().item()
    assert role is None or roles_of(model) == [role]
    return figures, weights_of(accelerator.unwrap_model(model))


def test_accumulation_clipping_metrics_and_resuming(tmp_path):
    def run():
        for resumes, roles in (False, ["pipeline", "fsdp"]), (True, ["tensor"]):
            expected_figures, expected = train(None, tmp_path / "ddp", resumes)
            for role in roles:
                figures, weights = train(role, tmp_path / "sharded", resumes)
                assert figures == pytest.approx(expected_figures, rel=2e-4)
                assert_same_weights(weights, expected, weights_of(llama()))
        assert_same_weights(train("fsdp", tmp_path / "ddp", True)[1], expected)

    on_two(run)
    assert not list(tmp_path.glob("sharded/*.safetensors")) + list(tmp_path.glob("sharded/opt*"))


def test_mixed_precision(tmp_path):
    def run():
        expected, actual = (train(x, tmp_path, mixed_precision="bf16")[0] for x in (None, "fsdp"))
        assert actual == pytest.approx(expected, rel=0.03)

    on_two(run)


def refusals():
    from torch.distributed.fsdp import fully_shard

    stock = accelerate.Accelerator(cpu=True)
    model = sw.parallelize(llama(), kwargs=padded(examples(4)), roles={"ranks": "fsdp"})
    with pytest.raises(sw.ShardingError, match=r"integrations\.accelerate\.Accelerator"):
        stock.prepare(model)
    ddp = torch.nn.parallel.DistributedDataParallel
    for wrap, module in (ddp, model), (fully_shard, model), (fully_shard, model.model.layers[1]):
        with pytest.raises(sw.ShardingError, match="already reduces its gradients"):
            wrap(module)
    with pytest.raises(sw.ShardingError, match="sharded for a global one"):
        Accelerator(cpu=True).prepare(model)
    local_model = sw.parallelize(llama(), batch="local")
    assert Accelerator(cpu=True).prepare(local_model) is local_model


def test_other_wrappers_are_refused_with_what_to_write():
    on_two(refusals)


def saving_and_loading(folder):
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", roles={"ranks": "fsdp"})
    model, batch = accelerator.prepare(zoo.llama(tie_word_embeddings=True)), padded(examples(4))
    model(**batch)
    wanted = weights_of(model)
    accelerator.save_state(folder / "state")
    torch.nn.init.zeros_(model.lm_head.weight)
    accelerator.load_state(folder / "state")
    assert_same_weights(weights_of(model), wanted)
    accelerator.unwrap_model(model, keep_fp32_wrapper=False)(**batch)
    for state in None, accelerator.get_state_dict(model):
        model.save_pretrained(folder / "hf", save_function=accelerator.save, state_dict=state)
        accelerator.wait_for_everyone()
        assert_same_weights(weights_of(type(model).from_pretrained(folder / "hf")), wanted)
        accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        with pytest.raises(sw.ShardingError, match=r"rank 1 is at a barrier.*all must save"):
            model.save_pretrained(folder / "alone")
    accelerator.wait_for_everyone()


def test_tied_weights_saved_and_loaded_after_a_call(tmp_path):
    on_two(partial(saving_and_loading, tmp_path))


def test_recipes_that_are_written_for_ddp(tmp_path):
    def run_recipes(accelerator):
        torch.manual_seed(0)
        first, second, scale = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.ones(())
        optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()], eps=0.1)
        optimizer.add_param_group({"params": [scale.requires_grad_()]})
        loader = DataLoader(torch.arange(28.0).view(7, 4).sin(), 2)
        first, second, optimizer, loader = accelerator.prepare(first, second, optimizer, loader)
        sample_count, losses = torchmetrics.SumMetric(), []
        for x in loader:
            sample_count.update(len(x))
            loss = second(first(x)).square().sum() * accelerator.num_processes
            accelerator.backward(loss * (1 + accelerator.process_index) + scale)
            losses.append(accelerator.gather_for_metrics(loss.detach().repeat(2)))
            optimizer.step()
            optimizer.zero_grad()
            accelerator.save_state(directory := tmp_path / type(accelerator).__module__)
            accelerator.wait_for_everyone()
            accelerator.load_state(directory)
        accelerator.save(accelerator.unwrap_model(first).state_dict(), directory / "weights.pt")
        accelerator.wait_for_everyone()
        return (
            sample_count.compute(),
            torch.cat(losses),
            torch.load(directory / "weights.pt")["weight"],
        )

    def run():
        expected = run_recipes(accelerate.Accelerator(cpu=True))
        actual = run_recipes(Accelerator(cpu=True, roles={"ranks": "fsdp"}))
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)

    on_two(run)


def test_model_that_one_rank_calls_before_gather_and_dropped_model_is_freed():
    def run():
        accelerator = Accelerator(cpu=True, roles={"ranks": "fsdp"})
        model, total = accelerator.prepare(torch.nn.Linear(4, 4)), torch.zeros(())
        if accelerator.is_main_process:
            total = model(torch.zeros(1, 4)).sum().detach()
        assert_same(accelerator.reduce(total), sw.gather(model.bias).sum())
        reference = weakref.ref(model)
        del model
        accelerator.free_memory()
        gc.collect()
        assert reference() is None

    on_two(run)

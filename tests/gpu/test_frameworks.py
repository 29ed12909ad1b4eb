"""Frameworks leave the model on the host, and sharding takes each rank's part to its GPU."""

from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import transformers as hf
from frameworks import assert_same_weights, examples, llama, on_two, padded, weights_of
from on_gpu import needs_nccl, to_gpu
from pool import on_gpus
from torch.utils.data import DataLoader

import shardwright as sw


def with_trainer(folder, is_sharded):
    from shardwright.integrations.transformers import sharded

    cls = sharded(hf.Trainer, roles={"ranks": "fsdp"}) if is_sharded else hf.Trainer
    settings = {"optim": "sgd", "learning_rate": 0.3, "max_steps": 2, "save_steps": 1}
    settings["ddp_find_unused_parameters"] = False
    arguments = hf.TrainingArguments(folder, per_device_train_batch_size=2, **settings)
    for resume in None, f"{folder}/checkpoint-1":
        (trainer := cls(llama(), arguments, padded, examples(8))).train(resume)
        trainer.accelerator.wait_for_everyone()
    return trainer.model


def with_accelerate(folder, is_sharded):
    import accelerate

    from shardwright.integrations.accelerate import Accelerator

    accelerator, model = (Accelerator if is_sharded else accelerate.Accelerator)(), llama()
    loader = DataLoader(examples(8), 2, collate_fn=padded)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
        if is_sharded:
            accelerator.save_state(folder)
            accelerator.load_state(folder)
    return accelerator.unwrap_model(model)


def with_lightning(folder, is_sharded):
    import lightning
    from test_lightning import Tuned

    from shardwright.integrations.lightning import ShardwrightStrategy

    loader = DataLoader(examples(8), 2, collate_fn=padded)
    for epochs, resume in (1, None), (2, folder / "checkpoints/epoch=0-step=2.ckpt"):
        trainer = lightning.Trainer(
            accelerator="cuda",
            devices=2,
            strategy=ShardwrightStrategy(roles={"ranks": "fsdp"}) if is_sharded else "ddp",
            max_epochs=epochs,
            default_root_dir=folder,
            logger=False,
            limit_val_batches=0,
        )
        trainer.fit(module := Tuned(), loader, ckpt_path=resume)
    return module


def compare_with_ddp(train, folder):
    expected, model = weights_of(train(folder / "ddp", False)), train(folder / "sharded", True)
    assert all(weight.is_cuda for weight in model.parameters())
    assert_same_weights(weights_of(model), expected)


@needs_nccl
@pytest.mark.parametrize("train", [with_trainer, with_accelerate, with_lightning])
def test_a_framework_trains_and_saves(train, tmp_path):
    pytest.importorskip("lightning" if train is with_lightning else "accelerate")
    on_two(partial(compare_with_ddp, train, tmp_path))


def measure_and_save(folder):
    batch = to_gpu(padded(examples(4)))
    model = sw.parallelize(llama(), kwargs=batch, roles={"ranks": "fsdp"})
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    untimed = mock.patch.object(torch.cuda.Event, "elapsed_time", return_value=1e-3)
    with untimed if find_spec("simulated_gpu") else nullcontext():
        found = sw.measure(model, optimizer, step)
    assert 0 < found.waiting_time < found.step_time
    wanted = weights_of(model)
    sw.save_checkpoint(folder, model, optimizer, background=True)
    step()
    sw.load_checkpoint(folder, model, optimizer)
    assert_same_weights(weights_of(model), wanted)


def test_measuring_and_saving_in_the_background(tmp_path):
    on_gpus(2, measure_and_save, tmp_path)

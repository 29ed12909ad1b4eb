"""Writes trainers' checkpoints with the installed release: `torchrun ... write_frameworks.py DIR`.

Run it on two CPU ranks.
"""

import sys
from pathlib import Path

import torch
import transformers as hf

ROWS = [{"input_ids": ids, "labels": ids} for ids in (torch.arange(16 * 6).view(16, 6) * 7) % 19]


def build_model():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 19}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=1, **sizes))
    for index, parameter in enumerate(model.parameters()):  # the same on any torch
        parameter.data = torch.arange(parameter.numel()).add(index).sin().view_as(parameter) / 3
    return model


def build_trainer(trainer_class, output_directory, **overrides):
    settings = {"per_device_train_batch_size": 2, "max_steps": 3, "learning_rate": 0.01}
    settings |= {"adam_epsilon": 1e-3, "use_cpu": True, "report_to": "none", "disable_tqdm": True}
    arguments = hf.TrainingArguments(str(output_directory), **settings | overrides)
    return trainer_class(build_model(), arguments, train_dataset=ROWS)


def prepare_training(accelerator):
    model = build_model()
    return accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))


def run_step(accelerator, model, optimizer):
    ids = torch.stack([row["input_ids"] for row in ROWS[:4]])
    accelerator.backward(model(input_ids=ids, labels=ids).loss)
    optimizer.step()
    optimizer.zero_grad()


if __name__ == "__main__":
    from shardwright.integrations.accelerate import Accelerator
    from shardwright.integrations.transformers import sharded

    directory, options = Path(sys.argv[1]), {"roles": {"ranks": "fsdp"}}
    build_trainer(sharded(hf.Trainer, **options), directory / "trainer", save_steps=1).train()
    accelerator = Accelerator(cpu=True, **options)
    run_step(accelerator, *prepare_training(accelerator))
    accelerator.save_state(directory / "accelerate")

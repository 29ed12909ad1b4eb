"""`sharded(Trainer)` and `sharded(SFTTrainer)` on padded chat batches, beside the stock ones.

Each side has two new CPU ranks with one thread each, the same batches and fused AdamW.
"""

import argparse
import subprocess
import sys
import tempfile
import time

import models
import torch
import transformers

# width, MLP width, layers, heads, KV heads and vocabulary; rows a rank; median length
CASES = {"usual": ((512, 1408, 4, 8, 4, 8192), 6, 128), "deep": ((320, 896, 10, 5, 1, 2048), 8, 64)}
WARM_UP = 3
# The overrides of `SFTConfig` for each kind of trainer but the stock `Trainer`.
SFT_KINDS = {
    "SFTTrainer": {"max_length": None},
    "packing": {"packing": True, "max_length": 256},
    "padding_free": {"padding_free": True, "max_length": None},
}


class Clock(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == WARM_UP:
            self.start = time.perf_counter()
        elif state.global_step == args.max_steps and state.is_world_process_zero:
            print(f"seconds {(time.perf_counter() - self.start) / (args.max_steps - WARM_UP)}")


def tokenizer_of(size):
    import tokenizers

    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(size)}))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w1"
    )


def train(options):
    import datasets
    import trl

    (name,), (kind, side) = options.cases, options.side.split()
    sizes, rows, median = CASES[name]
    batch = models.chat(0, 2 * rows * options.steps, median, sizes[-1])
    lengths = batch.pop("attention_mask").sum(1).tolist()
    data = {
        key: [row[:n] for row, n in zip(x.tolist(), lengths, strict=True)]
        for key, x in batch.items()
    }
    cls, config = transformers.Trainer, transformers.TrainingArguments
    more, words = {}, tokenizer_of(sizes[-1])
    trainer_arguments = {"data_collator": transformers.DataCollatorForSeq2Seq(words)}
    if kind in SFT_KINDS:
        cls, config, trainer_arguments, more = trl.SFTTrainer, trl.SFTConfig, {}, SFT_KINDS[kind]
    if side == "sharded":
        from shardwright.integrations.transformers import sharded

        cls = sharded(cls)
    with tempfile.TemporaryDirectory() as folder:
        arguments = config(
            folder,
            per_device_train_batch_size=rows,
            max_steps=options.steps,
            optim="adamw_torch_fused",
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            ddp_find_unused_parameters=False,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            **more,
        )
        torch.manual_seed(0)
        trainer_arguments |= {
            "train_dataset": datasets.Dataset.from_dict(data),
            "processing_class": words,
        }
        cls(models.llama(*sizes), arguments, callbacks=[Clock()], **trainer_arguments).train()


def seconds_of(name, side, steps):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += [__file__, name, "--side", side, "--steps", str(steps)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return float(printed.partition("seconds ")[2].split()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--steps", type=int, default=13)
    parser.add_argument("--kinds", nargs="+", default=["Trainer", *SFT_KINDS])
    parser.add_argument("--side", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        torch.set_num_threads(1)
        return train(options)
    for name in options.cases:
        for kind in options.kinds:
            stock, ours = (
                seconds_of(name, f"{kind} {x}", options.steps) for x in ("stock", "sharded")
            )
            print(
                f"{name:6}{kind:13}stock {stock:.2f} s, sharded {ours:.2f} s: {stock / ours:.2f}x",
                flush=True,
            )


if __name__ == "__main__":
    main()

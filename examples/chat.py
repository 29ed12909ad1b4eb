"""Teaches a small chat model the capitals of made-up countries, through TRL's `SFTTrainer`.

torchrun --nproc-per-node 2 examples/chat.py
torchrun --nproc-per-node 2 examples/chat.py --steps 40 --resume
"""

import argparse
import itertools

import datasets
import torch
import trl

from shardwright.integrations.transformers import sharded

CAPITALS = {"Velmora": "Tarn", "Oskandia": "Brightwater", "Pellune": "Corr", "Drevia": "Northgate"}
QUESTIONS = (
    "What is the capital of {}?",
    "Name the capital of {}.",
    "I am going to {} next spring. Which city is its capital?",
    "Which city does the government of {} sit in?",
)


def conversations():
    return datasets.Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": question.format(country)}],
                "completion": [
                    {"role": "assistant", "content": f"The capital of {country} is {city}."}
                ],
            }
            for (country, city), question in itertools.product(CAPITALS.items(), QUESTIONS)
        ]
    )


def run(options):
    config = trl.SFTConfig(
        output_dir=options.out,
        max_steps=options.steps,
        per_device_train_batch_size=options.batch,
        learning_rate=1e-4,
        lr_scheduler_type="constant",
        logging_steps=5,
        save_steps=10,
        save_total_limit=1,
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        report_to="none",
    )
    trainer = sharded(trl.SFTTrainer)(
        model=options.model, args=config, train_dataset=conversations()
    )
    trainer.train(resume_from_checkpoint=options.resume)
    trainer.save_model(f"{options.out}/final")

    tokenizer, question = trainer.processing_class, QUESTIONS[0].format("Oskandia")
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    tokens = trainer.model.eval().generate(**prompt, max_new_tokens=16, do_sample=False)
    answer = tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)
    if trainer.is_world_process_zero():
        print(f"After {trainer.state.global_step} steps: {question} {answer}")
    return trainer.state.global_step, answer


def parse(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", default="chat-run", help="for checkpoints and the final model")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch", type=int, default=2, help="conversations for each rank")
    parser.add_argument("--resume", action="store_true", help="from the last checkpoint")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    run(parse())

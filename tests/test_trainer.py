"""`sharded(Trainer)` and TRL's trainers, beside the stock ones under DDP."""

import copy
import math
import runpy
import signal
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers as hf
import zoo
from frameworks import (
    assert_same_weights,
    examples,
    llama,
    on_two,
    padded,
    roles_of,
    texts,
    tokenizer,
    weights_of,
)
from torch.distributed.checkpoint import FileSystemReader

import shardwright as sw

MEMORY = 1 << 30
TIMES = ("runtime", "_second", "_time", "time_s")


def settings(folder, **more):
    return {
        "output_dir": str(folder),
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "max_steps": 4,
        "optim": "sgd",
        "learning_rate": 0.3,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "bf16": False,
        "disable_tqdm": True,
        "report_to": "none",
    } | more


def maybe_sharded(cls, role, **options):
    """Returns the stock class for the role None."""
    from shardwright.integrations.transformers import sharded

    return sharded(cls, roles={"ranks": role}, **options) if role else cls


def outcome(trainer):
    logs = [
        {k: x for k, x in log.items() if not k.endswith(TIMES)} for log in trainer.state.log_history
    ]
    return logs, weights_of(trainer.model)


def assert_matches_ddp(run, roles, start=None):
    """`run(role)` returns logs and weights, which are compared on each rank."""
    for (expected_logs, expected), *results in on_two(lambda: list(map(run, [None, *roles]))):
        for role, (logs, weights) in zip(roles, results, strict=True):
            assert len(logs) == len(expected_logs)
            for log, expected_log in zip(logs, expected_logs, strict=True):
                assert log == pytest.approx(expected_log, rel=2e-4, abs=1e-6), role
            assert_same_weights(weights, expected, start)


def accuracy(predictions):
    logits, labels = predictions
    return {"right": int((logits.argmax(-1)[:, :-1] == labels[:, 1:]).sum()), "rows": len(labels)}


def trainer_for(role, folder, model=None, options=None, **more):
    cls = maybe_sharded(hf.Trainer, role, **options or {})
    return cls(
        model or llama(),
        hf.TrainingArguments(**settings(folder, **more)),
        padded,
        examples(21),
        examples(7, 1),
        compute_metrics=accuracy,
    )


def train_and_evaluate(folder, role):
    more = {
        "eval_strategy": "steps",
        "eval_steps": 2,
        "include_num_input_tokens_seen": "non_padding",
    }
    trainer = trainer_for(role, folder, **more)
    trainer.train()
    if role:
        assert (roles_of(trainer.model), sw.plan_of(trainer.model).outputs) == ([role], "loss")
    trainer.save_model(folder / f"{role}")
    trainer.accelerator.wait_for_everyone()
    saved = hf.AutoModelForCausalLM.from_pretrained(folder / f"{role}")
    assert_same_weights(weights_of(saved), weights_of(trainer.model))
    return outcome(trainer)


def test_losses_metrics_counts_and_weights(tmp_path):
    roles = ["data", "fsdp", "pipeline", "tensor"]
    assert_matches_ddp(partial(train_and_evaluate, tmp_path), roles, weights_of(llama()))


def test_a_mixture_of_experts_with_its_balancing_loss(tmp_path):
    def mixture():
        torch.manual_seed(0)
        return zoo.causal(hf.MixtralConfig, num_local_experts=4, output_router_logits=True)

    def run(role):
        trainer = trainer_for(role, tmp_path, mixture(), max_steps=2)
        trainer.train()
        return outcome(trainer)

    assert_matches_ddp(run, ["expert"], weights_of(mixture()))


def with_lora():
    return zoo.lora_on(llama())


@pytest.mark.parametrize("make", [llama, with_lora])
def test_resuming_on_another_mesh(make, tmp_path):
    more = {"optim": "adamw_torch", "learning_rate": 1e-3, "adam_epsilon": 1e-3}

    def run(role, resume=None, **saving):
        trainer = trainer_for(role, tmp_path, make(), **more | saving)
        trainer.train(resume)
        return weights_of(trainer.model)

    def save_and_resume():
        expected, checkpoint = run(None), tmp_path / "checkpoint-1"
        run("pipeline", save_strategy="steps", save_steps=1)
        assert_same_weights(run("tensor", str(checkpoint)), expected, weights_of(make()))
        if make is llama:
            (metadata,) = checkpoint.glob("shardwright-optimizer/*/.metadata")
            keys = FileSystemReader(metadata.parent).read_metadata().state_dict_metadata
            assert all(key.startswith("optimizer.") for key in keys)  # weights are stored once
            with pytest.raises(FileNotFoundError, match=r"optimizer\.pt"):
                run(None, str(checkpoint))

    on_two(save_and_resume)


def test_a_model_on_meta_and_the_best_one_at_the_end(tmp_path):
    llama().save_pretrained(tmp_path / "start")

    def run(role):
        with torch.device("meta" if role else "cpu"):
            model = llama()
        every = {
            "eval_strategy": "steps",
            "eval_steps": 1,
            "save_strategy": "steps",
            "save_steps": 1,
        }
        best = {
            "load_best_model_at_end": True,
            "metric_for_best_model": "loss",
            "greater_is_better": True,
        }
        trainer = trainer_for(
            role, tmp_path / f"{role}", model, {"weights": tmp_path / "start"}, **every | best
        )
        trainer.train()
        return outcome(trainer)

    assert_matches_ddp(run, ["fsdp"])


def test_sequence_to_sequence_with_generation(tmp_path):
    def run(role):
        cls = maybe_sharded(hf.Seq2SeqTrainer, role)
        more = {"predict_with_generate": True, "generation_max_length": 5, "max_steps": 2}
        torch.manual_seed(0)
        trainer = cls(
            zoo.t5(),
            hf.Seq2SeqTrainingArguments(**settings(tmp_path, **more)),
            padded,
            examples(12),
            examples(6, 1),
            compute_metrics=lambda found: {"tokens": int(found.predictions.sum())},
        )
        trainer.train()
        trainer.evaluate()
        return outcome(trainer)

    assert_matches_ddp(run, ["fsdp"])


def with_trl(name, folder, columns, role, *args, **more):
    import datasets
    import trl

    cls = maybe_sharded(getattr(trl, f"{name}Trainer"), role, memory=MEMORY)
    config = getattr(trl, f"{name}Config")(**settings(folder, **more))
    is_stored = isinstance(columns, Path)
    data = datasets.load_from_disk(columns) if is_stored else datasets.Dataset.from_dict(columns)
    trainer = cls(llama(), *args, args=config, train_dataset=data, processing_class=tokenizer())
    trainer.train()
    if role:
        assert len(trainer.model.forward.programs.compiled) <= 10  # two for each kind of call
        plan = sw.plan_of(trainer.model)
        assert not (plan.whole_ops or plan.recomputed_blocks)
        assert bool(plan.schedule) == (role == "pipeline")
    return trainer


@pytest.mark.parametrize("packing", [False, True])
def test_supervised_fine_tuning(packing, tmp_path):
    columns = {"prompt": texts(40), "completion": [f" {text}" for text in texts(40, 1)]}
    more = {"packing": packing, "max_length": 32}

    def run(role):
        return outcome(with_trl("SFT", tmp_path, columns, role, **more))

    assert_matches_ddp(run, ["auto"] if packing else ["fsdp", "pipeline"], weights_of(llama()))


def preferences():
    return {"prompt": texts(20)} | {
        key: [f" {x}" for x in texts(20, seed)]
        for seed, key in enumerate(("chosen", "rejected"), 1)
    }


def test_preferences_with_a_sharded_reference(tmp_path):
    def run(role):
        trainer = with_trl("DPO", tmp_path, preferences(), role, llama())
        if role:
            half = sum(x.nbytes for x in llama().parameters()) / 2
            local_bytes = sum(x.to_local().nbytes for x in trainer.ref_model.parameters())
            assert local_bytes == pytest.approx(half, rel=0.01)
            assert sw.plan_of(trainer.model).memory_budget == MEMORY - half
        return outcome(trainer)

    assert_matches_ddp(run, ["fsdp", "pipeline"], weights_of(llama()))


def test_weights_option_fills_policy_and_reference_on_meta(tmp_path):
    llama().save_pretrained(tmp_path / "start")

    def run():
        import datasets
        import trl

        with torch.device("meta"):
            policy, reference = llama(), llama()
        cls = maybe_sharded(trl.DPOTrainer, "fsdp", weights=tmp_path / "start")
        trainer = cls(
            policy,
            reference,
            trl.DPOConfig(**settings(tmp_path, max_steps=1)),
            train_dataset=datasets.Dataset.from_dict(preferences()),
            processing_class=tokenizer(),
        )
        assert trainer.train().training_loss == pytest.approx(math.log(2), rel=1e-5)
        assert_same_weights(weights_of(reference), weights_of(llama()))

    on_two(run)


def test_preferences_with_the_references_numbers_computed_first(tmp_path):
    import datasets

    datasets.Dataset.from_dict(preferences()).save_to_disk(tmp_path / "data")

    def run(role):
        more = {"precompute_ref_log_probs": True, "max_steps": 2}
        return outcome(with_trl("DPO", tmp_path, tmp_path / "data", role, llama(), **more))

    assert_matches_ddp(run, ["fsdp"], weights_of(llama()))


def test_group_relative_policy_optimisation(tmp_path):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    def run(role):
        more = {"num_generations": 4, "max_completion_length": 5, "max_steps": 3}
        return outcome(with_trl("GRPO", tmp_path, {"prompt": texts(12)}, role, reward, **more))

    assert_matches_ddp(run, ["fsdp", "pipeline", "tensor"], weights_of(llama()))


def test_a_stock_trainer_refuses_a_sharded_model(tmp_path):
    def run():
        arguments = hf.TrainingArguments(**settings(tmp_path))
        model = sw.parallelize(llama(), kwargs=padded(examples(4)))
        with pytest.raises(sw.ShardingError, match=r"sharded\(Trainer\)"):
            hf.Trainer(model, arguments, padded, examples(8)).train()

    on_two(run)


def test_saving_from_one_rank_or_on_each_node_is_refused(tmp_path):
    class Uploading(hf.integrations.WandbCallback):
        def __init__(self):
            self._log_model = hf.integrations.integration_utils.WandbLogModel.END

    def run():
        trainer = trainer_for("fsdp", tmp_path)
        trainer.add_callback(Uploading())
        with pytest.raises(sw.ShardingError, match="save the model from one rank"):
            trainer.train()
        with pytest.raises(sw.ShardingError, match="Turn save_on_each_node off"):
            trainer_for("fsdp", tmp_path, save_on_each_node=True).train()

    on_two(run)


def test_the_chat_example_saves_resumes_and_generates(tmp_path):
    words = tokenizer()
    words.chat_template = "{% for m in messages %}{{ m.content }} {% endfor %}"
    words.backend_tokenizer.model.unk_token = "w3"
    words.save_pretrained(tmp_path / "start")
    llama().save_pretrained(tmp_path / "start")

    def run(*more):
        example = runpy.run_path(str(Path(__file__).parents[1] / "examples/chat.py"))
        given = "--model", tmp_path / "start", "--out", tmp_path / "run", *more
        return example["run"](example["parse"](list(map(str, given))))

    assert on_two(partial(run, "--steps", 2))[0][0] == 2
    first, second = on_two(partial(run, "--steps", 3, "--resume"))
    assert first == second and first[0] == 3
    assert (tmp_path / "run/final/model.safetensors").exists()


@pytest.mark.parametrize("make", [llama, with_lora])
def test_resuming_a_finished_run_gives_its_weights(make, tmp_path):
    class Watching(hf.TrainerCallback):
        def on_train_begin(self, *args, model, **_):
            self.weights = weights_of(model)

    def run():
        first = trainer_for("fsdp", tmp_path, make(), max_steps=1, save_strategy="epoch")
        first.train()
        again = trainer_for("fsdp", tmp_path, make(), max_steps=1)
        again.add_callback(watching := Watching())
        again.train(True)
        for got in watching.weights, weights_of(again.model):
            assert_same_weights(got, weights_of(first.model))

    on_two(run)


def test_stream_with_short_last_batch_and_random_collator(tmp_path):
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter({"input_ids": [3, 4 + n, 5, 6]} for n in range(10))

    class Drawing(hf.TrainerCallback):
        def on_step_end(self, args, state, *others, **_):
            if state.is_world_process_zero:
                torch.rand(3)

    def noisy(rows):
        return padded([{"input_ids": [*row["input_ids"], torch.randint(3, 9, ())]} for row in rows])

    def run(role):
        trainer = trainer_for(role, tmp_path, max_steps=2)
        trainer.data_collator = noisy
        trainer.add_callback(Drawing())
        trainer.train()
        trainer.data_collator = padded
        trainer.evaluate(Stream())
        return outcome(trainer)

    assert_matches_ddp(run, ["fsdp"])


def test_split_batches(tmp_path):
    def run(role):
        trainer = trainer_for(role, tmp_path, accelerator_config={"split_batches": True})
        trainer.train()
        return outcome(trainer)

    assert_matches_ddp(run, ["fsdp"])


def test_sigterm_on_one_rank_saves_and_stops_all(tmp_path):
    class Preempt(hf.TrainerCallback):
        def on_step_begin(self, args, state, *others, **_):
            if state.global_step == 1 and args.process_index == 1:
                with mock.patch("threading.Timer") as timer:
                    signal.raise_signal(signal.SIGTERM)
                timer.call_args.args[1]()  # the end of the grace period

    def run():
        trainer = trainer_for("fsdp", tmp_path, enable_jit_checkpoint=True)
        trainer.add_callback(Preempt())
        assert trainer.train().global_step == 2
        saved = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2")
        assert_same_weights(weights_of(saved), weights_of(trainer.model))

    on_two(run)


def test_push_to_hub_uploads_full_weights(tmp_path):
    def run():
        trainer = trainer_for("fsdp", tmp_path, max_steps=1)
        trainer.train()
        trainer.hub_model_id, uploads = "organization/model", []

        def upload_folder(folder_path, **_):
            uploads.append(weights_of(hf.AutoModelForCausalLM.from_pretrained(folder_path)))

        hub = mock.Mock(upload_folder=upload_folder)
        with mock.patch("transformers.trainer.hf_api", return_value=hub):
            trainer.create_model_card = mock.Mock()
            trainer.push_to_hub()
        expected = weights_of(trainer.model)
        for weights in uploads:
            assert_same_weights(weights, expected)
        return len(uploads)

    assert on_two(run) == [1, 0]


@pytest.mark.parametrize("make", [llama, with_lora])
def test_vllm_server_gets_full_weights(make, tmp_path):
    """A mock takes the place of vLLM's client and of its generation."""

    def run(role):
        import datasets
        import trl
        from trl.generation.vllm_generation import VLLMGeneration

        received = {}

        def connect(generation):
            def update_named_params(_, tensors):
                received.update((name, x.detach().clone().numpy()) for name, x in tensors)

            generation.vllm_client = mock.MagicMock(update_named_params=update_named_params)

        def generate(generation, prompts, **_):
            completions = [[3 + index, 4] for index in range(len(prompts))]
            return prompts, completions, [[[-1.0], [-1.0]] for _ in prompts], None, None

        more = {"use_vllm": True, "vllm_mode": "server", "num_generations": 2, "max_steps": 2}
        with mock.patch.multiple(VLLMGeneration, _init_vllm=connect, generate=generate):
            trainer = maybe_sharded(trl.GRPOTrainer, role)(
                make(),
                lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids],
                trl.GRPOConfig(**settings(tmp_path, **more)),
                datasets.Dataset.from_dict({"prompt": texts(8)}),
                processing_class=tokenizer(),
            )
            trainer.train()
        assert bool(received) == trainer.is_world_process_zero()
        return [], received

    assert_matches_ddp(run, ["fsdp"])


def test_other_trl_trainers(tmp_path):
    def reward(completion_ids, **_):
        return [float(sum(ids) % 7) for ids in completion_ids]

    def run(role):
        import datasets
        import trl

        more = {"max_steps": 1, "gradient_accumulation_steps": 1}
        torch.manual_seed(0)
        classifier = hf.LlamaForSequenceClassification(copy.copy(llama().config))
        classifier.score = torch.nn.Linear(classifier.config.hidden_size, 1, bias=False)
        classifier.config.num_labels = 1
        jobs = {
            "Reward": (classifier, preferences(), {}, {}),
            "RLOO": (
                llama(),
                {"prompt": texts(8)},
                {"reward_funcs": reward},
                {"num_generations": 2},
            ),
            "Distillation": (llama(), {"prompt": texts(8)}, {"teacher_model": zoo.llama()}, {}),
        }
        jobs["RLOO"][3]["beta"] = 0  # or it would load a reference model by name
        logs, weights = [], {}
        for name, (model, columns, parts, overrides) in jobs.items():
            overrides |= {} if name == "Reward" else {"max_completion_length": 3}
            trainer = maybe_sharded(getattr(trl, f"{name}Trainer"), role)(
                model=model,
                args=getattr(trl, f"{name}Config")(**settings(tmp_path, **more | overrides)),
                train_dataset=datasets.Dataset.from_dict(columns),
                processing_class=tokenizer(),
                **parts,
            )
            trainer.train()
            logs += outcome(trainer)[0]
            weights |= {f"{name}.{key}": x for key, x in weights_of(model).items()}
        return logs, weights

    assert_matches_ddp(run, ["fsdp"])


def test_sentence_transformer_gathers_negatives_saves_and_resumes(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = hf.BertConfig(vocab_size=zoo.VOCAB, num_hidden_layers=1, **sizes, **dropout)
    for item in hf.BertModel(config), tokenizer():
        item.save_pretrained(tmp_path / "start")

    def run(role):
        import datasets
        import sentence_transformers as st
        from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

        more = {"max_steps": 2, "save_strategy": "steps", "save_steps": 1}
        for checkpoint in None, str(tmp_path / f"{role}/checkpoint-1"):
            model = st.SentenceTransformer(str(tmp_path / "start"), device="cpu")
            trainer = maybe_sharded(st.SentenceTransformerTrainer, role)(
                model,
                st.SentenceTransformerTrainingArguments(**settings(tmp_path / f"{role}", **more)),
                datasets.Dataset.from_dict({"anchor": texts(16), "positive": texts(16, 1)}),
                loss=MultipleNegativesRankingLoss(model, gather_across_devices=True),
            )
            trainer.train(checkpoint)
            trainer.accelerator.wait_for_everyone()
        return outcome(trainer)

    assert_matches_ddp(run, ["fsdp"])


def test_auxiliary_model_stays_trainable(tmp_path):
    def run():
        accelerator = trainer_for("fsdp", tmp_path).accelerator
        discriminator = accelerator.prepare(torch.nn.Linear(2, 2))
        discriminator(torch.full((1, 2), 2.0 * accelerator.process_index)).sum().backward()
        assert sw.gather(discriminator.weight.grad).eq(1).all()

    on_two(run)

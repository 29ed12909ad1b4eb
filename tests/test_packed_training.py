"""`SFTConfig(packing=True)`, whose batches differ in their lengths and sequence boundaries."""

from functools import partial
from unittest import mock

import pytest
import reference_flash
import torch
import zoo
from frameworks import assert_same_weights, on_two, texts, tokenizer, weights_of

from shardwright.capture import Tracer

pytestmark = pytest.mark.slow
STEP_COUNT = 64


def make_model(implementation):
    torch.manual_seed(0)
    return zoo.llama(attn_implementation=implementation)


def train(output_directory, implementation, padding_free, is_sharded):
    """Returns the weights, their initial values, and whether each capture was of the root."""
    import datasets
    import trl

    from shardwright.integrations.transformers import sharded

    config = trl.SFTConfig(
        str(output_directory),
        per_device_train_batch_size=2,
        max_steps=STEP_COUNT,
        packing=True,
        padding_free=padding_free,
        max_length=96,
        optim="sgd",
        learning_rate=0.05,
        save_strategy="no",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
        report_to="none",
    )
    phrases, generator = texts(1500), torch.Generator().manual_seed(0)
    phrase_counts = torch.randint(1, 7, (600,), generator=generator).tolist()
    documents = [" ".join(phrases[2 * i :][:count]) for i, count in enumerate(phrase_counts)]
    dataset = datasets.Dataset.from_dict({"text": documents})
    trainer_class = sharded(trl.SFTTrainer) if is_sharded else trl.SFTTrainer
    with (
        reference_flash.installed(),
        mock.patch.object(Tracer, "capture", autospec=True, side_effect=Tracer.capture) as capture,
    ):
        model = make_model(implementation)
        initial_weights = weights_of(model)
        trainer_class(model, config, train_dataset=dataset, processing_class=tokenizer()).train()
    captured_modules = [call.args[0].model for call in capture.call_args_list]
    own_modules = set(model.modules())
    root_captures = [module is model for module in captured_modules if module in own_modules]
    return weights_of(model), initial_weights, root_captures


@pytest.mark.parametrize(
    ("implementation", "padding_free"),
    [("sdpa", False), ("flash_attention_2", False), ("flash_attention_2", True)],
)
def test_packing_takes_few_captures(implementation, padding_free, tmp_path):
    run = partial(train, tmp_path, implementation, padding_free)
    expected, initial_weights, _ = on_two(partial(run, False))[0]
    for weights, _, root_captures in on_two(partial(run, True)):
        # The eager fallback would capture submodules.
        assert all(root_captures) and 0 < len(root_captures) <= 4
        assert_same_weights(weights, expected, initial_weights)

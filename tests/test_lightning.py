"""`ShardwrightStrategy` beside Lightning's DDP strategy."""

from datetime import timedelta
from functools import partial
from unittest import mock

import lightning as L
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
from frameworks import assert_same_weights, examples, llama, on_two, padded, weights_of
from torch.utils.data import DataLoader

import shardwright as sw
from shardwright.integrations.lightning import ShardwrightStrategy


class Tuned(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.model, self.tokens = llama(), torchmetrics.SumMetric()

    def loss_of(self, batch):
        return self.model(**batch).loss

    def training_step(self, batch, _):
        self.log("loss", loss := self.loss_of(batch), on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch, _):
        self.tokens.update(batch["attention_mask"].sum())
        self.log_dict({"held out": self.loss_of(batch), "tokens": self.tokens})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3, momentum=0.9)


class InParts(Tuned):
    def loss_of(self, batch):
        hidden = self.model.model(batch["input_ids"], batch["attention_mask"])[0]
        return F.cross_entropy(self.model.lm_head(hidden)[:, :-1].mT, batch["labels"][:, 1:])


def fit(kind, role, folder, resume=None):
    strategy = ShardwrightStrategy(roles={"ranks": role}, outputs="loss") if role else "ddp"
    saving = L.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = L.Trainer(
        accelerator="cpu",
        strategy=strategy,
        devices=2,
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    loaders = (DataLoader(x, 2, collate_fn=padded) for x in (examples(21), examples(7, 1)))
    trainer.fit(module := kind(), *loaders, ckpt_path=resume)
    if role == "pipeline" and kind is Tuned:
        assert sw.plan_of(module.model).schedule
    return {name: x.item() for name, x in trainer.callback_metrics.items()}, weights_of(module)


@pytest.mark.parametrize(("kind", "roles"), [(Tuned, ["fsdp", "pipeline"]), (InParts, ["fsdp"])])
def test_training_validation_and_checkpoints(kind, roles, tmp_path):
    def run():
        expected_figures, expected = fit(kind, None, tmp_path / "ddp")
        results = [fit(kind, role, tmp_path / role) for role in roles]
        results.append(
            fit(kind, "tensor", tmp_path / "again", tmp_path / roles[-1] / "epoch=0.ckpt")
        )
        for figures, weights in results:
            assert figures == pytest.approx(expected_figures, rel=2e-4)
            assert_same_weights(weights, expected, weights_of(kind()))
        return expected

    expected = on_two(run)[0]
    assert sorted(path.name for path in (tmp_path / "fsdp").iterdir()) == [
        "epoch=0.ckpt",
        "epoch=1.ckpt",
    ]
    loaded = kind.load_from_checkpoint(tmp_path / roles[-1] / "epoch=1.ckpt")
    assert_same_weights(weights_of(loaded), expected)


class Adversaries(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.maker, self.judge = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
        self.automatic_optimization = False

    def forward(self, x):
        return self.maker(x)

    def training_step(self, x):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            with self.toggled_optimizer(optimizer):
                self.manual_backward(sign * self.judge(self(x + torch.rand(4))).square().mean())
                optimizer.step()
                optimizer.zero_grad()

    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            torch.rand(1)

    def configure_optimizers(self):
        return [torch.optim.SGD(part.parameters(), lr=0.1) for part in self.children()]


class Augmented(torch.utils.data.TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + torch.rand(4)


def fit_and_predict(strategy):
    L.seed_everything(0, workers=True)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(accelerator="cpu", max_epochs=2, strategy=strategy, devices=2, **quiet)
    module, data = Adversaries(), torch.eye(4).repeat(2, 1)
    module.example_input_array = torch.ones(1, 4)
    workers = {"num_workers": 1, "multiprocessing_context": "fork"}
    trainer.fit(module, DataLoader(Augmented(data), 2, shuffle=True, **workers))
    assert module.example_input_array is not None
    # Rank 0 gets two batches of these five samples, and rank 1 gets one.
    predicted = torch.cat(trainer.predict(module, DataLoader(data[:5], 2)))
    return weights_of(module) | {"predicted": predicted.numpy()}


def test_toggled_optimizers_seeded_workers_and_uneven_prediction():
    def run():
        expected = fit_and_predict("ddp_find_unused_parameters_true")
        assert_same_weights(fit_and_predict(ShardwrightStrategy(roles={"ranks": "fsdp"})), expected)

    on_two(run)


class Counting(L.Callback):
    def __init__(self):
        self.metrics = [torchmetrics.SumMetric()]

    def on_train_start(self, *_):
        self.metrics.append(torchmetrics.SumMetric())

    def on_train_batch_end(self, trainer, module, outputs, batch, _):
        for metric in self.metrics:
            metric.update(len(batch))


class Given(Adversaries):
    def __init__(self, maker):
        super().__init__()
        self.save_hyperparameters()
        self.maker = maker


def test_metrics_of_a_callback_and_a_module_as_hyperparameter():
    def fit_on_nine_rows(module):
        trainer = L.Trainer(
            accelerator="cpu",
            strategy=ShardwrightStrategy(roles={"ranks": "fsdp"}),
            devices=2,
            max_epochs=1,
            callbacks=[counting := Counting()],
            logger=False,
            enable_checkpointing=False,
        )
        trainer.fit(module, DataLoader(torch.ones(9, 4), 2))
        return [metric.compute().item() for metric in counting.metrics]

    def run():
        assert fit_on_nine_rows(Adversaries()) == [10, 10]  # the sampler repeats one
        with pytest.raises(sw.ShardingError, match=r"ignore=\['maker'\]"):
            fit_on_nine_rows(Given(torch.nn.Linear(4, 4)))

    on_two(run)


def test_model_on_meta_resumes(tmp_path):
    def build_on_meta():
        with torch.device("meta"):
            return Tuned()

    def run():
        expected = fit(Tuned, "fsdp", tmp_path / "first")[1]
        with mock.patch("torchmetrics.SumMetric", partial(build_on_cpu, torchmetrics.SumMetric)):
            actual = fit(build_on_meta, "fsdp", tmp_path, tmp_path / "first/epoch=0.ckpt")[1]
        assert_same_weights(actual, expected)

    on_two(run)


def build_on_cpu(cls):
    with torch.device("cpu"):
        return cls()


def test_strategy_passes_its_timeout_to_the_process_group():
    strategy = ShardwrightStrategy(timeout=timedelta(hours=2))
    strategy.accelerator, strategy.parallel_devices = mock.Mock(), [torch.device("cuda", 0)]
    strategy.cluster_environment = mock.Mock(local_rank=int, node_rank=int, global_rank=int)
    with mock.patch("lightning.pytorch.strategies.ddp._init_dist_connection") as connect:
        strategy.setup_environment()
    assert connect.call_args.kwargs["timeout"] == timedelta(hours=2)

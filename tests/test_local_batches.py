"""`batch="local"` beside DDP, rank by rank."""

import copy
import warnings
from contextlib import nullcontext
from functools import partial

import mixtures
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import zoo
from parity import assert_same, programs_of, split_as, world_of
from pool import on_ranks
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import shardwright as sw

FSDP = split_as(dp=(2, "fsdp"))
NEGOTIATION_WARNING = ".*each rank requests its full weights"


def run_without_negotiation(function):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", NEGOTIATION_WARNING)
        return function()


def create_generator(step):
    return torch.Generator().manual_seed(10 * step + dist.get_rank())


def make_text(step):
    """The sample count, the length and the padding differ between ranks."""
    rank, generator = dist.get_rank(), create_generator(step)
    ids = torch.randint(3, zoo.VOCAB, (3 + rank % 2, 9 + 2 * rank + step), generator=generator)
    mask = torch.arange(ids.shape[1]) < torch.randint(3, 9, (len(ids), 1), generator=generator)
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def make_features(step, **more):
    return {"x": torch.randn(3 + dist.get_rank(), 6, generator=create_generator(step)), **more}


def assert_same_gradients(model, reference):
    for (name, expected), actual in zip(
        reference.named_parameters(), model.parameters(), strict=True
    ):
        assert_same(actual.grad, expected.grad, f"the gradient of {name}")


def assert_matches_ddp(module, make_inputs, compute_loss=lambda loss: loss, steps=3, **options):
    reference = DistributedDataParallel(copy.deepcopy(module), find_unused_parameters=True)
    optimizers = [torch.optim.SGD(m.parameters(), 0.05, momentum=0.5) for m in (module, reference)]
    model = sw.parallelize(module, batch="local", **options)
    for step in range(steps):
        losses = [compute_loss(m(**make_inputs(step))) for m in (model, reference)]
        assert type(losses[0]) is torch.Tensor
        assert_same(*losses, f"the loss of step {step}")
        for loss in losses:
            (loss * (1 + dist.get_rank() * step)).backward()
        assert_same_gradients(model, reference)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name, buffer in reference.module.named_buffers():
        assert_same(model.get_buffer(name), buffer, name)
    return model


class Network(nn.Module):
    """Four blocks, of which `run_blocks(self, x, **inputs)` runs any."""

    def __init__(self, run_blocks=lambda self, x: self.blocks(x)):
        super().__init__()
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(4)))
        self.norm, self.scale = nn.BatchNorm1d(6), nn.Parameter(torch.ones(6))
        self.run_blocks = run_blocks

    def forward(self, x, **inputs):
        return (self.run_blocks(self, self.norm(x), **inputs) * self.scale).square().mean()


def run_selected_blocks(self, x, indices):
    for index in indices:
        x = self.blocks[index](x)
    return x


@pytest.mark.parametrize(
    "options",
    [
        split_as(dp=(2, "auto")),
        split_as(tp=(2, "tensor")),
        split_as(pp=(2, "pipeline")) | {"outputs": "loss"},
        split_as(dp=(2, "fsdp"), cp=(2, "context")) | {"outputs": "masked"},
        FSDP | {"outputs": "loss", "microbatches": 2},
    ],
    ids=lambda options: "-".join(options["roles"].values()),
)
def test_roles_match_ddp_without_negotiation(options):
    def run():
        module = zoo.llama(num_hidden_layers=2)
        model = assert_matches_ddp(module, make_text, lambda out: out.loss, 2, **options)
        return sw.plan_of(model)

    plan = on_ranks(world_of(options), run_without_negotiation, run)[0]
    assert plan.batch == "local"
    assert bool(plan.schedule) == (options.get("outputs") == "loss")
    has_activation_traffic = any(x.of == "activations" for x in plan.collectives)
    assert has_activation_traffic == any(axis != "dp" for axis in options["mesh"])


def test_experts_dispatch_local_tokens():
    def make_inputs(step):
        return {"x": torch.randn(2 + dist.get_rank(), 5, 8, generator=create_generator(step))}

    def run():
        options = split_as(ep=(2, "expert"))
        model = assert_matches_ddp(mixtures.Stack(), make_inputs, torch.sum, **options)
        return {collective.kind for collective in sw.plan_of(model).collectives}

    assert "dispatch" in on_ranks(2, run_without_negotiation, run)[0]


@pytest.mark.parametrize("role", ["fsdp", "data", "tensor"])
def test_ranks_run_different_blocks(role):
    orders = [[0, 1, 2, 3], [2, 3], [3, 0, 0], [], [1]]

    def make_inputs(step):
        return make_features(step, indices=orders[(step + 2 * dist.get_rank()) % len(orders)])

    def run():
        options = split_as(ranks=(3, role))
        assert_matches_ddp(Network(run_selected_blocks), make_inputs, **options)

    on_ranks(3, run)


def branch_on_activation(self, x):
    return self.blocks[0](x) if x[0, 0] > 0 else self.blocks[1:](x)


def loop_on_numpy_value(self, x):
    for index in range(int(x.detach().numpy().argmax()) % 4):
        x = checkpoint(self.blocks[index], x, use_reentrant=bool(index % 2))
    return x


def gather_other_ranks_rows(self, x):
    return torch.cat(all_gather(self.blocks(x)[:3])) * (1 + dist.get_rank())


def read_weight_of_submodule(self, x):
    x = x * float(x.detach().numpy().std())
    return F.linear(self.blocks(x), self.blocks[0][0].weight.T)


@pytest.mark.parametrize(
    "run_blocks",
    [branch_on_activation, loop_on_numpy_value, gather_other_ranks_rows, read_weight_of_submodule],
)
def test_forward_that_depends_on_values_or_ranks(run_blocks):
    def run():
        module = Network(run_blocks)
        reference = copy.deepcopy(module)
        model = sw.parallelize(module, batch="local", **FSDP)
        for step in range(4):
            compare_and_backpropagate([m(**make_features(step)) for m in (model, reference)])
        assert_mean_gradients(model, reference)

    on_ranks(2, run)


def average_gradients(model):
    for parameter in model.parameters():
        is_used = torch.tensor(int(parameter.grad is not None))
        dist.all_reduce(is_used)
        if is_used:
            parameter.grad = parameter.grad if parameter.grad is not None else 0 * parameter.data
            dist.all_reduce(parameter.grad.div_(dist.get_world_size()))


def compare_and_backpropagate(losses):
    assert_same(*losses)
    for loss in losses:
        loss.backward()


def assert_mean_gradients(model, reference):
    average_gradients(reference)
    assert_same_gradients(model, reference)


def use_weights_outside_forward(model):
    x, weight = make_features(0)["x"], model.blocks[0][0].weight
    penalty = sum(parameter.square().sum() for parameter in model.blocks[1].parameters())
    hidden = model.blocks(x) @ weight.T + F.linear(x, sw.gather(weight)) * model.scale.exp()
    return hidden.square().mean() + penalty * (1 + dist.get_rank()) + model.scale[0] * x.mean()


def call_different_submodules(model):
    x = make_features(0)["x"]
    for block in model.blocks[3 * dist.get_rank() :]:
        x = block(x)
    return x.square().mean()


def use_different_outputs(model):
    outputs = model(**make_features(0))
    return outputs[dist.get_rank()].sum()


def penalize_input_gradient(model):
    x = make_features(0)["x"].requires_grad_()
    (gradient,) = torch.autograd.grad(model.blocks(x).sum(), x, create_graph=True)
    return gradient.square().sum()


def checkpoint_whole_call(model):
    return checkpoint(model.blocks, make_features(0)["x"], use_reentrant=False).sum()


class TwoOutputs(Network):
    def forward(self, x):
        return self.blocks[0](x), self.blocks[1](x)


@pytest.mark.parametrize(
    "compute_loss",
    [
        use_weights_outside_forward,
        call_different_submodules,
        use_different_outputs,
        penalize_input_gradient,
        checkpoint_whole_call,
    ],
)
def test_gradients_are_mean_over_ranks(compute_loss):
    def run():
        for role in "fsdp", "data":
            reference = TwoOutputs()
            options = split_as(ranks=(2, role))
            model = sw.parallelize(copy.deepcopy(reference), batch="local", **options)
            losses = [compute_loss(m) for m in (model, reference)]
            assert type(losses[0]) is torch.Tensor
            compare_and_backpropagate(losses)
            assert_mean_gradients(model, reference)

    on_ranks(2, run)


def test_no_sync_mixes_with_negotiated_calls():
    def run():
        reference = Network(run_selected_blocks)
        model = sw.parallelize(copy.deepcopy(reference), batch="local", **FSDP)
        selections = [0, 1, 2], [dist.get_rank()], [0, 1, 2], [3 * dist.get_rank()]
        for step, indices in enumerate(selections):
            reference(**make_features(step, indices=indices)).backward()
            with sw.no_sync(model if step < 3 else nn.Identity()):
                model(**make_features(step, indices=indices)).backward()
        average_gradients(reference)
        assert_same_gradients(model, reference)

    on_ranks(2, run)


def test_ranks_adopt_memory_savings_of_largest_batch():
    def make_inputs(step):
        sample_count = 8 if dist.get_rank() == 0 else 4096
        return {"x": torch.randn(sample_count, 64, generator=create_generator(step))}

    class Deep(nn.Sequential):
        def forward(self, x):
            return super().forward(x).square().mean()

    def run():
        layers = [nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)]
        module = Deep(*(copy.deepcopy(nn.Sequential(*layers)) for _ in range(4)))
        options = FSDP | {"memory": "24MiB", "microbatches": 1}
        model = assert_matches_ddp(module, make_inputs, steps=2, **options)
        return (
            programs_of(model)[0].plan.regathered_blocks
            + programs_of(model)[0].plan.recomputed_blocks
        )

    small, large = on_ranks(2, run_without_negotiation, run)
    assert small == large > 0


def test_generate_with_different_lengths():
    def run():
        reference = zoo.llama(num_hidden_layers=1)
        model = sw.parallelize(copy.deepcopy(reference), batch="local", **FSDP)
        settings = {"max_new_tokens": 1 + 3 * dist.get_rank(), "do_sample": False}
        prompts = make_text(0)["input_ids"]
        assert torch.equal(*(m.generate(prompts, **settings) for m in (model, reference)))

    on_ranks(2, run)


def test_replicated_model_evaluates_on_one_rank():
    def run():
        reference = Network().blocks
        model = sw.parallelize(copy.deepcopy(reference), batch="local")
        model(make_features(0)["x"]).sum().backward()
        assert not any(x.is_shard() for p in model.parameters() for x in p.placements)
        if dist.get_rank() == 0:
            with torch.no_grad():
                assert_same(model(torch.ones(2, 6)), reference(torch.ones(2, 6)))

    on_ranks(2, run)


def test_checkpoint_loads_before_first_call(tmp_path):
    def train_step(model, optimizer, step):
        model(**make_features(step)).backward()
        optimizer.step()
        optimizer.zero_grad()

    def run():
        models = [sw.parallelize(Network(), batch="local") for _ in range(2)]
        pairs = [(model, torch.optim.AdamW(model.parameters())) for model in models]
        train_step(*pairs[0], 0)
        sw.save_checkpoint(tmp_path, *pairs[0])
        sw.load_checkpoint(tmp_path, *pairs[1])
        average = copy.deepcopy(models[1]).eval()
        for pair in pairs:
            train_step(*pair, 1)
        for actual, expected in zip(*(model.parameters() for model in models), strict=True):
            assert actual.placements == expected.placements
            assert_same(actual, expected.full_tensor())
        assert average(**make_features(2)).isfinite()

    on_ranks(2, run)


def test_parameter_added_after_sharding_is_averaged():
    def run():
        reference = Network(run_selected_blocks)
        model = sw.parallelize(copy.deepcopy(reference), batch="local", **FSDP)
        reference.blocks.append(added := nn.Linear(6, 6))
        model.blocks.append(copy.deepcopy(added))
        for indices in [0, 4], [4 * dist.get_rank()]:
            for m in model, reference:
                m(**make_features(0, indices=indices)).backward()
        average_gradients(reference)
        assert_same_gradients(model, reference)

    on_ranks(2, run)


def test_mixed_precision_policy_in_negotiated_calls():
    def run():
        reference = Network(loop_on_numpy_value).blocks
        policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model = sw.parallelize(copy.deepcopy(reference), batch="local", mp_policy=policy, **FSDP)
        x, index = make_features(0)["x"], dist.get_rank()
        output = model[index](x)
        assert output.dtype == torch.bfloat16
        output.sum().backward()
        reference[index](x).sum().backward()
        average_gradients(reference)
        assert_same(model[0][0].weight.grad, reference[0][0].weight.grad, tolerance=0.03)

    on_ranks(2, run)


def test_errors_on_one_rank_raise_on_all():
    def run():
        model = sw.parallelize(zoo.llama(num_hidden_layers=1), batch="local", **FSDP)
        inputs = make_text(0)
        model(**inputs).loss.backward()
        bad_ids = inputs["input_ids"] + zoo.VOCAB * dist.get_rank()
        with pytest.raises(sw.ShardingError, match="'input_ids' has the id"):
            model(**inputs | {"input_ids": bad_ids})
        losses = [model(**inputs).loss for _ in range(2)]
        with pytest.raises(sw.ShardingError, match="backward through different calls"):
            losses[dist.get_rank()].backward()
        weights = {name: sw.gather(x) * 2 for name, x in model.named_parameters()}
        with pytest.raises(sw.ShardingError, match=r"must be an nn\.Parameter"):
            torch.func.functional_call(model, weights, kwargs=inputs)
        model(**inputs).loss.backward()

    on_ranks(2, run)


def test_plan_for_local_batches_is_saved_and_followed(tmp_path):
    inputs = {"x": torch.ones(4, 6)}
    plan = sw.plan(Network(), kwargs=inputs, batch="local", **FSDP)
    assert "on each rank" in str(plan)
    assert {(x.kind, x.of) for x in plan.collectives} == {
        ("all-gather", "weights"),
        ("reduce-scatter", "weights"),
    }
    plan.save(tmp_path / "plan.json")

    def run():
        with pytest.raises(sw.ShardingError, match="The plan is for batch='local'"):
            sw.parallelize(Network(), kwargs=inputs, plan=tmp_path / "plan.json", batch="global")
        assert_matches_ddp(Network(), make_features, plan=tmp_path / "plan.json")

    on_ranks(2, run)


@pytest.mark.parametrize("options", [{}, {"compile": "aot_eager"}])
def test_one_process_needs_no_example(options):
    reference = Network()
    model = sw.parallelize(copy.deepcopy(reference), batch="local", **options)
    for m in model, reference:
        m(torch.arange(24.0).view(4, 6).sin()).backward()
    assert_same_gradients(model, reference)


def test_fallback_warns_with_line_and_modelled_cost():
    def run():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            parallelize = partial(sw.parallelize, batch="local", **FSDP)
            parallelize(Network(read_weight_of_submodule), kwargs=make_features(0))
        return [str(warning.message) for warning in caught]

    (message,) = on_ranks(2, run)[0]
    assert "numpy().std()" in message and "modelled" in message


class StatefulNetwork(nn.Module):
    def __init__(self, runs_as_written):
        super().__init__()
        self.linear, self.runs_as_written = nn.Linear(6, 6), runs_as_written
        self.state = nn.Buffer(torch.ones(6))

    def forward(self, x):
        if self.runs_as_written:
            self.state.data.add_(float(x.numpy().mean()))
        else:
            self.state.add_(x.mean(0))
        return (self.linear(x) * self.state.clone()).sum()


@pytest.mark.parametrize("runs_as_written", [False, True])
def test_buffers_are_broadcast_when_ddp_does(runs_as_written, tmp_path):
    def run():
        reference = DistributedDataParallel(StatefulNetwork(runs_as_written))
        model = sw.parallelize(copy.deepcopy(reference.module), batch="local", **FSDP)
        for step, mode in enumerate(["train", "no_sync", "train", "eval", "eval", "train"]):
            losses = []
            for m, no_sync in (model, partial(sw.no_sync, model)), (reference, reference.no_sync):
                with {"train": nullcontext, "no_sync": no_sync, "eval": torch.no_grad}[mode]():
                    losses.append(m(**make_features(step)))
                    if mode != "eval":
                        losses[-1].backward()
            assert_same(*losses, f"the loss of step {step}")
        sw.save_checkpoint(tmp_path, model)
        sw.load_checkpoint(tmp_path, model)
        dist.broadcast(reference.module.state, 0)
        assert_same(model.state, reference.module.state)

    on_ranks(2, run)


class TwoTasks(Network):
    """The second loss has weights of its own, and is NaN where `mask` is all zeros."""

    def forward(self, x, mask):
        hidden = self.blocks[:3](x)
        return hidden.mean(), (self.blocks[3](hidden).sum(1) * mask).sum() / mask.sum()


def make_masked_features(step):
    return make_features(step, mask=torch.ones(3 + dist.get_rank()) * dist.get_rank())


def sum_first_outputs(outputs):
    return sum(outputs[: 1 + dist.get_rank()])


@pytest.mark.parametrize("role", ["data", "fsdp", "tensor"])
def test_nan_output_that_one_rank_does_not_use_matches_ddp(role):
    def run():
        options = split_as(ranks=(2, role))
        assert_matches_ddp(TwoTasks(), make_masked_features, sum_first_outputs, **options)

    on_ranks(2, run)


def test_nan_from_unused_output_with_microbatches_raises_on_all_ranks():
    def run():
        model = sw.parallelize(TwoTasks(), batch="local", microbatches=2, **FSDP)
        loss = sum_first_outputs(model(**make_masked_features(0)))
        with pytest.raises(sw.ShardingError, match="Keep it finite where it is unused"):
            loss.backward()

    on_ranks(2, run)


class Double(torch.autograd.Function):
    """Autograd replaces a missing gradient with zeros before it calls `backward`."""

    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class TwoHeads(Network):
    def forward(self, x):
        hidden = self.blocks[:3](x)
        return hidden.mean(), Double.apply(self.blocks[3](hidden)).mean()


@pytest.mark.parametrize(
    "options", [FSDP, FSDP | {"microbatches": 2}, split_as(tp=(2, "tensor"))], ids=str
)
def test_weights_of_output_that_no_rank_uses_have_no_gradient(options):
    def run():
        reference = TwoHeads()
        model = sw.parallelize(copy.deepcopy(reference), batch="local", **options)
        for module in model, reference:
            module(**make_features(0))[0].backward()
        average_gradients(reference)
        assert model.blocks[3][0].weight.grad is None
        assert_same_gradients(model, reference)

    on_ranks(2, run)


def test_state_dict_from_before_first_call_follows_training():
    def run():
        model = sw.parallelize(Network(), batch="local")
        state = model.state_dict()
        model(**make_features(0)).backward()
        torch.optim.SGD(model.parameters(), 1).step()
        assert_same(state["scale"], model.scale.full_tensor())

    on_ranks(2, run)


def drop_blocks_and_read_weight(self, x):
    x = x * float(x.detach().numpy().std())
    return F.linear(self.blocks[2 * dist.get_rank()](self.blocks[1](x)), self.blocks[3][0].weight)


def test_copy_of_submodule_and_direct_read_of_weight_when_ranks_differ():
    def run():
        reference = nn.Sequential(Network(drop_blocks_and_read_weight))
        model = sw.parallelize(copy.deepcopy(reference), batch="local", **FSDP)
        for pair in (model, reference), (copy.deepcopy(model[0]), copy.deepcopy(reference[0])):
            for m in pair:
                m(make_features(0)["x"]).backward()
            average_gradients(pair[1])
            assert_same_gradients(*pair)

    on_ranks(2, run)

"""The option `compile`: graph counts, and numbers beside one process."""

import copy
import pickle
import warnings
from collections import Counter
from dataclasses import replace

import heads
import mixtures
import pytest
import torch
import torch.distributed as dist
import zoo
from parity import assert_same_state, small_batch, split_as, step_both, twins, whole
from pool import on_ranks
from staging import step_on_loss
from torch import nn

import shardwright as sw

DATA = split_as(a=(2, "data"))


class RecordingBackend:
    """Counts the ops of each graph, and how often each graph is called."""

    def __init__(self, model):
        self.graphs, self.call_counts = [], Counter()
        warnings.filterwarnings("error", "Compiling .* failed")
        torch.compiler.reset()
        model.compile(backend=self.compile_graph)

    def compile_graph(self, module, _):
        index = len(self.graphs)
        self.graphs.append(Counter(str(node.target) for node in module.graph.nodes))

        def run(*inputs):
            self.call_counts[index] += 1
            return module.forward(*inputs)

        return run

    def count_ops(self, word):
        return [sum(n for op, n in graph.items() if word in op) for graph in self.graphs]


def count_graph_calls(role, options, make_batch):
    model, twin = twins(zoo.llama, make_batch(), outputs="loss", **split_as(a=(2, role)), **options)
    backend = RecordingBackend(model)
    step_on_loss(model, twin, make_batch())
    return backend.call_counts.total(), backend.count_ops("aten.mm")


@pytest.mark.parametrize(
    ("role", "options", "make_batch", "block_calls"),
    [
        ("fsdp", {}, lambda: zoo.text(4, 20), 2),
        ("fsdp", {"recompute": "full"}, zoo.chat, 2),
        ("tensor", {}, zoo.chat, 2),
        ("data", {"microbatches": 2}, lambda: zoo.text(4, 20), 4),
        ("pipeline", {"microbatches": 2}, zoo.chat, 2),
    ],
)
def test_a_block_is_one_forward_and_one_backward_graph(role, options, make_batch, block_calls):
    for call_count, matmul_counts in on_ranks(2, count_graph_calls, role, options, make_batch):
        assert call_count == 2 * block_calls
        assert matmul_counts[0] == 4  # QKV, output, gate and up, down


def test_deferred_weight_gradients_leave_the_backward_graph():
    _, matmul_counts = on_ranks(2, count_graph_calls, "pipeline", {"microbatches": 2}, zoo.chat)[0]
    assert matmul_counts == [4, 4]


def count_graphs_after_each_batch(make_model, role, batches):
    model, twin = twins(make_model, batches[0], outputs="loss", **split_as(a=(2, role)))
    backend, counts = RecordingBackend(model), []
    for batch in batches:
        step_on_loss(model, twin, batch)
        counts.append(len(backend.graphs))
    return counts


def test_new_token_counts_and_padded_lengths_compile_nothing():
    batches = [zoo.chat((14 + length // 2, *[length] * 5)) for length in range(4, 9)]
    for counts in on_ranks(2, count_graphs_after_each_batch, zoo.llama, "data", batches):
        assert counts == [2] * len(batches)


@pytest.mark.parametrize("role", ["tensor", "expert"])
def test_a_third_shape_compiles_nothing(role):
    make_model = mixtures.qwen if role == "expert" else zoo.llama
    batches = [zoo.text(4, length) for length in (21, 23, 27, 19)]
    for counts in on_ranks(2, count_graphs_after_each_batch, make_model, role, batches):
        assert counts[1] == counts[-1] > 0


def test_a_rank_without_samples():
    on_ranks(2, count_graphs_after_each_batch, zoo.llama, "data", [zoo.text(n) for n in (4, 2, 1)])


def train_with_dropout():
    def make_model():
        model = zoo.gpt2()
        for name, module in model.named_modules():
            if isinstance(module, torch.nn.Dropout) and "attn_dropout" not in name:
                module.p = 0.3
        return model

    row = zoo.text(1)["input_ids"].repeat(4, 1)
    batch, outputs = {"input_ids": row, "labels": row}, []
    saving, _ = twins(make_model, batch, **DATA)
    recomputing, _ = twins(make_model, batch, recompute="full", compile="aot_eager", **DATA)
    backend = RecordingBackend(saving)
    for model in saving, recomputing:
        torch.manual_seed(1)
        outputs.append(model(**batch))
        outputs[-1].loss.backward()
    for first, second in zip(saving.parameters(), recomputing.parameters(), strict=True):
        torch.testing.assert_close(first.grad.full_tensor(), second.grad.full_tensor())
    logits = torch.as_tensor(outputs[0].logits)
    assert not torch.allclose(logits[0], logits[2])
    return max(backend.count_ops("sample_mask"))


def test_dropout_is_compiled_differs_by_rank_and_repeats_in_recomputation():
    assert on_ranks(2, train_with_dropout) == [2, 2]


def train_lora_under_autocast():
    import peft

    config = peft.LoraConfig(
        r=2, lora_alpha=3, target_modules="all-linear", init_lora_weights=False
    )
    batch = zoo.text(4)
    model, twin = twins(lambda: peft.get_peft_model(zoo.llama(), config), batch, **DATA)
    backend = RecordingBackend(model)
    step_on_loss(model, twin, batch)
    exact = copy.deepcopy(twin)
    for module in model, twin, exact:
        with torch.autocast("cpu", enabled=module is not exact):
            loss = module(**batch).loss
        loss.backward()
    actual, reference, expected = (
        torch.cat([whole(x.grad).flatten() for x in module.parameters() if x.requires_grad])
        for module in (model, twin, exact)
    )
    assert (actual - expected).norm() < 2 * (reference - expected).norm()
    return sorted(backend.count_ops("aten.mm"))[:4]  # of the forward graphs


def test_lora_merges_its_base_weights_and_its_down_projections():
    assert on_ranks(2, train_lora_under_autocast)[0] == [4 + 4 + 7] * 4  # 2 blocks, 2 dtypes


class TwoHeads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.first, self.second = (torch.nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        hidden = self.body(x).sin().cos()
        return self.first(hidden), self.second(hidden)


def test_a_head_that_the_loss_ignores_gets_no_gradient():
    model, twin = twins(TwoHeads, batch := small_batch(), compile="aot_eager")
    for _ in range(2):
        for module in model, twin:
            module(**batch)[0].sum().backward()
        assert_same_state(model, twin)


def train_head(loss, role):
    batch = heads.batch()
    model, twin = twins(lambda: heads.Tiny(loss), batch, **split_as(a=(2, role)))
    backend = RecordingBackend(model)
    step_both(model, twin, batch)
    assert any(backend.count_ops("aten.exp"))


@pytest.mark.parametrize("role", ["data", "tensor"])
@pytest.mark.parametrize(
    "loss", [heads.shifted, heads.capped_and_smoothed, heads.log_probabilities]
)
def test_the_chunks_of_the_loss_are_compiled(loss, role):
    on_ranks(2, train_head, loss, role)


def train_with_a_large_irregular_mask():
    batch = zoo.text(2, 1100)
    model, twin = twins(lambda: zoo.causal(zoo.hf.MistralConfig, sliding_window=200), batch, **DATA)
    backend = RecordingBackend(model)
    step_on_loss(model, twin, batch)
    assert sum(backend.count_ops("silu")) and not any(backend.count_ops("attention"))


def test_tiled_attention_runs_between_two_graphs():
    on_ranks(2, train_with_a_large_irregular_mask)


def train_with_a_failing_rank(role, recompute):
    def backend(module, _):
        assert dist.get_rank() == 0, "no code generator"
        return lambda *inputs: calls.append(module) or module.forward(*inputs)

    make_model, calls = mixtures.qwen if role == "expert" else zoo.llama, []
    model, twin = twins(make_model, zoo.text(4), recompute=recompute, **split_as(a=(2, role)))
    torch.compiler.reset()
    model.compile(backend=backend)
    message = "(the block 'model.layers.0'|the experts) failed on rank 1.*no code generator"
    with pytest.warns(UserWarning, match=message):
        step_on_loss(model, twin, zoo.text(4))
    calls.clear()
    step_on_loss(model, twin, zoo.text(4))
    assert not calls


@pytest.mark.parametrize(
    ("role", "recompute"), [("tensor", "none"), ("tensor", "full"), ("expert", "full")]
)
def test_a_failure_on_one_rank_falls_back_on_all(role, recompute):
    on_ranks(2, train_with_a_failing_rank, role, recompute)


def compile_on_rank_zero_only():
    option = "aot_eager" if dist.get_rank() == 0 else False
    model, _ = twins(zoo.llama, zoo.text(4), compile=option, **DATA)
    with pytest.raises(sw.ShardingError, match="Rank 0 compiles the model and rank 1 does not"):
        model(**zoo.text(4))


def test_ranks_must_agree_on_compiling():
    on_ranks(2, compile_on_rank_zero_only)


@pytest.mark.parametrize(("option", "message"), [("indcutor", "inductor"), (3, "not 3")])
def test_an_unknown_backend_is_rejected(option, message):
    with pytest.raises(sw.ShardingError, match=message):
        sw.parallelize(zoo.llama(), kwargs=zoo.text(), compile=option)


def test_one_device_compiles_and_dumps_each_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_DUMP_DIR", str(tmp_path))
    monkeypatch.setenv("SHARDWRIGHT_COMPILE", "aot_eager")
    twin, batch = zoo.llama(), zoo.text()
    model = sw.parallelize(copy.deepcopy(twin), kwargs=batch)
    for _ in range(2):
        step_on_loss(model, twin, batch)
    assert_same_state(model, twin)
    attention = model.model.layers[0].self_attn
    query, key = attention.q_proj.weight, attention.k_proj.weight
    assert query.data_ptr() + query.nbytes == key.data_ptr()
    dumps = {path.stem[4:]: path.read_text() for path in (tmp_path / "rank0").iterdir()}
    assert "linear(" in dumps["emit_instructions"]
    assert "run_compiled_region(" in dumps["compile_blocks"]
    assert "silu_backward" in dumps["the_block_model.layers.0_.backward"]


def train_with_inductor():
    warnings.filterwarnings("error", "Compiling .* failed")
    options = split_as(a=(2, "tensor")) | {"outputs": "loss", "compile": True}
    model, twin = twins(zoo.llama, zoo.chat(), **options)
    for batch in zoo.chat(), zoo.chat((14, 3, 5, 7, 9, 4)):
        step_on_loss(model, twin, batch)


def test_inductor_matches_one_process():
    on_ranks(2, train_with_inductor)


class ScaledGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(6, 24, bias=False), nn.Linear(6, 24, bias=False)

    def forward(self, x):
        return (self.gate(x) * 0.25).sin() * self.up(x)


class IndependentHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(6, 4), nn.Linear(6, 4)

    def forward(self, x):
        return self.first(x).sin().cos(), self.second(x).sin().cos()


def compile_on_one_device(make_model, **options):
    batch = {"x": torch.randn(5, 6, generator=torch.Generator().manual_seed(0))}
    return *twins(make_model, batch, compile="aot_eager", **options), batch


def test_a_scale_applies_to_one_of_the_merged_linears():
    step_both(*compile_on_one_device(ScaledGate))


def test_independent_outputs_each_have_a_backward():
    model, twin, batch = compile_on_one_device(IndependentHeads)
    for output in (*model(**batch), *twin(**batch)):
        output.sum().backward()
    assert_same_state(model, twin)


def test_compilation_alone_sets_no_memory_limit():
    cluster = replace(sw.Cluster.load("cpu"), memory=64)
    step_both(*compile_on_one_device(ScaledGate, cluster=cluster))


def test_a_model_compiled_on_one_device_unpickles_as_the_original():
    model, twin, batch = compile_on_one_device(ScaledGate)
    step_both(model, twin, batch)
    step_both(pickle.loads(pickle.dumps(model)), twin, batch)

"""`CompiledFunction` in one process, beside the same function run eagerly."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_model
from torch import nn

from shardwright.compiler.arguments import DynamicSize
from shardwright.compiler.backends import Backend
from shardwright.compiler.collectives import GraphCollective, start_collective
from shardwright.compiler.compiler import Compiler
from shardwright.compiler.function import FunctionOptions
from shardwright.compiler.merged_weights import concatenate_weights, make_adjacent, merge_weights
from shardwright.compiler.partitioning import SavePolicy


class Double(torch.autograd.Function):
    """A stand-in for a collective, in forward and in backward."""

    @staticmethod
    def forward(ctx, handles, x):
        ctx.handles = handles
        return start_collective(x, handles[0], 1, x.shape)()

    @staticmethod
    def backward(ctx, gradient):
        return None, Double.apply(ctx.handles[::-1], gradient)


def run_mlp(x, row_count, gate_and_up, down, handles):
    gate, up = F.linear(Double.apply(handles, x.sin()), gate_and_up).chunk(2, -1)
    output = torch.zeros_like(x).add_(F.linear(F.silu(gate) * up, down))
    return Double.apply(handles, output).reshape(row_count, 8), gate


class Harness:
    def __init__(self, policy=SavePolicy.FASTEST, fails=False):
        self.graph_count, self.collectives = 0, []

        def backend(module, _):
            assert not fails, "no code generator"
            self.graph_count += 1
            return module.forward

        def create_handle(name):
            def start(x, _):
                self.collectives.append(name)
                return lambda: 2 * x

            return GraphCollective(start).create_handle()

        self.compiler = Compiler(Backend(backend), is_distributed=False, shows_progress=False)
        options = FunctionOptions(policy, has_collectives=True)
        self.function = self.compiler.compile_function("the MLP", run_mlp, options)
        self.handles = create_handle("forward"), create_handle("backward")
        shapes = (12, 8), (12, 8), (8, 12)
        self.weights = [torch.randn(shape).double().requires_grad_() for shape in shapes]

    def run(self, x):
        (*merged, down), row_count = self.weights, DynamicSize(x.shape[0] * x.shape[1])
        arguments = x, row_count, merge_weights(*merged), down, self.handles
        return self.function(arguments, [x.shape[1:2]])

    def compare(self, x, compute_loss):
        (*merged, down), leaves = self.weights, [x.requires_grad_(), *self.weights]
        expected = run_mlp(x, x.shape[0] * x.shape[1], torch.cat(merged), down, self.handles)
        actual = self.run(x)
        torch.testing.assert_close(actual, expected)
        gradients = (
            torch.autograd.grad(compute_loss(outputs, x), leaves, allow_unused=True)
            for outputs in (actual, expected)
        )
        torch.testing.assert_close(*gradients)


def sample(token_count):
    return torch.randn(3, token_count, 8).double()


def use_both_outputs(outputs, _):
    return outputs[0].sin().sum() + outputs[1].cos().sum()


@pytest.mark.parametrize("policy", SavePolicy)
def test_new_sizes_reuse_the_graphs(policy):
    harness = Harness(policy)
    for token_count in 5, 7, 2, 300:
        harness.compare(sample(token_count), use_both_outputs)
    assert harness.graph_count == 2


def test_other_strides_and_degenerate_sizes_are_right():
    harness = Harness()
    transposed, sliced = sample(3).transpose(0, 1), sample(10)[:, ::2]
    for x in sample(5), transposed, sliced, sample(1).expand(3, 6, 8), sample(1), sample(0):
        harness.compare(x, use_both_outputs)
    assert not harness.compiler.unshared_failures


def test_a_lazily_negated_input_runs_eagerly():
    harness = Harness()
    harness.compare(torch.complex(sample(5), sample(5)).conj().imag, use_both_outputs)
    assert not harness.graph_count


def test_an_unused_output_leaves_its_weights_without_a_gradient():
    harness = Harness()
    for _ in range(3):
        harness.compare(sample(5), lambda outputs, _: outputs[1].sum())
    harness.compare(sample(5), use_both_outputs)
    assert harness.graph_count == 4


def test_second_derivatives():
    def penalize_gradient(outputs, x):
        (gradient,) = torch.autograd.grad(use_both_outputs(outputs, x), x, create_graph=True)
        return gradient.square().sum()

    Harness().compare(sample(5), penalize_gradient)


def test_a_retained_graph_gives_the_same_gradient_twice():
    harness, x = Harness(), sample(5).requires_grad_()
    loss = use_both_outputs(harness.run(x), x)
    first, second = (torch.autograd.grad(loss, x, retain_graph=True) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("policy", SavePolicy)
def test_the_eager_fallback_issues_the_same_collectives(policy):
    compiled, failed = Harness(policy), Harness(policy, fails=True)
    for harness in compiled, failed:
        x = sample(5).requires_grad_()
        torch.autograd.grad(use_both_outputs(harness.run(x), x), harness.weights[2])
    assert "no code generator" in failed.compiler.unshared_failures["the MLP"]
    forward_count = 4 if policy is SavePolicy.INPUTS else 2
    assert compiled.collectives == ["forward"] * forward_count + ["backward"] * 2
    assert failed.collectives == compiled.collectives


def test_each_policy_saves_less_than_the_one_before():
    def count_saved_bytes(policy):
        storages = {}

        def pack(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
            outputs = Harness(policy).run(sample(100).requires_grad_())
        assert outputs[0].requires_grad
        return sum(storages.values())

    fastest, smallest, inputs = map(count_saved_bytes, SavePolicy)
    assert fastest > smallest > inputs


def test_adjacent_weights_merge_without_a_copy_and_still_serialize(tmp_path):
    model = nn.Sequential(nn.Linear(4, 6), nn.Linear(4, 2))
    weights = [layer.weight for layer in model]
    expected = torch.cat(weights).detach()
    make_adjacent(weights)
    merged = concatenate_weights(weights)
    assert merged.data_ptr() == weights[0].data_ptr() and torch.equal(merged, expected)
    save_model(model, tmp_path / "model.safetensors")
    torch.testing.assert_close(load_file(tmp_path / "model.safetensors"), dict(model.state_dict()))


def test_a_weight_with_an_alias_stays_where_it_is():
    weights = [nn.Parameter(torch.zeros(2, 4)) for _ in range(2)]
    alias = weights[1].detach()
    make_adjacent(weights)
    alias.fill_(1)
    assert concatenate_weights(weights).sum() == 8

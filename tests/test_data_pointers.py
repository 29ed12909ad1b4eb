"""Code that reads tensors through their addresses, as Triton kernels do, never gets a null one."""

import ctypes
import io

import numpy as np
import pytest
import torch
import zoo
from parity import Around, assert_same, programs_of, small_batch, split_as, step_both, twins
from pool import on_ranks
from torch import nn
from torch.distributed.tensor import DTensor, Replicate

import shardwright as sw
from shardwright.ir.ops import Opaque

ADDRESS_LOG = io.StringIO()  # capture would undo what a Function appends to a list


def map_memory(tensor):
    """Returns the memory of a contiguous float32 tensor as an array, and records its address."""
    address = tensor.data_ptr()
    print(address, file=ADDRESS_LOG)
    if not address:
        return np.zeros(tensor.numel(), np.float32)
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(address))


def launch_multiply(left, right):
    left, right = left.contiguous(), right.contiguous()
    output = torch.empty_like(left)
    np.multiply(map_memory(left), map_memory(right), out=map_memory(output))
    return output


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return launch_multiply(x, x)

    @staticmethod
    def backward(ctx, grad):
        return 2 * launch_multiply(grad, *ctx.saved_tensors)


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        map_memory(x)[:] *= 2
        ctx.mark_dirty(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


class DoubleSecondInput(torch.autograd.Function):
    """Writes to an input without `mark_dirty`."""

    @staticmethod
    def forward(ctx, x, accumulator):
        map_memory(accumulator)[:] *= 2
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class RecordConstAddress(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        print(getattr(x, "const_data_ptr", x.data_ptr)(), file=ADDRESS_LOG)
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad


def call_with_undeclared_write(_, hidden):
    accumulator = hidden.detach() + 1
    return DoubleSecondInput.apply(hidden, accumulator) * accumulator


FUNCTION_CALLS = {
    "pure": lambda _, hidden: Square.apply(hidden),
    "const_pointer": lambda _, hidden: RecordConstAddress.apply(hidden),
    "declared_write": lambda _, hidden: DoubleInPlace.apply(hidden + 1),
    "undeclared_write": call_with_undeclared_write,
}


def train_and_check_addresses(step, role):
    start = ADDRESS_LOG.tell()
    model, reference = twins(lambda: Around(step), small_batch(), **split_as(axis=(2, role)))
    step_both(model, reference, small_batch())
    addresses = ADDRESS_LOG.getvalue()[start:].split()
    assert addresses and "0" not in addresses
    return model


@pytest.mark.parametrize("role", ["fsdp", "tensor"])
@pytest.mark.parametrize("name", FUNCTION_CALLS)
def test_function_is_captured_on_real_memory(name, role):
    def run():
        (program,) = programs_of(train_and_check_addresses(FUNCTION_CALLS[name], role))
        assert sum(isinstance(node.op, Opaque) for node in program.captured.graph.nodes) == 1

    on_ranks(2, run)


def test_kernel_outside_function_takes_eager_fallback():
    def scale_by_square(_, hidden):
        return hidden * launch_multiply(hidden.detach(), hidden.detach())

    def run():
        assert not programs_of(train_and_check_addresses(scale_by_square, "fsdp"))

    on_ranks(2, run)


def record_address(_, hidden):
    print(hidden.untyped_storage().data_ptr(), file=ADDRESS_LOG)
    return hidden


def test_storage_address_takes_eager_fallback():
    def run():
        assert not programs_of(train_and_check_addresses(record_address, "fsdp"))

    on_ranks(2, run)


def shard_linear():
    torch.manual_seed(0)
    return sw.parallelize(nn.Linear(6, 8), torch.randn(4, 6), **split_as(axis=(2, "fsdp")))


def test_sharded_data_ptr_raises():
    def run():
        weight = shard_linear().weight
        for tensor in (weight, weight.detach().flatten()[1:]):
            with pytest.raises(sw.ShardingError, match=r"data_ptr.*full_tensor"):
                tensor.data_ptr()

    on_ranks(2, run)


def test_replicated_data_ptr_addresses_values():
    def run():
        weight = shard_linear().weight.detach().redistribute(placements=[Replicate()])
        for tensor in (weight, weight[3:]):
            assert isinstance(tensor, DTensor)
            assert_same(launch_multiply(tensor, tensor), tensor.full_tensor().square())

    on_ranks(2, run)


def test_peft_merges_tied_sharded_embeddings():
    def make_model():
        return zoo.lora_on(zoo.llama(tie_word_embeddings=True))

    def run():
        batch = zoo.text()
        models = twins(make_model, batch, **split_as(axis=(2, "fsdp")))
        merged, reference = (model.merge_and_unload() for model in models)
        assert merged.config.tie_word_embeddings
        assert_same(merged(**batch).loss, reference(**batch).loss)

    on_ranks(2, run)


def test_torch_probes_sharded_tensor_for_storage():
    def run():
        weight = shard_linear().weight
        with torch.autograd.graph.allow_mutation_on_saved_tensors():
            (weight * weight).sum().backward()
        assert_same(weight.grad, 2 * weight.full_tensor())

    on_ranks(2, run)

"""The fused head, and steps without dead rows, on GPUs beside one process."""

import copy

import heads
import mixtures
import pytest
import zoo
from on_gpu import gpu_mesh, to_gpu
from parity import step_both, twins
from pool import on_gpus
from staging import step_on_loss


def under(role):
    return {"mesh": gpu_mesh(a=2), "roles": {"a": role}}


def train_head(loss, role):
    batch = to_gpu(heads.batch())
    step_both(*twins(lambda: heads.Tiny(loss).cuda(), batch, **under(role)), batch)


@pytest.mark.parametrize("role", ["data", "tensor"])
@pytest.mark.parametrize(
    "loss", [heads.shifted, heads.capped_and_smoothed, heads.log_probabilities]
)
def test_the_head_in_chunks(loss, role):
    on_gpus(2, train_head, loss, role)


def train_on_chats(make, role):
    model, twin = twins(lambda: make().cuda(), to_gpu(zoo.chat()), outputs="loss", **under(role))
    for batch in zoo.chat(), zoo.chat(left=True), zoo.chat((5, 20, 4)), zoo.chat(mask=False):
        step_on_loss(model, twin, to_gpu(batch))


@pytest.mark.parametrize("role", ["fsdp", "tensor", "context", "pipeline"])
def test_dead_rows(role):
    on_gpus(2, train_on_chats, zoo.llama, role)


def test_dead_rows_of_a_mixture():
    on_gpus(2, train_on_chats, mixtures.qwen, "expert")


def in_bfloat16(role):
    batch = to_gpu(zoo.chat((700, 90, 300, 40, 520, 610)))
    sizes = {"vocab_size": heads.CLASSES, "head_dim": 16}
    model, twin = twins(
        lambda: zoo.llama(**sizes).cuda().bfloat16(), batch, outputs="loss", **under(role)
    )
    exact = copy.deepcopy(twin).float()
    for one in model, twin, exact:
        one(**batch).loss.backward()
    for name, wanted in exact.named_parameters():
        ours = model.get_parameter(name).grad.full_tensor() - wanted.grad
        assert ours.norm() < 2 * (twin.get_parameter(name).grad - wanted.grad).norm(), name


@pytest.mark.parametrize("role", ["data", "tensor"])
def test_bfloat16_rounds_about_as_on_one_device(role):
    on_gpus(2, in_bfloat16, role)

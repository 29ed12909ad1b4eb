"""Masks on GPUs: how often the host waits for them, and which take one variable-length call."""

import copy
from functools import partial

import pytest
import torch
import zoo
from attention_cases import Masked
from on_gpu import gpu_mesh, simulated_only, to_gpu
from parity import programs_of, step_both, twins, whole
from pool import on_gpus
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import create_selective_checkpoint_contexts

import shardwright as sw


def gemma():
    changes = {"head_dim": 8, "sliding_window": 4, "attn_logit_softcapping": None}
    return zoo.causal(zoo.hf.Gemma3TextConfig, **changes, layer_types=LAYERS)


def packed_text(batch, tokens):
    positions = torch.arange(tokens) % torch.randint(2, tokens, (batch, 1))
    return zoo.text(batch, tokens) | {"position_ids": positions}


def padded_pair(batch, tokens):
    target = zoo.padded_text(batch, tokens)
    return zoo.padded_text(batch, tokens) | {
        "decoder_input_ids": target["input_ids"],
        "decoder_attention_mask": target["attention_mask"],
    }


LAYERS = ["sliding_attention", "full_attention"]
WAITS = {
    "llama": (zoo.llama, zoo.text, 0),
    "llama without a cache": (lambda: zoo.llama(use_cache=False), zoo.text, 0),
    "gemma": (gemma, zoo.text, 0),
    "padded llama": (zoo.llama, zoo.padded_text, 1),
    "packed llama": (lambda: zoo.llama(use_cache=False), packed_text, 1),
    "padded gemma": (gemma, zoo.padded_text, 1),
    "padded bart": (zoo.bart, padded_pair, 1),
    "padded t5": (zoo.t5, padded_pair, 1),
}


def counts_of_a_step(model, batch):
    """Of the program alone, without the checks that open a call."""
    from simulated_gpu import counting

    program, counted = programs_of(model)[0].program, []

    def run(*args, run=program.run):
        with counting() as counts:
            outputs = run(*args)
        counted.append(counts)
        return outputs

    program.run = run
    loss = model(**batch).loss
    del program.run
    with counting() as backward:
        loss.backward()
    (forward,) = counted
    return forward.syncs + backward.syncs, forward.launches + backward.launches


def count_waits(name, role, world):
    make_model, make_batch, most = WAITS[name]
    options = {"mesh": gpu_mesh(a=world), "roles": {"a": role}, "recompute": "full"}
    model, twin = twins(lambda: make_model().cuda(), to_gpu(make_batch(2, 12)), **options)
    step_both(model, twin, to_gpu(make_batch(2, 12)))
    syncs, _ = counts_of_a_step(model, to_gpu(make_batch(2, 12)))
    del syncs["Event.synchronize"]  # the check of the inputs
    assert syncs.total() <= most, syncs


@simulated_only
@pytest.mark.parametrize("role", ["fsdp", "context"])
@pytest.mark.parametrize("name", WAITS)
def test_a_step_waits_once_for_its_masks_and_never_for_those_of_shapes(name, role):
    on_gpus(2, count_waits, name, role, 2)


@simulated_only
def test_kv_heads_that_split_unevenly_need_no_wait():
    on_gpus(3, count_waits, "llama", "tensor", 3)


def from_activations(model, x, given):
    return given & (x[:, None, None, :, 0] > -0.5)


def mask_by_activations(role):
    batch = {"x": torch.randn(2, 12, 16).cuda(), "given": CAUSAL.cuda()}
    options = {"mesh": gpu_mesh(a=2), "roles": {"a": role}, "recompute": "full"}
    options["dims"] = {"x": {"batch": 0, "tokens": 1}}
    step_both(*twins(lambda: Masked(from_activations).cuda(), batch, **options), batch)


@pytest.mark.parametrize("role", ["data", "context"])
def test_a_mask_that_follows_from_activations(role):
    on_gpus(2, mask_by_activations, role)


def keep_attention(context, op, *args, **kwargs):
    return "attention" in str(op)


def recompute_selectively():
    def make_model():
        model = zoo.llama(use_cache=False).cuda()
        contexts = partial(create_selective_checkpoint_contexts, keep_attention)
        model.gradient_checkpointing_enable({"use_reentrant": False, "context_fn": contexts})
        return model

    model, twin = twins(make_model, to_gpu(zoo.padded_text(4, 12)), **by_batch())
    for tokens in (12, 9, 14):
        step_both(model, twin, to_gpu(zoo.padded_text(4, tokens)))


def test_padded_batches_of_changing_length_under_a_selective_checkpoint():
    on_gpus(2, recompute_selectively)


def keep(*lengths, left=False):
    kept = torch.arange(12) < torch.tensor(lengths)[:, None]
    return (kept.flip(1) if left else kept)[:, None, None]


def as_bias(mask, low):
    return torch.zeros(mask.shape).masked_fill(~mask, low)


STEPS = torch.arange(12)
CAUSAL = STEPS[:, None] >= STEPS
DISTANCES = STEPS[:, None] - STEPS
OWNERS = torch.tensor([[0] * 5 + [1] + [2] * 6, [0] * 2 + [1] * 10])[:, None, None]
DOCUMENTS, LOWEST = OWNERS.eq(OWNERS.mT), torch.finfo(torch.bfloat16).min
PACKED = {
    "right padding": CAUSAL & keep(12, 3),
    "short keys": CAUSAL & keep(2, 1),
    "left padding": CAUSAL & keep(7, 12, left=True),
    "both sides": CAUSAL & keep(9, 11, left=True) & keep(10, 4),
    "an empty sequence": CAUSAL & keep(0, 5),
    "one mask for the batch": CAUSAL & keep(5),
    "an encoder's padding": keep(12, 4),
    "padded queries that see nothing": keep(9, 4) & keep(9, 4).mT,
    "documents": CAUSAL & DOCUMENTS,
    "an encoder's documents": DOCUMENTS,
    "padded documents": CAUSAL & DOCUMENTS & keep(9, 7),
    "a bias of -inf": as_bias(CAUSAL & keep(7, 12, left=True), -torch.inf),
    "the lowest bias": as_bias(CAUSAL & keep(12, 3), LOWEST),
}
PACKED_BY_FLASH = {
    "a window": CAUSAL & (DISTANCES < 3),
    "a window with right padding": CAUSAL & (DISTANCES < 3) & keep(12, 7),
    "a window wider than the keys": CAUSAL & (DISTANCES < 6) & keep(2, 3),
    "a window with left padding": CAUSAL & (DISTANCES < 3) & keep(7, 12, left=True),
    "a window in documents": CAUSAL & (DISTANCES < 4) & DOCUMENTS,
    "an encoder's window": (DISTANCES.abs() < 3) & keep(12, 6),
    "an asymmetric window": (DISTANCES < 2) & (DISTANCES > -5) & DOCUMENTS,
}
NOT_PACKED = {
    "a gap": CAUSAL & (STEPS != 4) & keep(12, 9),
    "windows of two sizes": CAUSAL & (torch.tensor([3, 5])[:, None, None, None] > DISTANCES),
    "a prefix": (CAUSAL | (STEPS < 4)) & keep(12, 9),
    "a mild bias": as_bias(CAUSAL & keep(12, 3), -2.0),
    "a mask for each head": CAUSAL & keep(3, 5, 7, 9).transpose(0, 1),
    "nothing seen": keep(0, 0),
}
MASKS = PACKED | PACKED_BY_FLASH | NOT_PACKED
# cuDNN's rows that see no key are not zeros in every version.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def by_batch():
    return {"mesh": gpu_mesh(a=2), "roles": {"a": "data"}}


def model_and_exact(dtype):
    torch.manual_seed(0)
    exact = Masked().to("cuda", dtype).double()
    x = torch.randn(4, 12, 16).to("cuda", dtype)
    return copy.deepcopy(exact).to(dtype), exact, x


def given(name, dtype):
    mask = MASKS[name].cuda()
    mask = mask[(None,) * (4 - mask.ndim)]
    mask = mask.repeat(2, 1, 1, 1) if len(mask) == 2 else mask  # each rank has both sequences
    return mask.to(dtype) if mask.is_floating_point() else mask


def results(model, x, mask):
    x = x.clone().requires_grad_()
    out = whole(model(x, mask))
    grad = torch.linspace(-1, 1, out.numel()).view(out.shape).bfloat16()
    return out, *torch.autograd.grad(out, x, grad.to(out))


def compare_all_rows(dtype):
    for name in MASKS:
        model, exact, x = model_and_exact(dtype)
        wanted = results(exact, x.double(), given(name, torch.float64))
        with sdpa_kernel(SDPBackend.MATH):
            alone = results(model, x, given(name, dtype))
        model = sw.parallelize(model, (x, given(name, dtype)), **by_batch())
        with sdpa_kernel(WITHOUT_CUDNN):
            found = results(model, x, given(name, dtype))
        for got, one, want in zip(found, alone, wanted, strict=True):
            assert (got - want).norm() <= max(2 * (one - want).norm(), 2e-5 * want.norm()), name


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_padded_rows_too_are_one_devices(dtype):
    on_gpus(2, compare_all_rows, dtype)


def attention_calls(launches):
    return {name: n for name, n in launches.items() if "attention" in name}


def count_calls(dtype, kind):
    from simulated_gpu import counting

    for name in MASKS:
        model, _, x = model_and_exact(dtype)
        model = sw.parallelize(model, (x, given(name, dtype)), **by_batch())
        with counting() as counts:
            results(model, x, given(name, dtype))
        packed = {f"_{kind}_attention_forward": 2, f"_{kind}_attention_backward": 2}
        is_packed = name in PACKED or (kind == "flash" and name in PACKED_BY_FLASH)
        assert (attention_calls(counts.launches) == packed) == is_packed, name


@simulated_only
@pytest.mark.parametrize(
    ("dtype", "kind"), [(torch.float32, "efficient"), (torch.bfloat16, "flash")], ids=str
)
def test_the_masks_values_decide_on_a_variable_length_call(dtype, kind):
    on_gpus(2, count_calls, dtype, kind)


def long_llama():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    return zoo.llama(**sizes, use_cache=False).cuda()


def train_long(make_batch, role):
    options = {"mesh": gpu_mesh(a=2), "roles": {"a": role}}
    model, twin = twins(long_llama, to_gpu(make_batch(2, 1100)), **options)
    step_both(model, twin, to_gpu(make_batch(2, 1100)))


@pytest.mark.parametrize("role", ["data", "tensor"])
@pytest.mark.parametrize("make_batch", [zoo.padded_text, packed_text])
def test_long_padded_and_packed_batches_train_alike(make_batch, role):
    on_gpus(2, train_long, make_batch, role)


def count_long_calls():
    batch = to_gpu(zoo.padded_text(2, 1100))
    model = sw.parallelize(long_llama().bfloat16(), kwargs=batch, **by_batch())
    _, launches = counts_of_a_step(model, batch)
    assert attention_calls(launches) == {
        "_flash_attention_forward": 2,
        "_flash_attention_backward": 2,
    }


@simulated_only
def test_a_long_padded_batch_takes_one_call_a_layer():
    on_gpus(2, count_long_calls)

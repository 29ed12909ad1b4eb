"""Context parallelism on CPU: speed-up, balance of causal work, and growth of memory."""

import argparse
import statistics
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers

import shardwright as sw
from shardwright.torch_private import peak_cpu_bytes

METHODS = ("ring", "ulysses", "gather")


def speed(tokens, rounds):
    """Median seconds, forward and backward, of one process and of each method, interleaved."""
    torch.set_num_threads(1)
    mesh, rank = sw.init_mesh(cp=2), dist.get_rank()
    whole = [torch.randn(1, 4, tokens, 64, requires_grad=True) for _ in range(3)]
    own = [x.detach().chunk(2, 2)[rank].clone().requires_grad_() for x in whole]

    def step(tensors, causal):
        out = F.scaled_dot_product_attention(*tensors, is_causal=causal)
        torch.autograd.grad(out, tensors, torch.ones_like(out))

    wall, busy = {}, {}
    for _ in range(rounds):
        for causal in (False, True):
            for method in (None, *METHODS):
                dist.barrier()
                start, start_busy = time.perf_counter(), time.thread_time()
                if method:
                    with sw.context_parallel(mesh, method=method):
                        step(own, causal)
                elif rank == 0:
                    step(whole, causal)
                busy.setdefault((causal, method), []).append(time.thread_time() - start_busy)
                dist.barrier()
                wall.setdefault((causal, method), []).append(time.perf_counter() - start)
    return [
        {key: statistics.median(times) for key, times in table.items()} for table in (wall, busy)
    ]


def memory(lengths):
    torch.set_num_threads(1)
    sizes = {"hidden_size": 64, "intermediate_size": 176, "vocab_size": 512, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=1, max_position_embeddings=1 << 16
    )
    peaks = []
    for tokens in lengths:
        ids = torch.arange(tokens)[None] % 512
        batch = {"input_ids": ids, "labels": ids}
        model = transformers.LlamaForCausalLM(config)
        sw.parallelize(model, kwargs=batch, mesh={"cp": 2}, roles={"cp": "context"})
        peaks.append(
            peak_cpu_bytes(lambda model=model, batch=batch: model(**batch).loss.backward())
        )
    return peaks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    (wall, busy), (_, other_busy) = sw.launch(speed, 2, [options.tokens, options.rounds])
    print(f"{options.tokens} tokens, 4 heads of 64, float32; two ranks against one process")
    for causal, method in wall:
        if method:
            alone, split = wall[causal, None], wall[causal, method]
            work = sorted((busy[causal, method], other_busy[causal, method]))
            print(
                f"  {'causal' if causal else 'full':7}{method:8}{alone:6.2f} s -> {split:5.2f} s  "
                f"{alone / split:.2f}x   ranks' work differs by {work[1] / work[0] - 1:.1%}"
            )
    lengths = [4096, 10240, 20480, 40960]
    print("Peak tensor memory of a rank in a step of a stock Llama, context role, two ranks")
    for tokens, *peaks in zip(lengths, *sw.launch(memory, 2, [lengths]), strict=True):
        peak = max(peaks)
        print(f"  {tokens:6} tokens {peak / 2**20:7.1f} MiB {peak / tokens:7.0f} B a token")


if __name__ == "__main__":
    main()

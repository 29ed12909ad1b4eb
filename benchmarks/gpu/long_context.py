"""Times the layer of examples/long_context.py, as one of four ranks, beside torch's version.

The process group is fake, so the times include no communication.
"""

import argparse
from contextlib import nullcontext

import torch
import torch.nn.functional as F
from fake_group import init_fake_mesh
from timing import time_steps
from torch.distributed.tensor.experimental import context_parallel
from torch.distributed.tensor.experimental._attention import _cp_options
from torch.nn.attention import SDPBackend, sdpa_kernel

FLASH, CUDNN = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION


def enter_torch_context(mesh):
    """torch requires a buffer to shard. The benchmark's input is already this rank's shard."""
    buffers = [torch.zeros(2 * mesh.size(), device="cuda")]
    return context_parallel(mesh, buffers=buffers, buffer_seq_dims=[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=25_000, help="sequence length per rank")
    token_count = parser.parse_args().tokens
    if not torch.cuda.is_available():
        print("No CUDA device: long-context benchmark skipped.")
        return
    mesh = init_fake_mesh("cuda", 4)
    import shardwright as sw

    _cp_options.enable_load_balance = False  # torch's load balancing is for causal attention only
    layers = [torch.nn.Linear(64, 64, device="cuda", dtype=torch.bfloat16) for _ in range(4)]
    x = torch.rand(2, 12, token_count, 64, device="cuda", dtype=torch.bfloat16)

    def measure_step_ms(context, backend: SDPBackend | None) -> float:
        def run_step() -> None:
            with context(mesh), sdpa_kernel(backend) if backend else nullcontext():
                attended = F.scaled_dot_product_attention(*(layer(x) for layer in layers[:3]))
                layers[3](attended).square().mean().backward()

        run_step()
        return time_steps(run_step, 1, duration_seconds=1)["step_ms"]

    peer_ms = {backend: measure_step_ms(enter_torch_context, backend) for backend in (FLASH, CUDNN)}
    fastest = min(peer_ms, key=peer_ms.get)
    for backend, peer in ((None, fastest), (FLASH, FLASH), (CUDNN, CUDNN)):
        step_ms = measure_step_ms(sw.context_parallel, backend)
        print(
            f"long context, {backend.name if backend else 'default kernel'}: {step_ms} ms, "
            f"{peer_ms[peer] / step_ms:.2f}x the speed of torch's with {peer.name}"
        )


if __name__ == "__main__":
    main()

"""The jobs of the GPU benchmark, named WORKLOAD:VARIANT. This module does not import torch.

A variant is a list of features joined by "+":

stock    unmodified `transformers`, under FSDP2 or DTensor tensor parallelism if there is a mesh
ckpt     gradient checkpointing
liger    Liger-Kernel's fused kernels and loss
packed   no padding, and variable-length flash attention
compile  `torch.compile` of each block and of the loss, with the LM head on labelled tokens only
float8   torchao's tensorwise float8 linears
graphs   the training step replayed as one CUDA graph
ours     Shardwright with `outputs="loss"` and otherwise default options
eager    Shardwright with `compile=False`
"""

from importlib.util import find_spec
from typing import NamedTuple

PEER_VARIANTS = {
    "fsdp_8b": ["compile", "liger", "stock+ckpt", "compile+float8"],
    "tensor_8b": ["compile", "stock"],
    "chat_1b": ["compile+packed", "liger+packed", "stock"],
    "lora_8b": ["compile+packed", "liger+packed", "stock+ckpt"],
    "moe": ["compile", "liger", "stock"],
    "small": ["compile+graphs", "compile", "stock"],
}
_PEER_FEATURES = {"stock", "ckpt", "liger", "packed", "compile", "float8", "graphs"}
_OUR_VARIANTS = ("ours", "ours+eager")
_OPTIONAL_PACKAGES = {"liger": "liger_kernel", "float8": "torchao"}


class Job(NamedTuple):
    workload: str
    variant: str

    def __str__(self) -> str:
        return f"{self.workload}:{self.variant}"

    @property
    def features(self) -> set[str]:
        return set(self.variant.split("+"))

    @property
    def compiles_kernels(self) -> bool:
        return self.variant == "ours" or bool(self.features & {"compile", "liger"})

    def find_missing_package(self) -> str | None:
        packages = [name for key, name in _OPTIONAL_PACKAGES.items() if key in self.features]
        return next((name for name in packages if find_spec(name) is None), None)


def parse_jobs(selector: str) -> list[Job]:
    """Expands WORKLOAD to its default variants, or parses one WORKLOAD:VARIANT."""
    workload, _, variant = selector.partition(":")
    if workload not in PEER_VARIANTS:
        raise ValueError(f"workload must be one of {list(PEER_VARIANTS)}, got {workload!r}")
    if not variant:
        return [Job(workload, name) for name in (*_OUR_VARIANTS, *PEER_VARIANTS[workload])]
    job = Job(workload, variant)
    if variant not in _OUR_VARIANTS and not job.features <= _PEER_FEATURES:
        raise ValueError(
            f"variant must be one of {_OUR_VARIANTS} or a '+'-joined subset of "
            f"{sorted(_PEER_FEATURES)}, got {variant!r}"
        )
    return [job]

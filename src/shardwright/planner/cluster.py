"""The machines that a plan is priced for."""

import math
import os
import re
import sys
import warnings
from dataclasses import MISSING, dataclass, fields, replace
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch

from shardwright.comm.gpus import current_gpu
from shardwright.comm.job import current_job
from shardwright.errors import ShardingError
from shardwright.utils.units import parse_bytes

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_PROFILES = files("shardwright.planner") / "profiles"
# By a key's last word. Values outside these come from a wrong unit or a file that was cut short.
_PLAUSIBLE = {"latency": (0, 0.5), "efficiency": (0, 20)} | dict.fromkeys(
    ("memory", "flops", "bandwidth"), (1e5, math.inf)
)
# By a word in a GPU's name. The first are of the SXM cards, joined by NVLink.
_PROFILE_OF = {"a100": "a100-80gb", "h100": "h100", "h200": "h200", "b200": "b200"}
_ON_PCIE = {"l40s": "l40s", "4090": "rtx4090"}
_OTHER_FORMS = {"pcie", "nvl", "mig"}
_PCIE_BANDWIDTH = 20e9  # assumed: five eighths of the nominal 32e9 of PCIe 4.0 x16


@dataclass(frozen=True)
class Cluster:
    """Rates that are achieved, not peaks, per device. Units are bytes, seconds and FLOPs."""

    name: str
    memory: float
    half_flops: float  # of a matrix product in bfloat16 or float16
    single_flops: float
    memory_bandwidth: float
    op_latency: float  # to launch one op
    devices_per_node: int
    node_bandwidth: float  # that a device sends to others in its node
    node_latency: float  # of one collective inside a node
    network_bandwidth: float  # that a device sends to other nodes
    network_latency: float
    attention_efficiency: float = 0.7  # its rate, as a share of a matrix product's
    optimizer_efficiency: float = 1.0  # its rate, as a multiple of `memory_bandwidth`
    overlap: float = 0.9  # the share of a collective that can hide behind compute
    device: str = "cuda"  # or "cpu"
    peak_flops: float = 0.0  # the maker's figure for dense bfloat16, for MFU alone; 0 if unknown

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name in ("name", "device"):
                valid = type(value) is str and (name == "name" or value in ("cuda", "cpu"))
            else:
                kinds = (int,) if name == "devices_per_node" else (int, float)
                least = 0 if name.endswith(("latency", "overlap", "peak_flops")) else math.ulp(0)
                most = 1 if name == "overlap" else sys.float_info.max
                valid = type(value) in kinds and least <= value <= most
            if not valid:
                raise ShardingError(f"Cluster {self.name!r}: {name} cannot be {value!r}.")

    @classmethod
    def load(cls, source: "Cluster | str | os.PathLike[str] | None") -> "Cluster":
        """A cluster from a built-in name or a TOML file; for None, the machine at hand."""
        if isinstance(source, Cluster):
            return source
        if source is None:
            return cls.detect()
        built_in = {p.name.removesuffix(".toml"): p for p in _PROFILES.iterdir()}
        typed = str(source).strip().lower()
        file = built_in.get(_PROFILE_OF.get(typed, typed)) or Path(str(source)).expanduser()
        if not file.is_file():
            raise ShardingError(
                f"Unknown cluster {str(source)!r}. Give one of {', '.join(sorted(built_in))}, "
                "the path of a TOML profile, or a Cluster."
            )
        try:
            entries: dict[str, Any] = {"name": Path(file.name).stem} | tomllib.loads(
                file.read_bytes().decode("utf-8-sig", "replace")
            )
        except (OSError, ValueError) as error:
            raise ShardingError(f"Cannot read the profile {file} as UTF-8 TOML: {error}") from error
        keys = [field.name for field in fields(cls)]
        if unknown := [key for key in entries if key not in keys]:
            raise ShardingError(f"{file}: unknown key {unknown[0]!r}. Keys are {', '.join(keys)}.")
        if missing := [
            f.name for f in fields(cls) if f.name not in entries and f.default is MISSING
        ]:
            raise ShardingError(f"{file} lacks {', '.join(missing)}.")
        if isinstance(entries["memory"], str):
            entries["memory"] = parse_bytes(entries["memory"], f"{file}: memory")
        cluster = cls(**entries)
        for key, value in entries.items():
            span = _PLAUSIBLE.get(key.rpartition("_")[2])
            if span and (key, value) != ("peak_flops", 0) and not span[0] <= value <= span[1]:
                raise ShardingError(
                    f"{file}: {key} cannot be {value!r}. Units are bytes, seconds and FLOPs, and "
                    "an efficiency is a fraction."
                )
        return cluster

    @classmethod
    def detect(cls, ranks_per_node: int | None = None, *, warn: bool = True) -> "Cluster":
        """The nearest profile, with this machine's memory and node size. Nothing is measured, so
        the name, which a plan prints, says what is assumed."""
        local_size = current_job().local_size
        per_node = ranks_per_node or local_size
        if not torch.cuda.is_available():
            import psutil

            cpu, memory = cls.load("cpu"), psutil.virtual_memory().total // (local_size or 1)
            return replace(cpu, memory=memory, devices_per_node=per_node or cpu.devices_per_node)
        gpu = torch.cuda.get_device_properties(current_gpu())
        per_node = per_node or torch.cuda.device_count()
        words = re.findall(r"[a-z0-9]+", gpu.name.lower())
        family = next((_PROFILE_OF[word] for word in words if word in _PROFILE_OF), None)
        if card := next((_ON_PCIE[word] for word in words if word in _ON_PCIE), None):
            name = f"{card} ({per_node} per node)"
            return replace(
                cls.load(card), name=name, memory=gpu.total_memory, devices_per_node=per_node
            )
        family = "a100-40gb" if family == "a100-80gb" and "40gb" in words else family
        nearest = family or {9: "h100", 10: "b200"}.get(gpu.major, "a100-80gb")
        found = replace(cls.load(nearest), memory=gpu.total_memory, devices_per_node=per_node)
        if family and _OTHER_FORMS.isdisjoint(words):
            return replace(found, name=f"{nearest} ({per_node} per node, NVLink assumed)")
        link = "NVLink" if re.search(r"sxm|\bg[bh]\d00", gpu.name.lower()) else "PCIe"
        if warn:
            warnings.warn(
                f"There is no profile of the {gpu.name}, so plans assume the speed of {nearest} "
                f"and {link} links, and may not be the fastest. Run `shardwright calibrate --out "
                "cluster.toml`, and pass cluster='cluster.toml'.",
                stacklevel=1,  # one place, so that it shows once
            )
        return replace(
            found,
            peak_flops=0.0,
            name=f"{gpu.name} ({per_node} per node, {nearest} speed and {link} assumed)",
            node_bandwidth=found.node_bandwidth if link == "NVLink" else _PCIE_BANDWIDTH,
        )

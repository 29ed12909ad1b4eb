"""Writes each stage of a program to the directory that `SHARDWRIGHT_DUMP_DIR` names."""

import itertools
import os
import re
from pathlib import Path

import torch.distributed as dist

_VARIABLE = "SHARDWRIGHT_DUMP_DIR"
_FILE_NUMBERS = itertools.count()


def is_dump_enabled() -> bool:
    return bool(os.environ.get(_VARIABLE))


def dump_text(stage_name: str, text: str) -> None:
    """Files are numbered in the order that they are written, in a directory for each rank."""
    rank = dist.get_rank() if dist.is_initialized() else 0
    directory = Path(os.environ[_VARIABLE], f"rank{rank}").expanduser()
    directory.mkdir(parents=True, exist_ok=True)
    file_name = f"{next(_FILE_NUMBERS):03}-{re.sub(r'[^A-Za-z0-9_.]+', '_', stage_name)}.txt"
    (directory / file_name).write_text(text, encoding="utf-8")

"""Tells the user's code, and that of the model's libraries, from torch's, Python's and ours."""

import os
import sys
import sysconfig
from functools import cache
from types import FrameType

import sympy
import torch

from shardwright import errors

_PACKAGES = tuple(os.path.dirname(m.__file__ or "") + os.sep for m in (torch, sympy, errors))
_PYTHON = (sysconfig.get_path("stdlib"), "<frozen")


@cache
def is_users(file: str) -> bool:
    # Installed packages may lie inside the standard library's folder.
    return not file.startswith(_PACKAGES) and ("-packages" in file or not file.startswith(_PYTHON))


def users_frame() -> FrameType | None:
    """The innermost on the stack."""
    frame: FrameType | None = sys._getframe()
    while frame and not is_users(frame.f_code.co_filename):
        frame = frame.f_back
    return frame

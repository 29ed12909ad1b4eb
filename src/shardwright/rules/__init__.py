"""What each op allows, as data. A file per family of ops; importing one registers its rules."""

from shardwright.rules import (  # noqa: F401
    along_dims,
    attention,
    elementwise,
    experts,
    head,
    indexing,
    matmul,
    norms,
    reductions,
    views,
)
from shardwright.rules.notation import register_rule
from shardwright.rules.registry import find_rule, has_rule

__all__ = ["find_rule", "has_rule", "register_rule"]

"""Exact attention with tokens spread over ranks, for the planner and `context_parallel` alike."""

from shardwright.runtime.attention.attend import attend
from shardwright.runtime.attention.token_layout import TokenLayout, token_layout_of

__all__ = ["TokenLayout", "attend", "token_layout_of"]

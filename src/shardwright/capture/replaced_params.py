"""Sharding replaces each parameter object, and code may still point at the old one."""

from torch.utils.weak import WeakIdKeyDictionary

REPLACEMENTS = WeakIdKeyDictionary()  # the sharded parameter, by the one that it replaced

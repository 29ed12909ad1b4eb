"""Sharding inside other frameworks' loops. Each module needs its framework, and no other does.

Each replaces the framework's DDP wrapper with `parallelize(..., batch="local")`. Loaders, gathers,
metrics and logging stay the framework's own.
"""

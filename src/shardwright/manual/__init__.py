"""For code that users split by hand: `local_map` regions and `context_parallel`."""

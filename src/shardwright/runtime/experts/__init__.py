"""Runs a mixture of experts on shards of its tokens and experts. Start at `mixture`."""

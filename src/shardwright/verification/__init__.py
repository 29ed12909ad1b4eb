"""Checks on local CPU ranks that a sharded model gives the numbers of one process."""

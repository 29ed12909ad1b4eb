"""Runs a plan in microbatches and stages. Start at `program`."""

"""Captures the flash attention path of `transformers`, for every kernel package behind it."""

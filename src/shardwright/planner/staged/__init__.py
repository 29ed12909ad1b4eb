"""Plans with microbatches, pipeline stages or both. Start at `search`."""

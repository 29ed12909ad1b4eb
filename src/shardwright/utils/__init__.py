"""Small helpers that know nothing of sharding."""

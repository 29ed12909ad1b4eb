"""From the user's call to a running program. Start at `parallelize`."""

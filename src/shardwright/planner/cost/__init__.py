"""What a choice costs in time, traffic and memory."""

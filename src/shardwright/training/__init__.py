"""What surrounds the step: data, materializing a model, checkpoints, and accumulation."""

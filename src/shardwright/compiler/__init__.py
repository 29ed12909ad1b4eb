"""Compiles a function of local tensors to a forward and a backward graph. Start at `function`."""

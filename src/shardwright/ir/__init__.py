"""The captured forward: a graph, and the few ops that it holds besides ATen's."""

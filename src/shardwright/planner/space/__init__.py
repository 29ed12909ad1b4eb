"""What may be chosen: a strategy for each op, and the shape of the mesh."""

"""`batch="local"`: each rank makes its own call, and gradients are the mean over ranks."""

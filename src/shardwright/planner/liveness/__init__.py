"""Which rows of a batch can reach the loss, and whether its order matters."""

"""Computes only the rows of a batch that can reach the loss."""

"""What ranks with local batches exchange: requests for weights, and each other's calls."""

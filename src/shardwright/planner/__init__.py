"""From a graph and a request to the fastest plan that fits. Start at `search`."""

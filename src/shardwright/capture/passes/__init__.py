"""What is done to a graph once it has been recorded."""

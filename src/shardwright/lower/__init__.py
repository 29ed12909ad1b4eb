"""From an `SpmdProgram` to the code that one rank runs, on plain tensors."""
